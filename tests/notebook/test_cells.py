"""Attached, a cell behaves as in a local kernel. Most cases run in both, and the two must agree."""

import contextlib
import re
import textwrap

import pytest

from tests.conftest import new_laptop
from tests.support.waiting import gate, until


@pytest.fixture(scope="module")
def machine(python, tmp_path_factory):
    with new_laptop(tmp_path_factory.mktemp("cells")) as laptop:
        yield laptop


@pytest.fixture(scope="module")
def box(machine, python):
    return machine.attached(python=python)


@pytest.fixture(scope="module")
def plain(machine, python):
    return machine.kernel("plain.ipynb", python=python)


@pytest.fixture(params=["plain", "box"])
def either(request, plain, box):
    return {"plain": plain, "box": box}[request.param]


def appearance(cell):
    shown = []
    for message in cell.messages:
        kind, content = message["msg_type"], dict(message["content"])
        content.pop("execution_count", None)
        if kind == "error":
            content["traceback"] = [re.sub(r"In ?\[\d+\]|/\S+\.py", "", line) for line in content["traceback"]]
        if kind == "stream" and shown and shown[-1][0] == "stream" and shown[-1][1]["name"] == content["name"]:
            shown[-1][1]["text"] += content["text"]
        else:
            shown.append((kind, content))
    return shown, {key: cell.reply.get(key) for key in ("status", "ename", "evalue", "payload", "user_expressions")}


SAME = {
    "empty": "",
    "blank": "  \n",
    "result": "6 * 7",
    "silenced result": "6 * 7;",
    "streams": "import sys\nprint(1, flush=True)\nprint(2, file=sys.stderr, flush=True)\nprint('é☃\\r\\x1b[1m')",
    "rich display": "from IPython.display import HTML, display\ndisplay(HTML('<hr>'), metadata={'a': 1})\nHTML('y')",
    "updated display": "handle = display('one', display_id='shown')\nhandle.update('two')",
    "clear output": "from IPython.display import clear_output\nprint('a')\nclear_output(wait=True)\nprint('b')",
    "traceback": "def fail():\n    raise ValueError('no')\nfail()",
    "syntax error": "1 +",
    "help": "len?",
    "shell": "!echo hello; exit 3",
    "captured shell": "lines = !printf 'a\\nb'\nlines",
    "line magic": "%xmode",
    "cell magic": "%%bash\necho from bash",
    "unknown magic": "%nonesuch",
    "await": "import asyncio\nawait asyncio.sleep(0, 'awaited')",
    "next input": "get_ipython().set_next_input('x = 1')",
    "verb in a string": "text = '''\n%gpu down\n'''\ntext",
    "verb in a cell magic": "%%bash\ncat <<END\n%gpu down\nEND",
    "lone surrogate": "print(ascii('\\udc80'))",
}


@pytest.mark.parametrize("code", SAME.values(), ids=SAME)
def test_looks_the_same_as_in_a_plain_kernel(code, plain, box):
    options = {"user_expressions": {"sum": "1 + 1"}}
    assert appearance(box.execute(code, **options)) == appearance(plain.execute(code, **options))


def test_cells_run_on_the_box_and_local_cells_on_the_laptop(machine, box):
    info = machine.session()
    box.run("import os\nside = 'box'")
    assert box.value("os.environ['GPUEXT_BOX'], os.getcwd()") == (info.box_id, info.remote_folder)
    local = box.run("%%local\nimport asyncio, os\nawait asyncio.sleep(0)\n'GPUEXT_BOX' in os.environ, 'side' in dir()")
    assert local.result == "(False, False)"
    assert box.fail("%%local\n1 / 0").reply["ename"] == "ZeroDivisionError"


def test_one_count_runs_through_every_kind_of_cell(box):
    first = box.run("'first'").count
    codes = ["%%local\n2", "%gpu status", "1 / 0", "%gpu sync\n5", "", "6"]
    assert [box.execute(code).count - first for code in codes] == [1, 2, 3, 4, 4, 5]
    box.run("7", silent=True)
    cell = box.run(f"In[{first}], Out[{first}]")
    assert cell.result == """("'first'", 'first')"""
    assert {content["execution_count"] for content in cell.of("execute_input", "execute_result")} == {first + 6}


def test_an_error_aborts_the_queued_cells_and_no_later_one(either, tmp_path):
    written = tmp_path / "written"
    cells = either.run_all("1 / 0", f"open({str(written)!r}, 'w').close()")
    assert [cell.status for cell in cells] == ["error", "aborted"]
    assert either.run("'later'").result == "'later'"
    assert not written.exists()


def test_queued_cells_go_on_when_the_front_end_says_so(either):
    assert [cell.status for cell in either.run_all("1 / 0", "'next'", stop_on_error=False)] == ["error", "ok"]


