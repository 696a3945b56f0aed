"""The levels of loggers, and the handlers that cells gave them. A logger itself pickles as just its name."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import revive
from .pickling.load_context import loading
from .pickling.paths import leads_inside
from .pickling.save_context import Call, SaveContext

_STREAMS = ("stdout", "stderr")
_PLAIN_FORMATTERS = (type(None), logging.Formatter)


def capture(folder: Path, variables: Iterable[object]) -> dict[str, Any]:
    return {
        "levels": {one.name: one.level for one in (logging.root, *_named_loggers()) if one.level},
        "handlers": [
            (logger.name, logger.propagate, target, handler.level, _style(handler))
            for logger in _users_loggers(variables)
            for handler in logger.handlers
            if (target := _target(handler, folder))
        ],
    }


def unusual(folder: Path, variables: Iterable[object]) -> dict[str, logging.Handler]:
    """Those that `capture` cannot describe in full, and which so have to be pickled."""
    return {
        f"the {type(handler).__name__} of the logger {logger.name} ({number})": handler
        for logger in _users_loggers(variables)
        for number, handler in enumerate(logger.handlers, 1)
        if type(handler) is not logging.NullHandler
        and (not _target(handler, folder) or handler.filters or type(handler.formatter) not in _PLAIN_FORMATTERS)
    }


def restore(state: dict[str, Any], folder: Path) -> None:
    for name, level in state["levels"].items():
        logging.getLogger(name).setLevel(level)
    for name, propagates, target, level, style in state["handlers"]:
        logger = logging.getLogger(name)
        logger.propagate = propagates
        if any(_target(present, folder) == target for present in logger.handlers):
            continue
        kind, where = target
        handler = (
            logging.FileHandler(folder / where, encoding="utf-8", delay=True)
            if kind == "file"
            else logging.StreamHandler(getattr(sys, where))
        )
        handler.setLevel(level)
        with contextlib.suppress(ValueError):
            handler.setFormatter(style and logging.Formatter(*style))
        logger.addHandler(handler)


def close_files(folder: Path) -> None:
    """Each handler of a file in the folder opens it again at its next record, and adds to it."""
    for handler in {handler for logger in (logging.root, *_named_loggers()) for handler in logger.handlers}:
        if isinstance(handler, logging.FileHandler) and handler.stream and leads_inside(handler.baseFilename, folder):
            handler.mode = "a"
            if stream := handler.setStream(None):  # type: ignore[arg-type]
                stream.close()


def reduce_handler(handler: Any, context: SaveContext) -> Any:
    """One that a variable holds comes back with a new lock, on the loggers that had it."""
    attributes = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler):
        relative = leads_inside(handler.baseFilename, context.folder)
        if not relative:
            return NotImplemented
        # It opens the file again at its next record, which must not empty it.
        attributes |= {"stream": None, "mode": "a", "baseFilename": Call(revive.path_text, relative, "")}
    elif name := _stream_name(attributes.get("stream")):
        attributes["stream"] = Call(standard_stream, name)
    loggers = [one.name for one in (logging.root, *_named_loggers()) if handler in one.handlers]
    if context.is_result:  # it is pickled once, and a later cell may take it off them
        loggers = []
    return object.__new__, (type(handler),), (attributes, loggers), None, None, fill_handler


def fill_handler(handler: logging.Handler, state: tuple[dict[str, Any], list[str]]) -> None:
    attributes, loggers = state
    logging.Handler.__init__(handler)
    vars(handler).update(attributes)

    def role(one: logging.Handler) -> object:
        return type(one).__qualname__, _target(one, loading.get().folder), getattr(one, "baseFilename", None)

    for logger in map(logging.getLogger, loggers):  # in place of its earlier self, as after a `detach`
        logger.handlers = [*(one for one in logger.handlers if role(one) != role(handler)), handler]


def standard_stream(name: str) -> object:
    return getattr(sys, name)


def _named_loggers() -> list[logging.Logger]:
    return [one for one in list(logging.root.manager.loggerDict.values()) if type(one) is logging.Logger]


def _users_loggers(variables: Iterable[object]) -> list[logging.Logger]:
    """A library's own handlers are added again when it is imported."""
    users = {logging.root, *(one for one in variables if type(one) is logging.Logger)}
    users.update(one for one in _named_loggers() if one.name == "__main__")
    return sorted(users, key=lambda one: one.name)


def _stream_name(stream: object) -> str | None:
    return next((name for name in _STREAMS if stream is getattr(sys, name)), None)


def _target(handler: logging.Handler, folder: Path) -> tuple[str, str] | None:
    """None for one that cannot be made again."""
    if type(handler) is logging.FileHandler and (relative := leads_inside(handler.baseFilename, folder)):
        return "file", relative
    if type(handler) is logging.StreamHandler and (name := _stream_name(handler.stream)):
        return "stream", name
    return None


def _style(handler: logging.Handler) -> tuple[str | None, str | None, str] | None:
    formatter = handler.formatter
    if not formatter:
        return None
    marks = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
    return formatter._fmt, formatter.datefmt, marks.get(type(formatter._style), "%")
