"""What `--json` prints: one document, which has an `error` if the verb failed."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from ..model import hints
from ..model.errors import ErrorInfo, GpuextError, error_from
from .grammar import HelpWanted


class PartialFailure(GpuextError):
    """The failure of a verb that has a result too. The two are printed together."""

    @classmethod
    def of(cls, info: ErrorInfo) -> PartialFailure:
        failure = cls(info.message, code=info.code, hint=info.hint)
        failure.exit_status = error_from(info.kind, info.message).exit_status
        return failure


def result_json(data: object, failure: PartialFailure | None) -> str:
    document = msgspec.to_builtins(data)
    if failure and isinstance(document, dict):
        document["error"] = _fields(failure) | (document.get("error") or {})
    return json.dumps(document, indent=2)


@contextlib.contextmanager
def reporting_errors(program: str, words: Sequence[str], say: Callable[[str], None]) -> Iterator[None]:
    """Around one command. It prints help, and prints a failure as JSON if `words` ask for that, valid or not."""
    try:
        try:
            yield
        except KeyboardInterrupt:
            hint = hints.run(f"Run `{program} status` to see where things stand.", "Show the sessions", "status")
            raise GpuextError("Interrupted.", code="interrupted", hint=hint) from None
    except HelpWanted as wanted:
        say(str(wanted))
    except (PartialFailure, BrokenPipeError):
        raise
    except Exception as error:
        if "--json" in itertools.takewhile(lambda word: word != "--", words):
            known = error if isinstance(error, GpuextError) else GpuextError(repr(error), code="internal")
            say(json.dumps({"error": _fields(known)}, indent=2))
        raise


def _fields(error: GpuextError) -> dict[str, Any]:
    return {"code": error.code, "message": error.message, "hint": msgspec.to_builtins(error.hint)}
