"""The file to run, and the notebook that a box gets for it."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from ...model.errors import NotFound, UsageError
from ...model.parameters import DEFAULTS_TAG, as_arguments, injected, tagged
from ...model.sweeps import CODE_KEY
from ...model.text import last_lines, printable, some, suggestion
from ...protocol.jupyter import setup_body

_OUR_LINE = re.compile(r"^([ \t]*)%(?:gpu\b|(?:re)?load_ext[ \t]+jupyter_gpuext\b).*$", re.MULTILINE)
_OWN_ATTACH = re.compile(r"^%gpu[ \t]+(attach\b.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """A notebook, or a script with its arguments."""

    path: Path
    #: None for a script.
    notebook: Any
    arguments: list[str]

    @classmethod
    def read(cls, path: Path, arguments: list[str]) -> Source:
        if not path.is_file():
            nearby = (other.name for other in path.parent.glob("*") if other.suffix in (".ipynb", ".py"))
            raise NotFound(
                f"There is no file {path}.{suggestion(path.name, nearby)} Give the path of a notebook or a script."
            )
        if path.suffix == ".py":
            return cls(path, None, arguments)
        if arguments:
            raise UsageError("Only a script takes arguments after `--`. Set a notebook's parameters with -p.")
        return cls(path, _read_notebook(path), [])

    @property
    def is_script(self) -> bool:
        return self.notebook is None

    @property
    def codes(self) -> list[str]:
        """Of a notebook's cells."""
        return [] if self.is_script else [cell.source for cell in code_cells(self.notebook)]

    @property
    def own_attach(self) -> str | None:
        line = _OWN_ATTACH.search("\n".join(self.codes))
        return line[1] if line else None

    def check_parameters(self, names: Collection[str]) -> None:
        if self.is_script:
            flags = {word.partition("=")[0] for word in self.arguments}
            for name in (name for name in names if f"--{name}" in flags):
                raise UsageError(f"The parameter {name} is given twice, also after `--`. Leave one out.")
        elif names:
            known = self._parameters()
            for name in (name for name in names if name not in known):
                raise UsageError(
                    f"{self.path.name} has no parameter {name}.{suggestion(name, known)} Give it a default in the "
                    f"cell with the tag `{DEFAULTS_TAG}`, which sets {some(known, 10) or 'nothing'}."
                )

    def with_parameters(self, parameters: Mapping[str, str]) -> Any:
        """A notebook that runs it."""
        if self.is_script:
            argv = [self.path.name, *self.arguments, *as_arguments(parameters)]
            return one_cell(f"from jupyter_gpuext.agent import script\nscript.run({argv!r})\ndel script")
        return nbformat.from_dict(injected(self.notebook, parameters)) if parameters else self.notebook

    def for_sweep(self) -> dict[str, Any] | None:
        """The notebook for kernels that know none of our magics."""
        if self.is_script:
            return None
        notebook = without_laptop(self.notebook, "--sweep")
        for number, cell in enumerate(code_cells(notebook), 1):
            code = cell["metadata"][CODE_KEY]
            cell["metadata"][CODE_KEY] = code = code if (body := setup_body(code)) is None else body
            if code.lstrip().startswith("%%gpu"):
                raise UsageError(f"Cell {number} starts with `%%gpu`, and a run of a sweep has one GPU. Leave one out.")
        return notebook

    def _parameters(self) -> list[str]:
        from IPython.core.inputtransformer2 import TransformerManager

        index = tagged(self.notebook.cells, DEFAULTS_TAG)
        if index is None:
            raise UsageError(
                f"{self.path.name} has no parameters. Set their defaults in one cell, as in `lr = 0.01`, "
                f"and give that cell the tag `{DEFAULTS_TAG}`."
            )
        try:
            tree = ast.parse(TransformerManager().transform_cell(self.notebook.cells[index].source))
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UsageError(
                f"The cell with the tag `{DEFAULTS_TAG}` is not valid Python: {last_lines(str(error))}. Correct it."
            ) from None
        stored = (one.id for one in ast.walk(tree) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store))
        return list(dict.fromkeys(stored))


def one_cell(code: str) -> Any:
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])


def code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def without_laptop(notebook: Any, flag: str) -> dict[str, Any]:
    """A copy that a box can run by itself. `flag` is what asks for that."""
    copy: dict[str, Any] = json.loads(json.dumps(notebook))
    for number, cell in enumerate(code_cells(copy), 1):
        if cell["source"].lstrip().startswith("%%local"):
            raise UsageError(f"Cell {number} is `%%local`, and {flag} has no laptop to run it on. Leave one out.")
        cell.update(outputs=[], execution_count=None)
        cell.setdefault("metadata", {})[CODE_KEY] = _OUR_LINE.sub(r"\1pass", cell["source"])
    return copy


def _read_notebook(path: Path) -> Any:
    try:
        notebook = nbformat.reads(path.read_text("utf-8-sig"), as_version=4, capture_validation_error={})
        if not all(isinstance(cell.source, str) and cell.cell_type for cell in notebook.cells):
            raise ValueError
    except Exception as error:  # nbformat raises nearly anything for a file that is not a notebook
        cause = error.__cause__ if isinstance(error.__cause__, ValueError) else error
        why = last_lines(str(cause)) if isinstance(cause, (ValueError, OSError)) else ""
        raise UsageError(
            f"{path} cannot be read as a notebook: {why or 'it has no list of cells'}. "
            "Give a .ipynb file saved by Jupyter, or a .py script."
        ) from None
    language = notebook.metadata.get("kernelspec", {}).get("language", "python")
    if str(language).lower() != "python":
        raise UsageError(f"{path.name} is written in {printable(str(language))}. Give a Python notebook.")
    return notebook
