"""Damage a reply in one place. A sound list that lacks a machine is believed, so no damage here makes one."""

import io
import json
import zipfile
from xml.etree import ElementTree

from tests.parsers.fuzz import ODD
from tests.support.clouds.vendors.aws_wire import parse

DROPPED = object()
TEXTS = [
    *("", " ", "x", "a b", "../x?y#z", "-1", "0", "NaN", "sNaN", "Infinity", "-Infinity", "1e400", "1e-400", "٣"),
    *("\x1b[2J\x9b", "\0", "a\nb", "\ud800", "x" * 70_000, "9" * 5000),
]
VALUES = [DROPPED, None, True, False, 0, -1, 0.5, 1e308, 10**400, float("nan"), [], {}, [None], [[]], {"new": {}}]
BODIES = [
    *(b"", b"null", b'""', b"0", b"<html>Bad gateway</html>", b"[" * 100_000, b"<a>" * 5000 + b"</a>" * 5000),
    b'{"error": {"message": "\\u001b[2J busy\\n' + b"x" * 5000 + b'"}}',
    b"<Response><Errors><Error><Code>InternalError</Code></Error></Errors></Response>",
]
#: In place of the real limit, which would take a second to reach.
MAX_REPLY_BYTES = 1 << 20


def places(value, path=()):
    if path:
        yield path
    if isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


def damaged(chance, body, machine):
    """`machine` is the id of the one whose row has to stay."""
    roll = chance.random()
    if roll < 0.08:
        return chance.choice([*BODIES, body + b" " * MAX_REPLY_BYTES, body[: len(body) // 2]])
    if body.startswith(b"PK") and roll > 0.2:
        return _in_archive(chance, body)
    if body.startswith((b"{", b"[")) and roll > 0.2:
        return _in_json(chance, body, machine)
    if body.startswith(b"<") and roll > 0.2:
        return _in_xml(chance, body, machine)
    at = chance.randrange(len(body) + 1)
    return body[:at] + chance.choice(ODD) + body[at + chance.randrange(2) :]


def _in_json(chance, body, machine):
    node = root = json.loads(body)
    if not (paths := list(places(root))):
        return body
    *parents, last = chance.choice(paths)
    for step in parents:
        node = node[step]
    old, new = node[last], chance.choice(chance.choice([TEXTS, VALUES]))
    is_omission = (isinstance(old, dict) and new is DROPPED) or (isinstance(old, list) and new == [])
    if is_omission and machine in json.dumps(old):
        new = None
    node.pop(last) if new is DROPPED else node.__setitem__(last, new)
    return json.dumps(root).encode()


def _in_xml(chance, body, machine):
    root = parse(body)
    if not (pairs := [(parent, child) for parent in root.iter() for child in parent]):
        return body
    parent, child = chance.choice(pairs)
    holds_machine = len(child) and machine.encode() in ElementTree.tostring(child)
    if holds_machine or chance.random() < 0.4:
        if not (holds_machine and child.tag == "item"):
            parent.remove(child)
    else:
        child.clear()
        child.text = chance.choice(TEXTS)
    return ElementTree.tostring(root)


def _in_archive(chance, body):
    with zipfile.ZipFile(io.BytesIO(body)) as archive:
        (name,) = archive.namelist()
        rows = [line.split(",") for line in archive.read(name).decode().splitlines()]
    row = chance.choice(rows)
    row[chance.randrange(len(row))] = chance.choice(TEXTS)
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, "\n".join(map(",".join, rows)).encode(errors="surrogatepass"))
    return data.getvalue()
