import atexit
import functools
import os
import shutil
import tempfile
import time
from pathlib import Path

PATIENCE_S = float(os.environ.get("GPUEXT_TEST_PATIENCE", 100))


def until(condition, timeout=PATIENCE_S, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        if now > deadline:
            raise TimeoutError(f"still waiting for {what or condition.__code__}")
        # A condition that asks a hub or runs a command is tried less often, which leaves the CPU to the other tests.
        time.sleep(min(max(0.02, 8 * (now - began)), 0.3))


@functools.cache
def signals_folder():
    """The one folder that a box shares with the tests, at the same path. It is for `gate` and `mark`, not for data."""
    folder = Path(tempfile.mkdtemp(prefix="gpuext-signals-", dir="/tmp"))  # so a box does not take it for its own
    folder.chmod(0o755)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def new_signals():
    """An empty folder in it, which any user of any box can write to."""
    folder = Path(tempfile.mkdtemp(dir=signals_folder()))
    folder.chmod(0o777)
    return folder


def gate(path):
    """Code that waits until the test creates `path`, in a folder of signals. It has no loop that could be saved."""
    return f"import os, time\nexec({f'while not os.path.exists({str(path)!r}): time.sleep(0.01)'!r})\n"


def mark(path):
    """Code that tells the test that it was reached, and counts how often."""
    return f"with open({str(path)!r}, 'a') as _mark: _mark.write('x')\ndel _mark\n"
