"""Programs that nobody here wrote drive an attached kernel."""

import io
import os
import subprocess
import unittest
from unittest import mock

import jupyter_kernel_test
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tests.support.laptop import BIN
from tests.support.waiting import PATIENCE_S


def kernel_checks(kernel):
    class Checks(jupyter_kernel_test.KernelTests):
        language_name, file_extension = "python", ".py"
        code_hello_world = "print('hello, world')"
        code_stderr = "import sys; print('oops', file=sys.stderr)"
        completion_samples = ({"text": "zi", "matches": {"zip"}},)
        complete_code_samples = ("1", "print('x')", "def f(x):\n  return x\n\n\n")
        incomplete_code_samples = ("print('''x", "def f(x):\n  x*2")
        invalid_code_samples = ("import = 7q",)
        code_page_something = "zip?"
        code_generate_error = "raise ValueError('no')"
        code_execute_result = (
            {"code": "1+2+3", "result": "6"},
            {"code": "[n*n for n in range(4)]", "result": "[0, 1, 4, 9]"},
        )
        code_display_data = (
            {"code": "from IPython.display import HTML; display(HTML('<b>x</b>'))", "mime": "text/html"},
        )
        code_history_pattern = "1?2*"
        supported_history_operations = ("tail", "range", "search")
        code_inspect_sample = "zip"
        code_clear_output = "from IPython.display import clear_output; clear_output()"

        def execute_helper(self, *args, **options):
            """It allows each message 0.1 s, which a busy machine does not always keep to."""
            channel, get = self.kc.iopub_channel, self.kc.iopub_channel.get_msg
            with mock.patch.object(channel, "get_msg", lambda timeout: get(timeout=PATIENCE_S)):
                return super().execute_helper(*args, **options)

        @classmethod
        def setUpClass(cls):
            cls.km, cls.kc = kernel.manager, kernel.client

        @classmethod
        def tearDownClass(cls):
            pass

    suite = unittest.defaultTestLoader.loadTestsFromTestCase(Checks)
    result = unittest.TextTestRunner(io.StringIO()).run(suite)
    return result.testsRun, {str(test): trace for test, trace in (*result.failures, *result.errors, *result.skipped)}


@pytest.mark.slow
def test_jupyter_kernel_test_gives_the_same_results(laptop, python):
    plain = kernel_checks(laptop.kernel("plain.ipynb", python=python, IPYTHONDIR=str(laptop.root / "plain")))
    attached = kernel_checks(laptop.attached(python=python))
    assert attached == plain
    # IPython numbers the current session 0 in a range of history, which the checks hold against it.
    assert plain[0] == 12 and all("hist_access_type='range'" in name for name in plain[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["papermill", "in.ipynb", "out.ipynb", "-k", "python3", "-p", "factor", "7"],
        ["jupyter-execute", "in.ipynb", "--output=out"],
    ],
    ids=["papermill", "nbclient"],
)
def test_a_notebook_whose_first_cell_attaches(laptop, command):
    cells = [
        new_code_cell("%gpu attach local"),
        new_code_cell("factor = 7", metadata={"tags": ["parameters"]}),
        new_code_cell("import os\nopen('made.txt', 'w').write(os.environ['GPUEXT_BOX'])\nprint('done')\n6 * factor"),
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(new_notebook(cells=cells, metadata=metadata), laptop.folder / "in.ipynb")
    subprocess.run([BIN / command[0], *command[1:]], cwd=laptop.folder, env=laptop.env, check=True)
    executed = nbformat.read(laptop.folder / "out.ipynb", 4)
    nbformat.validate(executed)
    assert [cell.execution_count for cell in executed.cells] == list(range(1, len(executed.cells) + 1))
    printed, result = executed.cells[-1].outputs
    assert (printed.text, result.data["text/plain"]) == ("done\n", "42")
    assert (laptop.folder / "made.txt").read_text() == laptop.session().box_id
    assert not [name for name in os.listdir(laptop.folder) if "conflict" in name]
