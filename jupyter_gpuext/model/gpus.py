"""The GPU table, and how every spelling of a name maps onto it."""

from __future__ import annotations

import difflib
import functools
import re
from dataclasses import dataclass, replace

#: Providers report usable memory, which is up to this much under the nominal size.
MEMORY_TOLERANCE = 0.08


@dataclass(frozen=True)
class Gpu:
    """A GPU model with its memory and speed."""

    name: str
    memory_gb: int | None
    vendor: str | None = None
    compute_capability: float | None = None
    #: Dense FP16 on the tensor cores, and memory bandwidth in GB/s, as the vendor publishes them.
    tflops: float | None = None
    bandwidth: int | None = None
    #: SXM, PCIe or NVL, where that is known.
    form: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, [self.name, self.form, f"{self.memory_gb}GB" * bool(self.memory_gb)]))


_NV = "NVIDIA"
_AMD = "AMD"
_TT = "Tenstorrent"
#: A model's first row stands for it where a provider does not say which it is, so that is the slower one.
TABLE = [
    Gpu("P100", 16, _NV, 6.0, 18.7, 732),
    Gpu("P4000", 8, _NV, 6.1, None, 243),
    Gpu("P5000", 16, _NV, 6.1, None, 288),
    Gpu("P6000", 24, _NV, 6.1, None, 432),
    Gpu("V100", 16, _NV, 7.0, 112, 900),
    Gpu("V100", 32, _NV, 7.0, 112, 900),
    Gpu("T4", 16, _NV, 7.5, 65, 320),
    Gpu("T4G", 16, _NV, 7.5, 65, 320),
    Gpu("A10", 24, _NV, 8.6, 125, 600),
    Gpu("A10G", 24, _NV, 8.6, 70, 600),
    Gpu("A16", 16, _NV, 8.6, 17.9, 200),
    Gpu("A30", 24, _NV, 8.0, 165, 933),
    Gpu("A40", 48, _NV, 8.6, 149.7, 696),
    Gpu("A100", 40, _NV, 8.0, 312, 1555),
    Gpu("A100", 80, _NV, 8.0, 312, 1935),
    Gpu("A100", 80, _NV, 8.0, 312, 2039, "SXM"),
    Gpu("L4", 24, _NV, 8.9, 121, 300),
    Gpu("L40", 48, _NV, 8.9, 181, 864),
    Gpu("L40S", 48, _NV, 8.9, 362, 864),
    Gpu("H100", 80, _NV, 9.0, 756, 2000),
    Gpu("H100", 80, _NV, 9.0, 989, 3350, "SXM"),
    Gpu("H100", 94, _NV, 9.0, 835, 3900, "NVL"),
    Gpu("H200", 141, _NV, 9.0, 835, 4800),
    Gpu("H200", 141, _NV, 9.0, 989, 4800, "SXM"),
    Gpu("GH200", 96, _NV, 9.0, 989, 4000),
    Gpu("B200", 180, _NV, 10.0, 2250, 7700),
    Gpu("B300", 288, _NV, 10.3, 2250, 8000),
    Gpu("RTX2080Ti", 11, _NV, 7.5, 53.8, 616),
    Gpu("RTX3060", 12, _NV, 8.6, 25.5, 360),
    Gpu("RTX3070", 8, _NV, 8.6, 40.6, 448),
    Gpu("RTX3080", 10, _NV, 8.6, 59.5, 760),
    Gpu("RTX3080Ti", 12, _NV, 8.6, 68.2, 912),
    Gpu("RTX3090", 24, _NV, 8.6, 71, 936),
    Gpu("RTX3090Ti", 24, _NV, 8.6, 80, 1008),
    Gpu("RTX4060Ti", 8, _NV, 8.9, 44, 288),
    Gpu("RTX4060Ti", 16, _NV, 8.9, 44, 288),
    Gpu("RTX4070", 12, _NV, 8.9, 58.3, 504),
    Gpu("RTX4070Ti", 12, _NV, 8.9, 80.2, 504),
    Gpu("RTX4080", 16, _NV, 8.9, 97.5, 717),
    Gpu("RTX4080S", 16, _NV, 8.9, 104.4, 736),
    Gpu("RTX4090", 24, _NV, 8.9, 165.2, 1008),
    Gpu("RTX4090D", 24, _NV, 8.9, 147, 1008),
    Gpu("RTX5070", 12, _NV, 12.0, 61.7, 672),
    Gpu("RTX5070Ti", 16, _NV, 12.0, 87.9, 896),
    Gpu("RTX5080", 16, _NV, 12.0, 112.6, 960),
    Gpu("RTX5090", 32, _NV, 12.0, 209.5, 1792),
    Gpu("RTX4000", 8, _NV, 7.5, 57, 416),
    Gpu("RTX5000", 16, _NV, 7.5, 89.2, 448),
    Gpu("RTX6000", 24, _NV, 7.5, 130.5, 672),
    Gpu("RTX8000", 48, _NV, 7.5, 130.5, 672),
    Gpu("A2000", 6, _NV, 8.6, 32, 288),
    Gpu("A2000", 12, _NV, 8.6, 32, 288),
    Gpu("A4000", 16, _NV, 8.6, 76.7, 448),
    Gpu("A4500", 20, _NV, 8.6, 94.6, 640),
    Gpu("A5000", 24, _NV, 8.6, 111.1, 768),
    Gpu("A6000", 48, _NV, 8.6, 154.8, 768),
    Gpu("RTX2000Ada", 16, _NV, 8.9, 48, 224),
    Gpu("RTX4000Ada", 20, _NV, 8.9, 107, 360),
    Gpu("RTX5000Ada", 32, _NV, 8.9, 261, 576),
    Gpu("RTX6000Ada", 48, _NV, 8.9, 364, 960),
    Gpu("RTXPRO6000", 96, _NV, 12.0, 480, 1597),
    Gpu("MI250X", 128, _AMD, None, 383, 3277),
    Gpu("MI300X", 192, _AMD, None, 1307, 5300),
    Gpu("MI325X", 256, _AMD, None, 1307, 6000),
    Gpu("MI355X", 288, _AMD, None, 2500, 8000),
    Gpu("n150", 12, _TT, None, 74, 288),
    Gpu("n300", 24, _TT, None, 131, 576),
]
MODELS = {gpu.name: [row for row in TABLE if row.name == gpu.name] for gpu in TABLE}

