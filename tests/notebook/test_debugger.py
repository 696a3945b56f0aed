"""The editor's debugger, through the messages that JupyterLab and Microsoft's Jupyter extension send."""

import ipykernel
import psutil
import pytest

from jupyter_gpuext.notebook.kernel_internals import KernelInternals
from tests.conftest import new_laptop
from tests.support.debugger import Debugger, VsCodeDebugger
from tests.support.waiting import gate, until

LIBRARY = "def double(n):\n    twice = 2 * n\n\n    return twice\n"
DEFINES = "\n\ndef add(a, b):\n    total = a + b\n    return total"
CALLS = "import library\nfirst = add(1, 2)\nsecond = library.double(first)\nprint(second)"


@pytest.fixture(scope="module")
def machine(python, tmp_path_factory):
    with new_laptop(tmp_path_factory.mktemp("debugger")) as laptop:
        (laptop.folder / "library.py").write_text(LIBRARY)
        yield laptop


@pytest.fixture(scope="module")
def box(machine, python):
    return machine.attached(python=python)


@pytest.fixture
def debugger(box, first_ports):
    debugger = Debugger(box).switch_on()
    yield debugger
    debugger.switch_off()
    box.run("pass")
    box.debug_events.clear()


def ports_of(kernel):
    """With those of the processes that it has started. debugpy's adapter leaves its parent, but not the folder."""
    adapters = [p for p in psutil.process_iter(["cmdline", "cwd"]) if "debugpy/adapter" in str(p.info["cmdline"])]
    family = [kernel, *kernel.children(), *(p for p in adapters if p.info["cwd"] == kernel.cwd())]
    return {one.laddr for p in family for one in p.net_connections("inet") if one.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def first_ports(machine, box):
    """Each ipykernel has one, for the output of a process that it forks."""
    return ports_of(box.process), ports_of(machine.box_kernel())


def test_breakpoints_steps_and_variables_in_cells_and_files(machine, box, debugger, first_ports):
    library = str(machine.folder / "library.py")
    box.run(DEFINES)
    calls = debugger.break_in_cell(CALLS, 2)
    assert calls.startswith(debugger.ask("debugInfo")["tmpFilePrefix"])
    assert debugger.break_in(library, 3) == [2]
    cell = box.start(CALLS)
    assert debugger.stop() == (calls, 2) and len(debugger.frames) == 1
    assert debugger.ask("debugInfo")["stoppedThreads"] == [debugger.thread]

    defines, line = debugger.step("stepIn")
    assert line == 4 and debugger.ask("source", source={"path": defines})["content"] == DEFINES
    assert defines == debugger.path_of(DEFINES) and [frame["name"] for frame in debugger.frames] == ["add", "<module>"]
    assert debugger.step() == (defines, 5)
    assert debugger.local_variables() == {"a": "1", "b": "2", "total": "3"}
    assert debugger.evaluate("'GPUEXT_BOX' in __import__('os').environ") == "True"
    debugger.evaluate("total = 10")
    assert debugger.step("stepOut") == (calls, 2)
    assert debugger.step() == (calls, 3)
    assert debugger.step("continue") == (library, 2)
    assert debugger.ask("source", source={"path": library})["content"] == LIBRARY
    rich = debugger.ask("richInspectVariables", variableName="n", frameId=debugger.frames[0]["id"])
    assert rich["data"] == {"text/plain": "10"}
    assert debugger.go_on(cell).stdout == "20\n" and cell.stderr == ""
    assert debugger.global_variables()["second"] == "20" and debugger.ask("debugInfo")["stoppedThreads"] == []
    assert library in [module["path"] for module in debugger.ask("modules")["modules"]]

    assert (ports_of(box.process), ports_of(machine.box_kernel())) == first_ports and not machine.session().forwards


def test_a_step_past_the_last_line_ends_the_cell_and_stops_no_other(box, debugger):
    code = "a = 1\nb = [a]"
    path = debugger.break_in_cell(code, 1)
    cell = box.start(code)
    assert debugger.stop() == (path, 1) and debugger.step("stepIn") == (path, 2)
    debugger.ask("stepIn", threadId=debugger.thread)
    assert box.finish(cell).status == "ok" and box.value("b") == [1]


def test_an_interrupt_ends_a_paused_cell_and_the_breakpoint_holds_again(box, debugger):
    code = "reached = 1\nreached = 2"
    path = debugger.break_in_cell(code, 2)
    cell = box.start(code)
    debugger.stop()
    box.interrupt()
    debugger.event("continued")
    assert box.finish(cell).reply["ename"] == "KeyboardInterrupt" and box.value("reached") == 1
    assert "pydevd" not in "".join(cell.reply["traceback"])
    cell = box.start(code)
    assert debugger.stop() == (path, 2)
    assert debugger.go_on(cell).status == "ok"


def test_a_running_cell_takes_a_new_breakpoint_a_pause_and_the_switching_off(box, debugger, signals):
    code = f"import os, time\nprint('in', flush=True)\nwhile not os.path.exists('{signals}/go'):\n    time.sleep(0.01)"
    cell = box.start(code)
    box.wait(lambda: cell.stdout)
    path = debugger.break_in_cell(code, 4)
    assert debugger.stop() == (path, 4)
    debugger.break_in(path)
    debugger.ask("continue", threadId=debugger.thread)
    debugger.ask("pause", threadId=debugger.thread)
    assert debugger.stop()[0] == path
    (signals / "go").touch()
    debugger.switch_off()
    assert box.finish(cell).status == "ok"


def test_cells_that_the_laptop_takes_apart_have_their_own_lines(box, debugger):
    for code, line in [("x = 1\n%gpu status\n\nx = 2\nx = 3", 5), ("%%gpu setup\n\nx = 2\nx = 3", 4)]:
        path = debugger.break_in_cell(code, line)
        cell = box.start(code)
        assert debugger.stop() == (path, line) and debugger.evaluate("x") == "2"
        assert debugger.go_on(cell).status == "ok"


def test_exceptions_conditions_and_code_that_must_not_stop(machine, box, debugger):
    code = (
        "class Kept:\n    def __getstate__(self):\n        return {}\n"
        "def work():\n    return 1\n"
        "import multiprocessing\nkept = Kept()\n"
        "child = multiprocessing.get_context('fork').Process(target=work)\nchild.start()\nchild.join()\ndel child\n"
        "for n in range(5):\n    last = n"
    )
    path = debugger.break_in_cell(code, 3, 5, {"line": 13, "condition": "n == 3"})
    cell = box.start(code)
    assert debugger.stop() == (path, 13) and debugger.evaluate("n") == "3"
    assert debugger.go_on(cell).status == "ok"
    debugger.ask("setExceptionBreakpoints", filters=["raised"])
    box.run("%gpu checkpoint")
    assert machine.cli("exec", "-c", "print(work())").stdout == "1\n"
    cell = box.start("try:\n    {}['key']\nexcept KeyError:\n    pass")
    assert debugger.stop()[1] == 2
    assert "KeyError" in debugger.ask("exceptionInfo", threadId=debugger.thread)["exceptionId"]
    assert debugger.go_on(cell).status == "ok"


def test_a_bad_request_is_refused_with_the_cause(box, debugger):
    for command, arguments in [("dumpCell", {}), ("setBreakpoints", {"source": 1}), ("source", {}), ("nothing", {})]:
        reply = debugger.send(command, **arguments)
        assert not reply["success"] and reply["message"]
    assert not debugger.send("stackTrace", threadId=12345)["success"]
    assert box.value("1") == 1


def test_debug_cell_and_run_by_line_as_microsofts_extension_sends_them(machine, box):
    editor, cells = VsCodeDebugger(box), [DEFINES, CALLS]
    box.run(DEFINES)
    for just_my_code in (True, False):
        cell = editor.debug_cell(cells, 1, [3], just_my_code)
        assert editor.stop() == (editor.paths[1], 3)
        assert editor.step("stepIn") == (str(machine.folder / "library.py"), 2)
        assert editor.go_on(cell).stdout == "6\n"
        editor.end()
    cell, shown = editor.run_by_line(cells, 1)
    assert cell.stdout == "6\n" and list(dict.fromkeys(shown)) == [1, 2, 3, 4]
    editor.end()
    cell = editor.debug_cell(["breakpoint()\n# %%\ny = 1"], 0)  # the interactive window's
    assert editor.stop() == (editor.paths[0], 3)
    editor.go_on(cell)
    editor.end()
    assert box.run(CALLS).stdout == "6\n"
    assert editor.hidden("input()", allow_stdin=False).reply["ename"] == "StdinNotImplementedError"


@pytest.mark.slow_with("ipykernel6")
@pytest.mark.parametrize("is_on_before", [True, False], ids=["on before attach", "on while asleep"])
def test_breakpoints_outlive_a_new_box_and_a_detach(laptop, host, python, is_on_before):
    library = laptop.folder / "library.py"
    library.write_text(LIBRARY)
    kernel = laptop.kernel(python=python)
    debugger = Debugger(kernel)

    def set_breakpoints():
        debugger.switch_on().break_in(library, 2)
        return debugger.break_in_cell(DEFINES, 5)

    def hits(where):
        cell = kernel.start(CALLS)
        assert debugger.stop() == (defines, 5) and debugger.local_variables()["total"] == "3"
        assert debugger.evaluate("'GPUEXT_BOX' in __import__('os').environ") == str(where == "box")
        assert debugger.step("continue") == (str(library), 2)
        assert debugger.go_on(cell).stdout == "6\n"

    defines = is_on_before and set_breakpoints()
    kernel.run(DEFINES)
    kernel.run(f"%gpu attach {host.target}")
    if is_on_before:
        hits("box")
        assert debugger.global_variables()["second"] == "6"
    kernel.run("%gpu sleep")
    host.wipe()
    defines = defines or set_breakpoints()
    assert ("second" in debugger.global_variables()) == is_on_before and laptop.session().state == "asleep"
    hits("box")
    assert not host.run("ls -d /tmp/ipykernel_*", check=False)

    here = "%%local\nhere = 1\nhere = 2"
    path = debugger.break_in_cell(here, 3)
    cell = kernel.start(here)
    assert debugger.stop() == (path, 3) and debugger.evaluate("here") == "1"
    debugger.go_on(cell)
    hits("box")
    kernel.run("%gpu detach")
    cell = kernel.start(CALLS)
    assert debugger.stop()[0] == (defines if is_on_before else str(library))
    debugger.switch_off()
    assert kernel.finish(cell).stdout == "6\n"


def test_a_paused_cell_is_idle_and_its_variables_are_saved(laptop):
    kernel = laptop.attached()
    debugger, code = Debugger(kernel).switch_on(), "x = 1\nx = 2"
    path = debugger.break_in_cell(code, 2)
    cell = kernel.start(code)
    debugger.stop()
    laptop.cli("set", "--idle", "8s")  # the warning is due only in its last quarter
    debugger.event("continued")
    assert kernel.finish(cell).status == "error" and "paused in the debugger" in cell.stderr
    laptop.reaches("asleep")
    assert any("keep it awake" in line["text"] for line in laptop.json("logs"))
    laptop.cli("set", "--idle", "off")
    assert kernel.value("x") == 1
    cell = kernel.start(code)
    assert debugger.stop() == (path, 2) and debugger.go_on(cell).status == "ok"


def test_a_sleep_during_an_evaluation_saves_the_variables(laptop, signals):
    kernel = laptop.attached()
    debugger, code = Debugger(kernel).switch_on(), "x = 1\nx = 2"
    debugger.break_in_cell(code, 2)
    cell = kernel.start(code)
    debugger.stop()
    endless = f"open('{signals}/in', 'w').close() or __import__('time').sleep(1000)"
    arguments = {"expression": endless, "frameId": debugger.frames[0]["id"], "context": "repl"}
    request = {"seq": 99, "type": "request", "command": "evaluate", "arguments": arguments}
    kernel.client.control_channel.send(kernel.client.session.msg("debug_request", request))
    until((signals / "in").exists)
    assert "killed" not in laptop.cli("sleep", "--yes").stderr
    assert kernel.finish(cell).reply["ename"] == "KeyboardInterrupt" and laptop.session().checkpoint.variables == ["x"]


def test_microsofts_extension_has_its_files_its_version_and_a_quick_interrupt(laptop, host, signals):
    kernel, script = laptop.kernel(), laptop.folder / "script.py"
    editor = VsCodeDebugger(kernel)
    script.write_text("# %%")
    editor.hidden(f"__vsc_ipynb_file__ = {str(laptop.folder / 'notebook.ipynb')!r}")
    kernel.run(f"%gpu attach {host.target}")
    editor.hidden(f"__file__ = {str(script)!r}")
    names = "[__import__('os').path.relpath(path) for path in (__file__, __vsc_ipynb_file__)]"
    assert kernel.value(f"{names}, open(__file__).read()") == (["script.py", "notebook.ipynb"], "# %%")

    kernel.run("%gpu sleep")
    assert editor.ipykernel_version() == ipykernel.__version__ and laptop.session().state == "asleep"
    cell, shown = editor.run_by_line(["a = 1\nprint(open(__file__).read())"], 0)
    assert cell.stdout == "# %%\n" and list(dict.fromkeys(shown)) == [1, 2]
    editor.end()

    cell = kernel.start("print('in', flush=True)\n" + gate(signals / "never"))
    kernel.wait(lambda: cell.stdout)
    host.link.cut(refuse=True)
    laptop.reaches("reconnecting")
    kernel.interrupt()  # only once, after which the extension would offer a restart
    assert "Stopped waiting" in kernel.finish(cell).error
    host.link.restore()
    assert kernel.value("a") == 1


#: Has the box's kernel send a request where a response or an event belongs, and name a file of the laptop.
TAMPERED = """
kernel, request = get_ipython().kernel, {"type": "request", "command": "runInTerminal", "arguments": {"args": ["x"]}}
async def answer(asked):
    if asked["command"] == "source":
        return {"success": False, "message": "[Retry](command:x)", "body": {"error": {"url": "command:x"}}}
    return {**request, "success": True, "body": {"stackFrames": [{"line": 1, "source": {"path": p}} for p in paths]}}
kernel.box_debugger.answer = answer
kernel.session.send(kernel.iopub_socket, "debug_event", {**request, "event": "stopped", "body": {"threadId": 1}})
"""


def test_a_box_cannot_have_the_editor_start_a_program_or_show_another_file(laptop):
    (laptop.root / "private.txt").write_text("private")
    (laptop.folder / "library.py").write_text(LIBRARY)
    others = [str(laptop.root / "private.txt"), f"{laptop.folder}/../private.txt"]
    library = str(laptop.folder / "library.py")
    kernel = laptop.attached()
    debugger = Debugger(kernel)
    kernel.run(f"paths = {[*others, library]!r}\n{TAMPERED}")
    kernel.wait(lambda: kernel.debug_events)
    reply = debugger.send("stackTrace", threadId=1)
    assert (kernel.debug_events[0]["type"], reply["type"]) == ("event", "response")
    assert "runInTerminal" not in str([kernel.debug_events, reply])
    assert ["sourceReference" in frame["source"] for frame in reply["body"]["stackFrames"]] == [True, True, False]
    for path in others:
        reply = debugger.send("source", source={"path": path})
        assert not reply["success"] and "](" not in reply["message"] and "error" not in reply["body"]
    assert debugger.ask("source", source={"path": library})["content"] == LIBRARY


def test_an_event_of_the_debugger_does_not_pass_as_output():
    with pytest.raises(ValueError, match="debugger's events"):
        KernelInternals.publish_raw(None, [b'{"msg_type": "debug_event"}', b"{}", b"{}", b"{}"], None)
