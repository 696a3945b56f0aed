"""The code that editors run for their own ends, and that means something only on the laptop. No I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping

#: Microsoft's extension sets these, mostly before the notebook is attached.
_FILE_VARIABLES = ("__file__", "__vsc_ipynb_file__")
_FOR_THE_LAPTOP = re.compile(
    "|".join(
        (
            r"""import builtins\nimport ipykernel\nbuiltins\.print\("[\w-]+" \+ ipykernel\.__version__ \+ "[\w-]+"\)""",
            r"__file__ = '.*'",
            r"import os as _VSCODE_os\n_VSCODE_fileList = (?s:.*)",  # it removes the files of `dumpCell`
            r"""import debugpy;debugpy\.listen\(\("127\.0\.0\.1",[0-9]+\)\)""",  # ipykernel's own
        )
    )
)
_TRACES_THREAD = "import debugpy\ndebugpy.debug_this_thread()"


def is_for_laptop(code: str) -> bool:
    return bool(_FOR_THE_LAPTOP.fullmatch(code))


def is_needless(code: str) -> bool:
    """Each side traces a cell by itself. Where no debugger has started, this would dial a port."""
    return code == _TRACES_THREAD


def file_variables(namespace: Mapping[str, object]) -> dict[str, str]:
    return {name: value for name in _FILE_VARIABLES if isinstance(value := namespace.get(name), str)}
