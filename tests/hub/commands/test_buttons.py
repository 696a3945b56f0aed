"""What the editors' buttons ask of the hub, and what they show."""

import pytest

from jupyter_gpuext.model.api import Action, ConflictRequest, ForwardRequest, TrashRequest
from jupyter_gpuext.model.errors import NotFound, Refused
from tests.support.waiting import gate, until


def test_a_checkpoints_cell_a_conflict_a_port_and_a_limit(laptop):
    def act(verb, request):
        return laptop.client.act("notebook", verb, request, lambda event: None)

    def saved():
        checkpoint = laptop.session().checkpoint
        return checkpoint.cell_count, checkpoint.cell_line

    for name in ("a.txt", "a.conflict-b1.txt", "b", "b.conflict-b1-2"):
        (laptop.folder / name).write_text(name)
    kernel = laptop.attached()
    cell = kernel.run("x = 1\ny = 2")
    until(lambda: saved() == (cell.count, "x = 1 …"))
    kernel.run("z = 3\n%gpu checkpoint")
    assert saved() == (cell.count + 1, "z = 3")

    act("conflict", ConflictRequest(copy="a.conflict-b1.txt", keep="copy"))
    assert act("conflict", ConflictRequest(copy="b.conflict-b1-2")).session.conflicts == []
    assert kernel.value("open('a.txt').read(), open('b').read()") == ("a.conflict-b1.txt", "b")
    assert {one.path for one in act("trash", TrashRequest()).trash} == {"a.txt", "b.conflict-b1-2"}
    with pytest.raises(NotFound, match="not among this session's conflicts"):
        act("conflict", ConflictRequest(copy="../a.conflict-b1.txt"))

    assert act("forward", ForwardRequest(port=6006, local=16006)).session.forwards
    assert act("forward", ForwardRequest(port=6006, remove=True)).session.forwards == []

    act("sleep", Action())
    assert laptop.set(max_time="1s").session.limit_reached == "The session has used its --max-time of 1s."
    assert laptop.set(max_time="off").session.limit_reached is None


def test_a_question_is_put_once_though_other_commands_come_meanwhile(laptop, signals):
    kernel = laptop.attached()
    cell = kernel.start(f"print('in', flush=True)\n{gate(signals / 'never')}")
    kernel.wait(lambda: cell.stdout)
    questions = []

    def on_event(event):
        if event.type == "prompt":
            questions.append(event.prompt.text)
            laptop.client.act("notebook", "trash", TrashRequest(), lambda event: None)
            laptop.client.answer(event.prompt, "no")

    with pytest.raises(Refused, match="A cell is running"):
        laptop.client.act("notebook", "sleep", Action(), on_event)
    assert questions == ["A cell is running. Interrupt it and go to sleep?"]
