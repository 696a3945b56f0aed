"""What the sidebar, the widget and the VS Code extension cost their hosts."""

import gzip
import json
import random
import re
import statistics
import sys
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path

from jupyter_gpuext.hub.offers.listing import offer_info
from jupyter_gpuext.model.gpus import identify
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.notebook.widget.offer_plot import plot
from jupyter_gpuext.notebook.widget.offer_table import OfferTable
from tests.browser import code_server
from tests.browser.lab import Server, Tab, chromium
from tests.support.kernel import ROOT

from .measure import Result, medians, new_laptop, timed, within

OFFERS = 5000
#: From a change of a control until the next frame has been drawn, and a bare sort of the same list.
_IN_PAGE = """async ([label, value, offers]) => {
  const fields = [...document.querySelectorAll(".gpuext-field")];
  const control = fields.find((one) => one.firstChild.data === label).lastChild;
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  await frame();
  const started = performance.now();
  control.value = value;
  control.dispatchEvent(new Event("change", { bubbles: true }));
  await frame();
  const drawn = performance.now();
  offers.sort((a, b) => a - b);
  return [(drawn - started) / 1000, (performance.now() - drawn) / 1000];
}"""


def _offers():
    chance, gpus = random.Random(1), [identify(name) for name in ("A100-80GB", "H100", "L4", "RTX 4090")]
    prices = (Decimal(chance.randrange(100, 9000)) / 1000 for _ in range(OFFERS))
    return [
        offer_info(
            Offer(chance.choice(["vast", "runpod"]), price, gpu=chance.choice(gpus), gpu_count=1, name=str(number))
        )
        for number, price in enumerate(prices)
    ]


def offer_lists():
    offers = _offers()
    prices, body = [one.price_per_hour for one in offers], {"offers": list(map(asdict, offers)), "warnings": []}
    with new_laptop() as laptop, chromium() as browser:
        tab = Tab(browser, Server(laptop), "lab")
        tab.page.route("**/gpuext/api/offers*", lambda route: route.fulfill(body=json.dumps(body)))
        tab.page.get_by_role("tab", name="GPU Sessions").click()
        tab.sidebar.get_by_role("tab", name="Offers").click()
        tab.sidebar.get_by_text(f"{OFFERS} found").wait_for()
        tab.sidebar.get_by_role("option", name="RunPod").wait_for(state="attached")
        changes = [("Sort by", "speed"), ("Provider", "vast"), ("Sort by", "value"), ("Provider", "")] * 3
        samples = sorted(tab.page.evaluate(_IN_PAGE, [*change, prices]) for change in changes)
    yield within("Sidebar: filter, sort and draw 5,000 offers (peer: a bare sort)", *samples[len(samples) // 2], 0.1)

    table = OfferTable(lambda: plot(offers, table.chosen))
    table.fill(offers)
    ours, peer = medians(9, lambda: timed(lambda: table.sort_by("TFLOPS")), lambda: timed(lambda: sorted(prices)))
    yield within("Widget: sort 5,000 offers and make the table and the plot (peer: a bare sort)", ours, peer, 0.1)


def page_weight():
    def gzipped(folder):
        return sum(len(gzip.compress(path.read_bytes())) for path in folder.glob("static/*.js")) / 1000

    ours = gzipped(ROOT / "labextension" / "dist")
    peer = gzipped(Path(sys.prefix, "share/jupyter/labextensions/@jupyter-widgets/jupyterlab-manager"))
    what = "The sidebar's scripts and styles, gzipped (peer: ipywidgets' extension)"
    yield Result(what, f"{ours:.0f} kB", f"{peer:.0f} kB", f"{ours:.0f} kB", "under 300 kB", ours / 300)


def _activation_times():
    with new_laptop() as laptop, chromium() as browser:
        window = code_server.Window(browser, code_server.start(laptop))
        window.command("Developer: Show Running Extensions")
        rows = window.page.locator(".runtime-extensions-editor .monaco-list-row")
        times = (rows.filter(has_text=name).inner_text() for name in ("GPU Sessions", "Merge Conflict"))
        ours, peer = (int(re.search(r"Activation: (\d+)", text)[1]) / 1000 for text in times)
        assert not laptop.hubs() and not laptop.home.state.exists(), "something was started"
    return ours, peer


def vscode():
    ours, peer = map(statistics.median, zip(*(_activation_times() for _ in range(5)), strict=True))
    yield within(
        "VS Code: load and activate, with no process started (peer: the built-in Merge Conflict)", ours, peer, 0.1
    )
    size = (ROOT / "vscode" / "dist" / "extension.js").stat().st_size / 1000
    yield Result("VS Code: the bundle", f"{size:.0f} kB", "", f"{size:.0f} kB", "under 300 kB", size / 300)
