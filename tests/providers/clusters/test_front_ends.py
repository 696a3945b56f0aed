"""Slurm, Kubernetes and the `command` provider, by clicks in each front end."""

import re
import sys

import pytest
from playwright.sync_api import expect

from tests.browser import code_server
from tests.browser.conftest import browser, open_tab  # noqa: F401
from tests.browser.lab import Server, press
from tests.cli.test_run import write_notebook
from tests.support.clouds import Stock
from tests.support.clusters.node import IMAGE
from tests.support.command_table import command_table
from tests.support.waiting import until

# ruff: noqa: F811
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
WHERE = "import os; print('on', os.environ.get('GPUEXT_BOX'))"


@pytest.fixture
def member(stranger, clouds, queue, with_node, namespace):
    """A laptop whose config reaches all three."""
    clouds["lambda"].stock(Stock("H100", "2.50"))
    namespace.cluster.kubeconfig(stranger.user_home / ".kube" / "config", namespace.name)
    lines = [f"env = {sys.executable!r}", f"ssh_config = '{queue.sshd.config_file()}'"]
    stranger.home.config_file.write_text("\n".join([*lines, command_table(clouds, stranger.root, guarded=True)]))
    return stranger


def use_image(laptop):
    """Only now, since an image narrows the offers."""
    laptop.home.config_file.write_text(f"image = '{IMAGE}'\n{laptop.home.config_file.read_text()}")


def test_the_widget_and_the_sidebar(member, queue, namespace, open_tab, tmp_path):
    server = Server(member)
    server.write("trip.ipynb", "%gpu", WHERE)
    tab = open_tab(server, "lab/tree/trip.ipynb")
    tab.until_kernel_is_idle()
    tab.run(0)
    expect(tab.widget.locator(".gpuext-w-row:visible").filter(has_text="command")).to_contain_text("2.50")
    expect(tab.widget.get_by_label("Or your own").locator("option")).to_have_text(
        ["SSH host", "Slurm cluster", "Kubernetes"]
    )
    tab.widget.get_by_label("Or your own").select_option(index=1)
    tab.widget.get_by_label("Address").fill("box/gpu")
    tab.widget.get_by_label("GPUs").fill("a100:2")
    expect(tab.widget).to_contain_text("%gpu attach slurm://box/gpu --gpus=a100:2")
    tab.page.get_by_role("tab", name="GPU Sessions").click()
    expect(tab.sidebar.get_by_role("button", name="Use a Slurm cluster…")).to_be_visible()
    tab.page.screenshot(path=tmp_path / "picker.png")
    press(tab.widget, "Connect")
    until(queue.ours)
    tab.run(1, "on slurm-")
    expect(tab.where).to_contain_text("cluster's rate")

    tab.sidebar.get_by_role("tab", name="Offers").click()
    expect(tab.sidebar.get_by_role("button", name="Attach H100 80 GB on command for $2.50/h")).to_be_visible()
    tab.sidebar.get_by_text("Keys and other places").click()
    expect(tab.sidebar).to_contain_text("The set-up from config.toml works")
    assert not tab.sidebar.get_by_role("button", name="Add a key for Your own commands").count()
    use_image(member)
    press(tab.sidebar, "Use Kubernetes…")
    for question, answer in (("context/namespace", ""), ("GPUs, such as", "")):
        expect(tab.page.get_by_role("dialog")).to_contain_text(question)
        tab.page.get_by_role("dialog").get_by_role("textbox").fill(answer)
        press(tab.page.get_by_role("dialog"), "Ok")
    until(namespace.pods)
    tab.run(1, "on k8s-")
    assert queue.ours() == {}


def test_vs_code(member, queue, namespace, browser, tmp_path):
    if not code_server.PROGRAM.exists() or not code_server.VSIX.exists():
        pytest.skip("`scripts/setup dev` builds the .vsix, and installs code-server if there is a micromamba")
    write_notebook(member.folder / "trip.ipynb", WHERE)
    window = code_server.Window(browser, code_server.start(member))
    try:
        window.open("trip.ipynb")
        window.page.locator(".code-cell-row").first.wait_for()
        window.command("GPU: Attach…")
        expect(window.page.locator(".quick-input-list")).to_contain_text(re.compile(r"\$2.50/h.*command"))
        window.pick("Use a Slurm cluster")
        window.type("Login host", "box")
        window.type("GPUs, such as", "2")
        expect(window.status).to_contain_text("slurm://box")
        window.command("Notebook: Run All")
        expect(window.output()).to_contain_text("on slurm-")

        use_image(member)
        window.command("GPU: Attach to Kubernetes…")
        window.type("context/namespace", "lab")
        window.type("GPUs, such as", "1")
        expect(window.status).to_contain_text(re.compile("k8s://lab/team-.*sleeps in"))
        window.command("Notebook: Run All")
        expect(window.output()).to_contain_text("on k8s-")
        assert queue.ours() == {} and len(namespace.pods()) == 1
    finally:
        window.page.screenshot(path=tmp_path / "last.png")
        window.page.close()
