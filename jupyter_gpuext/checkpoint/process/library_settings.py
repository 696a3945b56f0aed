"""Options that a notebook's first cell sets in libraries and in IPython, which no variable holds.

Each is pickled by itself, so that one which another machine or release cannot take costs no other.
"""

from __future__ import annotations
import __future__

import contextlib
import functools
import importlib
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from IPython.core.getipython import get_ipython

from ..modules.cell_code import holds_cell_code
from ..modules.changes import module_changes
from . import called_settings
from .cell_context import cells
from .setting import Setting

_FUTURE_FLAGS = __future__.annotations.compiler_flag
#: They are loaded by other means, or belong to one side.
_OWN_EXTENSIONS = ("autoreload", "storemagic", "jupyter_gpuext", "jupyter_gpuext.notebook.kernel_start")
#: They follow the backend, which each machine chooses.
_OF_THE_BACKEND = ("backend", "backend_fallback", "interactive")
_KERNEL_ALIASES = (("clear", "clear"), ("more", "more"), ("less", "less"), ("man", "man"))
_NUMPY_PRINT = (
    *("precision", "threshold", "edgeitems", "linewidth", "suppress", "nanstr", "infstr", "sign", "floatmode"),
    "legacy",
)
_INLINE = "matplotlib_inline.backend_inline"


def capture(secrets: Sequence[bytes]) -> tuple[dict[str, bytes], dict[str, tuple[Any, ...]]]:
    """The pickles for `restore`, and for the other settings the calls that set them, which travel as variables do."""
    pickles = {}
    calls = {}
    for name, value in cells.look(_read_all).items():
        if pickled := _pickled(name, value, secrets):
            pickles[name] = pickled
        else:
            calls[name] = change, name, value
    return pickles, calls


def restore(state: Mapping[str, bytes]) -> list[str]:
    """Returns those that could not be set, but for a library's that is not installed here."""
    failed = []
    for name in (name for name in _SETTINGS if name in state):
        try:
            if _installed(_SETTINGS[name].module):
                change(name, pickle.loads(state[name]))
        except Exception:
            failed.append(name)
    return failed


def change(name: str, value: object) -> None:
    setting = _SETTINGS[name]
    action = functools.partial(setting.change, importlib.import_module(setting.module), value)
    if setting.is_contextual:
        cells.change(action)
    else:
        action()


def _read_all() -> dict[str, object]:
    values = {}
    for name, setting in _SETTINGS.items():
        with contextlib.suppress(Exception):  # half imported, or of a release that keeps it elsewhere
            module = sys.modules.get(setting.module)
            is_wanted = not setting.set_by or not module_changes.mentioned.isdisjoint(setting.set_by)
            if module and is_wanted and (value := setting.read(module)):
                values[name] = value
    return values


def _pickled(name: str, value: object, secrets: Sequence[bytes]) -> bytes | None:
    if not _SETTINGS[name].holds_code:
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(value)
            return None if any(secret in pickled for secret in secrets) else pickled
    return None


def _backend(matplotlib: Any) -> str | None:
    """Only one that a cell chose, and that needs no screen."""
    name = dict.get(matplotlib.rcParams, "backend")
    return (
        name
        if isinstance(name, str) and re.fullmatch(r"agg|cairo|p(df|gf|s)|svg|widget|.*ipympl.*", name.lower())
        else None
    )


def _set_backend(matplotlib: Any, name: str) -> None:
    if re.search("widget|ipympl", name):
        _shell().enable_matplotlib("ipympl")
    else:
        importlib.import_module("matplotlib.pyplot").switch_backend(name)


def _installed(module: str) -> object:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def _shell() -> Any:
    return get_ipython()


def _of_shell(read: Callable[[Any], Any], change: Callable[[Any, Any], object]) -> Setting:
    return Setting(
        "IPython", lambda _: _shell() and read(_shell()), lambda _, value: _shell() and change(_shell(), value)
    )


def _extensions(shell: Any) -> list[str]:
    """Not those of the machine's own IPython config."""
    configured = getattr(shell.parent, "extensions", [])
    return sorted(name for name in shell.extension_manager.loaded if name not in (*_OWN_EXTENSIONS, *configured))


def _load_extensions(shell: Any, names: list[str]) -> None:
    failure = None
    for name in names:
        try:
            shell.extension_manager.load_extension(name)
        except Exception as error:
            failure = error
    if failure:
        raise failure


def _aliases(shell: Any) -> list[tuple[str, str]]:
    manager = shell.alias_manager
    return sorted(set(manager.aliases) - {*map(tuple, manager.default_aliases), *_KERNEL_ALIASES})


def _event_callbacks(shell: Any) -> list[tuple[str, Any]]:
    events = shell.events.callbacks.items()
    return [
        (name, one) for name, callbacks in events for one in callbacks if holds_cell_code(one, shell.user_global_ns)
    ]


def _set_event_callbacks(shell: Any, callbacks: list[tuple[str, Any]]) -> None:
    for earlier in _event_callbacks(shell):
        shell.events.unregister(*earlier)
    for one in callbacks:
        shell.events.register(*one)


def _changed_rc(matplotlib: Any) -> dict[str, Any]:
    """As plain dicts, whose lookups neither warn nor pick a backend."""
    first = dict(dict.items(matplotlib.rcParamsOrig))
    now = dict.items(matplotlib.rcParams)
    return {key: value for key, value in now if key not in _OF_THE_BACKEND and value != first.get(key)}


