import pytest

from jupyter_gpuext.checkpoint.storage.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")
