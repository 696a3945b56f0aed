"""Vast's offer search, kept narrow and cached, since Vast counts the rows that it returns against a daily quota."""

from __future__ import annotations

import itertools
import json
import string
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....model.filters import Filters, is_in, narrow
from ....model.gpus import MEMORY_TOLERANCE, MODELS, identify
from ....model.offers import Offer
from ....model.wishes import Wish
from ...accounts import Account

ROWS_A_DAY = 20_000
#: For a search, for one that must look further, and for showing what the filters left out.
FEW_ROWS = 64
MOST_ROWS = 512
SAMPLE_ROWS = 16
#: Fewer fitting offers than this leave too little to fail over to.
ENOUGH = 8
FRESH_S = 60


class Searches:
    """Vast's offer search, with a cache of recent results."""

    def __init__(self) -> None:
        #: By query, when it was answered, for how long that is used, and the rows.
        self._answers: dict[str, tuple[float, float, list[Any]]] = {}

    def forget(self) -> None:
        self._answers.clear()

    async def offers(
        self, account: Account, wish: Wish, spot: bool, read: Callable[[list[Any]], list[Offer]]
    ) -> list[Offer]:
        """`read` turns rows into offers."""
        settings = account.access.settings
        filters = Filters(spot=True) if wish.offer else settings.filters(wish.count)

        def fitting(rows: list[Any], by: Filters) -> list[Offer]:
            return narrow([offer for offer in read(rows) if wish.admits(offer.gpu)], by.rules())

        async def search(query: dict[str, Any], limit: int) -> list[Any]:
            key = json.dumps([account.url, account.key and account.key.fingerprint, query, limit])
            now = account.access.clock.now()
            self._answers = {key: one for key, one in self._answers.items() if 0 <= now - one[0] < one[1]}
            if answer := self._answers.get(key):
                return answer[2]
            reply = await account.api.call("POST", "/api/v0/bundles/", {**query, "limit": limit})
            rows = account.api.part(reply, "offers", list)
            # With nothing to take, it is asked again and again, which must not use up the day.
            paced_s = min(len(rows), limit) * (1 + settings.spot) * 86400 / ROWS_A_DAY
            life_s = FRESH_S if fitting(rows, filters) else paced_s if len(rows) >= SAMPLE_ROWS else 0
            self._answers[key] = now, life_s, rows
            return rows

        wide = {
            **_of_wish(wish),
            **{name: {"eq": True} for name in ("verified", "rentable")},
            **{name: {"eq": False} for name in ("rented", "external")},
            "direct_port_count": {"gte": 1},
            "allocated_storage": settings.disk,
            "type": "bid" if spot else "on-demand",
            "order": [["min_bid" if spot else "dph_total", "asc"]],
        }
        query = wide | _of_filters(filters)
        at_any_price = replace(filters, max_price=None)
        rows = await search(query, FEW_ROWS)
        is_by_value = settings.sort != "price" and len(wish.models) != 1
        if len(rows) >= FEW_ROWS and (is_by_value or len(fitting(rows, at_any_price)) < ENOUGH):
            others = _other_models(rows, wish)
            rows = await search(query | ({"gpu_name": {"notin": others}} if others else {}), MOST_ROWS)
        if query != wide and not fitting(rows, at_any_price):
            sample = read(await search(wide, SAMPLE_ROWS))
            return [*read(rows), *(one for one in sample if not narrow([one], at_any_price.rules()))]
        return read(rows)


def _of_wish(wish: Wish) -> dict[str, Any]:
    """By figures and not by name, so that a new spelling of Vast's still finds its GPU."""
    named = (wish.offer or "::").split(":")[1]
    if named.isdecimal():
        return {"ask_contract_id": {"eq": int(named)}}  # a search by `id` finds nothing
    query: dict[str, Any] = {"num_gpus": {"eq": wish.count}} if wish.count else {}
    if wish.unknown_models:
        return query
    rows = [row for one in wish.models for row in MODELS[one.model]]
    if sizes := [row.memory_gb or 0 for row in rows] + [wish.min_memory_gb] * bool(wish.min_memory_gb):
        query["gpu_ram"] = {"gte": int(min(filter(None, sizes)) * 1000 * (1 - MEMORY_TOLERANCE))}
    if rows and not wish.min_memory_gb and all(row.compute_capability for row in rows):
        query["compute_cap"] = {"in": sorted({round(100 * (row.compute_capability or 0)) for row in rows})}
    return query


def _of_filters(filters: Filters) -> dict[str, Any]:
    """No stricter than our own rules, which are applied to the answer too. `cpu_ram` is the whole host's."""
    least = {
        "reliability": filters.min_reliability,
        "inet_down": filters.min_net,
        "disk_space": filters.disk,
        "cuda_max_good": filters.min_cuda,
        "cpu_cores_effective": filters.min_cpus,
        "cpu_ram": filters.min_ram * 1000,
    }
    query: dict[str, Any] = {name: {"gte": value} for name, value in least.items() if value}
    if filters.secure:
        query["datacenter"] = {"eq": True}
    if filters.regions and all(len(one) == 2 or one == "europe" for one in filters.regions):  # it knows only countries
        codes = map("".join, itertools.product(string.ascii_uppercase, repeat=2))
        query["geolocation"] = {"in": [code for code in codes if is_in(code, filters.regions)]}
    return query


def _other_models(rows: list[Any], wish: Wish) -> list[str]:
    """Vast's own names for those in `rows` that are not wanted at any size."""
    names = {row["gpu_name"] for row in rows if isinstance(row, dict) and isinstance(row.get("gpu_name"), str)}
    if not wish.models or wish.min_memory_gb or wish.unknown_models:
        return []
    wanted = {one.model for one in wish.models}
    wanted |= {"RTX6000"} if "RTX6000Ada" in wanted else set()
    return sorted(name for name in names if identify(name).name not in wanted)
