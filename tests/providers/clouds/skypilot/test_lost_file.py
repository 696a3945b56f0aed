"""The bridge with a stand-in for SkyPilot's process, so that this runs where SkyPilot is not installed."""

import asyncio
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from jupyter_gpuext.model.errors import BadKey
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.model.targets import parse_target
from jupyter_gpuext.providers.base import Box
from jupyter_gpuext.providers.clouds.skypilot.clouds import Fluidstack
from jupyter_gpuext.providers.clouds.skypilot.engine import PYTHON_VARIABLE

BOX = Box("fluidstack-0b0b0b0b", parse_target("H100"), Offer("fluidstack", Decimal(1)), "gpuext-its-label", "~/box")


@pytest.mark.parametrize(("environ", "asked"), [({PYTHON_VARIABLE: "python"}, [("down", BOX.label)]), ({}, [])])
def test_a_box_whose_file_is_lost_is_released_by_its_label(tmp_path, environ, asked):
    provider = Fluidstack(tmp_path)
    call = provider.engine.call = AsyncMock()
    asyncio.run(provider.destroy(BOX, SimpleNamespace(environ=environ)))
    assert [(one.args[0], one.kwargs["cluster"]) for one in call.await_args_list] == asked


def test_a_box_that_was_refused_before_any_request_is_released_without_skypilot(tmp_path):
    provider, environ = Fluidstack(tmp_path), {PYTHON_VARIABLE: str(tmp_path / "python"), "PATH": str(tmp_path)}
    access = SimpleNamespace(environ=environ, context=SimpleNamespace(environ=environ), only_keys=[])
    call = provider.engine.call = AsyncMock()
    with pytest.raises(BadKey, match="needs ssh and rsync"):
        asyncio.run(provider.create(replace(BOX, offer=replace(BOX.offer, terms={"gpu": "H100"})), access))
    asyncio.run(provider.destroy(BOX, access))
    assert not call.await_args_list and not provider.may_exist(BOX)
