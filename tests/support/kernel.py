"""A real ipykernel, driven as a front end would drive it."""

import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import zmq
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from .waiting import PATIENCE_S, gate, new_signals

ROOT = Path(__file__).parents[2]
OLD_PYTHON = ROOT / ".venv-old" / "bin" / "python"


@dataclass
class Cell:
    """All that came of one request."""

    id: str
    reply: dict | None = None
    messages: list = field(default_factory=list)
    questions: list = field(default_factory=list)
    idle: bool = False

    def of(self, *types):
        return [message["content"] for message in self.messages if message["msg_type"] in types]

    def stream(self, name):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    stdout = property(lambda self: self.stream("stdout"))
    stderr = property(lambda self: self.stream("stderr"))
    status = property(lambda self: self.reply["status"])
    count = property(lambda self: self.reply["execution_count"])
    error = property(lambda self: self.reply.get("evalue"))

    @property
    def result(self):
        return next((content["data"]["text/plain"] for content in self.of("execute_result")), None)


class Kernel:
    def __init__(self, cwd, env, python=sys.executable, transport="ipc"):
        self._sockets = tempfile.mkdtemp(prefix="k")
        self.manager = KernelManager(
            transport=transport, ip=f"{self._sockets}/k" if transport == "ipc" else "127.0.0.1"
        )
        self.manager._kernel_spec = KernelSpec(
            argv=[str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        )
        self.manager.start_kernel(cwd=str(cwd), env=env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(90)
        self.cells = {}
        self.debug_events = []

    def start(self, code, **options):
        return self._track(self.client.execute(code, **options))

    def start_as(self, cell_id, code, **options):
        """As an editor does, with its id of the cell."""
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": True, **options}
        return self.send("execute_request", content, metadata={"cellId": cell_id})

    def send(self, msg_type, content, buffers=(), subshell=None, metadata=None):
        message = self.client.session.msg(msg_type, content, metadata=metadata)
        if subshell:
            message["header"]["subshell_id"] = subshell
        self.client.session.send(self.client.shell_channel.socket, message, buffers=list(buffers))
        return self._track(message["header"]["msg_id"])

    def request(self, msg_type, **content):
        return self.finish(self.send(msg_type, content)).reply

    def control(self, msg_type, **content):
        self.client.control_channel.send(self.client.session.msg(msg_type, content))
        return self.client.get_control_msg(timeout=PATIENCE_S)["content"]

    def finish(self, cell, timeout=PATIENCE_S):
        self.wait(lambda: cell.idle and cell.reply, timeout)
        return cell

    def execute(self, code, **options):
        return self.finish(self.start(code, **options))

    def run_all(self, *codes, **options):
        """All of them are queued before the first one starts."""
        go = new_signals() / "go"
        holding = self.start(f"exec({'print(1, flush=True)' + chr(10) + gate(go)!r}, {{}})")
        cells = [self.start(code, **options) for code in codes]
        self.wait(lambda: holding.stdout)
        go.touch()
        return [self.finish(cell) for cell in cells]

    def run(self, code, **options):
        cell = self.execute(code, **options)
        assert cell.status == "ok", "\n".join([*cell.reply.get("traceback", []), cell.stderr])
        return cell

    def fail(self, code, **options):
        cell = self.execute(code, **options)
        assert cell.status == "error", cell.stdout
        return cell

    def value(self, expression):
        return eval(self.run(f"print(ascii(({expression})))").stdout)

    def wait(self, condition, timeout=PATIENCE_S):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline:
                last = list(self.cells.values())[-1]
                raise TimeoutError(
                    f"the last request so far: {[(m['msg_type'], m['content']) for m in last.messages[-5:]]}"
                )
            self.poll()

    def poll(self):
        channels = {
            c.socket: c for c in (self.client.iopub_channel, self.client.shell_channel, self.client.stdin_channel)
        }
        for socket in zmq.select(list(channels), [], [], 0.05)[0]:
            self._file(channels[socket].get_msg())

    def interrupt(self):
        self.manager.interrupt_kernel()

    @property
    def process(self):
        return psutil.Process(self.manager.provisioner.pid)

    def kill_tree(self):
        """As VS Code does when its window reloads."""
        family = [self.process, *self.process.children(recursive=True)]
        for process in family:
            process.kill()
        psutil.wait_procs(family, timeout=30)

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
        shutil.rmtree(self._sockets, ignore_errors=True)

    def _track(self, msg_id):
        self.cells[msg_id] = Cell(msg_id)
        return self.cells[msg_id]

    def _file(self, message):
        if message["msg_type"] == "debug_event":
            self.debug_events.append(message["content"])
            return
        if not (cell := self.cells.get(message["parent_header"].get("msg_id"))):
            return
        if message["msg_type"] == "status":
            cell.idle = message["content"]["execution_state"] == "idle"
        elif message["msg_type"] == "input_request":
            cell.questions.append(message["content"])
        elif message["msg_type"].endswith("_reply"):
            assert cell.reply is None, "two replies to one request"
            cell.reply = message["content"]
        else:
            cell.messages.append(message)
