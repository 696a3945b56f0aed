import errno
import inspect
import json
import linecache
from dataclasses import replace

import numpy as np
import pytest

from jupyter_gpuext.checkpoint.storage import store as store_module
from jupyter_gpuext.checkpoint.storage.errors import Abandoned, StoreFailed
from jupyter_gpuext.checkpoint.storage.manifest import CHUNK_BYTES, Manifest
from jupyter_gpuext.model.errors import Damaged

from .round_trip import cell, checkpoint, revive

SURVIVES = {
    "shared references": ("a = [1]; b = {'a': a}; c = [b]; d = a", "c[0]['a'] is a is d"),
    "paths in the folder": (
        "from pathlib import Path\nroot, out = '/laptop/project', '/laptop/project/out/'\npaths = [Path(root, 'a')]",
        "(root, out, paths) == ('/box/project', '/box/project/out/', [Path('/box/project/a')])",
    ),
    "paths outside it": (
        "from pathlib import Path\npaths = [Path('/laptop/project2'), Path('a')]\ntext = '/laptop/project2'",
        "(paths, text) == ([Path('/laptop/project2'), Path('a')], '/laptop/project2')",
    ),
    "weak containers": (
        "import weakref\nclass A: pass\na = A(); proxy = weakref.proxy(a); dead = weakref.ref(A())\n"
        "keys, values = weakref.WeakKeyDictionary({a: 1}), weakref.WeakValueDictionary({1: a})",
        "keys[a] == 1 and values[1] is a and dead() is None and vars(proxy) is vars(a)",
    ),
    "large bytes": (
        "a = b'ab' * 400_000; b = a; c = [a]; d = bytearray(a); e = {1: d}",
        "type(a) is bytes and a == d == b'ab' * 400_000 and a is b is c[0] and e[1] is d",
    ),
    "a cycle": ("a = []; a.append(a)", "a[0] is a"),
    "live globals": ("n = 1\ndef f(): return n", "(globals().update(n=2), f())[1] == 2"),
    "a class": (
        "class A:\n    def f(self): return n\nclass B(A):\n    def f(self): return super().f() + 1\nb = B(); n = 1",
        "isinstance(b, A) and b.f() == 2",
    ),
    "a shared closure": (
        "def make():\n    n = 0\n    def up():\n        nonlocal n; n += 1\n"
        "    return up, lambda: n\nup, read = make(); up()",
        "(up(), read())[1] == 2",
    ),
    "a recursive closure": (
        "def make():\n    def f(n): return n and n + f(n - 1)\n    return f\nf = make()",
        "f(3) == 6",
    ),
    "defaults": (
        "def f(a: int = 1, *, b=2): 'doc'; return a + b\nf.tag = 3",
        "(f(), f.tag, f.__doc__, f.__annotations__) == (3, 3, 'doc', {'a': int})",
    ),
    "a dataclass": (
        "import dataclasses\n@dataclasses.dataclass\nclass P:\n    x: int = 1\np = P(2)",
        "p == P(2) and dataclasses.asdict(P()) == {'x': 1}",
    ),
    "an enum": ("import enum\nclass E(enum.Enum):\n    A = 1\ne = E.A", "e is E.A"),
    "a named tuple": (
        "import collections\nP = collections.namedtuple('P', 'x')\np = P(1)",
        "isinstance(p, P) and p.x == 1",
    ),
    "a cached function": ("import functools\n@functools.cache\ndef f(x): return x + n\nn = 1", "f(1) == 2"),
    "a submodule": ("import xml.dom.minidom", "xml.dom.minidom.parseString('<a/>') is not None"),
    "a writable array": ("import numpy as np\na = np.arange(500_000.0)", "a.flags.writeable and a[-1] == 499_999"),
    "a Fortran array": (
        "import numpy as np\na = np.asfortranarray(np.arange(90_000).reshape(300, 300))",
        "a[1, 0] == 300",
    ),
    "a generator of numbers": (
        "import numpy as np\nr = np.random.default_rng(0); r.random()",
        "r.random() == np.random.default_rng(0).random(2)[1]",
    ),
}


