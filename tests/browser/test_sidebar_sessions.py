"""A session stays with its notebook through renames, restarts and a Shut Down."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.waiting import gate, until

from .lab import Server, press
from .test_missed_output import kill_kernel

WHERE = "import os; print('on', os.environ.get('GPUEXT_BOX', 'the laptop'), 'with', globals().get('x'))"
ON_A100 = "A100 80 GB · $1.504/h"


def sessions(laptop):
    return {one.name: one for one in laptop.client.sessions()}


@pytest.mark.timeout(600)
def test_renames_a_shared_box_restarts_and_the_way_back(stocked, renter, open_tab, signals):
    cloud, server = stocked["runpod"], Server(renter)
    cells = "x = 1", WHERE, f"print('began', flush=True)\n{gate(signals / 'go')}print('ended')"
    tab = open_tab(server, "lab")
    page, sidebar, dialog = tab.page, tab.sidebar, tab.dialog
    page.locator(".jp-LauncherCard", has_text="GPU notebook").click()
    tab.until_kernel_is_idle()
    for index, code in enumerate(cells):
        tab.cell(index).locator(".cm-content").fill(code)
        page.locator("[data-command='notebook:insert-cell-below']:visible").first.click()
    press(sidebar.locator(".gpuext-offer", has_text="runpod"), "Attach")
    tab.agree("Rent")
    expect(tab.card("Untitled")).to_contain_text("ready")
    tab.run(0)
    page.keyboard.press("Control+S")
    dialog.locator("input[type=text]").fill("first.ipynb")
    tab.agree("Rename and Save")
    expect(tab.card("first")).to_be_visible()
    running = tab.start(2)
    expect(running).to_contain_text("began")

    tab.command("New GPU Notebook")
    expect(sidebar).to_contain_text("for Untitled.ipynb")
    expect(tab.where).to_have_text("Laptop")
    top = sidebar.locator(".gpuext-offer").first
    expect(top).to_contain_text("up for first")
    press(top, "Share the box of first")
    tab.agree("Share")
    expect(tab.card("Untitled")).to_contain_text("Shared withfirst")
    assert sessions(renter)["first"].state == "busy" and cloud.count("create") == 1
    press(tab.card("Untitled"), "Shut down")
    tab.agree("Shut down")
    expect(tab.where).to_have_text("Laptop")
    page.get_by_role("tab", name="first.ipynb").click()
    (signals / "go").touch()
    expect(running).to_contain_text("ended")

    (renter.folder / "sub").mkdir()
    tab.command("Save Notebook As")
    dialog.locator("input").fill("sub/second.ipynb")
    tab.agree("Save")
    card = tab.card("second")
    expect(card).to_have_attribute("data-own", "true")
    tab.until_kernel_is_idle()
    tab.run(1, re.compile(r"on runpod-\w+ with 1"))
    assert sessions(renter)["second"].notebook == str(renter.folder / "sub/second.ipynb")

    tab.restart_kernel()
    expect(card).to_contain_text("The kernel is new")
    expect(tab.where).to_have_text(ON_A100)
    tab.run(1, re.compile(r"on runpod-\w+ with None"))
    expect(card).to_contain_text("from before the kernel's restart are saved")
    press(card, "Resume")
    expect(page.get_by_role("button", name="Undo")).to_be_visible()
    tab.run(1, "with 1")
    assert cloud.count("create") == 1

    renter.cli("down", "second")
    expect(tab.where).to_have_text("Shut down")
    press(card, "Use the laptop")
    expect(tab.where).to_have_text("Laptop")
    tab.run(1, "on the laptop")
    press(card, "Resume")
    tab.agree("Rent")
    expect(tab.where).to_have_text(ON_A100)
    tab.run(1, re.compile(r"on runpod-\w+ with 1"))


@pytest.mark.timeout(600)
def test_notebook_7_after_a_restart_with_a_gpu_line(stocked, renter, open_tab):
    cloud, server = stocked["runpod"], Server(renter)
    server.write("seven.ipynb", "%gpu attach A100-80GB --provider runpod --yes\nx = 7", WHERE)
    tab = open_tab(server, "notebooks/seven.ipynb")
    tab.until_kernel_is_idle()
    tab.run(0)
    expect(tab.where).to_have_text(ON_A100)
    tab.restart_kernel()
    expect(tab.where).to_have_text("Laptop · box still up")
    tab.run(1, re.compile("is still up.*on the laptop with None", re.DOTALL))
    tab.where.click()
    press(tab.card("seven"), "Resume")  # with no question about renting
    expect(tab.where).to_have_text(ON_A100)
    tab.run(1, "with 7")

    tab.page.locator("#jp-title").click()
    tab.dialog.locator("input").fill("eight.ipynb")
    tab.agree("Rename")
    card = tab.card("eight")
    press(card, "Shut down")
    tab.agree("Shut down")
    expect(tab.where).to_have_text("Laptop")
    tab.run(1, "on the laptop")
    expect(card.get_by_role("button", name="Resume")).to_be_visible()
    assert cloud.count("create") == 1


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_move_a_copy_and_a_cell_that_outlives_its_kernel(laptop, open_tab, signals):
    server = Server(laptop)
    server.write("a.ipynb", "x = 1", WHERE, f"print('began', flush=True)\n{gate(signals / 'go')}x = 2; print('ended')")
    (laptop.folder / "sub").mkdir()
    tab = open_tab(server, "lab/tree/a.ipynb")
    page = tab.page
    tab.until_kernel_is_idle()
    tab.command("Attach This Notebook to a Box on This Machine")
    card = tab.card("a")
    expect(card).to_contain_text("ready")
    tab.run(0)
    page.keyboard.press("Control+S")
    page.get_by_role("tab", name="File Browser").click()
    listing = page.locator(".jp-DirListing-item")
    listing.filter(has_text="a.ipynb").click(button="right")
    page.get_by_role("menuitem", name="Cut").click()
    listing.filter(has_text="sub").dblclick()
    expect(listing).to_have_count(0)
    page.locator(".jp-DirListing-content").click(button="right")
    page.get_by_role("menuitem", name="Paste").click()
    until(lambda: sessions(laptop)["a"].notebook == str(laptop.folder / "sub/a.ipynb"))

    shutil.copy(laptop.folder / "sub/a.ipynb", laptop.folder / "a.ipynb")
    copy = open_tab(server, "notebooks/a.ipynb")
    copy.until_kernel_is_idle()
    copy.run(1, "on the laptop")
    expect(copy.where).to_have_text("Laptop")

    tab.where.click()
    running = tab.start(2)
    expect(running).to_contain_text("began")
    kill_kernel(laptop, sessions(laptop)["a"].kernel)
    tab.agree("Ok")
    expect(card).to_contain_text("a cell from before still runs on the box")
    press(card, "Resume")
    expect(page.get_by_text("Attached to local as a").last).to_be_visible()
    expect(tab.sidebar.get_by_role("region", name="Resuming")).to_have_count(0)
    (signals / "go").touch()
    expect(running).to_contain_text("ended")
    tab.run(1, "with 2")

    press(card, "Sleep")
    expect(tab.where).to_contain_text("asleep")
    tab.restart_kernel()
    page.reload()
    expect(card).to_contain_text("The kernel is new")
    press(card, "Shut down")
    tab.agree("Shut down")
    expect(card).to_contain_text("It has been shut down")
    tab.command("Close All Tabs")
    tab.agree("Discard")
    tab.sidebar.get_by_text("Shut down, with saved variables").click()
    press(tab.sidebar, "Resume a")
    expect(tab.where).to_have_text("Local box · free")
    tab.run(1, re.compile(r"on local-\w+ with 2"))
