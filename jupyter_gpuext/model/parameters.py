"""`run -p` and `--sweep`: the values as typed, and how a notebook or a script gets them. No I/O."""

from __future__ import annotations

import contextlib
import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .errors import UsageError
from .text import quoted

MAX_RUNS = 1000
#: papermill's tags, for the cell with the defaults and for the one that overrides them.
DEFAULTS_TAG = "parameters"
INJECTED_TAG = "injected-parameters"
_NAME = re.compile(r"[^\W\d][\w.-]{0,99}")
_CONSTANTS = {"True": True, "False": False, "None": None}

Value = bool | int | float | str | None


def combinations(fixed: Sequence[str], swept: Sequence[str]) -> list[dict[str, str]]:
    """Each run's parameters, from the words of `-p` and of `--sweep`. The last sweep varies fastest."""
    choices = [(name, [text]) for name, text in (_split(word, "-p", "lr=0.01") for word in fixed)]
    for word in swept:
        name, text = _split(word, "--sweep", "lr=0.1,0.01")
        choices.append((name, _values(name, text)))
    names = [name for name, _ in choices]
    if twice := _repeated(names):
        raise UsageError(f"The parameter {twice} is given twice. Give it once, with either -p or --sweep.")
    if (count := math.prod(len(values) for _, values in choices)) > MAX_RUNS:
        raise UsageError(
            f"That is {f'{count:,}' if count < 10**12 else 'too many'} runs, and a sweep has at most {MAX_RUNS:,}. "
            "Give fewer values, or search with Ray Tune on --nodes."
        )
    return [dict(zip(names, row, strict=True)) for row in itertools.product(*(values for _, values in choices))]


def typed(text: str) -> Value:
    """As papermill's `-p` reads it."""
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def as_json(parameters: Mapping[str, str]) -> dict[str, Value]:
    """JSON has no infinity and no NaN, so those stay text."""
    return {name: text if _is_unbounded(typed(text)) else typed(text) for name, text in parameters.items()}


def as_arguments(parameters: Mapping[str, str]) -> list[str]:
    return [word for name, text in parameters.items() for word in (f"--{name}", text)]


def injected(notebook: Mapping[str, Any], parameters: Mapping[str, str]) -> dict[str, Any]:
    """A copy with a cell that sets them, after the defaults or in the place of an earlier such cell."""
    source = "\n".join(["# Parameters", *(f"{name} = {_literal(typed(text))}" for name, text in parameters.items())])
    cell: dict[str, Any] = {
        "cell_type": "code",
        "execution_count": None,
        "metadata": {"tags": [INJECTED_TAG]},
        "outputs": [],
        "source": source + "\n",
    }
    cells = list(notebook["cells"])
    place = tagged(cells, INJECTED_TAG)
    if place is None:
        defaults = tagged(cells, DEFAULTS_TAG)
        place = 0 if defaults is None else defaults + 1
    else:
        del cells[place]
    if notebook.get("nbformat_minor", 0) >= 5:  # earlier formats forbid an id
        taken = {one.get("id") for one in cells}
        cell["id"] = next(name for count in itertools.count(1) if (name := f"{INJECTED_TAG}-{count}") not in taken)
    cells.insert(place, cell)
    metadata = {**notebook["metadata"], "papermill": {"parameters": as_json(parameters)}}
    return {**notebook, "cells": cells, "metadata": metadata}


def tagged(cells: Sequence[Mapping[str, Any]], tag: str) -> int | None:
    """The index of the first code cell that has the tag."""
    for index, cell in enumerate(cells):
        match cell:
            case {"cell_type": "code", "metadata": {"tags": [*tags]}} if tag in tags:
                return index
    return None


def _split(word: str, flag: str, example: str) -> tuple[str, str]:
    name, equals, text = word.partition("=")
    if not equals:
        raise UsageError(f"{flag} {quoted(word)} has no `=`. Write it like {flag} {example}.")
    if not _NAME.fullmatch(name):
        raise UsageError(f"{quoted(name)} cannot be a parameter's name. Write it like {flag} {example}.")
    if re.search("[\0\ud800-\udfff]", text):
        raise UsageError(f"The value of {name} is not UTF-8 text. Put such data in a file, and pass its name.")
    return name, text


def _values(name: str, text: str) -> list[str]:
    try:
        (values,) = csv.reader([text], strict=True, skipinitialspace=True)
    except csv.Error:
        raise UsageError(
            f'The values of {name} cannot be read. Separate them with commas, and put one that has a comma in "".'
        ) from None
    if not values or "" in values:
        raise UsageError(f"--sweep {name} has an empty value. Write it like --sweep {name}=1,2,3.")
    if twice := _repeated(values):
        raise UsageError(f"--sweep {name} has the value {quoted(twice)} twice. To repeat a run, sweep over a seed.")
    return values


def _repeated(words: Iterable[str]) -> str | None:
    return next((word for word, count in Counter(words).items() if count > 1), None)


def _is_unbounded(value: Value) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _literal(value: Value) -> str:
    return f"float({str(value)!r})" if _is_unbounded(value) else repr(value)