@pytest.mark.parametrize(("code", "check"), SURVIVES.values(), ids=SURVIVES)
def test_survives(store, code, check):
    manifest = checkpoint(cell(code), store)
    namespace, failed = revive(manifest, store)
    assert (manifest.skipped, failed) == ({}, {})
    assert eval(check, namespace)


def test_a_functions_source_comes_along(store):
    source = "def f():\n    return 1\n"
    namespace = cell(source)
    manifest = checkpoint(namespace, store)
    del linecache.cache[namespace["f"].__code__.co_filename]
    assert inspect.getsource(revive(manifest, store)[0]["f"]) == source


def test_one_that_cannot_be_saved_costs_no_other(store, tmp_path):
    namespace = cell(
        "import threading\nshared = [1]\nbad = [shared, threading.Lock()]\nalso = [shared]\ndef f(): return bad\n"
        f"with open({str(tmp_path / 'a.csv')!r}, 'w') as closed: closed.write('x')\nreading = open(closed.name)\n"
        "everything = globals()"
    )
    manifest = checkpoint(namespace, store)
    namespace["reading"].close()
    revived, failed = revive(manifest, store)
    assert manifest.skipped.keys() == {"bad", "reading", "everything"} and not failed
    assert revived["also"][0] is revived["shared"] and revived["closed"].closed
    assert (tmp_path / "a.csv").read_text() == "x"


def test_one_that_cannot_be_loaded_costs_no_other(store):
    code = (
        "class Lost:\n    def __reduce__(self): return open, ('/no/such/file',)\nshared = [1]\nbad = [shared, Lost()]"
    )
    revived, failed = revive(checkpoint(cell(code), store), store)
    assert revived["shared"] == [1] and list(failed) == ["bad"] and "/no/such/file" in failed["bad"]


def test_bytecode_of_another_python_without_source_is_not_loaded(store):
    manifest = replace(checkpoint(cell("f = eval('lambda: 1')\nx = 1"), store), python="cpython-3.0")
    revived, failed = revive(manifest, store)
    assert list(failed) == ["f"] and revived["x"] == 1


def test_only_changed_chunks_are_stored_again(store):
    namespace = {"array": np.random.default_rng(0).random(1_000_000)}
    namespace["alias"] = [namespace["array"]]
    first = checkpoint(namespace, store)
    assert 8_000_000 < first.new_bytes < 8_100_000
    assert checkpoint(namespace, store).same_content(first)
    namespace["array"][0] = -1
    second = checkpoint(namespace, store)
    assert second.new_bytes == CHUNK_BYTES

    store.commit(first)
    store.commit(second)
    store.keep_only([second.id])
    assert store.ids() == [second.id] and len(store.missing(first.chunks)) == 1
    assert revive(second, store)[0]["array"][0] == -1


def test_a_damaged_chunk_is_noticed_and_then_written_again(store, tmp_path):
    manifest = checkpoint({"x": "value"}, store)
    (chunk,) = (tmp_path / "store/chunks").iterdir()
    chunk.write_bytes(chunk.read_bytes().replace(b"value", b"other"))
    with pytest.raises(Damaged):
        revive(manifest, store)
    assert revive(checkpoint({"x": "value"}, store), store)[0]["x"] == "value"


