"""Where each tensor lies in a file of weights: safetensors, or either format of `torch.save`. No code in one is run."""

from __future__ import annotations

import json
import os
import pickle
import struct
import zipfile
from typing import IO, Any, NamedTuple

_LONGEST_HEADER = 100_000_000
#: By the name of PyTorch's storage class: the type as safetensors names it, and the bytes of one value.
_STORAGES = {
    "Float": ("F32", 4),
    "Half": ("F16", 2),
    "BFloat16": ("BF16", 2),
    "Double": ("F64", 8),
    "Long": ("I64", 8),
    "Int": ("I32", 4),
    "Short": ("I16", 2),
    "Char": ("I8", 1),
    "Byte": ("U8", 1),
    "Bool": ("BOOL", 1),
    "Untyped": ("U8", 1),
}


class Span(NamedTuple):
    """The bytes of one tensor in its file."""

    offset: int
    size: int
    dtype: str


def spans_in(path: str) -> list[Span]:
    """Empty for a file that is none of these. An Arrow file is mapped as it is, so it is one span."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.read(9)
            file.seek(0)
            if path.endswith(".arrow"):
                spans = [Span(0, size, "U8")]
            elif start[8:] == b"{":
                spans = _of_safetensors(file)
            else:
                spans = _of_zip(file) if start.startswith(b"PK") else _of_pickles(file)
        return sorted({span for span in spans if 0 <= span.offset < span.offset + span.size <= size})
    except Exception:  # a broken pickle raises anything
        return []


def _of_safetensors(file: IO[bytes]) -> list[Span]:
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(length, _LONGEST_HEADER)))
    header.pop("__metadata__", None)
    ranges = ((entry["data_offsets"], str(entry["dtype"])) for entry in header.values())
    return [Span(8 + length + int(start), int(end - start), dtype) for (start, end), dtype in ranges]


def _of_zip(file: IO[bytes]) -> list[Span]:
    archive = zipfile.ZipFile(file)
    name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
    with archive.open(name) as content:
        lister = _StorageLister(content)
        lister.load()
    spans = []
    for key, (dtype, _) in lister.storages.items():
        entry = archive.getinfo(f"{name.removesuffix('.pkl')}/{key}")
        file.seek(entry.header_offset + 26)
        name_and_extra = sum(struct.unpack("<HH", file.read(4)))
        spans.append(Span(file.tell() + name_and_extra, entry.file_size, dtype))
    return spans


def _of_pickles(file: IO[bytes]) -> list[Span]:
    """Three pickles about the format, the object, the order of its storages, and then each after its length."""
    for _ in range(4):
        lister = _StorageLister(file)
        lister.load()
    keys = _StorageLister(file).load()
    offset = file.tell()
    spans = []
    for key in keys:
        dtype, size = lister.storages[key]
        spans.append(Span(offset + 8, size, dtype))
        offset += 8 + size
    return spans


class _Anything(dict[Any, Any]):
    """Stands for each class and function that a pickle names."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _StorageLister(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        #: By key, the type and the size in bytes.
        self.storages: dict[str, tuple[str, int]] = {}

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Anything,), {})

    def persistent_load(self, saved: Any) -> None:
        if saved[0] == "storage":
            dtype, width = _STORAGES[saved[1].__name__.removesuffix("Storage")]
            self.storages[saved[2]] = (dtype, width * int(saved[4]))
