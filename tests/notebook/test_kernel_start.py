"""What the package does to each kernel of its environment."""

import pytest

from jupyter_gpuext.home import Home
from jupyter_gpuext.notebook import ties

OURS = "jupyter_gpuext.notebook.kernel_start"


def attach_some_notebook(home):
    ties.note(home, ties.Tie("a", "b", is_by_click=True), None)


def test_it_is_loaded_only_while_some_notebook_is_attached(laptop, monkeypatch):
    environ = {"GPUEXT_HOME": "", "XDG_STATE_HOME": "", "HOME": str(laptop.user_home)}
    for name, value in environ.items():
        monkeypatch.setenv(name, value)

    def is_loaded():
        return OURS in laptop.kernel(**environ).value("get_ipython().extension_manager.loaded")

    attach_some_notebook(Home.find())
    assert is_loaded()
    ties.forget(Home.find(), "a")
    assert not is_loaded()


@pytest.mark.parametrize("config", ["ipython_config.py", "ipython_kernel_config.py"])
def test_the_users_extra_extensions_load_beside_ours(laptop, config):
    (profile := laptop.root / "own/profile_default").mkdir(parents=True)
    (profile / config).write_text("c.InteractiveShellApp.extra_extensions = ['IPython.extensions.autoreload']")
    attach_some_notebook(laptop.home)
    kernel = laptop.kernel(IPYTHONDIR=str(profile.parent))
    loaded, modules = kernel.value("get_ipython().extension_manager.loaded, list(__import__('sys').modules)")
    assert {"IPython.extensions.autoreload", OURS} <= loaded
    assert "jupyter_gpuext.notebook.magic" not in modules and not laptop.hubs()


def test_a_cell_runs_though_the_package_does_not_load(laptop):
    attach_some_notebook(laptop.home)
    kernel = laptop.kernel()
    kernel.run("import sys; sys.modules['msgspec'] = None", silent=True)
    ties.note(laptop.client.home, ties.Tie("a", "b", is_by_click=True), str(laptop.folder / "notebook.ipynb"))
    cell = kernel.run("1 + 1")
    assert cell.result == "2" and "gpuext did not load" in cell.stderr
