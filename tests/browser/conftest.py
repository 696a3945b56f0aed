import pytest

from tests.support.clouds import Stock
from tests.support.kernel import ROOT

from .lab import CHROMIUM, Tab, chromium

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM or not (ROOT / "labextension" / "dist").exists():
        pytest.skip("`scripts/setup dev` builds the sidebar, and Chromium must be on the PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_tab(browser, tmp_path):
    tabs = []

    def open_tab(server, path):
        tabs.append(Tab(browser, server, path))
        return tabs[-1]

    yield open_tab
    for number, tab in enumerate(tabs):
        tab.page.screenshot(path=tmp_path / f"last-{number}.png")
        tab.page.close()
        assert not [fault for fault in tab.faults if "gpuext" in fault]


@pytest.fixture
def stocked(clouds):
    clouds["vast"].stock(Stock("A100-40GB", "0.50", spot=True))
    clouds["vast"].stock(Stock("A100-40GB", "90.00", count=1, region=MARKUP))
    clouds["vast"].stock(Stock("H100", "9.00"))
    clouds["runpod"].stock(Stock("A100-80GB", "1.49"))
    return clouds