def test_input_and_getpass(either):
    cell = either.start("import getpass\ninput('name? '), getpass.getpass('secret? ')")
    for number, answer in enumerate(["Ada", "hunter2"], 1):
        either.wait(lambda: len(cell.questions) == number)  # noqa: B023
        either.client.input(answer)
    assert either.finish(cell).result == "('Ada', 'hunter2')"
    assert cell.questions == [{"prompt": "name? ", "password": False}, {"prompt": "secret? ", "password": True}]
    assert either.fail("input()", allow_stdin=False).reply["ename"] == "StdinNotImplementedError"


def test_pdb(either):
    either.fail("def broken(depth=41):\n    1 / 0\nbroken()", stop_on_error=False)
    cell = either.start("%debug")
    for number, command in enumerate(["p depth + 1", "q"], 1):
        either.wait(lambda: len(cell.questions) == number)  # noqa: B023
        either.client.input(command)
    assert "42" in either.finish(cell).stdout


@pytest.mark.parametrize(
    "waiting", ["while True: pass", "input()", "import asyncio\nwhile True: await asyncio.sleep(0.01)"]
)
def test_interrupt(either, waiting):
    cell = either.start(f"kept = 1\nprint('in', flush=True)\n{waiting}")
    either.wait(lambda: cell.questions if waiting == "input()" else cell.stdout)
    either.interrupt()
    assert either.finish(cell).reply["ename"] in ("KeyboardInterrupt", "CancelledError")
    assert either.value("kept") == 1


def test_interrupt_ends_an_await_that_nothing_else_would(box):
    cell = box.start("import asyncio\nprint('in', flush=True)\nawait asyncio.Event().wait()")
    box.wait(lambda: cell.stdout)
    box.interrupt()
    assert box.finish(cell).status == "error"


def test_interrupt_reaches_a_shell_command(either):
    cell = either.start("!echo in; sleep 1000")
    either.wait(lambda: cell.stdout)
    either.interrupt()
    assert "^C" in either.finish(cell).stdout


def test_completion_and_inspection_see_the_variables(either):
    either.run("def only_here(argument):\n    'Its own docstring.'")
    assert either.request("complete_request", code="only_h", cursor_pos=6)["matches"] == ["only_here"]
    found = either.request("inspect_request", code="only_here", cursor_pos=9, detail_level=0)
    assert "Its own docstring." in found["data"]["text/plain"]


def test_a_background_thread_prints_after_its_cell(either, tmp_path):
    body = "".join(f"    {line}\n" for line in gate(tmp_path / "go").splitlines())
    cell = either.run(
        f"import threading\ndef later():\n{body}    print('late')\nthreading.Thread(target=later).start()"
    )
    (tmp_path / "go").touch()
    either.wait(lambda: cell.stdout == "late\n")


def test_a_checkpoint_does_not_take_a_threads_output_from_its_cell(machine, box, tmp_path):
    body = "".join(f"    {line}\n" for line in gate(tmp_path / "go").splitlines())
    cell = box.run(f"import threading\ndef marker():\n{body}    print('late')\nthreading.Thread(target=marker).start()")
    until(lambda: "marker" in machine.session().checkpoint.variables)
    (tmp_path / "go").touch()
    box.wait(lambda: cell.stdout == "late\n")


def test_threads_and_tasks_that_no_variable_holds_are_named_before_the_box_goes(box, tmp_path):
    code = f"""
        import asyncio, concurrent.futures, os, threading, tqdm
        def start():
            stop, began = threading.Event(), threading.Event()
            async def poll():
                while not os.path.exists({str(tmp_path / "go")!r}): await asyncio.sleep(0.1)
                stop.set()
            threading.Thread(target=stop.wait, name='waiter').start()
            concurrent.futures.ThreadPoolExecutor(thread_name_prefix='pool').submit(lambda: began.set() or stop.wait())
            asyncio.create_task(poll()); began.wait(); list(tqdm.trange(1))
        start()
    """
    said = "".join(box.run(one).stderr for one in (textwrap.dedent(code), "%gpu checkpoint", "pass"))
    (tmp_path / "go").touch()
    assert sorted(re.findall(r"the (?:thread|task) `(\S+)`", said)) == ["poll", "pool_0", "waiter"]


