import pytest

from .comparison import Both


@pytest.fixture
def both(laptop):
    return Both(laptop)
