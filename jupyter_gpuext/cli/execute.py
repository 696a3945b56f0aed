"""`gpuext exec`: code from a terminal or a program, in a session's live kernel."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..model import api
from ..model.errors import NotFound, UsageError
from ..model.text import printable, quoted, suggestion
from .cell_output import plain, text_of
from .displays import Displays
from .grammar import parse_timeout
from .json_output import PartialFailure
from .verbs import Report, Verbs, absolute

MAX_CODE_BYTES = 1 << 20
_ONE_SOURCE = "Give the code in one way: -c CODE, a FILE, or - for standard input."


def execute(verbs: Verbs, args: Namespace) -> Report:
    timeout_s = parse_timeout(args.timeout)
    code = _code(args)
    chosen = Displays.chosen(Path(absolute(args.displays))) if args.displays else None
    info = verbs.session_info(args)

    def on_text(event: api.Event) -> None:
        if not args.json:
            verbs.front.progress("")
            print(
                plain(event.text or ""), end="", file=sys.stdout if event.type == "stdout" else sys.stderr, flush=True
            )

    executed = verbs.send_exec(args, info, api.ExecRequest(code=code, timeout_seconds=timeout_s), on_text)
    outputs = executed.outputs
    paths = (chosen or Displays.of_session(verbs.client.home, info.id)).save(outputs, verbs.front.warn)
    result = next((plain(text_of(one)).removesuffix("\n") for one in _of_type(outputs, "execute_result")[-1:]), None)
    raised = _of_type(outputs, "error")[-1:] if executed.failure else []
    traceback = plain("".join(map(text_of, raised)))
    data = {
        "ok": not executed.failure,
        **{name: "".join(one["text"] for one in outputs if one.get("name") == name) for name in ("stdout", "stderr")},
        "result": result,
        "error": {"name": str(raised[0]["ename"]), "traceback": traceback} if raised else None,
        "displays": paths,
    }
    failure = PartialFailure.of(executed.failure) if executed.failure else None
    if not args.json:
        verbs.front.progress("")
        shown = [plain(text_of(one)) for one in outputs if one["output_type"] in ("display_data", "execute_result")]
        print("".join(shown), end="", flush=True)
        print("".join(f"Saved a display as {printable(path)}\n" for path in paths) + traceback, end="", file=sys.stderr)
    return Report(data, "", failure)


def _of_type(outputs: list[dict[str, Any]], kind: str) -> list[dict[str, Any]]:
    return [one for one in outputs if one["output_type"] == kind]


def _code(args: Namespace) -> str:
    """A single word is the session after -c, and else the file."""
    if args.code is None and args.file is None:
        args.file = args.session
        args.session = None
    if args.code is None and args.file is None:
        raise UsageError(f"There is no code to run. {_ONE_SOURCE}")
    if args.code is not None and (args.file or args.session == "-" or _is_script(args.session or "")):
        raise UsageError(f"Both -c and a file were given. {_ONE_SOURCE}")
    source = "The code" if args.code is not None else "Standard input" if args.file == "-" else args.file
    data = args.code.encode(errors="surrogatepass") if args.code is not None else _read(args.file)
    if len(data) > MAX_CODE_BYTES:
        raise UsageError(f"{source} is over {MAX_CODE_BYTES >> 20} MiB. Put it in the project, and import it.")
    try:
        code = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        code = "\0"
    if "\0" in code:
        raise UsageError(f"{source} is not UTF-8 text. Give Python source that is saved as UTF-8.")
    if not code.strip():
        raise UsageError(f"{source} is empty. Give some code to run.")
    return code


def _is_script(word: str) -> bool:
    return word.endswith(".py") or "/" in word


def _read(file: str) -> bytes:
    if file == "-":
        return sys.stdin.buffer.read(MAX_CODE_BYTES + 1) if sys.stdin else b""
    if file.endswith(".ipynb"):
        raise UsageError(f"{file} is a notebook, and `exec` takes Python source. Use `gpuext run` for it.")
    path = Path(os.path.expanduser(file))
    try:
        with open(path, "rb") as opened:
            return opened.read(MAX_CODE_BYTES + 1)
    except FileNotFoundError:
        guess = suggestion(path.name, (other.name for other in path.parent.glob("*.py")))
        raise NotFound(f"There is no file {quoted(file, 200)}.{guess} {_ONE_SOURCE}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {quoted(file, 200)}: {error.strerror}. {_ONE_SOURCE}") from None