_ALIASES = {
    **{name.upper(): name for name in MODELS},
    **{name[3:].upper(): name for name in MODELS if name.startswith("RTX")},
    **{f"RTX{name}": name for name in MODELS if re.fullmatch("A[0-9]{4}", name)},
    **{f"{name.upper()}{card}": name for name in ("n150", "n300") for card in "SD"},
    **dict.fromkeys(("A100X", "A100XL"), "A100"),
    **dict.fromkeys(("RTX4080SUPER", "4080SUPER"), "RTX4080S"),
    **dict.fromkeys(("RTXPRO6000S", "RTXPRO6000WS", "RTXPRO6000WK", "RTXPRO6000SE"), "RTXPRO6000"),
    "A6000ADA": "RTX6000Ada",
    "V100S": "V100",
}
_BRAND = re.compile("^(?:NVIDIA|GEFORCE|TESLA|QUADRO|Q(?=RTX)|AMD|INSTINCT|TENSTORRENT|WORMHOLE)+")
_DETAIL = re.compile(
    r"(?P<form>SXM|PCIE|NVL(?!INK))|(?P<memory>[1-9][0-9]{0,2})(?:GIB|GB|G|Q)|(?P<hbm3>HBM3E?)"
    r"|HBM2E?|NVLINK|OAM|VF|AC|FHHL|GENERATION|BLACKWELL|SERVER|WORKSTATION|MAXQ|EDITION|TENSORCORE|GPU"
)


