"""The project's code on the box: edited modules."""

import os

from tests.support.pair import write


def test_edited_modules_are_reloaded(laptop):
    module, text = laptop.folder / "package/m.py", "value = {0}\nclass Net:\n    def answer(self): return {0}\n".format
    write(laptop.folder / "package/__init__.py", "print('package runs')")
    write(module, text(1))
    kernel = laptop.attached()
    kernel.run("import package.m\nfrom package.m import Net\nnet = Net()")
    write(module, text(2))
    os.utime(module, (1e9, 1e9))
    assert kernel.value("package.m.value, net.answer()") == (2, 2)

    write(module, "def broken(:")
    for _ in range(2):
        cell = kernel.run("net.answer()")
        assert cell.result == "2" and "package.m could not be reloaded" in cell.stderr and "SyntaxError" in cell.stderr
    write(module, text(3))
    write(laptop.folder / "package/__init__.py", "print('edited')")
    cell = kernel.run("package.m.value, net.answer()")
    assert (cell.result, cell.stdout, cell.stderr) == ("(3, 3)", "edited\n", "")

    kernel.run("%gpu sleep")
    kernel.run("pass")
    write(module, text(4))
    assert kernel.value("net.answer()") == 4
    kernel.run("%gpu attach --autoreload off")
    write(module, text(5))
    assert kernel.value("net.answer()") == 4


def test_a_module_that_a_cell_writes_and_imports_runs_once(laptop):
    kernel = laptop.attached()
    assert kernel.run("open('made.py', 'w').write('print(1)')\nimport made").stdout == "1\n"
    assert kernel.run("open('made.py', 'w').write('print(2)');").stdout == ""
    assert [kernel.run("pass").stdout for _ in range(2)] == ["2\n", ""]
