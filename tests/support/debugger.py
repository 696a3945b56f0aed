"""An editor's side of the debugger: the requests of JupyterLab, and those of Microsoft's Jupyter extension."""

import itertools
import json

_MARK = "5dc3a68c-e34e-4080-9c3e-2a532b2ccb4d"


class Debugger:
    def __init__(self, kernel):
        self.kernel = kernel
        self._numbers = itertools.count(1)
        self.thread = None
        self.frames = []

    def send(self, command, **arguments):
        number = next(self._numbers)
        reply = self.kernel.control("debug_request", seq=number, type="request", command=command, arguments=arguments)
        assert reply.get("request_seq", number) == number
        return reply

    def ask(self, command, **arguments):
        reply = self.send(command, **arguments)
        assert reply.get("success", True), reply
        return reply.get("body")

    def event(self, name):
        """The next of that name. Those before it are dropped."""
        events = self.kernel.debug_events
        self.kernel.wait(lambda: any(one["event"] == name for one in events))
        while (first := events.pop(0))["event"] != name:
            pass
        return first.get("body")

    def switch_on(self):
        """As JupyterLab's button does."""
        self.ask("debugInfo")
        self.ask("initialize", clientID="jupyterlab", adapterID="python3", pathFormat="path", linesStartAt1=True)
        self.ask("attach")
        self.ask("inspectVariables")
        self.ask("modules")
        return self

    def switch_off(self):
        self.ask("disconnect", restart=False, terminateDebuggee=False)

    def break_in(self, path, *lines):
        """Returns the lines that they were put on. Each is a number, or a whole breakpoint."""
        points = [line if isinstance(line, dict) else {"line": line} for line in lines]
        found = self.ask("setBreakpoints", source={"path": str(path)}, breakpoints=points, sourceModified=False)
        assert all(point["verified"] for point in found["breakpoints"])
        return [point["line"] for point in found["breakpoints"]]

    def break_in_cell(self, code, *lines):
        path = self.path_of(code)
        self.break_in(path, *lines)
        return path

    def path_of(self, code):
        return self.ask("dumpCell", code=code)["sourcePath"]

    def stop(self):
        """Waits for the next pause, and returns its path and line."""
        self.thread = self.event("stopped")["threadId"]
        self.frames = self.ask("stackTrace", threadId=self.thread)["stackFrames"]
        return self.frames[0]["source"]["path"], self.frames[0]["line"]

    def step(self, command="next"):
        self.ask(command, threadId=self.thread)
        return self.stop()

    def go_on(self, cell):
        self.ask("continue", threadId=self.thread)
        return self.kernel.finish(cell)

    def local_variables(self):
        scope = self.ask("scopes", frameId=self.frames[0]["id"])["scopes"][0]
        return _by_name(self.ask("variables", variablesReference=scope["variablesReference"]))

    def global_variables(self):
        return _by_name(self.ask("inspectVariables"))

    def evaluate(self, expression):
        return self.ask("evaluate", expression=expression, frameId=self.frames[0]["id"], context="repl")["result"]


class VsCodeDebugger(Debugger):
    """The order and the code are those of the extension's release of July 2026."""

    def hidden(self, code, **options):
        return self.kernel.execute(code, **{"store_history": False, "stop_on_error": False, **options})

    def ipykernel_version(self):
        probe = f'import builtins\nimport ipykernel\nbuiltins.print("{_MARK}" + ipykernel.__version__ + "{_MARK}")'
        return self.hidden(probe).stdout.split(_MARK)[1]

    def debug_cell(self, cells, index, breakpoints=(), just_my_code=True):
        """Starts it, with these lines as its breakpoints. Run by Line has one, on its first line of code."""
        assert int(self.ipykernel_version().partition(".")[0]) >= 6
        self.kernel.debug_events.clear()
        capabilities = self.ask("initialize", clientID="vscode", adapterID="Python Kernel Debug Adapter")
        assert capabilities["supportsConfigurationDoneRequest"]
        assert self.ask("debugInfo")["stoppedThreads"] == []
        about = {"__mode": 1, "__cellIndex": index, "__notebookUri": "file:///notebook.ipynb", "__sessionId": "1"}
        self.ask("attach", type="Python Kernel Debug Adapter", request="attach", justMyCode=just_my_code, **about)
        self.event("initialized")
        self.break_in_cell(cells[index], *breakpoints)
        self.ask("setFunctionBreakpoints", breakpoints=[])
        self.ask("setExceptionBreakpoints", filters=[], filterOptions=[])
        assert self.hidden("import debugpy\ndebugpy.debug_this_thread()").status == "ok"
        self.paths = [self.path_of(code) for code in cells]
        cell = self.kernel.start_as("vscode-notebook-cell:/notebook.ipynb#W1", cells[index], stop_on_error=False)
        self.ask("configurationDone")
        self.send("threads")
        return cell

    def run_by_line(self, cells, index):
        """Returns the cell, and each line that it showed. It steps on through whatever lies outside the cell."""
        cell, shown = self.debug_cell(cells, index, [1]), []
        events = self.kernel.debug_events
        while True:
            self.kernel.wait(lambda: cell.reply or any(one["event"] == "stopped" for one in events))
            if cell.reply:
                return self.kernel.finish(cell), shown
            thread = self.event("stopped")["threadId"]
            (frame,) = self.ask("stackTrace", threadId=thread, startFrame=0, levels=1)["stackFrames"]
            shown += [frame["line"]] * (frame["source"]["path"] == self.paths[index])
            self.ask("stepIn", threadId=thread)

    def end(self):
        lines = ["import os as _VSCODE_os", f"_VSCODE_fileList = {json.dumps(self.paths)}"]
        lines += ["for file in _VSCODE_fileList:", "    try:", "        _VSCODE_os.remove(file)", "    except:"]
        assert self.hidden("\n".join([*lines, "        pass", "del _VSCODE_fileList", "del _VSCODE_os"])).status == "ok"
        self.ask("disconnect", restart=False)


def _by_name(body):
    return {one["name"]: one["value"] for one in body["variables"]}
