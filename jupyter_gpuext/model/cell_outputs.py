"""One cell's output messages, gathered as a notebook file keeps them. No I/O."""

from __future__ import annotations

import re
from typing import Any

#: Of each run of printed text, the head and the tail are kept past this.
MAX_TEXT = 4 << 20
_GAP = "\n[Some output is left out here.]\n"
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\n])", re.MULTILINE)
_FIELDS = {
    "display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
    "error": ("ename", "evalue", "traceback"),
}
#: The types of message that change a cell's outputs.
KINDS = ("stream", "update_display_data", "clear_output", *_FIELDS)


class CellOutputs:
    """The outputs of one run of a cell."""

    def __init__(self) -> None:
        self._outputs: list[dict[str, Any]] = []
        self._displays: dict[str, list[dict[str, Any]]] = {}
        self._clears_next = False
        self._unsettled = 0

    def add(self, kind: str, content: dict[str, Any]) -> None:
        display = (content.get("transient") or {}).get("display_id")
        if kind == "update_display_data":
            for shown in self._displays.get(display or "", []):
                shown.update(data=content["data"], metadata=content["metadata"])
        elif kind == "clear_output":
            self._clears_next = bool(content.get("wait"))
            self._outputs = self._outputs if self._clears_next else []
        elif kind == "stream" or kind in _FIELDS:
            if self._clears_next:
                self._outputs = []
                self._clears_next = False
            if kind == "stream":
                return self._print(str(content["name"]), str(content["text"]))
            self._outputs.append({"output_type": kind, **{name: content[name] for name in _FIELDS[kind]}})
            if display:
                self._displays.setdefault(display, []).append(self._outputs[-1])
        return None

    def finished(self) -> list[dict[str, Any]]:
        return [{**one, "text": _settled(one["text"])} if "text" in one else one for one in self._outputs]

    def messages(self) -> list[tuple[str, dict[str, Any]]]:
        """The fewest that give the same outputs, and leave the same displays open to updates."""
        displays = {id(shown): display for display, outputs in self._displays.items() for shown in outputs}
        messages = [
            (done["output_type"], {**done, "transient": {"display_id": displays.get(id(one))}})
            for one, done in zip(self._outputs, self.finished(), strict=True)
        ]
        return messages + [("clear_output", {"wait": True})] * self._clears_next

    def _print(self, name: str, text: str) -> None:
        # Two streams that take turns, as a progress bar and a log do, stay two outputs.
        last = self._outputs[-2:] if self._outputs and "name" in self._outputs[-1] else []
        stream = next((one for one in last if one.get("name") == name), None)
        if not stream:
            stream = {"output_type": "stream", "name": name, "text": []}
            self._outputs.append(stream)
        stream["text"].append(text)
        self._unsettled += len(text) + 50
        if self._unsettled > MAX_TEXT:
            stream["text"] = [_settled(stream["text"])]
            self._unsettled = 0


def _settled(pieces: list[str]) -> str:
    text = _OVERWRITTEN.sub("", "".join(pieces))
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT // 2] + _GAP + text[len(_GAP) - MAX_TEXT // 2 :]
