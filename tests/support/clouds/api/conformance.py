"""Holds accepted requests and successful replies against the vendors' OpenAPI documents, where those are at hand."""

import functools
import json
import re
from pathlib import Path
from urllib.parse import urlsplit

from .waivers import WAIVERS

SPECS = Path(__file__).resolve().parents[5] / "shared" / "providers" / "specs"
FILES = {
    "vast": "vast.yaml",
    "runpod": "runpod.json",
    "lambda": "lambda.json",
    "paperspace": "paperspace.json",
    "thunder": "thunder.json",
    "shadeform": "shadeform.yaml",
}
ABSENT = object()


def has_document(cloud):
    return cloud in FILES and (SPECS / FILES[cloud]).exists()


class Conformance:
    """Checks only when asked, so that it adds nothing to the time that a reply takes."""

    def __init__(self, cloud):
        self._cloud, self._active = cloud, has_document(cloud)
        self._unchecked, self._found = [], {}

    def note(self, request, reply):
        if self._active:
            body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body)
            self._unchecked.append((request, reply.status, body))

    def violations(self):
        while self._unchecked:
            request, status, body = self._unchecked.pop(0)
            operation, findings = _document(self._cloud).check(request, status, json.loads(body) if body else ABSENT)
            for finding in findings:
                if not any(re.fullmatch(waiver, f"{operation} {finding}") for waiver in WAIVERS[self._cloud]):
                    self._found[f"{self._cloud}: {operation} {finding}"] = None
        return list(self._found)


@functools.cache
def _document(cloud):
    text = (SPECS / FILES[cloud]).read_text()
    if FILES[cloud].endswith(".json"):
        return Document(json.loads(text))
    import yaml

    return Document(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


class Document:
    """A finding reads like "request.gpu.count: type": the place, then the rule that is broken there."""

    def __init__(self, content):
        from jsonschema import Draft202012Validator

        self._content = _as_json_schema(content)
        self._validator = Draft202012Validator(self._content)
        self._base = urlsplit(content["servers"][0]["url"]).path.rstrip("/")

    def check(self, request, status, reply):
        path = request.path.removesuffix("/")
        for template in sorted(self._content["paths"], key=lambda template: "{" in template):
            item = self._content["paths"][template]
            operation = item.get(request.method.lower())
            if operation and re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", self._base + template.rstrip("/")), path):
                parameters = [*map(self._resolve, item.get("parameters", []) + operation.get("parameters", []))]
                findings = [*self._query(request.query, parameters), *self._bodies(operation, request, status, reply)]
                return f"{request.method} {template}", findings
        return f"{request.method} {path}", ["operation: undeclared"]

    def _query(self, query, parameters):
        declared = {each["name"]: each for each in parameters if each["in"] == "query"}
        yield from (
            f"query.{name}: required" for name, p in declared.items() if p.get("required") and name not in query
        )
        for name, text in query.items():
            if name not in declared:
                yield f"query.{name}: undeclared"
                continue
            schema = self._resolve(declared[name].get("schema", {}))
            value = text.split(",") if schema.get("type") == "array" else text
            if schema.get("type") in ("integer", "number", "boolean") and re.fullmatch(r"[\d.]+|true|false", text):
                value = json.loads(text)
            yield from self._findings(value, schema, f"query.{name}")

    def _bodies(self, operation, request, status, reply):
        expected = self._resolve(operation.get("requestBody", {}))
        if request.body is None and expected.get("required"):
            yield "request: required"
        elif request.body is not None and (request.body or expected):
            yield from self._body(request.body, expected, "request")
        if (response := operation["responses"].get(str(status))) is None:
            yield f"status {status}: undeclared"
        elif reply is not ABSENT:
            yield from self._body(reply, self._resolve(response), "reply")
        elif self._resolve(response).get("content"):
            yield "reply: required"

    def _body(self, value, holder, where):
        if media := holder.get("content", {}).get("application/json"):
            return self._findings(value, media.get("schema", {}), where)
        return [f"{where}: undeclared"]

    def _findings(self, value, schema, where):
        for error in self._validator.evolve(schema=schema).iter_errors(value):
            place = where + "".join("[]" if isinstance(part, int) else f".{part}" for part in error.absolute_path)
            if error.validator == "required":
                yield from (f"{place}.{name}: required" for name in error.validator_value if name not in error.instance)
            else:
                yield f"{place}: {'null' if error.instance is None else error.validator}"
        yield from self._undeclared(value, [schema], where)

    def _undeclared(self, value, schemas, where):
        """Most of these schemas allow any further field, which would let a misspelt one through."""
        schemas = [branch for schema in schemas for branch in self._branches(schema)]
        if isinstance(value, list):
            for item in value:
                yield from self._undeclared(item, [each["items"] for each in schemas if "items" in each], f"{where}[]")
        elif isinstance(value, dict):
            others = [each["additionalProperties"] for each in schemas if each.get("additionalProperties")]
            for name, item in value.items():
                own = [each["properties"][name] for each in schemas if name in each.get("properties", {})]
                if own or others:
                    yield from self._undeclared(item, own or others, f"{where}.{name}")
                elif any(each.get("properties") for each in schemas):
                    yield f"{where}.{name}: undeclared"

    def _branches(self, schema):
        if isinstance(schema, dict):
            yield (schema := self._resolve(schema))
            for word in ("allOf", "anyOf", "oneOf"):
                for branch in schema.get(word, []):
                    yield from self._branches(branch)

    def _resolve(self, node):
        while "$ref" in node:
            node = functools.reduce(dict.__getitem__, node["$ref"].split("/")[1:], self._content)
        return node


def _as_json_schema(node):
    if isinstance(node, list):
        return [*map(_as_json_schema, node)]
    if not isinstance(node, dict):
        return node
    node = {str(name): _as_json_schema(value) for name, value in node.items()}
    if node.get("nullable") is True:  # OpenAPI 3.0
        node |= {"type": [node["type"], "null"]} if isinstance(node.get("type"), str) else {}
        node |= {"enum": [*node["enum"], None]} if "enum" in node else {}
    # Thunder's generator writes each body as "exactly one of: any object, this object", which no good body meets.
    if len(node.get("oneOf", ())) == 2 and node["oneOf"][0] == {"type": "object"}:
        return node["oneOf"][1]
    return node
