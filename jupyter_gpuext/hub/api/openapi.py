"""The OpenAPI document, made from the route table. `python -m jupyter_gpuext.hub.api.openapi` prints it."""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec

from ...model import api
from .via_routes import ROUTES

_JSON = "application/json"


def document() -> dict[str, Any]:
    types = [
        api.Event,
        api.ErrorInfo,
        *(kind for route in ROUTES for kind in (route.returns, route.takes) if kind),
    ]
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")

    def content(kind: Any, media: str = _JSON) -> dict[str, Any]:
        return {media: {"schema": schemas[types.index(kind)]}}

    def operation(path: str, summary: str, responses: dict[str, Any], query: tuple[str, ...] = ()) -> dict[str, Any]:
        places = [
            *((name, "path") for name in re.findall(r"{(\w+)}", path)),
            *((name, "query") for name in query),
        ]
        return {
            "summary": summary,
            "parameters": [
                {"name": n, "in": at, "required": at == "path", "schema": {"type": "string"}} for n, at in places
            ],
            "responses": {
                **responses,
                "default": {"description": "A failure", "content": content(api.ErrorInfo)},
            },
        }

    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        done = {"description": "Done", "content": content(route.returns)}
        if route.returns is api.Outcome:
            done["content"] = {**content(route.returns), **content(api.Event, api.EVENT_LINES)}
        entry = operation(route.path, route.summary, {"200": done}, route.query)
        if route.takes:
            entry["requestBody"] = {"content": content(route.takes)}
        paths.setdefault(route.path, {})[route.method.lower()] = entry
    others: dict[str, tuple[str, dict[str, Any]]] = {
        "/events": (
            "Every session's events",
            {
                "200": {
                    "description": "Server-sent events",
                    "content": content(api.Event, "text/event-stream"),
                }
            },
        ),
        "/sessions/{session}/cells": ("The session's WebSocket", {"101": {"description": "Binary frames"}}),
        "/openapi.json": ("This document", {"200": {"description": "Done"}}),
    }
    paths |= {path: {"get": operation(path, summary, responses)} for path, (summary, responses) in others.items()}
    token = {
        "type": "apiKey",
        "in": "header",
        "name": "Authorization",
        "description": "`token TOKEN`, from hub.json",
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpuext hub", "version": str(api.API_VERSION)},
        "servers": [{"url": api.API_ROOT}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": token}},
    }


if __name__ == "__main__":
    print(json.dumps(document(), indent=1))
