"""The widget in real Notebook 7, by clicks."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.clouds import Stock
from tests.support.waiting import gate, until

from .conftest import MARKUP
from .lab import Server, press
from .test_sidebar import WHERE


@pytest.mark.timeout(600)
def test_the_whole_trip(stocked, renter, open_tab, signals):
    vast, server = stocked["vast"], Server(renter)
    vast.stock(Stock("L4", "0.10", boot="never"))
    server.write("trip.ipynb", "x = 1", "%gpu", WHERE, "x = 2; later = 3", gate(signals / "go"))
    tab = open_tab(server, "notebooks/trip.ipynb")
    widget, rows = tab.widget, tab.widget.locator(".gpuext-w-row:visible")
    tab.until_kernel_is_idle()
    tab.run(0)
    tab.run(1)
    expect(widget).to_contain_text(MARKUP)
    assert widget.locator("img, b").count() == 0
    press(widget, "TFLOPS")
    expect(rows.first).to_contain_text("H100")
    expect(widget.get_by_role("img", name="Price against speed").locator("circle")).to_have_count(4)

    press(widget, "Attach L4 for 0.10 USD an hour")
    until(vast.live)
    expect(widget).to_contain_text(re.compile(r"Asking vast for a box|Waiting for"))
    press(widget, "Cancel")
    expect(widget).to_contain_text("Cancelled")
    until(lambda: not vast.live())

    widget.get_by_label("Allow spot").check()
    press(rows.filter(has_text="(spot)"), "A100")
    expect(rows.filter(has_text="(spot)")).to_contain_text("4.40")
    expect(widget.locator("code", has_text="%gpu attach --offer vast:")).to_contain_text(":spot")
    press(widget, "Attach A100 (spot) for 0.55 USD an hour")
    until(vast.live)
    tab.run(2, re.compile(r"on vast-\w+ with 1"))  # it waits for the attach
    expect(widget).to_contain_text(re.compile(r"Cost so far0\.\d\d USD"))
    expect(tab.where).to_have_text("A100 40 GB · $0.55/h")
    press(widget, "Checkpoint")
    expect(widget).to_contain_text("holds 2 variables")
    expect(widget).to_contain_text("At risknothing")

    tab.start(4)
    expect(widget).to_contain_text("trip · busy")
    vast.live()[0].box.report(utilization=87, memory_used=20_000)
    expect(widget).to_contain_text("87%")
    press(widget, "Sleep")
    press(widget, "No")
    expect(widget.get_by_role("alert")).to_have_text("A cell is running.")
    press(widget, "Ask again")
    expect(widget).to_contain_text("Interrupt it and")
    press(widget, "No")
    (signals / "go").touch()
    expect(widget).to_contain_text("Sleepsin 1")

    tab.run(3)
    press(widget, "Sleep")
    expect(widget.get_by_role("button", name="Wake for up to 0.6")).to_be_visible()
    until(lambda: not vast.live())
    tab.run(2, re.compile(r"on vast-\w+ with 2"))
    earlier = widget.get_by_label("Go back to")
    earlier.select_option(label=earlier.locator("option", has_text=re.compile(r":\sos,\sx$")).first.text_content())
    press(widget, "Restore")
    expect(widget).to_contain_text("Restored 2 variables")
    tab.run(2, "with 1")

    tab.where.click()
    expect(tab.sidebar.get_by_role("region", name="Session trip")).to_be_visible()
    press(widget, "Shut down")
    press(widget, "Yes")
    expect(widget).to_contain_text("trip has ended")
    tab.run(2, "on the laptop with 1")
    assert stocked.leftovers() == []


def test_a_front_end_without_widgets_gets_the_status_as_text(laptop):
    (shown,) = laptop.kernel().run("%gpu").of("display_data")
    assert "No session. Start one with `%gpu attach`" in shown["data"]["text/plain"]
    assert "application/vnd.jupyter.widget-view+json" in shown["data"]
