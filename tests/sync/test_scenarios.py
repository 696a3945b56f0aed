import random
import subprocess
import sys

import pytest

from tests.support.kernel import ROOT
from tests.support.pair import Pair, contents, write

from .scenario import run_scenario

#: Ends as a SIGKILL would, just before its nth change to a file or to the agreed state.
KILLED_FLUSH = """
import itertools, os, pathlib, sys
from jupyter_gpuext.sync import agreed
from jupyter_gpuext.sync.disk import placing
from tests.support.pair import Pair

def fatal(function):
    return lambda *given, **named: os._exit(9) if next(calls) == int(sys.argv[2]) else function(*given, **named)

pair, calls = Pair(pathlib.Path(sys.argv[1])), itertools.count()
for name in ("replace", "link", "unlink", "mkdir", "rmdir", "write", "symlink"):
    setattr(os, name, fatal(getattr(os, name)))
placing.rename_unless_taken, agreed.Agreed._save = fatal(placing.rename_unless_taken), fatal(agreed.Agreed._save)
pair.flush()
os._exit(0)
"""


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 30))])
def test_both_sides_converge_and_nothing_is_lost(tmp_path, seed):
    run_scenario(tmp_path, seed, 80)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_kill_at_any_instant(tmp_path):
    large = random.Random(0).randbytes(600_000)

    def prepare(root):
        pair = Pair(root)
        for name in ("pushed", "pulled", "both", "deleted", "old/name", "kind/inner"):
            write(pair.laptop / name, f"old {name}")
        pair.flush()
        pair.close()
        for path, text in (
            (pair.laptop / "pushed", "mine"),
            (pair.laptop / "both", "my"),
            (pair.box / "both", "their"),
        ):
            write(path, text)
        write(pair.box / "pulled", large)
        (pair.box / "old").rename(pair.box / "new")
        for name in ("deleted", "kind/inner"):
            (pair.box / name).unlink()
        (pair.box / "kind").rmdir()
        write(pair.box / "kind", "a file now")

    wanted = {"pushed": b"mine", "pulled": large, "both": b"my", "both.conflict-BOX": b"their", "kind": b"a file now"}
    wanted |= {"new": None, "new/name": b"old old/name"}
    for instant in range(200):
        prepare(root := tmp_path / str(instant))
        status = subprocess.run([sys.executable, "-c", KILLED_FLUSH, root, str(instant)], cwd=ROOT).returncode
        pair = Pair(root)
        pair.flush()
        pair.close()
        assert contents(pair.laptop) == contents(pair.box) == wanted, instant
        assert {b"old pulled", b"old deleted", b"old kind/inner"} <= set(pair.trashed()), instant
        if status != 9:
            break
    assert status == 0 and instant > 30
