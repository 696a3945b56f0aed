"""Which offers can make a group of nodes."""

from __future__ import annotations

from dataclasses import replace

from ...model.errors import Refused, UsageError
from ...model.filters import Filters
from ...model.targets import Target
from ...providers.registry import Providers
from ...settings import Settings


def for_group(filters: Filters, target: Target, settings: Settings, providers: Providers) -> Filters:
    """Raises where none could. The price cap is the group's, so each node gets its share."""
    clouds = providers.clouds()[0]
    able = [name for name, provider in clouds.items() if provider.capabilities.private_network]
    asked = (filters.providers or able) if target.wish else [target.provider]
    if target.wish:
        usable = tuple(name for name in asked if name in able)
    else:
        usable = tuple(name for name in asked if providers[name].capabilities.private_network)
    if not usable:
        raise Refused(
            f"--nodes needs a private network between the nodes, and we have none on {', '.join(asked)}. Nothing was "
            f"started. Use --provider {' or '.join(able)}, `attach local`, or one box with more GPUs, such as H100:8."
        )
    if settings.volume:
        raise UsageError("A volume goes with one box, so --nodes cannot have it. Use --data, which each node fetches.")
    cap = filters.max_price and round(filters.max_price / settings.nodes, 4)
    return replace(filters, providers=usable, max_price=cap)
