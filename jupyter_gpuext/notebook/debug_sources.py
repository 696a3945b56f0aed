"""The cells and files that an editor debugs, and the names and lines that they have on a box."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ipykernel.compiler import get_tmp_directory, get_tmp_hash_seed, murmur2_x86

from ..protocol import debugger as dap
from ..protocol.jupyter import Json, setup_body
from .segments import Segment


class _Part(NamedTuple):
    """Code that a box runs as a cell of its own."""

    name: str
    #: Its lines in the editor's cell, from the first that is not blank.
    lines: range


@functools.lru_cache(maxsize=4096)
def digest_of(code: str) -> str:
    return str(murmur2_x86(code, get_tmp_hash_seed()))


def file_of(digest: str) -> str:
    """As this kernel names a cell. An editor works the same name out, so it must hold for every box."""
    return f"{get_tmp_directory()}{os.sep}{digest}.py"


def real_path(path: str) -> str:
    """As the hub spells the project's paths."""
    return os.path.realpath(path) if os.path.isabs(path) and os.path.exists(path) else path


class DebugSources:
    """A cell with a `%gpu` line reaches the box in parts. No cell's text is sent for the debugger's sake."""

    def __init__(
        self,
        as_python: Callable[[str], str],
        parts_of: Callable[[str], list[Segment]],
        sent: Callable[[], Iterable[str]],
    ) -> None:
        self._as_python = as_python
        self._parts_of = parts_of
        self._sent = sent
        #: The cells that the editor has named, by path.
        self.cells: dict[str, str] = {}
        #: The editor's paths of files, by their real ones.
        self._spelled: dict[str, str] = {}

    def add_cell(self, code: str) -> str:
        path = file_of(digest_of(code))
        self.cells[path] = code
        return path

    def text_of(self, path: str) -> str | None:
        """On the laptop."""
        if dap.digest_in_file(path) and (code := self._known_cells().get(path)) is not None:
            return code
        with contextlib.suppress(OSError, ValueError):
            return Path(path).read_text("utf-8") if os.path.isfile(path) else None
        return None

    def on_lines_of_code(self, path: str, points: list[Json]) -> list[Json]:
        """As debugpy does, it moves one from a blank line or a comment to the code above."""
        text = self.text_of(path) or ""
        if dap.digest_in_file(path):
            text = "\n" * dap.blank_lines_before(text) + _from_first_line(self._as_python(text))
        lines = _lines_of_code(text)
        return [
            {**point, "line": max((line for line in lines if line <= point["line"]), default=point["line"])}
            for point in points
        ]

    def breakpoints_on_box(self, breakpoints: dict[str, list[Json]]) -> dict[str, list[Json]]:
        found: dict[str, list[Json]] = {}
        for path, points in breakpoints.items():
            if path not in self.cells:
                found.setdefault(self.name_on_box(path), []).extend(points)
                continue
            for part in self._parts(self.cells[path]):
                own = (point for point in points if point["line"] in part.lines)
                found.setdefault(part.name, []).extend(
                    {**point, "line": point["line"] - part.lines.start + 1} for point in own
                )
        return {name: points for name, points in found.items() if points}

    def name_on_box(self, path: str) -> str:
        if digest := dap.digest_in_file(path):
            return dap.cell_name(digest)
        real = real_path(path)
        self._spelled[real] = path
        return real

    def is_users(self, path: str, folder: str | None) -> bool:
        """Whether it is a cell, a file of the project, or one with a breakpoint. The disk is not asked."""
        if digest := dap.digest_in_file(path):
            return path == file_of(digest)
        is_in_project = folder and Path(path).is_relative_to(folder) and ".." not in Path(path).parts
        return bool(is_in_project) or path in self._spelled or path in self._spelled.values()

    def show_on_laptop(self, frames: list[Json], folder: str | None) -> None:
        known = {part.name: (path, part) for path, code in self._known_cells().items() for part in self._parts(code)}
        for frame in frames:
            source = frame["source"]
            if source["path"] in known:
                source["path"], part = known[source["path"]]
                frame["line"] += part.lines.start - 1
            elif digest := dap.digest_in_name(source["path"]):
                source["path"] = file_of(digest)
            elif self.is_users(source["path"], folder):
                source["path"] = self._spelled.get(source["path"], source["path"])
            else:  # without a reference, the editor would open the laptop's file
                source["sourceReference"] = dap.source_reference(source["path"])

    def _known_cells(self) -> dict[str, str]:
        known = dict(self.cells)
        for code in self._sent():
            with contextlib.suppress(UnicodeError):
                known[file_of(digest_of(code))] = code
        return known

    def _parts(self, cell: str) -> Iterator[_Part]:
        segments = self._parts_of(cell)
        if (body := setup_body(cell)) is not None:
            segments = [Segment(cell[: len(cell) - len(body)], is_command=True), Segment(body, is_command=False)]
        # IPython may have dropped the blank lines that the cell begins with.
        above = dap.blank_lines_before(cell) - dap.blank_lines_before("".join(one.code for one in segments))
        for code, is_command in segments:
            count = len(code.splitlines())
            if not is_command:
                lines = range(above + dap.blank_lines_before(code) + 1, above + count + 1)
                yield _Part(dap.cell_name(digest_of(code)), lines)
            above += count


def _from_first_line(text: str) -> str:
    return "".join(text.splitlines(keepends=True)[dap.blank_lines_before(text) :])


def _lines_of_code(text: str) -> set[int]:
    """None of a cell magic, whose body is a string to Python."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not text.lstrip().startswith("get_ipython().run_cell_magic("):
            return set(_lines_in(compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)))
    return set()


def _lines_in(code: types.CodeType) -> Iterator[int]:
    yield from (line for _, _, line in code.co_lines() if line)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _lines_in(constant)
