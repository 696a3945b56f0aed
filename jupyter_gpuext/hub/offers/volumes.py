"""Find the one volume that `--volume` names."""

from __future__ import annotations

import asyncio
import contextlib
import difflib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from ...link.tasks import within
from ...model.errors import GpuextError, NotFound, Transient, UsageError
from ...model.offers import Volume
from ...model.text import printable, quoted, some
from ...providers.abilities import Volumes, ability
from ...providers.base import Access, Provider
from ...system import private_dir, write_atomically

#: AWS is asked in every region.
TIMEOUT_S = 30


class VolumePins:
    """Remembers which volume `--volume` stood for at each session's latest launch."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, session: str, name: str, volume: Volume) -> None:
        write_atomically(private_dir(self._folder) / f"{session}.json", msgspec.json.encode({name: volume}))

    def find(self, session: str, name: str) -> Volume | None:
        with contextlib.suppress(OSError, ValueError):
            data = (self._folder / f"{session}.json").read_bytes()
            return msgspec.json.decode(data, type=dict[str, Volume]).get(name)
        return None


async def find_volume(clouds: Mapping[str, Provider], access: Access) -> tuple[Volume, list[str]]:
    """Also returns a warning for each provider that could not be asked."""
    able = [name for name, provider in clouds.items() if provider.capabilities.volumes]
    prefix, colon, wanted = access.settings.volume.partition(":")
    if not colon or (prefix := prefix.lower()) not in clouds:
        wanted = access.settings.volume
    elif prefix in able:
        able = [prefix]
    else:
        raise UsageError(f"--volume does not work at {prefix}. Use a volume at {' or '.join(able)}.")
    answers = await asyncio.gather(*(_ask(clouds[name], access) for name in able))
    asked = {name: answer for name, answer in zip(able, answers, strict=True) if answer is not None}
    if not asked:
        raise UsageError(f"--volume needs a key for {' or '.join(able)}. Add one with `gpuext login PROVIDER`.")
    volumes = [one for answer in asked.values() if isinstance(answer, list) for one in answer]
    failures = {name: answer for name, answer in asked.items() if isinstance(answer, GpuextError)}
    warnings = [printable(f"The volumes at {name} could not be listed. {error}") for name, error in failures.items()]
    found = [one for one in volumes if one.id == wanted] or [one for one in volumes if wanted and one.name == wanted]
    found = [one for one in found if one.provider in access.settings.provider] or found
    if len(found) > 1:
        choices = some((f"{one.provider}:{one.id} ({one.zone or one.region})" for one in found), 10)
        raise UsageError(printable(f"Several volumes are named {quoted(wanted)}. Give one of {choices}."))
    if not found:
        if len(failures) == len(asked):
            raise Transient("\n".join(warnings))
        places = " or ".join(name for name in asked if name not in failures)
        missing = f"There is no volume {quoted(wanted)} at {places}. {_nearest(wanted, volumes)}"
        raise NotFound(printable("\n".join([missing, *warnings])))
    await ability(clouds[found[0].provider], Volumes).check_volume(found[0], access)
    return found[0], warnings


async def _ask(provider: Provider, access: Access) -> list[Volume] | GpuextError | None:
    """None where there is no key."""
    try:
        return (
            await within(ability(provider, Volumes).volumes(access), TIMEOUT_S) if await provider.key(access) else None
        )
    except asyncio.TimeoutError:
        return Transient(f"It did not answer within {TIMEOUT_S} seconds. Try again later.")
    except GpuextError as error:
        return error


def _nearest(wanted: str, volumes: list[Volume]) -> str:
    def likeness(one: Volume) -> float:
        return max(difflib.SequenceMatcher(None, wanted.lower(), text.lower()).ratio() for text in (one.name, one.id))

    names = [f"{one.provider}:{one.name or one.id}" for one in sorted(volumes, key=likeness, reverse=True)[:3]]
    return f"The nearest names are {', '.join(names)}." if names else "Make one in the provider's console."
