import pytest

from tests.support.clouds import Stock
from tests.support.clouds.customers import CUSTOMERS


@pytest.fixture
def customer_of(clouds):
    """Gives a customer of the named cloud, which has one H100 in stock."""
    made = []

    def make(name, **fields):
        clouds[name].stock(Stock("H100", "2.50", disk_gb=100, **fields))
        made.append(CUSTOMERS[name](clouds, name))
        return made[-1]

    yield make
    for customer in made:
        customer.http.close()
