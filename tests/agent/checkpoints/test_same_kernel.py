"""What cells did to modules, their results and their history, on a box that shares nothing with the last."""

import contextlib

import pytest

from tests.conftest import new_laptop
from tests.support.host import Host

CONFIG = """
RATE = 1
OPTIONS = {'depth': 1}
MODELS = {}
calls = 0
_is_set_up = False

class Defaults:
    size = 1
    options = OPTIONS
    def held(self, by_place=OPTIONS, *, by_name=OPTIONS):
        return by_place, by_name, self.options

def count():
    global calls
    calls += 1
    return calls

def set_up():
    global _is_set_up
    was, _is_set_up = _is_set_up, True
    return was

def register(function):
    MODELS[function.__name__] = function
    return function
"""
TRAIN = "from config import OPTIONS\ndef depth(): return OPTIONS['depth']\n"
ON_THE_LAPTOP = """
import colorsys, time
true_time = time.time
time.monotonic_twice = lambda: 'patched before attach'
colorsys.ONE_THIRD = 0.25
"""
ON_THE_BOX = [
    """
import builtins, fractions, functools, json, logging, math, mimetypes, statistics, string, sys, textwrap, threading
import config, train, numpy as np
from config import OPTIONS
from matplotlib import rcParams
from os import environ

plain_fill = textwrap.TextWrapper.fill
@functools.wraps(plain_fill)
def loud_fill(self, text):
    return plain_fill(self, text).upper()
textwrap.TextWrapper.fill = loud_fill

plain_gcd = math.gcd
math.gcd = lambda *numbers: -plain_gcd(*numbers)
for kind in [fractions.Fraction]:
    setattr(kind, 'dou' + 'bled', property(lambda self: 2 * self))
builtins.answer = 42
del string.octdigits
mimetypes.suffix_map['.ours'] = '.tar.gz'
if False:
    json.never = 1

def patch_later():
    import calendar
    calendar.EPOCH = 2000

config.RATE = 5
config.Defaults.size = 6
OPTIONS['depth'] = 2
config.count(), config.count(), config.set_up()
@config.register
def tiny(): return 'tiny'

np.set_printoptions(formatter={'float': lambda x: f'<{x}>'})
sys.setrecursionlimit(4321)
class Shouting(logging.Formatter):
    def format(self, record): return record.getMessage().upper()
logging.getLogger('__main__').addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger('__main__').handlers[0].setFormatter(Shouting())
""",
    "%%time\nstatistics.timed = 'under a magic'",
]


@pytest.fixture(scope="module")
def woken(tmp_path_factory, namespaces):
    root = tmp_path_factory.mktemp("same")
    with contextlib.closing(Host(root / "host")) as host, new_laptop(root) as laptop:
        (laptop.folder / "config.py").write_text(CONFIG)
        (laptop.folder / "train.py").write_text(TRAIN)
        kernel = laptop.kernel()
        kernel.run(ON_THE_LAPTOP)
        cells = [kernel.run(code) for code in (f"%gpu attach {host.target}", *ON_THE_BOX)]
        for code in ("pass", "patch_later()"):  # twice, so that what was brought back is saved again
            cells += [kernel.run(code), kernel.run("%gpu sleep")]
            host.wipe()
        cells.append(kernel.run("pass"))
        assert [cell.stderr for cell in cells if "ot saved" in cell.stderr or "Could not" in cell.stderr] == []
        yield kernel


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("time.monotonic_twice(), colorsys.ONE_THIRD", ("patched before attach", 0.25)),
        ("textwrap.fill('a b'), plain_fill(textwrap.TextWrapper(), 'a b')", ("A B", "a b")),
        ("math.gcd(4, 6), plain_gcd(4, 6)", (-2, 2)),
        ("int(fractions.Fraction(3).doubled), answer", (6, 42)),
        ("hasattr(string, 'octdigits'), hasattr(json, 'never')", (False, False)),
        ("mimetypes.suffix_map['.ours'], statistics.timed", (".tar.gz", "under a magic")),
        ("__import__('calendar').EPOCH", 2000),
        ("config.RATE, config.Defaults().size, config.count(), config.MODELS['tiny']()", (5, 6, 3, "tiny")),
        ("config.set_up()", False),
        ("[one is OPTIONS for one in config.Defaults().held()]", [True, True, True]),
        ("train.depth(), OPTIONS.update(depth=3), train.depth(), config.OPTIONS is OPTIONS", (2, None, 3, True)),
        ("rcParams is sys.modules['matplotlib'].rcParams, environ is sys.modules['os'].environ", (True, True)),
        ("repr(np.ones(1)), sys.getrecursionlimit()", ("array([<1.0>])", 4321)),
    ],
)
def test_a_change_to_a_module_holds(woken, expression, expected):
    assert woken.value(expression) == expected


