"""Shorten a backlog of output to what would be left on the screen. No I/O."""

from __future__ import annotations

import json
from collections.abc import Hashable
from typing import NamedTuple

from ...model.errors import ProtocolError
from ...protocol.jupyter import CONTENT, Json
from ...protocol.messages import decode, encode
from ...protocol.records import Output, Record


class Item(NamedTuple):
    """An encoded record of the journal."""

    seq: int
    flags: int
    data: bytes


class _Parsed(NamedTuple):
    item: Item
    output: Output
    content: Json


def merge_progress(items: list[Item]) -> list[Item]:
    """Keep the last update of each display or widget value, and join runs of printed text."""
    parsed = [_parse(item) for item in items]
    keys = [_update_key(one) if one else None for one in parsed]
    last = {key: index for index, key in enumerate(keys)}
    merged: list[Item] = []
    run: list[_Parsed] = []
    for index, one in enumerate(parsed):
        if keys[index] is not None and last[keys[index]] != index:
            continue
        text = one if one and one.output.type == "stream" and isinstance(one.content.get("text"), str) else None
        if run and not (text and _stream(text) == _stream(run[-1])):
            merged.append(_join(run))
            run = []
        if text:
            run.append(text)
        else:
            merged.append(items[index])
    return [*merged, _join(run)] if run else merged


def collapse_redraws(text: str) -> str:
    """Drop each carriage-returned redraw of a line that the next one covers entirely."""
    lines = []
    for line in text.split("\n"):
        first, *draws = line.split("\r")
        visible = [
            draw
            for draw, following in zip(draws, [*draws[1:], None], strict=False)
            if following is None or len(following) < len(draw) or "\x1b" in draw + following
        ]
        lines.append("\r".join([first, *visible]))
    return "\n".join(lines)


def _parse(item: Item) -> _Parsed | None:
    """None for a record that is never merged."""
    try:
        output = decode(item.data, Record)
    except ProtocolError:
        return None
    if not isinstance(output, Output) or output.type not in ("stream", "update_display_data", "comm_msg"):
        return None
    return _Parsed(item, output, json.loads(bytes(output.parts()[CONTENT]).decode(errors="replace")))


def _update_key(one: _Parsed) -> Hashable:
    content = one.content
    if one.output.type == "update_display_data":
        return str(content.get("transient"))
    data = content.get("data")
    if isinstance(data, dict) and data.get("method") == "update" and not data.get("buffer_paths"):
        state = data.get("state")
        # An Output widget's `msg_id` switches capture on and off, so each change of it counts.
        if isinstance(state, dict) and "msg_id" not in state:
            return (str(content.get("comm_id")), *sorted(state))
    return None


def _stream(one: _Parsed) -> tuple[str, object]:
    return one.output.id, one.content.get("name")


def _join(run: list[_Parsed]) -> Item:
    item, output, content = run[-1]
    text = collapse_redraws("".join(one.content["text"] for one in run))
    parts = [*output.parts()[:CONTENT], memoryview(json.dumps({**content, "text": text}).encode())]
    return item._replace(data=encode(Output(output.id, output.type, list(map(len, parts)), b"".join(parts))))
