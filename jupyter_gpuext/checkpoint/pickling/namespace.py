"""Which of an IPython shell's names are the user's variables."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from ...model.errors import NotFound
from ...model.text import quoted, suggestion

#: History, and the helpers that editors inject.
_NOT_THE_USERS = re.compile(r"_+|_i+|_i?[0-9]+|_[iod]h|_exit_code|__\w+__|_VSCODE_\w*|_jupyterlab_\w*")
#: What `torch.compile` puts among a function's globals. It refuses to run where an earlier process's are.
_DYNAMOS = re.compile(
    r"__(builtins_dict|compiled_fn|import|resume_at|gen_rand_values|warnings_warn_wrapper)_\w+|___\w+_[0-9]+|\w*_[0-9]{9,}_c[0-9]+"
)
_ABSENT = object()


def user_variables(shell: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """All of them, or just `names`, which must exist."""
    hidden = shell.user_ns_hidden
    found = {
        name: value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str)
        and not (_NOT_THE_USERS.fullmatch(name) or _DYNAMOS.fullmatch(name))
        and hidden.get(name, _ABSENT) is not value
    }
    if names is None:
        return found
    for name in names:
        if name not in found:
            raise NotFound(f"There is no variable {quoted(name)} to copy.{suggestion(name, found)} Nothing was copied.")
    return {name: found[name] for name in names}


def drop_variables(shell: Any, keep: Collection[str]) -> None:
    for name in user_variables(shell).keys() - keep:
        del shell.user_ns[name]
