"""HTML in which every value stays text."""

from __future__ import annotations

from html import escape

from ..model.text import printable


class Markup(str):
    """Text that is HTML already, and is not escaped again."""


def tag(name: str, *content: object, **attributes: object) -> Markup:
    """An attribute's underscores become dashes, and one at its end is dropped, as in `class_`."""
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"' for key, value in attributes.items())
    inner = "".join(one if isinstance(one, Markup) else _text(one) for one in content)
    return Markup(f"<{name}{''.join(pairs)}>{inner}</{name}>")


def with_code(text: str) -> list[object]:
    """The hub marks commands with backticks."""
    return [tag("code", part) if index % 2 else part for index, part in enumerate(text.split("`"))]


def _text(value: object) -> str:
    return escape(printable(str(value)))
