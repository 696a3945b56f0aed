"""Run commands against a deadline, and write down each result that they tell of."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_NEWS, _MARK = "GPU_CHECK_NEWS", "GPU_CHECK_STEP"
_GOOD = ("passed", "measured")


def tell(outcome, **more):
    """From a step's own process."""
    with open(os.environ[_NEWS], "a") as news:
        news.write(json.dumps({"outcome": outcome, **more}) + "\n")


class Step(NamedTuple):
    name: str
    command: list


class Results:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._summary, self._log = folder / "results.txt", folder / "log.txt"
        for path in (self._summary, self._log):
            path.write_text("")
        self._began, self._lock, self.counts = time.monotonic(), threading.Lock(), Counter()

    @property
    def seconds(self):
        return time.monotonic() - self._began

    @property
    def are_good(self):
        return self.counts.keys() <= set(_GOOD)

    def say(self, text, detail=""):
        with self._lock:
            print(line := f"{self.seconds:4.0f} s  {text}", flush=True)
            for path, addition in ((self._summary, f"{line}\n"), (self._log, f"{line}\n{detail}\n" * bool(detail))):
                with open(path, "a") as file:
                    file.write(addition)

    def add(self, outcome, name, note="", detail=""):
        with self._lock:
            self.counts[outcome] += 1
        self.say(f"{outcome:9} {name}{f'  ({note})' * bool(note)}", detail)


def run(step, results, until_s, folder, cwd):
    """Ends it, and all that it started, when `results.seconds` reaches `until_s`. `folder` is for it alone."""
    if (left_s := until_s - results.seconds) <= 0:
        return results.add("NOT RUN", step.name, "no time was left")
    folder.mkdir()
    (news := folder / "news").touch()
    environ = {**os.environ, _NEWS: str(news), _MARK: str(folder), "TMPDIR": str(folder)}
    environ["GPU_CHECK_SECONDS"] = str(left_s)
    waiting, has_told = [], False
    with open(folder / "output", "w") as output, open(news) as told:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(step.command, cwd=cwd, env=environ, start_new_session=True, **pipes)
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                is_over = process.returncode is not None or results.seconds >= until_s
                while (start := told.tell(), line := told.readline())[1].endswith("\n"):
                    if (one := json.loads(line))["outcome"] == "expected":
                        waiting += one["names"]
                    else:
                        results.add(**one)
                        waiting, has_told = [name for name in waiting if name != one["name"]], True
                told.seek(start)
                if is_over:
                    break
        finally:
            status = process.returncode
            end_all_of(folder)
            process.wait()
    why = "out of time" if status is None else f"exit status {status}"
    for name in waiting:
        results.add("NOT RUN", name, why)
    if status != 0 or not has_told:
        results.add(
            "CUT SHORT" if status is None else "FAILED", step.name, why, (folder / "output").read_text()[-20000:]
        )
    return None


def end_all_of(folder):
    """A test's hub and box leave its process group, but they work in its folder."""
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_marked = f"\0{_MARK}={folder}".encode() in b"\0" + (entry / "environ").read_bytes()
            if is_marked or (entry / "cwd").readlink().is_relative_to(folder):
                os.kill(int(entry.name), signal.SIGKILL)