def test_matplotlib_and_tqdm(either):
    cell = either.run("import matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert cell.of("display_data")[-1]["data"]["image/png"].startswith("iVBOR")
    assert "3/3" in either.run("import tqdm\nfor _ in tqdm.trange(3): pass").stderr
    bars = either.run("import tqdm.notebook\nfor _ in tqdm.notebook.trange(3): pass")
    assert {"value": 3.0} in [content["data"].get("state") for content in bars.of("comm_msg")]


def model_id(cell):
    return cell.of("display_data", "execute_result")[-1]["data"]["application/vnd.jupyter.widget-view+json"]["model_id"]


def update(comm_id, state, buffer_paths=()):
    return {"comm_id": comm_id, "data": {"method": "update", "state": state, "buffer_paths": list(buffer_paths)}}


def test_widgets_work_both_ways_with_binary_buffers(either):
    cell = either.run(
        "import ipywidgets\nimage = ipywidgets.Image(value=bytes(range(256)))\n"
        "image.observe(lambda change: print(bytes(change.new)), 'value')\nimage"
    )
    comm_id = model_id(cell)
    opened = next(m for m in cell.messages if m["msg_type"] == "comm_open" and m["content"]["comm_id"] == comm_id)
    assert bytes(opened["buffers"][0]) == bytes(range(256))
    assert comm_id in either.request("comm_info_request", target_name="jupyter.widget")["comms"]

    change = either.send("comm_msg", update(comm_id, {}, [["value"]]), [b"\x00\xff"])
    either.wait(lambda: change.idle)
    assert change.stdout == "b'\\x00\\xff'\n"
    changed = either.run("image.value = b'new'")
    assert [bytes(buffer) for message in changed.messages for buffer in message["buffers"]] == [b"new"]


def test_a_reloaded_page_gets_the_widgets_back(either):
    comm_id = model_id(either.run("import ipywidgets\nslider = ipywidgets.IntSlider(7)\nslider"))
    opening = either.client.session.msg(
        "comm_open",
        {"comm_id": "reload", "target_name": "jupyter.widget.control", "data": {}},
        metadata={"version": "1.0.0"},
    )
    either.client.shell_channel.send(opening)
    asked = either.send("comm_msg", {"comm_id": "reload", "data": {"method": "request_states"}})
    either.wait(lambda: asked.of("comm_msg"))
    assert asked.of("comm_msg")[0]["data"]["states"][comm_id]["state"]["value"] == 7


@pytest.fixture
def subshell(either):
    if "kernel subshells" not in either.request("kernel_info_request").get("supported_features", []):
        pytest.skip("before ipykernel 7, a widget waits for the running cell in a plain kernel too")
    return either.control("create_subshell_request")["subshell_id"]


@contextlib.contextmanager
def running(kernel, go, pause="time.sleep(0.01)"):
    waits = f"while not os.path.exists({str(go)!r}): {pause}"
    cell = kernel.start(f"import asyncio, os, time\nprint('in', flush=True)\n{waits}")
    kernel.wait(lambda: cell.stdout)
    try:
        yield
        assert cell.reply is None
    finally:
        go.touch()
    assert kernel.finish(cell).status == "ok"


KNOB = "import ipywidgets\nknob = ipywidgets.IntSlider()\nknob.observe(lambda c: print(c.new), 'value')\nknob"


def test_a_widget_answers_while_a_cell_awaits(either, subshell, tmp_path):
    comm_id = model_id(either.run(KNOB))
    with running(either, tmp_path / "go", "await asyncio.sleep(0.01)"):
        change = either.send("comm_msg", update(comm_id, {"value": 5}), subshell=subshell)
        either.wait(lambda: change.stdout == "5\n")


def test_a_comm_on_a_subshell_answers_while_a_cell_blocks(either, subshell, tmp_path):
    either.run("import comm\ncomm.get_comm_manager().register_target('echo', lambda c, _: c.send({'heard': True}))")
    with running(either, tmp_path / "go"):
        opened = either.send("comm_open", {"comm_id": "side", "target_name": "echo", "data": {}}, subshell=subshell)
        either.wait(lambda: opened.of("comm_msg"))


@pytest.mark.parametrize("either", ["box"], indirect=True)
def test_the_laptops_own_widget_answers_while_the_box_is_busy(either, subshell, tmp_path):
    comm_id = model_id(either.run("%%local\n" + KNOB))
    with running(either, tmp_path / "go"):
        change = either.send("comm_msg", update(comm_id, {"value": 5}), subshell=subshell)
        either.wait(lambda: change.stdout == "5\n")


def test_every_message_carries_the_local_kernels_session(box):
    cell = box.run("print(1); display(2)")
    assert len({message["header"]["session"] for message in cell.messages}) == 1


@pytest.mark.slow
def test_much_output_arrives_whole(box):
    assert box.run("for n in range(50_000): print(n)").stdout.split() == [str(n) for n in range(50_000)]
    assert box.run("display({'text/plain': 'ab' * 6_000_000}, raw=True)").of("display_data")[0]["data"] == {
        "text/plain": "ab" * 6_000_000
    }
    assert len(box.run("for n in range(3000): display(n)").of("display_data")) == 3000


@pytest.mark.slow_with("ipykernel6")
def test_no_output_is_dropped_while_the_agent_stalls(box):
    cell = box.run(
        "import os, signal, threading\nos.kill(os.getppid(), signal.SIGSTOP)\n"
        "threading.Timer(1.5, os.kill, (os.getppid(), signal.SIGCONT)).start()\n"
        "for n in range(2500): display({'text/plain': 'x' * 1000}, raw=True)"
    )
    assert len(cell.of("display_data")) == 2500


def test_a_verb_inside_code_for_the_box_is_refused(box):
    assert "a line of its own" in box.fail("for _ in range(2):\n    %gpu checkpoint").error


def test_the_kernel_loads_neither_ssh_nor_the_server(box):
    assert box.run("%%local\nimport sys\n{'asyncssh', 'jupyter_server'} & set(sys.modules)").result == "set()"