def test_a_log_handler_keeps_its_own_formatter(woken):
    assert woken.run("logging.getLogger('__main__').warning('once')").stdout == "ONCE\n"


def test_a_patch_does_not_call_itself_after_a_restore_in_the_same_kernel(laptop):
    kernel = laptop.attached()
    kernel.run("import math\nplain = math.gcd\nmath.gcd = lambda *numbers: -plain(*numbers)\n%gpu checkpoint")
    saved = max(laptop.client.checkpoints(laptop.session().id), key=lambda one: one.created).id
    kernel.run(f"math.gcd = None\nmath.gcd = lambda *numbers: plain(*numbers) + 1\n%gpu restore {saved}")
    assert kernel.value("math.gcd(4, 6)") == -2


def test_a_change_that_cannot_be_saved_is_named_first_and_an_edited_module_starts_anew(laptop, host):
    (laptop.folder / "config.py").write_text(CONFIG)
    kernel = laptop.attached(host.target)
    cell = kernel.run("import config, json, threading\njson.guard = threading.Lock()\nconfig.RATE = 5\n%gpu checkpoint")
    assert "json.guard" in cell.stderr + kernel.run("pass").stderr
    assert "json.guard" in laptop.cli("status").stdout
    kernel.run("%gpu sleep")
    host.wipe()
    (laptop.folder / "config.py").write_text(CONFIG.replace("RATE = 1", "RATE = 7"))
    cell = kernel.run("config.RATE, hasattr(json, 'guard')")
    assert cell.result == "(7, False)" and "`config` has been edited" in cell.stderr


def test_results_and_history_go_on_after_a_lost_box(laptop, host):
    kernel = laptop.kernel()
    kernel.run("'typed on the laptop'")
    kernel.run(f"%gpu attach {host.target}")
    for code in ("held = [1]\nheld", "bytes(5_000_000)", "(x for x in held)", "{'a': 1}", "Out[6]['b'] = 2", "6 * 7"):
        kernel.run(code)
    laptop.cli("drill")
    host.wipe()
    laptop.reaches("asleep")
    assert kernel.value("_, __, _6 is __, Out[3] is held, 1 in Out") == (
        42,
        {"a": 1, "b": 2},
        True,
        True,
        False,
    )
    assert "larger than 4" in kernel.value("repr(Out[4])") and "generator" in kernel.value("repr(Out[5])")
    assert kernel.value("In[8], _i6, In[1]") == ("6 * 7", "{'a': 1}", "")
    assert kernel.run("%history -n 7-8").stdout == "   7: Out[6]['b'] = 2\n   8: 6 * 7\n"
    kernel.run("1")
    assert kernel.value("_, __, ___") == (1, 42, {"a": 1, "b": 2})
    kernel.run("_ = 'mine'\n%gpu sleep")
    kernel.run("2")
    assert kernel.value("_") == "mine"


def test_an_excluded_variable_comes_along_neither_as_a_result_nor_in_its_module(laptop):
    (laptop.folder / "config.py").write_text(CONFIG)
    (laptop.folder / "gpuext.toml").write_text('checkpoint_exclude = "OPTIONS"')
    kernel = laptop.attached()
    kernel.run("import config\nfrom config import OPTIONS\nOPTIONS['private'] = 1\nOPTIONS")
    kernel.run("%gpu sleep")
    assert kernel.value("config.OPTIONS, 'left out' in repr(_)") == ({"depth": 1}, True)
