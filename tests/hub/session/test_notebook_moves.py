"""A session stays with its notebook, through a rename and through a restart of its kernel."""

import os
import shutil

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tests.support.clouds import Stock
from tests.support.waiting import gate, until

WHERE = "__import__('os').environ.get('GPUEXT_BOX')"


def click(kernel, line):
    """As an editor runs it."""
    return kernel.run(line, store_history=False)


def restart(laptop, kernel, notebook="notebook.ipynb"):
    kernel.close()
    until(lambda: not any(info.attached for info in laptop.client.sessions()))
    return laptop.kernel(notebook)


def places(laptop):
    return {info.name: os.path.relpath(info.notebook, laptop.folder) for info in laptop.client.sessions()}


def test_a_rename_is_followed_and_a_new_notebook_or_a_copy_is_another(laptop, signals):
    first = laptop.attached(notebook="Untitled.ipynb")
    box = first.value(WHERE)
    long_cell = first.start(f"x = 1\nprint('in', flush=True)\n{gate(signals / 'go')}")
    first.wait(lambda: long_cell.stdout)
    train = (laptop.folder / "Untitled.ipynb").rename(laptop.folder / "train.ipynb")
    second = laptop.attached(notebook="Untitled.ipynb")
    assert places(laptop) == {"train": "train.ipynb", "Untitled": "Untitled.ipynb"}
    (signals / "go").touch()
    assert first.finish(long_cell).status == "ok" and second.value(WHERE) != box
    second.run("%gpu down")

    copy = shutil.copy(train, laptop.folder / "copy.ipynb")
    assert laptop.client.sessions(key=str(copy)) == []
    shutil.copy(train, laptop.folder / "new").replace(train)  # as `git checkout` does
    assert places(laptop) == {"train": "train.ipynb"}
    first.close()
    (laptop.folder / "deep").mkdir()
    train.rename(laptop.folder / "deep/final.ipynb")
    third = laptop.attached("--resume", notebook="deep/final.ipynb")
    assert third.value(f"x, {WHERE}") == (1, box) and places(laptop) == {"final": "deep/final.ipynb"}


@pytest.mark.slow
def test_a_chosen_name_stays_and_an_ended_session_follows_too(laptop):
    kernel = laptop.attached("local --name mine")
    kernel.run("x = 1\n%gpu down")
    (laptop.folder / "notebook.ipynb").rename(laptop.folder / "later.ipynb")
    (laptop.folder / "notebook.ipynb").write_text("{ }")
    assert laptop.client.sessions(everything=True, key=str(laptop.folder / "notebook.ipynb")) == []
    assert laptop.attached("--resume", notebook="later.ipynb").value("x") == 1
    assert places(laptop) == {"mine": "later.ipynb"}


def test_after_a_restart_a_typed_attach_is_recalled_and_a_click_holds(laptop, signals):
    kernel = laptop.attached()
    box = kernel.value(WHERE)
    kernel = restart(laptop, kernel)
    cell = kernel.run(f"print({WHERE})")
    assert cell.stdout == "None\n" and "The box of notebook is still up" in cell.stderr
    assert kernel.run("pass").stderr == ""

    click(kernel, "%gpu attach local")
    running = kernel.start(f"x = 1\nprint('in', flush=True)\n{gate(signals / 'go')}")
    kernel.wait(lambda: running.stdout)
    kernel.kill_tree()  # an orderly end begins with an interrupt
    kernel = restart(laptop, kernel)
    assert list(kernel.request("comm_info_request", target_name="gpuext.session")["comms"]) == [laptop.session().id]
    assert "still runs on the box, so this one did not run" in kernel.fail("y = 2").error
    (signals / "go").touch()
    laptop.reaches("ready")
    cell = kernel.run(f"'x' in dir(), {WHERE}")
    assert cell.result == repr((False, box)) and cell.stderr == "" and "Resume brings back" in str(cell.messages)
    assert "x" in laptop.session().earlier.variables
    click(kernel, "%gpu attach --resume")
    assert kernel.value("x") == 1

    kernel.run("%gpu down")
    laptop.cli("hub", "stop")
    assert restart_without_hub(laptop, kernel).value(WHERE) is None and not laptop.hubs()


def restart_without_hub(laptop, kernel):
    kernel.close()
    return laptop.kernel()


def test_neither_a_restart_nor_an_empty_resume_rents_what_was_not_agreed_to(clouds, renter):
    vast = clouds["vast"]
    cheap = vast.stock(Stock("A100-40GB", "0.50"))
    kernel = renter.kernel()
    assert "nothing to resume, so nothing was rented" in kernel.fail("%gpu attach A100 --resume").error
    assert vast.count("create") == 0

    click(kernel, "%gpu attach A100")
    kernel.run("%gpu sleep")
    vast.stocks.remove(cheap)
    vast.stock(Stock("A100-40GB", "1.50"))
    assert "1.25 times the first price" in restart(renter, kernel).fail("x = 1").error
    assert vast.count("create") == 1


def test_neither_nbconvert_nor_a_new_notebook_under_the_old_name_wakes_a_clicked_session(laptop):
    path = laptop.folder / "notebook.ipynb"
    nbformat.write(new_notebook(cells=[new_code_cell(f"print({WHERE})")]), path)
    kernel = laptop.kernel()
    click(kernel, "%gpu attach local")
    kernel.run("x = 1\n%gpu sleep")
    kernel.close()
    until(lambda: not laptop.session().attached)
    converted = laptop.cli("--to", "notebook", "--execute", "--stdout", path, program="jupyter-nbconvert").stdout
    assert [one.text for one in nbformat.reads(converted, 4).cells[0].outputs] == ["None\n"]

    path.unlink()
    assert laptop.kernel().value(WHERE) is None
    assert laptop.session().state == "asleep" and laptop.session().checkpoint.variables == ["x"]


def test_a_notebook_that_is_renamed_over_another_keeps_its_own_session(laptop):
    laptop.attached(notebook="a.ipynb")
    laptop.attached(notebook="b.ipynb")
    own = {info.name: info.id for info in laptop.client.sessions()}["a"]
    key = str((laptop.folder / "a.ipynb").replace(laptop.folder / "b.ipynb"))
    for _ in range(2):
        assert [info.id for info in laptop.client.sessions(key=key)] == [own]