@dataclass(frozen=True)
class Spelling:
    """A parsed GPU name. `model` is a name of the table, or else the name in capitals and digits alone."""

    model: str
    memory_gb: int | None = None
    form: str | None = None

    def __str__(self) -> str:
        return "-".join(filter(None, [self.model, self.form, f"{self.memory_gb}GB" * bool(self.memory_gb)]))

    def fits(self, gpu: Gpu) -> bool:
        same = self.model == (gpu.name if gpu.name in MODELS else _compact(gpu.name))
        return same and self.memory_gb in (None, gpu.memory_gb) and self.form in (None, gpu.form)


def _compact(text: str) -> str:
    return re.sub("[^A-Z0-9]", "", text.upper())


@functools.lru_cache(maxsize=1024)
def read_name(text: str) -> Spelling:
    """A model matches only if all that follows it is a known detail, so A10 is never read into A100 or A10G."""
    # The socket's generation goes first, while it can still be told from the memory's first digit.
    plain = re.sub("SXM[2-6](?=[^0-9]|$|(?:16|32|40|80)G)", "SXM", text.upper())
    if (sized := re.fullmatch("(.*[^ _-])[ _-]+([0-9]{2,3}) *", plain[:80])) and (bare := read_name(sized[1])):
        sizes = [row.memory_gb for row in MODELS.get(bare.model, []) if bare.memory_gb is None]
        if int(sized[2]) in sizes:  # a size with no unit, as in "a100 80"
            return replace(bare, memory_gb=int(sized[2]))
    compact = _BRAND.sub("", _compact(plain))
    for end in range(min(len(compact), 16), 0, -1):
        if model := _ALIASES.get(compact[:end]):
            details = list(_DETAIL.finditer(compact[end:]))
            if sum(len(detail.group()) for detail in details) != len(compact) - end:
                continue
            found = {name: value for detail in details for name, value in detail.groupdict().items() if value}
            form = {"S": "SXM", "P": "PCIe", "N": "NVL"}.get(found.get("form", "S" * ("hbm3" in found))[:1])
            memory = int(found["memory"]) if "memory" in found else 80 if compact[:end] == "A100XL" else None
            return Spelling(model, memory, form)
    return Spelling(_compact(text))


@functools.lru_cache(maxsize=1024)
def identify(name: str, memory_gb: float | None = None, vendor: str | None = None) -> Gpu:
    """A provider's GPU. One that the table lacks keeps its own name."""
    spelling = read_name(name)
    reported = memory_gb or spelling.memory_gb
    if not (rows := MODELS.get(spelling.model)):
        known_vendor = {one.lower(): one for one in (_NV, _AMD, _TT)}.get((vendor or "").lower())
        return Gpu(" ".join(name.split())[:60], round(reported) if reported else None, known_vendor)
    if spelling.model == "RTX6000" and reported and reported > 40:
        rows = MODELS["RTX6000Ada"]
    sized = [row for row in rows if not reported or is_about(reported, row.memory_gb or 0)]
    row = next((row for row in sized if row.form == spelling.form), (sized or rows)[0])
    return replace(row, memory_gb=row.memory_gb if sized else round(reported or 0), form=spelling.form or row.form)


def is_about(reported_gb: float, nominal_gb: float) -> bool:
    return abs(reported_gb - nominal_gb) <= MEMORY_TOLERANCE * nominal_gb


def nearest(name: str, count: int = 3) -> list[str]:
    typed = re.sub("(?<=[0-9])O+", lambda letters: "0" * len(letters.group()), _BRAND.sub("", _compact(name)))
    close = difflib.get_close_matches(typed, _ALIASES, n=3 * count, cutoff=0.5)
    return list(dict.fromkeys(_ALIASES[alias] for alias in close))[:count]
