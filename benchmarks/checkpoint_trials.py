"""One tool's saves, or its restore, in a new process. `benchmarks.checkpoints` reads the JSON it prints."""

import importlib
import json
import os
import pickle
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3
from IPython.core.interactiveshell import InteractiveShell

from jupyter_gpuext.checkpoint.load import load
from jupyter_gpuext.checkpoint.pickling.namespace import user_variables
from jupyter_gpuext.checkpoint.save import save
from jupyter_gpuext.checkpoint.storage.store import Store


class Tool:
    def __init__(self, shell, folder):
        self.shell, self.folder, self.file = shell, folder, folder / "state"

    def run(self, code):
        self.shell.run_cell(code, store_history=True).raise_error()

    def forget(self):
        """Before a save: what the tool would write over, so that this is not timed or missed in the count."""
        self.file.unlink(missing_ok=True)

    def variables(self):
        return user_variables(self.shell)


class Ours(Tool):
    def save(self):
        store = Store(self.folder)
        store.commit(save(self.variables(), self.shell.user_ns, store, self.folder / "project", whole=True))

    def restore(self):
        store = Store(self.folder)
        newest = max(map(store.manifest, store.ids()), key=lambda manifest: manifest.created)
        self.shell.user_ns.update(load(newest, store, self.shell.user_ns, self.folder / "project").variables)


class Dill(Tool):
    def __init__(self, shell, folder):
        super().__init__(shell, folder)
        self.dill = importlib.import_module("dill")

    def save(self):
        module = type(sys)("notebook")  # without the shell's own objects, which only slow it down
        vars(module).update(self.variables())
        self.dill.dump_module(self.file, module)

    def restore(self):
        self.shell.user_ns.update(vars(self.dill.load_module(self.file)))


class Pickle(Tool):
    def save(self):
        data = {name: value for name, value in self.variables().items() if not isinstance(value, type(sys))}
        with open(self.file, "wb") as file:
            pickle.dump(data, file, protocol=5)

    def restore(self):
        self.shell.user_ns.update(pickle.loads(self.file.read_bytes()))


class TorchSave(Tool):
    def save(self):
        data = {name: value for name, value in self.variables().items() if not isinstance(value, type(sys))}
        sys.modules["torch"].save(data, self.file, pickle_protocol=5)

    def restore(self):
        self.shell.user_ns.update(sys.modules["torch"].load(self.file, weights_only=False))


class Kishu(Tool):
    """Its hook after a cell is called by hand, so that it is timed apart from the cell."""

    def __init__(self, shell, folder):
        super().__init__(shell, folder)
        notebook = folder / "notebook.ipynb"
        notebook.write_text('{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}')
        os.environ.update(KISHU_PATH_ROOT=str(folder), ENV_KISHU_TEST_MODE="1")  # no editor to talk to
        jupyter = importlib.import_module("kishu.jupyterint")
        self.kishu = jupyter.KishuForJupyter(jupyter.NotebookId("benchmark", notebook, "kernel"), shell)
        self.last_commit = folder / "last"
        shell.events.register("pre_run_cell", self.kishu.pre_run_cell)

    def run(self, code):
        self.result = self.shell.run_cell(code, store_history=True)
        self.result.raise_error()

    def save(self):
        self.kishu.post_run_cell(self.result)
        self.last_commit.write_text(self.kishu._kishu_graph.head())

    def restore(self):
        self.kishu.checkout(self.last_commit.read_text(), skip_notebook=True)


class Floor(Tool):
    """Only what no checkpoint with named chunks can do without: hash and copy the arrays' bytes, on all cores."""

    def forget(self):
        for file in self.folder.glob("*.bytes"):
            file.unlink()

    def save(self):
        def write(name, value):
            array = sys.modules["numpy"].asarray(value)
            blake3(array.view("u1")).digest()
            (self.folder / f"{name}.{type(value).__name__}.bytes").write_bytes(array.data)

        arrays = {name: value for name, value in self.variables().items() if hasattr(value, "nbytes")}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(write, arrays, arrays.values()))

    def restore(self):
        def read(file):
            array, (name, kind, _) = sys.modules["numpy"].fromfile(file, "f4"), file.name.split(".")
            blake3(array.view("u1")).digest()
            return name, sys.modules["torch"].from_numpy(array) if kind == "Tensor" else array

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.shell.user_ns.update(pool.map(read, self.folder.glob("*.bytes")))


TOOLS = {"ours": Ours, "floor": Floor, "dill": Dill, "pickle": Pickle, "torch.save": TorchSave, "Kishu": Kishu}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def measured(action, folder):
    """Seconds, bytes added to the folder, and how far memory peaked above what was in use before."""
    torch = sys.modules.get("torch")
    cuda = torch.cuda if torch and torch.cuda.is_initialized() else None
    os.sync()  # or this would wait for what an earlier step wrote
    if cuda:
        cuda.synchronize()
        cuda.reset_peak_memory_stats()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    stored, memory, gpu_memory = bytes_under(folder), resident("VmRSS"), cuda.memory_allocated() if cuda else 0
    started, cpu = time.perf_counter(), time.process_time()
    action()
    if cuda:
        cuda.synchronize()
    return {
        "seconds": time.perf_counter() - started,
        "cpu": time.process_time() - cpu,
        "memory": resident("VmHWM") - memory,
        "resident": memory,
        "gpu_memory": cuda.max_memory_allocated() - gpu_memory if cuda else 0,
        "stored": bytes_under(folder) - stored,
    }


def main(name, step, folder, state):
    folder, state, report, found = Path(folder), json.loads(state), sys.stdout, {}
    sys.stdout = sys.stderr
    exec(state["imports"], {})
    tool = TOOLS[name](InteractiveShell.instance(), folder)
    if step == "save":
        empty = resident("VmRSS")
        for what, code in (("first", f"{state['imports']}\n{state['make']}"), ("second", state["change"])):
            tool.run(code)
            tool.forget()
            found[what] = measured(tool.save, folder)
            if what == "first":
                found["state"] = {"memory": found[what]["resident"] - empty}
    else:
        for path in filter(Path.is_file, folder.rglob("*")):  # a VM may have dropped them from its page cache
            with open(path, "rb") as file:
                while file.read(1 << 20):
                    pass
        found["restore"] = measured(tool.restore, folder)
    exec(state["imports"], namespace := dict(tool.shell.user_ns))
    found[f"sum after {step}"] = float(eval(state["sum"], namespace))
    print(json.dumps(found), file=report)


if __name__ == "__main__":
    main(*sys.argv[1:])
