import contextlib

import pytest

from jupyter_gpuext.sync.scan import index
from tests.support.pair import Pair, write


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """It goes by events, as a large folder does."""
    monkeypatch.setattr(index, "SMALL_TREE", 0)
    with contextlib.closing(Pair(tmp_path)) as pair:
        write(pair.laptop / "anchor", "anchor")
        yield pair


@pytest.fixture(params=["up", "home"])
def ends(request, pair):
    """Where a file is written, and where it is to arrive."""
    pair.flush()
    return (pair.laptop, pair.box) if request.param == "up" else (pair.box, pair.laptop)
