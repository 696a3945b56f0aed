"""Writes files of a checkpoint on the laptop. They come from a stranger's box, so none may lead out of its place."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from ...checkpoint.storage.listing import ContentReader, Packed
from ...checkpoint.storage.store import Store
from ...model.errors import Damaged
from ...system import name_is_forbidden, rename_unless_taken

LEADS_OUT = "it is a link that leads out of what was fetched"


def unpack(files: list[Packed], top: str, store: Store, target: Path) -> dict[str, str]:
    """Makes `target`, whole or not at all, from `top` and the files below it. Returns why any is left out."""
    target.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".gpuext-", dir=target.parent))
    try:
        skipped = _write(files, top, ContentReader(store), staging / "new")
        if os.path.lexists(staging / "new"):
            rename_unless_taken(str(staging / "new"), str(target))
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return skipped


def _write(files: list[Packed], top: str, reader: ContentReader, root: Path) -> dict[str, str]:
    """Links come after all else, so nothing is written through one."""
    skipped = {}
    places = []
    for one in files:
        names = one.entry.name.removeprefix(top).split("/")[1:]
        if any(map(name_is_forbidden, names)):
            skipped[one.entry.name] = "this system does not allow the name"
        elif one.entry.kind == "link" and not _stays_inside(one, len(names) - 1):
            skipped[one.entry.name] = LEADS_OUT
        else:
            places.append((one, root.joinpath(*names)))
    try:
        for one, path in places:
            (path if one.entry.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise Damaged("The checkpoint's list of files is damaged. Restore an earlier one.") from None
    for one, path in sorted(places, key=lambda place: place[0].entry.kind == "link"):
        try:
            if one.entry.kind == "file":
                with open(path, "xb") as file:
                    file.writelines(reader.pieces(one))
            elif one.entry.kind == "link":
                path.symlink_to(one.entry.target)
        except FileExistsError:
            skipped[one.entry.name] = "this disk takes its name for another's"
        except OSError as error:
            if one.entry.kind != "link":
                raise
            skipped[one.entry.name] = f"no link can be made here: {error.strerror}"
    for one, path in places:
        if one.entry.kind != "link" and one.entry.name not in skipped:
            with contextlib.suppress(OSError, OverflowError):
                path.chmod(one.entry.mode & 0o755 | (0o700 if one.entry.kind == "folder" else 0o400))
                os.utime(path, ns=(one.entry.mtime_ns, one.entry.mtime_ns))
    return skipped


def _stays_inside(link: Packed, depth: int) -> bool:
    """A `..` after another name could follow a second link out."""
    names = link.entry.target.split("/")
    ups = names.count("..")
    is_plain = names[0] != "" and not any(name not in (".", "..") and name_is_forbidden(name) for name in names)
    return is_plain and not link.entry.is_absolute and ups <= depth and names[:ups] == [".."] * ups
