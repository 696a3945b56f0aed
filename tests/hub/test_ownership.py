"""Who may change what in the hub, read from its source."""

import ast
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import jupyter_gpuext.hub
from jupyter_gpuext.hub.state.records import BoxRecord, SessionRecord

HUB = Path(jupyter_gpuext.hub.__file__).parent
TREES = {path.relative_to(HUB).as_posix(): ast.parse(path.read_text("utf-8")) for path in HUB.rglob("*.py")}


def files_that(matches):
    return {name for name, tree in TREES.items() if any(map(matches, ast.walk(tree)))}


def writes_to_fields():
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield name, ast.unparse(node.value), node.attr


def test_one_file_changes_a_sessions_state_and_lease():
    def calls(name):
        return lambda node: isinstance(node, ast.Call) and ast.unparse(node.func).endswith(name)

    for name in ("advance", "session.use", "Lease"):
        assert files_that(calls(name)) == {"session/lifecycle.py"}, name


def test_no_file_reaches_for_the_lock_or_the_state_of_another_object():
    def reaches(node):
        is_private = isinstance(node, ast.Attribute) and node.attr in ("_lock", "_fire", "_save")
        return is_private and ast.unparse(node.value) != "self"

    assert files_that(reaches) == set()


def test_each_field_of_a_row_is_written_by_one_file_besides_the_rows_own_methods():
    columns = {one.name for row in (BoxRecord, SessionRecord) for one in fields(row)}
    writers = defaultdict(set)
    for name, owner, field in writes_to_fields():
        if field in columns and owner.endswith(("record", "box", "head")):
            writers["session" if owner.endswith("record") else "box", field].add(name)
    assert writers["session", "state"] == {"session/lifecycle.py"}
    assert {field: names for field, names in writers.items() if len(names) > 1} == {}
