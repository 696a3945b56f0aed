"""The options that are kept only if the user's code calls their setter."""

from __future__ import annotations

import os
from typing import Any

from .setting import Setting


def _pair(module: str, reader: str, writer: str) -> Setting:
    return Setting(
        module,
        lambda library: [getattr(library, reader)()],
        lambda library, kept: getattr(library, reader)() == kept[0] or getattr(library, writer)(kept[0]),
        set_by=(writer,),
    )


def _switch(module: str, reader: str, on: str, off: str, *aliases: str) -> Setting:
    return Setting(
        module,
        lambda library: on if getattr(library, reader)() else off,
        lambda library, name: getattr(library, name)(),
        set_by=(on, off, *aliases),
    )


def _added_colormaps(matplotlib: Any) -> dict[str, Any]:
    registry = matplotlib.colormaps
    return {name: one for name, one in registry._cmaps.items() if name not in registry._builtin_cmaps}


def _add_colormaps(matplotlib: Any, colormaps: dict[str, Any]) -> None:
    for name, colormap in colormaps.items():
        if name not in matplotlib.colormaps:
            matplotlib.colormaps.register(colormap, name=name)


def _font_files(fonts: Any) -> list[str]:
    return sorted({str(one.fname) for one in fonts.fontManager.ttflist if "mpl-data" not in str(one.fname)})


def _add_fonts(fonts: Any, files: list[str]) -> None:
    for file in filter(os.path.exists, sorted(set(files) - set(_font_files(fonts)))):
        fonts.fontManager.addfont(file)


SETTINGS = {
    "PyTorch's threads": _pair("torch", "get_num_threads", "set_num_threads"),
    "PyTorch's threads between operators": _pair("torch", "get_num_interop_threads", "set_num_interop_threads"),
    "OpenCV's threads": _pair("cv2", "getNumThreads", "setNumThreads"),
    "Numba's threads": _pair("numba", "get_num_threads", "set_num_threads"),
    "Arrow's threads": _pair("pyarrow", "cpu_count", "set_cpu_count"),
    "`threadpool_limits`": Setting(
        "threadpoolctl",
        lambda pools: {one["prefix"]: one["num_threads"] for one in pools.threadpool_info()},
        lambda pools, limits: pools.threadpool_limits(limits),
        set_by=("threadpool_limits",),
    ),
    "the recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "`set_int_max_str_digits`": _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "`csv.field_size_limit`": _pair("csv", "field_size_limit", "field_size_limit"),
    "`socket.setdefaulttimeout`": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "the locale": Setting(
        "locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, name: locale.setlocale(locale.LC_ALL, name),
        set_by=("setlocale",),
    ),
    "`logging.disable`": Setting(
        "logging",
        lambda logging: [logging.root.manager.disable],
        lambda logging, kept: logging.disable(*kept),
        set_by=("disable",),
    ),
    "the start method of processes": Setting(
        "multiprocessing",
        lambda processes: processes.get_start_method(allow_none=True),
        lambda processes, method: processes.set_start_method(method, force=True),
        set_by=("set_start_method",),
    ),
    "PyTorch's sharing strategy": _pair("torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"),
    "`torch.hub.set_dir`": Setting(
        "torch.hub", lambda hub: hub._hub_dir, lambda hub, folder: hub.set_dir(folder), set_by=("set_dir",)
    ),
    "`add_safe_globals`": Setting(
        "torch.serialization",
        lambda serialization: sorted(serialization.get_safe_globals(), key=repr),
        lambda serialization, allowed: serialization.add_safe_globals(allowed),
        holds_code=True,
        set_by=("add_safe_globals",),
    ),
    "Matplotlib's added colormaps": Setting(
        "matplotlib", _added_colormaps, _add_colormaps, holds_code=True, set_by=("colormaps", "register_cmap")
    ),
    "Matplotlib's added fonts": Setting("matplotlib.font_manager", _font_files, _add_fonts, set_by=("addfont",)),
    "the progress bars of Transformers": _switch(
        "transformers.utils.logging", "is_progress_bar_enabled", "enable_progress_bar", "disable_progress_bar"
    ),
    "the progress bars of Datasets": _switch(
        "datasets", "is_progress_bar_enabled", "enable_progress_bar", "disable_progress_bar", "disable_progress_bars"
    ),
    "the caching of Datasets": _switch("datasets", "is_caching_enabled", "enable_caching", "disable_caching"),
}
