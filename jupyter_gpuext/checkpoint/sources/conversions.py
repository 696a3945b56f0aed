"""Turn the bytes of a file into those in memory: a cast, or 4-bit quantization.

Each step is an exactly rounded operation of IEEE 754, so all machines get the same bytes. Only converting needs NumPy.
"""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any

from ..storage.manifest import CHUNK_BYTES, Format

Formats = tuple[Format, ...]
#: The values that share one scale, by bitsandbytes' default.
_BLOCK = 64
_BITS: dict[Format, float] = {"F64": 64, "F32": 32, "F16": 16, "BF16": 16, "NF4": 4, "SCALES": 32 / _BLOCK}
#: The levels of the NormalFloat type, from the QLoRA paper.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
FLOATS: Formats = ("F32", "F16", "BF16")


def conversions_of(stored: Format, *, quantized: bool) -> list[Formats]:
    """Those that loading and casting a model come to, the likeliest first."""
    halves = [one for one in FLOATS[1:] if one != stored]
    ends: Formats = ("NF4", "SCALES") if quantized else ()
    direct: list[Formats] = [(stored, end) for end in (*FLOATS, "F64", *ends) if end != stored]
    return direct + [(stored, half, end) for half in halves for end in (*FLOATS, *ends) if end != half]


def size_after(size: int, formats: Sequence[Format]) -> int:
    return int(size * _BITS[formats[-1]] / _BITS[formats[0]]) if formats else size


def read_chunk(file: IO[bytes], offset: int, size: int, formats: Sequence[Format], index: int) -> bytes:
    """One chunk of what those bytes of the file become."""
    step = size_after(CHUNK_BYTES, formats[::-1])
    file.seek(offset + index * step)
    return convert(file.read(max(0, min(step, size - index * step))), formats)


def convert(data: bytes, formats: Sequence[Format]) -> bytes:
    """From the first format, through each of the others. Without any, the bytes stay as they are."""
    if not formats:
        return data
    np = importlib.import_module("numpy")
    with np.errstate(all="ignore"):
        for before, after in itertools.pairwise(formats):
            data = _encode(np, _decode(np, data, before), after).tobytes()
    return data


def split(data: bytes, count: int) -> Iterator[bytes]:
    size = len(data) // count
    return (data[start : start + size] for start in range(0, len(data), size))


def _decode(np: Any, data: bytes, kind: Format) -> Any:
    if kind == "BF16":
        values = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = np.frombuffer(data, "<f2" if kind == "F16" else "<f4").astype("<f4", copy=False)
    # Processors differ in what a NaN becomes. With a zero in its place the chunk matches nothing, and travels.
    return np.where(nans, np.float32(0), values) if (nans := np.isnan(values)).any() else values


def _encode(np: Any, values: Any, kind: Format) -> Any:
    if kind == "BF16":
        bits = values.view("<u4")
        return ((bits + (((bits >> 16) & 1) + 0x7FFF)) >> 16).astype("<u2")
    if kind not in ("NF4", "SCALES"):
        return values.astype(f"<f{int(_BITS[kind]) // 8}", copy=False)
    blocks = values[: len(values) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    scales = np.abs(blocks).max(axis=1)
    if kind == "SCALES":
        return scales
    scaled = (blocks * (np.float32(1) / np.maximum(scales, np.float32(1e-38)))[:, None]).reshape(-1)
    levels = np.array(_NF4, "f4")
    codes = np.zeros(len(scaled), "u1")
    for bound in (levels[:-1] + levels[1:]) / 2:
        codes += scaled > bound
    return codes[::2] << 4 | codes[1::2]
