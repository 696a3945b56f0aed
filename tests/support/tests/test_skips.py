import os
import subprocess
import sys

import pytest

from tests.support.kernel import ROOT

WAYS = {
    "in the test": "def test(): pytest.skip({!r})",
    "in a fixture": "@pytest.fixture\ndef box(): pytest.skip({!r})\ndef test(box): pass",
    "by a mark": "@pytest.mark.skipif(True, reason={!r})\ndef test(): pass",
    "of a module": "pytest.skip({!r}, allow_module_level=True)",
}


@pytest.mark.parametrize("way", WAYS)
def test_only_an_unexpected_skip_fails(tmp_path, way):
    for name, reason in {"expected": "there is no CUDA GPU", "unexpected": "a box needs root"}.items():
        (tmp_path / f"test_{name}.py").write_text(f"import pytest\n{WAYS[way].format(reason)}")
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", "--continue-on-collection-errors"]
    environ = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert done.returncode == 1 and "1 skipped" in done.stdout
    assert "a box needs root\nCI does not expect this skip" in done.stdout and "CUDA" not in done.stdout