def _figure_printers(_: object) -> dict[str, Any]:
    figure = sys.modules["matplotlib.figure"].Figure
    formatters = _shell().display_formatter.formatters.items()
    return {mime: one.type_printers[figure] for mime, one in formatters if figure in one.type_printers}


def _set_figure_printers(inline: Any, printers: dict[str, Any]) -> None:
    """The backend chooses the formats anew when it first draws, so that has to happen before."""
    importlib.import_module("matplotlib.pyplot").get_backend()
    if not getattr(inline.configure_inline_support, "current_backend", None):
        inline.configure_inline_support(_shell(), "inline")
    figure = sys.modules["matplotlib.figure"].Figure
    for mime, formatter in _shell().display_formatter.formatters.items():
        formatter.pop(figure, None)
        if mime in printers:
            formatter.for_type(figure, printers[mime])


def _changed_pandas_options(config: Any, *, functions: bool = False) -> dict[str, Any]:
    changed = {}
    for key, option in config._registered_options.items():
        value = config._global_config
        for step in key.split("."):
            value = value[step]
        if value != option.defval and key != "display.encoding" and callable(value) == functions:
            changed[key] = value
    return changed


def _set_pandas_options(config: Any, options: dict[str, Any]) -> None:
    for option in options.items():
        config.set_option(*option)


def _set_decimal(decimal: Any, kept: tuple[int, str]) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = kept


def _filters(_: object) -> list[tuple[str, str, str, str, str, int]]:
    """A category goes by name, so that loading imports no library for it."""
    return [
        (action, _pattern(message), category.__module__, category.__qualname__, _pattern(module), line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    ]


def _pattern(matcher: re.Pattern[str] | str | None) -> str:
    return re.escape(matcher) + r"\Z" if isinstance(matcher, str) else matcher.pattern if matcher else ""


def _set_filters(_: object, filters: list[tuple[Any, ...]]) -> None:
    for action, message, home, name, module, line in reversed(filters):
        if category := getattr(sys.modules.get(home), name, None):
            warnings.filterwarnings(action, message, category, module, line)


#: In the order in which they are set.
_SETTINGS = {
    "`%load_ext`": _of_shell(_extensions, _load_extensions),
    "`%alias`": _of_shell(_aliases, lambda shell, pairs: [shell.alias_manager.define_alias(*one) for one in pairs]),
    "`%xmode`": _of_shell(
        lambda shell: shell.InteractiveTB.mode, lambda shell, mode: shell.InteractiveTB.set_mode(mode)
    ),
    "`%precision`": _of_shell(
        lambda shell: shell.display_formatter.formatters["text/plain"].float_precision,
        lambda shell, digits: shell.run_line_magic("precision", digits),
    ),
    "`ast_node_interactivity`": _of_shell(
        lambda shell: shell.ast_node_interactivity,
        lambda shell, which: setattr(shell, "ast_node_interactivity", which),
    ),
    "`from __future__`": _of_shell(
        lambda shell: shell.compile.flags & _FUTURE_FLAGS,
        lambda shell, flags: setattr(shell.compile, "flags", shell.compile.flags | flags),
    ),
    "`%config InlineBackend`": _of_shell(
        lambda shell: dict(shell.config.get("InlineBackend", {})),
        lambda shell, options: shell.config["InlineBackend"].update(options),
    ),
    "the callbacks of IPython's events": _of_shell(_event_callbacks, _set_event_callbacks)._replace(holds_code=True),
    "the formats of figures": Setting(_INLINE, _figure_printers, _set_figure_printers),
    "Matplotlib's backend": Setting("matplotlib", _backend, _set_backend),
    "Matplotlib's `rcParams`": Setting("matplotlib", _changed_rc, lambda module, rc: module.rcParams.update(rc)),
    "NumPy's print options": Setting(
        "numpy",
        lambda numpy: {name: value for name, value in numpy.get_printoptions().items() if name in _NUMPY_PRINT},
        lambda numpy, options: numpy.set_printoptions(**options, formatter=numpy.get_printoptions()["formatter"]),
        is_contextual=True,
    ),
    "`numpy.seterr`": Setting(
        "numpy", lambda numpy: numpy.geterr(), lambda numpy, modes: numpy.seterr(**modes), is_contextual=True
    ),
    "the precision of `decimal`": Setting(
        "decimal",
        lambda decimal: (decimal.getcontext().prec, decimal.getcontext().rounding),
        _set_decimal,
        is_contextual=True,
    ),
    "NumPy's `formatter`": Setting(
        "numpy",
        lambda numpy: numpy.get_printoptions()["formatter"],
        lambda numpy, formatter: numpy.set_printoptions(formatter=formatter),
        is_contextual=True,
        holds_code=True,
    ),
    "pandas' options": Setting("pandas._config.config", _changed_pandas_options, _set_pandas_options),
    "pandas' options that are functions": Setting(
        "pandas._config.config",
        functools.partial(_changed_pandas_options, functions=True),
        _set_pandas_options,
        holds_code=True,
    ),
    "scikit-learn's `set_config`": Setting(
        "sklearn", lambda sklearn: sklearn.get_config(), lambda sklearn, config: sklearn.set_config(**config)
    ),
    "PyTorch's print options": Setting(
        "torch._tensor_str",
        lambda printing: dict(vars(printing.PRINT_OPTS)),
        lambda printing, options: vars(printing.PRINT_OPTS).update(options),
    ),
    **called_settings.SETTINGS,
    "the warning filters": Setting("warnings", _filters, _set_filters),
}
