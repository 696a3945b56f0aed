import contextlib

import pytest

from jupyter_gpuext.providers import http
from tests.support.harness import NAMES, CommandHarness, Harness
from tests.support.waiting import PATIENCE_S


@pytest.fixture(params=[*NAMES, "command"])
def harness(request, clouds, tmp_path, monkeypatch):
    monkeypatch.setattr("jupyter_gpuext.providers.clouds.aws.provider.CATALOG_PATIENCE_S", PATIENCE_S)
    monkeypatch.setattr(http, "TRANSIENT_DELAYS_S", (0.01, 0.01))
    kind = CommandHarness if request.param == "command" else Harness
    with contextlib.closing(kind(request.param, clouds, tmp_path)) as harness:
        yield harness
