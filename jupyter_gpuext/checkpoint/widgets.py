"""A widget comes back with its values, its children, its callbacks and its id, so that its views on the page go on."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import comm
from traitlets import EventHandler

from .pickling.save_context import SaveContext
from .storage.errors import NotSaved

TARGET = "jupyter.widget"
_WIDGET = ("ipywidgets.widgets.widget", "Widget")
#: Loaded, and not yet known to the front end.
_unopened: dict[Any, None] = {}
#: In the laptop's kernel: the ids of the boxes' widgets that the page has.
on_page: set[str] = set()


def with_callbacks() -> dict[str, object]:
    """Those that do something when they are used, such as the controls of `interact`, which no variable need hold."""
    return {
        f"a {type(widget).__name__} on the page ({widget._model_id[:6]})": widget
        for widget in [*_open_widgets().values(), *_unopened]
        if widget._model_id and any(_is_users(callback, widget) for callback in _callbacks_of(widget))
    }


def reduce_widget(widget: Any, context: SaveContext) -> Any:
    """The stock pickle drops every observer. Only the class's own can be left out, since they are added again."""
    if context.is_result:
        raise NotSaved("it is or holds a widget")
    # A copy that `push` or `pull` makes is a widget of its own.
    attributes: dict[str, Any] = {**widget.__getstate__(), **({} if context.is_whole else {"_model_id": None})}
    attributes["_trait_values"] = {**attributes["_trait_values"], "comm": None}
    return revive_widget, (type(widget),), (attributes, _observers_of(widget)), None, None, fill_widget


def revive_widget(kind: Any) -> object:
    return kind.__new__(kind)


def fill_widget(widget: Any, state: tuple[dict[str, Any], list[tuple[Any, ...]]]) -> None:
    attributes, observers = state
    widget.__setstate__(attributes)
    for name, kind, handler in observers:
        widget._add_notifiers(handler, name, kind)
    if "_repr_mimebundle_" not in attributes:  # which `close` sets
        _unopened[widget] = None


def open_loaded() -> None:
    """Tell the front end of them."""
    for widget in list(_unopened):
        _open(widget)


def keeping_those_shown(variables: dict[str, Any], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """For a loop that goes on: the widgets that its cell has just made again stay, and take the saved values."""
    kept = dict(variables)
    for name, saved in variables.items():
        if _is_widget(saved) and type(shown := namespace.get(name)) is type(saved) and getattr(shown, "comm", None):
            kept[name] = shown
            with contextlib.suppress(Exception):  # it has no value, or one that cannot be set
                shown.value = saved.value  # type: ignore[union-attr]
    return kept


def _open_widgets() -> dict[str, Any]:
    return getattr(sys.modules.get(_WIDGET[0]), "_instances", {})


def _observers_of(widget: Any) -> list[tuple[Any, ...]]:
    return [
        (name, kind, handler)
        for name, kinds in widget._trait_notifiers.items()
        for kind, handlers in kinds.items()
        for handler in handlers
        if not isinstance(handler, EventHandler)
    ]


def _callbacks_of(widget: Any) -> Iterator[object]:
    yield from (handler for _, _, handler in _observers_of(widget))
    for value in (*vars(widget).values(), *widget._trait_values.values()):
        if type(value).__name__ == "CallbackDispatcher":
            yield from value.callbacks


def _is_users(callback: object, widget: object) -> bool:
    """Neither the widget's own, nor one of the panel that `%gpu` shows, which stays on the laptop."""
    module = getattr(getattr(callback, "func", callback), "__module__", None)
    return getattr(callback, "__self__", None) is not widget and not str(module).startswith("jupyter_gpuext.")


def _is_widget(value: object) -> bool:
    return any((kind.__module__, kind.__name__) == _WIDGET for kind in type(value).__mro__)


def _open(widget: Any) -> None:
    """A widget's state names its children's ids, so they go first."""
    if widget not in _unopened:
        return
    del _unopened[widget]
    with contextlib.suppress(Exception):  # one that holds itself keeps its values, and cannot be shown
        for child in _widgets_in([getattr(widget, key) for key in widget.keys]):
            _open(child)
        if earlier := _open_widgets().get(widget._model_id):
            channel = earlier.comm
            earlier._trait_values["comm"] = None  # or its end would close the views
        elif widget._model_id in on_page:
            channel = comm.create_comm(comm_id=widget._model_id, target_name=TARGET, primary=False)
            comm.get_comm_manager().register_comm(channel)
            channel.send({"method": "update", "state": {}})  # ipywidgets uses no comm that has never sent
        else:
            widget.open()
            return
        widget.comm = channel
        widget.send_state()


def _widgets_in(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _widgets_in(item)
    elif _is_widget(value):
        yield value
