"""The rules of style that ruff has no check for."""

import ast

from tests.support.kernel import ROOT


def multiple_assignments(source):
    assignments = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign))
    return [one.lineno for one in assignments if {type(one.targets[0]), type(one.value)} == {ast.Tuple}]


def test_the_package_has_one_assignment_to_a_line():
    assert multiple_assignments("a, b = pair\npair = a, b\na, b = 1, 2") == [3]
    files = ROOT.glob("jupyter_gpuext/**/*.py")
    assert [f"{file}:{line}" for file in files for line in multiple_assignments(file.read_bytes())] == []
