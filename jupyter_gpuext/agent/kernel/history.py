"""Keeps `In` and `%history` in step with the notebook, whose cells have also run elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def continue_at(shell: Any, count: int, earlier: Sequence[str]) -> None:
    """`In[n]` must be cell n. `earlier` has the sources by count, if the next cell may read them."""
    shell.execution_count = count
    history = shell.history_manager
    sources = [source.rstrip("\n") for source in earlier]
    known = history.input_hist_raw + [""] * len(sources)
    first = next((line for line, source in enumerate(sources) if source and source != known[line]), count)
    if first < len(history.input_hist_raw):
        history.writeout_cache()
        history.db.execute("DELETE FROM history WHERE line >= ?", (first,))
    _cut_or_fill(history, first)
    for line in range(first, count):
        source = sources[line] or known[line]
        history.store_inputs(line, shell.input_transformer_manager.transform_cell(source), source)
        _cut_or_fill(history, line + 1)  # it passes over `exit`


def _cut_or_fill(history: Any, length: int) -> None:
    for inputs in (history.input_hist_raw, history.input_hist_parsed):
        inputs[length:] = []
        inputs += [""] * (length - len(inputs))
