"""The widget's style, and its small parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from ..tags import Markup, tag, with_code

STYLE = """<style>
.gpuext-w { max-width: 900px; padding: 8px 12px; border: 1px solid var(--jp-border-color2); border-radius: 4px; }
.gpuext-w, .gpuext-w .widget-html-content { color: var(--jp-ui-font-color1); line-height: 1.5 !important; }
.gpuext-w .widget-html-content { min-width: 0; overflow-wrap: anywhere; }
.gpuext-w .jupyter-button { width: auto; }
.gpuext-w .widget-checkbox { align-items: center; }
.gpuext-w a { color: var(--jp-content-link-color); text-decoration: underline; }
.gpuext-w .faint { color: var(--jp-ui-font-color2); }
.gpuext-w .note { margin: 4px 0; padding: 4px 8px; border-left: 3px solid var(--jp-warn-color1); white-space: pre-line;
  background: var(--jp-layout-color2); }
.gpuext-w .note.error { border-left-color: var(--jp-error-color1); }
.gpuext-w .note.done { border-left-color: var(--jp-success-color1); }
.gpuext-w .facts { display: grid; grid-template-columns: max-content 1fr; gap: 2px 16px; margin: 6px 0; }
.gpuext-w .title { font-size: var(--jp-ui-font-size2); font-weight: 600; }
.gpuext-w meter { width: 120px; margin-right: 8px; vertical-align: middle; }
.gpuext-w-cells { display: grid !important; min-width: 790px;
  grid-template-columns: 1.2fr 76px 78px 78px 78px 100px 1fr 88px 70px; }
.gpuext-w-cells > * { min-width: 0; margin: 0; padding: 3px 6px; overflow: hidden; text-overflow: ellipsis;
  white-space: nowrap; text-align: left; }
.gpuext-w-cells > :nth-child(n+2):nth-child(-n+5) { text-align: right; font-variant-numeric: tabular-nums; }
.gpuext-w-cells > :nth-child(6) { padding-left: 16px; }
.gpuext-w .gpuext-w-cells > button { border-bottom: 1px solid var(--jp-border-color1); background: none;
  box-shadow: none; font-weight: 600; line-height: 1.5; }
.gpuext-w-row { position: relative; min-width: 640px; margin: 0; border-bottom: 1px solid var(--jp-border-color3); }
.gpuext-w-row .widget-html { flex: 1; margin: 0; }
.gpuext-w .gpuext-w-row button, .gpuext-w .gpuext-w-row button:active { position: absolute; inset: 0; height: auto;
  margin: 0; background: none; box-shadow: none !important; color: transparent !important; }
.gpuext-w-row:hover { background: var(--jp-layout-color2); }
.gpuext-w-row .chosen { box-shadow: inset 3px 0 var(--jp-brand-color1); background: var(--jp-layout-color2); }
.gpuext-w svg text { fill: var(--jp-ui-font-color2); font-size: 11px; }
.gpuext-w svg line { stroke: var(--jp-border-color2); }
.gpuext-w svg circle { fill: var(--jp-brand-color1); opacity: 0.55; }
.gpuext-w svg circle.chosen { fill: var(--jp-warn-color1); stroke: var(--jp-ui-font-color1); opacity: 1; }
</style>"""


def note(text: str, kind: str = "warning", *, after: Sequence[Markup] = ()) -> Markup:
    return tag("div", *with_code(text), *after, class_=f"note {kind}", role="alert" if kind == "error" else "status")


def faint(text: str) -> Markup:
    return tag("span", text, class_="faint")


def button(label: str, on_click: Any, **options: Any) -> Any:
    made = widgets.Button(description=label, **options)
    made.on_click(lambda _: on_click())
    return made


def row(*children: Any) -> Any:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def show(widget: Any, is_shown: object) -> None:
    widget.layout.display = None if is_shown else "none"


def field(kind: Any, label: str, width: int, **options: Any) -> Any:
    layout = {"width": f"{width}px", "margin": "2px 12px 6px 0"}
    return kind(description=label, layout=layout, style={"description_width": "initial"}, **options)
