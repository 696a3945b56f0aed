"""What cells set in IPython and in libraries, and their widgets, on the next box."""

import pytest

from tests.conftest import new_laptop

FIRST_CELL = """
from __future__ import annotations
%load_ext greeter
%config InlineBackend.figure_format = 'svg'
%alias shout echo HEY
%xmode minimal
%precision 2
import greeter, decimal, logging, sys, warnings
import ipywidgets, matplotlib.pyplot as plt, numpy as np
from IPython.core.magic import register_line_magic

shell = get_ipython()
shell.ast_node_interactivity = 'all'
html = shell.display_formatter.formatters['text/html']
class Badge: pass
html.for_type(Badge, lambda badge: '<b>badge</b>')

@register_line_magic
def twice(line):
    return line * 2

plt.rcParams['figure.figsize'] = 2, 1
np.set_printoptions(precision=1)
decimal.getcontext().prec = 3
warnings.filterwarnings('ignore', 'tiresome')
log = logging.getLogger('experiment')
log.setLevel('INFO')
log.addHandler(console := logging.StreamHandler(sys.stdout))
log.addHandler(logging.FileHandler('run.log'))
console.setFormatter(logging.Formatter('{levelname}: {message}', style='{'))
log.info('before')
logging.getLogger('__main__').addHandler(logging.StreamHandler(sys.stdout))

slider, moves = ipywidgets.IntSlider(3), []
slider.observe(lambda change: moves.append(change.new), 'value')
panel = ipywidgets.VBox([slider])
closed = ipywidgets.Button()
closed.close()
"""
GREETER = """
import builtins
is_in_a_notebook = hasattr(builtins, 'get_ipython')

def load_ipython_extension(shell):
    shell.register_magic_function(lambda line: 'hi', magic_name='greet')
"""


@pytest.fixture(scope="module")
def woken(tmp_path_factory):
    """Set on the laptop, carried by `attach`, and then by a sleep."""
    with new_laptop(tmp_path_factory.mktemp("habits")) as laptop:
        (laptop.folder / "greeter.py").write_text(GREETER)
        kernel = laptop.kernel()
        kernel.run(FIRST_CELL)
        assert "Not on the box" not in kernel.run("%gpu attach local").stderr
        kernel.run("slider.value = 4\n%gpu sleep")
        yield laptop, kernel, kernel.run("panel")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%greet", ["'hi'"]),
        ("greeter.is_in_a_notebook", ["True"]),
        ("%twice ab", ["'abab'"]),
        ("1 / 3\n2", ["0.33", "2"]),
        ("np.ones(1) / 3", ["array([0.3])"]),
        ("decimal.Decimal(1) / 3", ["Decimal('0.333')"]),
        ("def f(x: Undefined): pass\nf.__annotations__", ["{'x': 'Undefined'}"]),
        ("shell is get_ipython(), html is shell.display_formatter.formatters['text/html']", ["(True, True)"]),
        ("shell.InteractiveTB.mode", ["'Minimal'"]),
    ],
)
def test_ipython_and_numpy_are_set_as_before(woken, code, expected):
    assert [result["data"]["text/plain"] for result in woken[1].run(code).of("execute_result")] == expected


def test_output_looks_as_before(woken):
    laptop, kernel, _ = woken
    traceback = kernel.execute("%xmode context\ntwice(None)").reply["traceback"]
    kernel.run("%xmode minimal")
    assert "In[1]" in "".join(traceback)
    assert kernel.run("Badge()").of("execute_result")[0]["data"]["text/html"] == "<b>badge</b>"
    assert kernel.run("%shout you").stdout.strip() == "HEY you"
    (figure,) = kernel.run("plt.plot([1]);").of("display_data")
    assert figure["data"].keys() == {"text/plain", "image/svg+xml"} and "200x100" in figure["data"]["text/plain"]
    warned = kernel.run("warnings.warn('tiresome')\nwarnings.warn('news')").stderr
    assert ("tiresome" in warned, "news" in warned) == (False, True)
    assert kernel.run("log.info('after')").stdout == "INFO: after\n"
    assert kernel.run("logging.getLogger('__main__').warning('plain')").stdout == "plain\n"
    assert (laptop.folder / "run.log").read_text() == "before\nafter\n"


def test_a_widget_on_the_page_keeps_its_value_and_answers(woken):
    _, kernel, first = woken
    opened = [one["comm_id"] for cell in kernel.cells.values() for one in cell.of("comm_open")]
    assert len(opened) == len(set(opened)), "a second model of one id would orphan the views"
    updated = {one["comm_id"]: one["data"]["state"] for one in first.of("comm_msg")}
    shown = first.of("execute_result")[0]["data"]["application/vnd.jupyter.widget-view+json"]["model_id"]
    slider = updated[shown]["children"][0].removeprefix("IPY_MODEL_")
    assert {shown, slider} <= {one["comm_id"] for one in next(iter(kernel.cells.values())).of("comm_open")}
    assert updated[slider]["value"] == 4 and list(updated).index(slider) < list(updated).index(shown)
    kernel.send("comm_msg", {"comm_id": slider, "data": {"method": "update", "state": {"value": 9}}})
    assert kernel.value("slider.value, moves, closed.comm") == (9, [4, 9], None)


@pytest.mark.slow
def test_what_cannot_come_along_is_named_and_costs_no_variable(laptop):
    (laptop.folder / "greeter.py").write_text(GREETER)
    kernel = laptop.attached()
    kernel.run(
        "%load_ext greeter\nimport threading\nkept = 1\n"
        "get_ipython().register_magic_function(lambda line, lock=threading.Lock(): 0, magic_name='locked')\n%gpu sleep"
    )
    (laptop.folder / "greeter.py").unlink()
    cell = kernel.run("kept")
    assert cell.result == "1" and "`%load_ext`" in cell.stderr and "magics and display formatters" in cell.stderr
