"""Which GPUs a target asks for: `A100`, `A100-80GB`, `H100:8`, `A100,L40S` or `24GB`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .errors import NotFound, UsageError
from .gpus import MODELS, Gpu, Spelling, nearest, read_name
from .hints import SEE_OFFERS, Hint
from .text import quoted

MAX_COUNT = 16
#: As providers write it: 8xH100 or H100x8.
_TIMES = re.compile(r"(?:(?P<before>[0-9]{1,2}) ?x ?)?(?P<name>.*[0-9].*?)(?(before)| ?x(?P<after>[0-9]{1,2}))", re.I)
_MEMORY = re.compile(r"([0-9]{1,4}) ?(?:GB|GIB|G)\+?", re.IGNORECASE)


@dataclass(frozen=True)
class Wish:
    """The GPUs that are asked for: any of `models`, or any with `min_memory_gb`, or any. No `count` is any number."""

    models: tuple[Spelling, ...] = ()
    min_memory_gb: int | None = None
    count: int | None = 1
    #: The id of the one offer that is wanted, for a provider that cannot list them all.
    offer: str | None = None
    #: Whose GPUs `min_memory_gb` stands for.
    vendor: str = "NVIDIA"

    def __str__(self) -> str:
        memory = [f"{self.min_memory_gb}GB"] if self.min_memory_gb else []
        count = "" if self.count in (None, 1) else f":{self.count}"
        return (",".join([*map(str, self.models), *memory]) or "any") + count

    @property
    def unknown_models(self) -> list[str]:
        return [one.model for one in self.models if one.model not in MODELS]

    @property
    def one_count(self) -> int:
        """For a provider that lists one count at a time. Its offers' names hold theirs, as in `x2`."""
        named = re.search(r"x([0-9]{1,2})(?:-secure|-community|:)", self.offer or "")
        return self.count or (int(named[1]) if named else 1)

    def admits(self, gpu: Gpu) -> bool:
        if self.min_memory_gb and (gpu.memory_gb or 0) >= self.min_memory_gb and gpu.vendor == self.vendor:
            return True
        return any(one.fits(gpu) for one in self.models) or not (self.models or self.min_memory_gb)


def looks_like_gpus(text: str) -> bool:
    """A GPU that is newer than our table can be asked for too, so this cannot be a look-up."""
    return bool(re.fullmatch(r"(?=.*[0-9])[\w ,:+()-]+|any(?::.*)?", text, re.IGNORECASE | re.ASCII))


def parse_wish(text: str) -> Wish:
    names, has_count, count = text.partition(":")
    if not has_count and (times := _TIMES.fullmatch(names)) and read_name(times["name"]).model in MODELS:
        count = times["before"] or times["after"]
        names = times["name"]
        has_count = ":"
    if has_count and not (re.fullmatch("[0-9]{1,2}", count.strip()) and 1 <= int(count) <= MAX_COUNT):
        raise UsageError(
            f"{quoted(count)} is not a number of GPUs from 1 to {MAX_COUNT}. Write it like H100:8, or A100,L40S:2."
        )
    models = []
    sizes = []
    for name in filter(None, (part.strip() for part in names.split(","))):
        if memory := _MEMORY.fullmatch(name):
            sizes.append(max(1, int(memory[1])))
        elif name.lower() != "any":
            models.append(read_name(name))
    if not (models or sizes or names.strip().lower() == "any") or any(_is_garbled(one.model) for one in models):
        raise UsageError(f"{quoted(text)} names no GPU. Write it like A100, H100:8 or 24GB.")
    return Wish(tuple(dict.fromkeys(models)), min(sizes, default=None), int(count) if has_count else 1)


def _is_garbled(model: str) -> bool:
    """Such as `-80GB` or `,8xH100`, which would be written back as another wish."""
    times = _TIMES.fullmatch(model)
    is_counted = times and read_name(times["name"]).model in MODELS
    return model not in MODELS and bool(model in ("", "ANY") or _MEMORY.fullmatch(model) or is_counted)


def nobody_offers(wish: Wish) -> NotFound:
    for one in wish.models:
        sizes = sorted({row.memory_gb or 0 for row in MODELS.get(one.model, [])})
        if one.memory_gb and one.memory_gb not in sizes:
            return NotFound(f"Nobody offers {wish}. {one.model} comes with {' or '.join(map(str, sizes))} GB.")
    return NotFound(f"Nobody offers {wish} now.", hint=Hint("Try another GPU, or add --wait 1h to `attach`.", ()))


def unknown_gpu(name: str) -> UsageError:
    close = nearest(name)
    hint = f" The nearest names are {', '.join(close)}." if close else ""
    return UsageError(
        f"Unknown GPU {quoted(name)}.{hint}",
        hint=Hint("See what there is with `offers`, or write a host as ssh://HOST.", (SEE_OFFERS,)),
    )
