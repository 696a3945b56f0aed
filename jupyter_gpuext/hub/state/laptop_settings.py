"""The settings that hold for the whole laptop. They are read from `config.toml` as it is now, and never stored."""

from __future__ import annotations

import functools
from pathlib import Path

from ...model.errors import UsageError
from ...settings import LAPTOP_WIDE, Settings, read_file


class LaptopSettings:
    """Reads `config.toml` again whenever it has changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._settings = Settings()
        self._stamp: tuple[int, int] | None = None
        self._was_read = False
        #: Why the cap is not known, while the file has never been readable.
        self.problem: str | None = None

    @staticmethod
    @functools.cache
    def of(path: Path) -> LaptopSettings:
        return LaptopSettings(path)

    def read(self) -> Settings:
        """A file that is half edited does not lift the cap. The next `attach` reports it."""
        try:
            stamp = ((stat := self._path.stat()).st_mtime_ns, stat.st_size)
        except OSError:
            stamp = (0, 0)
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                values = read_file(self._path)
                self._settings = Settings(**{name: values[name] for name in LAPTOP_WIDE if name in values})
                self._was_read = True
                self.problem = None
            except UsageError as error:
                self.problem = None if self._was_read else str(error)
        return self._settings
