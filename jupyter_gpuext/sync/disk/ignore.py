"""Which paths the sync leaves alone, and which it refuses."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...model.errors import UsageError
from ...model.text import printable, quoted
from ...protocol.entries import ancestors
from ...settings import FOLDER_FILE, read_text
from . import patterns
from .stamps import stamp_of, unsettled_for_s

IGNORE_FILE = ".gpuignore"
MAX_LINE = 500
#: The start of the names of our own temporary files in the folder.
OWN_PREFIX = ".gpuext-"
#: A folder that holds one of these is a Python environment, whatever its name.
ENVIRONMENT_MARKS = frozenset(("pyvenv.cfg", "conda-meta"))
SECRETS = (
    *(".env", ".env.*", ".envrc", ".netrc", ".pypirc", ".ssh/", ".aws/", ".gnupg/", "kaggle.json"),
    *("*.pem", "*.key", "*.p12", "id_rsa*", "id_ecdsa*", "id_ed25519*"),
)
BUILT_IN = (
    *(".git", ".hg", ".svn"),
    *(".venv", "venv/", ".conda/", ".pixi/", ".tox/", ".nox/", "node_modules/"),
    *("__pycache__/", "*.pyc", ".ipynb_checkpoints/", ".virtual_documents/", ".cache/", ".*_cache/"),
    *(".DS_Store", "Thumbs.db", ".~*", ".*.swp", ".nfs[0-9a-f]*"),
    *SECRETS,
)
_NOT_INSIDE = "it is not a path inside the folder"


def literal(path: str) -> str:
    """A pattern that matches just this path."""
    return "/" + re.sub(r"([*?\[\]\\ ])", r"\\\1", path)


def is_secret(path: Path) -> bool:
    """Whether it, or a folder above it, has a name under which keys are kept."""
    return any(fnmatch.fnmatchcase(name.lower(), pattern.rstrip("/")) for name in path.parts for pattern in SECRETS)


class IgnoreRules:
    """The ignore patterns in force: the built-in ones, then the user's. A line with `!` brings a path back."""

    def __init__(self, lines: Sequence[str] = ()) -> None:
        self.lines = list(lines)
        parsed = [patterns.parse(line) for line in (*BUILT_IN, *lines, f"{OWN_PREFIX}*")]
        self._last_first = [pattern for pattern in reversed(parsed) if pattern]
        self._may_match = re.compile("|".join(p.last_name for p in self._last_first if not p.brings_back)).match
        self._folder_refusal = functools.lru_cache(maxsize=4096)(self._refuse_folder)

    def ignores(self, path: str, is_dir: bool) -> bool:
        """For a path whose folders are not ignored. Most names are cleared without trying each pattern."""
        if not self._may_match(path.rpartition("/")[2]):
            return False
        names = path.split("/")
        return next((not p.brings_back for p in self._last_first if p.matches(names, is_dir)), False)

    def refusal(self, path: str, is_dir: bool) -> str | None:
        """Why a path that came from the other side must not be touched, if so."""
        folder, slash, _ = path.rpartition("/")
        return (slash and self._folder_refusal(folder)) or self._refuse_name(path, is_dir)

    def _refuse_folder(self, folder: str) -> str | None:
        if folder.startswith("/"):
            return _NOT_INSIDE
        return next(filter(None, (self._refuse_name(path, True) for path in (folder, *ancestors(folder)))), None)

    def _refuse_name(self, path: str, is_dir: bool) -> str | None:
        name = path.rpartition("/")[2]
        if name in ("", ".", "..") or not is_storable(name):
            return _NOT_INSIDE
        if self.ignores(path, is_dir):
            return "it is ignored"
        # On a disk that folds case, `.GIT/hooks` is `.git/hooks`.
        if name[0] == "." and name != name.casefold() and self.ignores(name.casefold(), True):
            return "it differs from an ignored name only by case"
        return None


def is_storable(text: str) -> bool:
    """Whether the disk would give this very text back, and not fail or give another."""
    try:
        return "\0" not in text and (text.isascii() or os.fsdecode(os.fsencode(text)) == text)
    except UnicodeError:
        return False


class IgnoreFile:
    """A folder's rules, from its own file and those of its subfolders. Each is read again only when it has changed."""

    def __init__(self, folder: Path, also_ignore: Sequence[str] = ()) -> None:
        """`also_ignore` comes last, so that no file can bring it back."""
        self._root = folder
        self._also_ignore = also_ignore
        #: By folder: the stamp of its file, and the lines, written as they would be at the top.
        self._files: dict[str, tuple[int | None, list[str]]] = {"": (None, [])}
        self._rules = IgnoreRules(also_ignore)

    @property
    def folders(self) -> list[str]:
        """Those whose file is known of."""
        return list(self._files)

    def add(self, folders: Iterable[str]) -> None:
        """Add folders in which a scan found an ignore file. The scan must get new rules before it enters them."""
        self._files = dict.fromkeys(folders, (None, [])) | self._files

    def linked_files(self) -> list[str]:
        """The paths in the folder to which its settings and ignore files are links."""
        files = [self._root / FOLDER_FILE, *(self._root / folder / IGNORE_FILE for folder in self._files)]
        root = os.path.realpath(self._root)
        targets = (Path(os.path.realpath(f)) for f in files if os.path.islink(f))
        return [target.relative_to(root).as_posix() for target in targets if target.is_relative_to(root)]

    def rules(self) -> IgnoreRules:
        """The current rules. The object stays the same until the lines change."""
        changed = {
            folder: (stamp, self._read(folder))
            for folder, (known, _) in self._files.items()
            if (stamp := self._stamp(folder)) is None or stamp != known
        }
        if changed:
            self._files = {
                folder: file for folder, file in (self._files | changed).items() if file[0] != 0 or not folder
            }
            # A folder sorts before those in it, and the last line that matches decides.
            lines = [*(line for folder in sorted(self._files) for line in self._files[folder][1]), *self._also_ignore]
            if lines != self._rules.lines:
                self._rules = IgnoreRules(lines)
        return self._rules

    def _stamp(self, folder: str) -> int | None:
        try:
            info = os.stat(self._root / folder / IGNORE_FILE)
        except (FileNotFoundError, NotADirectoryError):
            return None if os.path.islink(self._root / folder / IGNORE_FILE) else 0  # a link that leads nowhere
        except OSError:
            return None
        return None if unsettled_for_s(info) else stamp_of(info)

    def _read(self, folder: str) -> list[str]:
        name = printable(f"{folder}/{IGNORE_FILE}".lstrip("/"))
        lines = []
        for number, line in enumerate(read_text(self._root / folder / IGNORE_FILE).split("\n"), 1):
            if len(line) > MAX_LINE and line[0] != "#":
                raise UsageError(f"Line {number} of {name} is over {MAX_LINE} characters. Shorten it.")
            try:
                if patterns.parse(line):
                    lines.append(patterns.below(literal(folder), line) if folder else line)
            except (ValueError, re.error):
                raise UsageError(
                    f"Line {number} of {name}, {quoted(line)}, is not a pattern. Write it as in .gitignore."
                ) from None
        return lines
