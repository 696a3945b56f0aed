"""What `--store` and `checkpoint_exclude` may say."""

from __future__ import annotations

import re
from typing import NamedTuple

from .errors import UsageError
from .text import quoted

_URL = re.compile(r"(s3|r2|gs|az)://([a-z0-9][a-z0-9._-]{1,221})((?:/[\w.=-]+){0,20})/*", re.ASCII | re.IGNORECASE)


class BucketAddress(NamedTuple):
    """A bucket and a prefix, from `--store`."""

    scheme: str
    bucket: str
    prefix: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")


def parse_store(text: str) -> BucketAddress | None:
    """None is the laptop."""
    if text.strip().lower() in ("", "laptop", "off"):
        return None
    match = _URL.fullmatch(text.strip()) if len(text) < 800 else None
    if not match or {".", ".."} & set(match[3].split("/")):  # not echoed: it may hold a key
        raise UsageError("That is not a bucket. Write it like s3://bucket/folder, with s3, r2, gs or az, or `laptop`.")
    return BucketAddress(match[1].lower(), match[2], match[3].strip("/"))


def parse_exclusions(text: str) -> tuple[str, ...]:
    patterns = tuple(filter(None, re.split(r"[,\s]+", text)))
    if len(text) > 4000 or not all(re.fullmatch(r"[\w*?]+", pattern) for pattern in patterns):
        raise UsageError(f"{quoted(text)} is not a list of variables. Write it like frames,cache_*.")
    return patterns
