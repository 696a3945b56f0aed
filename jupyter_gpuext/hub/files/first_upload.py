"""What `attach` says and asks about the files that it is about to send."""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ...home import Home
from ...model.errors import GpuextError, needs_consent
from ...model.text import counted, printable, some
from ...model.units import format_bytes, format_duration
from ...settings import Settings, read_text
from ...sync.disk.ignore import IGNORE_FILE, IgnoreFile, literal
from ...sync.scan.folder_size import FolderSize, largest, measure_folder
from ..state.events import Reporter
from ..state.link_speeds import ASSUMED_BYTES_PER_S, last_speed
from ..state.records import Setup
from .includes import ignore_file_of, outermost
from .open_sync import left_out_of

CONSENT_BYTES = 2_000_000_000
CONSENT_PATHS = 200_000
#: An upload that takes longer is announced before it starts.
LONG_S = 60


@dataclass
class Upload:
    """The size of the project or of an included path, and how long the link takes for that."""

    folder: Path
    size: FolderSize
    bytes_per_s: float | None
    #: The notebook's folder in it, which is never offered to be left out.
    start: str = ""

    @property
    def seconds(self) -> float:
        return self.size.sizes[""] / (self.bytes_per_s or ASSUMED_BYTES_PER_S)

    @property
    def line(self) -> str:
        speed = f"{format_bytes(self.bytes_per_s or ASSUMED_BYTES_PER_S)}/s"
        basis = f"the link's last {speed}" if self.bytes_per_s else f"an assumed {speed}"
        time = f"about {format_duration(self.seconds)} at {basis}" if self.seconds >= 1 else "under a second"
        amount = f"{format_bytes(self.size.sizes[''])} in {counted(self.size.counts[''], 'file')}"
        return printable(f"The box gets {self.folder}: {amount}, which takes {time}.")

    @property
    def too_large(self) -> dict[str, str]:
        """If it needs consent: the paths that hold most of it, and how much each does."""
        sizes, counts = self.size
        if sizes[""] > CONSENT_BYTES:
            return {path: format_bytes(sizes[path]) for path in self._largest(sizes)}
        if counts[""] > CONSENT_PATHS:
            return {path: counted(counts[path], "file") for path in self._largest(counts)}
        return {}

    @property
    def needs_consent(self) -> bool:
        return self.size.sizes[""] > CONSENT_BYTES or self.size.counts[""] > CONSENT_PATHS

    @property
    def advice(self) -> str:
        if not (parts := self.too_large):
            return f"A line in {IGNORE_FILE} leaves a part out." * self.folder.is_dir()
        listed = some((f"{path} ({amount})" for path, amount in parts.items()), 3)
        example = literal(next(iter(parts)))
        return printable(f"Most of it is in {listed}. A line such as `{example}` in {IGNORE_FILE} leaves a part out.")

    def _largest(self, amounts: Counter[str]) -> list[str]:
        return largest(amounts, keep=f"{self.start}/")[:3]


async def measure_uploads(setup: Setup, synced: Setup | None, home: Home) -> list[Upload]:
    """Of the folder and what is included, but for what a session that goes on as `synced` has already."""
    before = [synced.folder, *Settings(**synced.settings).include] if synced else []
    named = [setup.folder, *outermost(Settings(**setup.settings).include, Path(setup.folder))]
    return [await asyncio.to_thread(_measure, Path(text), setup, home) for text in named if text not in before]


def _measure(path: Path, setup: Setup, home: Home) -> Upload:
    speed = last_speed(home, setup.target)
    if path == Path(setup.folder):
        ignore_file = IgnoreFile(path, left_out_of(path, home, Settings(**setup.settings).data))
        return Upload(path, measure_folder(path, ignore_file), speed, setup.start)
    if path.is_file():
        return Upload(path, FolderSize(Counter({"": path.stat().st_size}), Counter({"": 1})), speed)
    return Upload(path, measure_folder(path, ignore_file_of(path, home)), speed)


async def agree_on_upload(upload: Upload, setup: Setup, home: Home, report: Reporter) -> Upload:
    """A user who says no to a large one is offered each of its largest paths to leave out."""
    if not upload.needs_consent:
        (report.notice if upload.seconds > LONG_S else report.progress)(upload.line)
    while upload.needs_consent:
        text = f"{upload.line} {upload.advice}".strip()
        answer = await report.ask(f"{text} Upload it all?", "confirm")
        if answer == "yes":
            break
        offered = upload.too_large.items() if answer else ()
        how = f"It is added to {IGNORE_FILE}, and then synced in neither direction."
        chosen = [path for path, amount in offered if await report.confirm(f"Leave out {path} ({amount})? {how}")]
        if not chosen:
            raise needs_consent(text, "Or add --yes to upload it all.")
        _leave_out(upload.folder / IGNORE_FILE, chosen)
        upload = await asyncio.to_thread(_measure, upload.folder, setup, home)
    return upload


def _leave_out(file: Path, paths: list[str]) -> None:
    lines = [*read_text(file).splitlines(), *map(literal, paths)]
    try:
        file.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    except OSError as error:
        raise GpuextError(f"Cannot write {file}: {error.strerror}. Check its permissions.") from None
