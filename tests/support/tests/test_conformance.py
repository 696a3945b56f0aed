"""The check against the vendors' documents is able to fail."""

import pytest

from tests.support.clouds import Clouds, Stock
from tests.support.clouds.api.conformance import FILES, has_document
from tests.support.clouds.customers import LambdaCustomer
from tests.support.clouds.vendors import lambda_cloud

pytestmark = pytest.mark.skipif(not all(map(has_document, FILES)), reason="the vendors' OpenAPI documents are absent")


@pytest.fixture
def lenient(namespaces, tmp_path):
    with Clouds(tmp_path) as clouds:
        clouds["lambda"].stock(Stock("A10", "0.75"))
        customer = LambdaCustomer(clouds, "lambda")
        with customer.http:
            yield clouds, customer


def test_an_accepted_request_that_the_document_does_not_allow(lenient):
    clouds, customer = lenient
    customer.create(userdata="misspelt", firewall_rulesets="not a list")
    customer.call("GET", "/instances", page=2)
    assert sorted(clouds.violations) == [
        "lambda: GET /api/v1/instances query.page: undeclared",
        "lambda: POST /api/v1/instance-operations/launch request.firewall_rulesets: type",
        "lambda: POST /api/v1/instance-operations/launch request.userdata: undeclared",
    ]


def test_a_reply_that_the_document_does_not_allow(lenient, monkeypatch):
    clouds, customer = lenient
    monkeypatch.setattr(lambda_cloud, "_region", lambda name: {"name": 1})
    customer.call("GET", "/regions")
    assert sorted(clouds.violations) == [
        "lambda: GET /api/v1/regions reply.data[].description: required",
        "lambda: GET /api/v1/regions reply.data[].name: type",
    ]