def test_neither_giving_way_nor_a_full_disk_passes_for_a_bad_variable(store, monkeypatch):
    with pytest.raises(Abandoned):
        checkpoint({"x": 1}, store, should_abandon=lambda: True)

    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store_module, "write_atomically", full)
    with pytest.raises(StoreFailed, match="No space"):
        checkpoint({"x": 1}, store)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"version": 2}, "Upgrade"),
        ({"id": "../../x"}, "damaged"),
        ({"created": 1e300}, "damaged"),
        ({"skipped": []}, "damaged"),
        (
            {
                "parts": [
                    {
                        "names": [],
                        "pickle": {"size": 1, "chunks": ["../x"]},
                        "buffers": [],
                    }
                ]
            },
            "damaged",
        ),
        (
            {
                "parts": [
                    {
                        "names": [],
                        "pickle": {"size": 2**50, "chunks": []},
                        "buffers": [],
                    }
                ]
            },
            "damaged",
        ),
    ],
)
def test_a_manifest_is_checked(store, change, expected):
    fields = json.loads(checkpoint({"x": 1}, store).encode())
    with pytest.raises(Damaged, match=expected):
        Manifest.decode(json.dumps(fields | change).encode())


def test_a_class_that_is_loaded_twice_knows_its_instances(store):
    manifest = checkpoint(cell("class A: pass\na = A()"), store)
    first, second = revive(manifest, store)[0], revive(manifest, store)[0]
    assert isinstance(second["a"], second["A"]) and isinstance(second["a"], first["A"])


def test_a_secret_is_found_in_large_bytes(store):
    manifest = checkpoint({"blob": bytes(100_000) + b"hunter2", "x": 1}, store, secrets=[b"hunter2"])
    assert manifest.skipped == {"blob": "it holds a secret"} and manifest.variables == ["x"]


def test_a_librarys_closures_that_call_each_other(store):
    library = cell("""
        def make():
            def is_even(n): return n == 0 or not is_even(n - 1)
            def describe(n): return "even" if is_even(n) else "odd"
            return describe
    """)
    library["__name__"] = "library"
    revived, failed = revive(checkpoint(cell("describe = make(); del make", make=library["make"]), store), store)
    assert (revived["describe"](3), failed) == ("odd", {})


def test_a_log_handler_goes_on_in_place_of_its_earlier_self_and_keeps_its_file(store, tmp_path):
    code = """
        import logging
        class Keeper(logging.Handler):
            def emit(self, record): kept.append(record.getMessage())
        log, kept = logging.getLogger(name), []
        keeper, to_file = Keeper(), logging.FileHandler(path, "w")
        log.addHandler(keeper)
        log.addHandler(to_file)
        log.warning("before")
    """
    manifest = checkpoint(cell(code, name=tmp_path.name, path=str(tmp_path / "run.log")), store, tmp_path)
    revived, failed = revive(manifest, store, folder=tmp_path)
    revived["log"].warning("after")
    assert (manifest.skipped, failed, revived["log"].handlers) == ({}, {}, [revived["keeper"], revived["to_file"]])
    assert (revived["kept"], (tmp_path / "run.log").read_text()) == (["before", "after"], "before\nafter\n")


@pytest.mark.parametrize(
    "code",
    [
        "warnings.filterwarnings('ignore', secret)",
        "handler.setFormatter(logging.Formatter(secret + '%(message)s'))",
        "handler.formatter = object()",
    ],
)
def test_a_setting_that_cannot_be_kept_costs_no_checkpoint(store, tmp_path, code):
    prelude = "import logging, sys, warnings\nlog = logging.getLogger(name)\nx = 1\n"
    prelude += "log.addHandler(handler := logging.StreamHandler(sys.stdout))\n"
    namespace = cell(f"{prelude}{code}\ndel handler, secret", name=tmp_path.name, secret="hunter2hunter2")
    manifest = checkpoint(namespace, store, whole=True, secrets=[b"hunter2hunter2"])
    namespace["log"].handlers.clear()
    assert not any(b"hunter2" in store.get(digest) for digest in manifest.chunks)
    assert revive(manifest, store)[0]["x"] == 1


def test_a_manifest_keeps_text_that_is_not_unicode():
    odd = "caf\udce9"
    manifest = Manifest("3.11", [], {odd: odd}, environ={odd: odd, "UNSET": None, "EMPTY": ""})
    assert Manifest.decode(manifest.encode()) == manifest
