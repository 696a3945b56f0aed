"""Read a project's requirement files. A line or a file that cannot be read gives a warning, and the rest applies."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import yaml
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ..model.errors import UsageError
from ..model.text import last_lines, quoted
from ..settings import read_text, tomllib
from . import tool_tables
from .index_pages import local_path
from .indexes import PYPI, UNKNOWN, Index, in_uv_table, index_at

MAX_FILE_BYTES = 8 << 20
MAX_FILES = 20
MAX_ENTRIES = 10_000
MAX_LINE = 2000
MAX_WARNINGS = 20
#: PyYAML's time grows with the square of how deep they nest.
MAX_BRACKETS = 500
_INDEX_OPTIONS = {"-i": "--index-url", "-f": "--find-links"} | {
    name: name for name in ("--index-url", "--extra-index-url", "--find-links")
}
_URL = re.compile(r"(?:(?:git\+)?https?|git\+ssh)://\S+")
_FILE_URL = re.compile(r"(?:git\+)?file:\S+")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_OF_AN_INDEX = re.compile(rb"index|find-links|source|(?:^|\s)-(?:[cfir]|-requirement|-constraint)")
_UNREADABLE = (UsageError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass
class Declared:
    """The packages and indexes that a project's files name."""

    requirements: dict[str, Requirement] = field(default_factory=dict)
    #: What a lock or constraints file allows, for packages that something else may bring in.
    limits: dict[str, Requirement] = field(default_factory=dict)
    #: Lines that name a URL or a path, perhaps with `-e`, and where each leads. Then those that leave the folder.
    places: dict[str, str | Path] = field(default_factory=dict)
    outside: set[str] = field(default_factory=set)
    #: What those paths depend on.
    of_local_packages: list[Requirement] = field(default_factory=list)
    #: The project's indexes, and by name the one that a package must come from.
    indexes: list[Index] = field(default_factory=list)
    pinned: dict[str, Index] = field(default_factory=dict)
    #: By URL, the option for an index that the box may be told of, as it holds no password.
    index_options: dict[str, str] = field(default_factory=dict)
    conda_channels: list[str] = field(default_factory=list)
    conda_specs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def folders_down_to(folder: Path, start: str) -> list[Path]:
    """The project's top, and each folder from there to the notebook's."""
    names = [name for name in start.split("/") if name]
    return [folder.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def read_declared(folder: Path, variables: Mapping[str, str] | None = None, start: str = "") -> Declared:
    """`variables` stand for `${NAME}` in the URL of an index. The files nearest to `start` have the last word."""
    reader = _Reader(folder, variables or {})
    reader.indexes_above()
    readers = {
        "requirements.txt": reader.requirements,
        "pyproject.toml": reader.pyproject,
        "pixi.toml": reader.pixi,
        "environment.yml": reader.conda,
        "environment.yaml": reader.conda,
        "uv.toml": reader.uv_settings,
        "poetry.lock": reader.poetry_lock,
        "uv.lock": reader.lock,
    }
    for place, (file, read) in itertools.product(folders_down_to(folder, start), readers.items()):
        name = (place / file).relative_to(folder).as_posix()
        reader.base = place
        try:
            if not os.path.realpath(folder / name).startswith(os.path.join(folder, "")):
                raise UsageError(f"{name} is a link that leads out of the folder.")
            with reader.noting_unknown_indexes(folder / name):
                read(folder / name)
        except UsageError as error:
            reader.found.warnings.append(f"{error} It is not applied.")
        except yaml.MarkedYAMLError as error:
            line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
            reader.found.warnings.append(f"{name} is not applied: {error.problem}{line}. Correct it.")
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            reader.found.warnings.append(f"{name} is not applied: {last_lines(str(error), 2)[:200]}. Correct it.")
        except (LookupError, TypeError, AttributeError):
            reader.found.warnings.append(f"{name} is not applied: it is not laid out as such a file is. Correct it.")
    more = len(reader.found.warnings) - MAX_WARNINGS
    if more > 1:
        reader.found.warnings[MAX_WARNINGS:] = [f"{more:,} more lines of these files are left out."]
    return reader.found


class _Reader:
    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        self._folder = folder
        self._variables = variables
        self.found = Declared()
        #: The folder whose files are being read. As for pip started there, paths count from it.
        self.base = folder
        self._members: dict[str, Path] = {}
        self._seen: set[Path] = set()
        #: By name, the source of those that come from elsewhere than an index, where their names mean nothing.
        self._sourced: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def noting_unknown_indexes(self, path: Path) -> Iterator[None]:
        """A file that cannot be read may still name a private index, or include one that does."""
        try:
            yield
        except Exception:
            with contextlib.suppress(OSError):
                if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
                    self.found.indexes += [UNKNOWN] * bool(_OF_AN_INDEX.search(path.read_bytes().replace(b"\0", b"")))
            raise

    def requirements(self, path: Path, *, are_limits: bool = False) -> None:
        if path in self._seen:
            return
        self._seen.add(path)
        if sum(map(os.path.exists, self._seen)) > MAX_FILES:
            raise UsageError(f"More than {MAX_FILES} requirement files include each other.")
        lines = [line for line in read_text(path, MAX_FILE_BYTES).replace("\\\n", " ").split("\n") if line.strip()]
        if len(lines) > MAX_ENTRIES:
            raise UsageError(f"{path.name} has more than {MAX_ENTRIES:,} lines.")
        self._lines(lines, path, are_limits)

    def pyproject(self, path: Path) -> None:
        table = _read_toml(path)
        tools = table.get("tool", {})
        self._add_sources(self._sources(table, path), path)
        self._note_members(table, path)
        self._of_a_tool(tools.get("poetry", {}).get("dependencies", {}), path)
        self._lines(_strings(table.get("project", {}).get("dependencies", [])), path, False)
        self._pixi(tools.get("pixi", {}), path)

    def pixi(self, path: Path) -> None:
        self._pixi(_read_toml(path), path)

    def uv_settings(self, path: Path) -> None:
        self.found.indexes += in_uv_table(_read_toml(path), path.parent)

    def indexes_above(self) -> None:
        """uv and Poetry look upward for their project, of which the folder may be a part."""
        for folder in self._folder.parents:
            with contextlib.suppress(*_UNREADABLE):
                self.uv_settings(folder / "uv.toml")
            with contextlib.suppress(*_UNREADABLE):
                self._sources(_read_toml(folder / "pyproject.toml"), folder / "pyproject.toml")

    def poetry_lock(self, path: Path) -> None:
        versions: dict[str, list[str]] = {}
        for package in _read_toml(path).get("package", []):
            name = canonicalize_name(package["name"])
            source = package.get("source", {})
            if source.get("type") == "legacy":
                self.found.pinned[name] = index_at(source["url"], path.parent, name=str(source.get("reference", "")))
            if source.get("type") in (None, "legacy") and "version" in package:
                versions.setdefault(name, []).append(package["version"].partition("+")[0])
            elif source.get("type") == "git" and name in self.found.requirements:
                locked = {"git": source["url"], "rev": source["resolved_reference"]}
                self._from_source(self.found.requirements[name], source | locked, path)
        self._hold_to(versions)

    def lock(self, path: Path) -> None:
        versions: dict[str, list[str]] = {}
        for package in _read_toml(path).get("package", []):
            name = canonicalize_name(package["name"])
            source = package.get("source", {})
            if index := source.get("registry"):
                versions.setdefault(name, []).append(package["version"].partition("+")[0])
                self.found.pinned[name] = self._locked_index(index, path)
            elif repository := source.get("git"):
                parts = urlsplit(repository)
                locked = {"git": re.split("[?#]", repository)[0], **dict(parse_qsl(parts.query))}
                self._from_source(Requirement(name), locked | {"rev": parts.fragment}, path)
            elif url := source.get("url"):
                self.found.requirements[name] = Requirement(f"{name} @ {url}")
        self._hold_to(versions)

    def _hold_to(self, versions: dict[str, list[str]]) -> None:
        for pinned, locked in versions.items():
            if len(set(locked)) == 1:  # with several, each is for other platforms, and uv tells which is the box's
                self.found.limits[pinned] = Requirement(f"{pinned}=={locked[0]}")

    def conda(self, path: Path) -> None:
        text = read_text(path, 1 << 20)
        if text.count("[") + text.count("{") > MAX_BRACKETS:
            raise UsageError(f"{path.name} has more than {MAX_BRACKETS} brackets.")
        document: Any = yaml.safe_load(text) or {}
        self.found.conda_channels += [name for name in _strings(document.get("channels") or []) if name != "nodefaults"]
        dependencies = document.get("dependencies") or []
        self._conda_specs(_strings([entry for entry in dependencies if not isinstance(entry, dict)]), path)
        for entry in dependencies:
            if isinstance(entry, dict):
                self._lines(_strings(entry.get("pip") or []), path, False)

    def _locked_index(self, place: str, path: Path) -> Index:
        """The lock does not say whether it is flat, and the project's settings do."""
        index = index_at(place, path.parent, is_flat=not _URL.fullmatch(place))
        if not index.is_public and not index.is_flat:
            self._open_to_box("--extra-index-url", place, index)
        return next((one for one in self.found.indexes if one.url.rstrip("/") == index.url), index)

    def _sources(self, table: dict[str, Any], path: Path) -> dict[str, dict[str, Any]]:
        """Notes the indexes of uv and Poetry, and what is pinned to them. Returns the other sources."""
        uv, poetry = (table.get("tool", {}).get(tool, {}) for tool in ("uv", "poetry"))
        own = list(in_uv_table(uv, path.parent))
        for one in poetry.get("source", []):
            is_explicit = one.get("priority") == "explicit"
            own.append(index_at(one.get("url", PYPI), path.parent, name=str(one["name"]), is_explicit=is_explicit))
        self.found.indexes += own
        by_name = {index.name: index for index in own}
        others = {}
        groups = (group.get("dependencies", {}) for group in (poetry, *poetry.get("group", {}).values()))
        for key, listed in (("index", uv.get("sources", {})), *(("source", group) for group in groups)):
            for name, given in listed.items():
                for source in given if isinstance(given, list) else [given] * isinstance(given, dict):
                    if "marker" in source and not _holds_on_linux(Requirement(f"a; {source['marker']}")):
                        continue
                    if index := by_name.get(source.get(key)):
                        self.found.pinned[canonicalize_name(name)] = index
                    elif key == "index":
                        others[str(canonicalize_name(name))] = source
        return others

    def _from_source(self, requirement: Requirement, source: dict[str, Any], path: Path) -> None:
        """Take a requirement from its git, URL or path source."""
        name = canonicalize_name(requirement.name)
        extras = f"[{','.join(sorted(requirement.extras))}]" * bool(requirement.extras)
        self.found.requirements.pop(name, None)
        if "git" in source:
            at = next((f"@{source[key]}" for key in ("rev", "tag", "branch") if key in source), "")
            address = re.sub(r"^(\w+@[\w.-]+):", r"ssh://\1/", source["git"].removeprefix("git+"))
            url = f"git+{address}{at}"
        elif "path" in source or "workspace" in source:
            place = source.get("path") or self._members.get(name)
            if not place:  # its workspace starts above the folder
                self.found.places[name] = name
                return self.found.outside.add(name)
            return self._unnamed("-e " * bool(source.get("editable", "workspace" in source)), f"{place}{extras}", path)
        else:
            url = source.get("url", "")
        url += f"#subdirectory={source['subdirectory']}" if source.get("subdirectory") else ""
        if _FILE_URL.fullmatch(url):
            return self._unnamed("", url, path)
        if not _URL.fullmatch(url):
            return self._skip(url or requirement.name, path, "the box cannot fetch it")
        requirement.url = url
        requirement.specifier = SpecifierSet()
        self.found.requirements[name] = requirement
        return None

    def _add_sources(self, sources: Mapping[str, dict[str, Any]], path: Path) -> None:
        """A path in one counts from the file that names it."""
        for name, source in sources.items():
            place = {"path": str(path.parent / source["path"])} if "path" in source else {}
            self._sourced[canonicalize_name(name)] = source | place

    def _of_a_tool(self, table: dict[str, Any], path: Path) -> None:
        listed = list(tool_tables.dependencies(table))
        self._add_sources({one.name: one.source for one in listed if one.source}, path)
        self._lines([one.line for one in listed], path, False)

    def _pixi(self, table: dict[str, Any], path: Path) -> None:
        about = table.get("workspace") or table.get("project", {})
        channels = [one["channel"] if isinstance(one, dict) else one for one in about.get("channels", [])]
        self.found.conda_channels += _strings(channels)
        options = table.get("pypi-options") or about.get("pypi-options", {})
        lines = [f"--index-url {options['index-url']}"] if "index-url" in options else []
        self._lines([*lines, *(f"--extra-index-url {url}" for url in options.get("extra-index-urls", []))], path, False)
        for part in tool_tables.pixi_parts(table):
            self._conda_specs(tool_tables.conda_specs(part.get("dependencies", {})), path)
            for name, given in part.get("pypi-dependencies", {}).items():
                if isinstance(given, dict) and "index" in given:
                    self.found.pinned[canonicalize_name(name)] = index_at(given["index"], path.parent, is_explicit=True)
            self._of_a_tool(part.get("pypi-dependencies", {}), path)

    def _conda_specs(self, entries: Iterable[str], path: Path) -> None:
        for entry in entries:
            # A build string is that of the laptop's platform.
            spec = re.sub(r"^([^=<>!~]+==?[^=<>,]+)=[^=]+$", r"\1", entry.strip())
            if not re.fullmatch(r"\w[\w .:/*=<>!~,|+\[\]'-]*", spec):
                self._skip(entry, path, "it is not a conda package")
            elif not re.match(r"(python|pip)\b(?![-.])", spec):
                self.found.conda_specs.append(spec)

    def _note_members(self, table: dict[str, Any], path: Path) -> None:
        patterns = _strings(table.get("tool", {}).get("uv", {}).get("workspace", {}).get("members", []))
        inner = (pattern for pattern in patterns if not re.match(r"/|\.$|.*\.\.", pattern))
        for member in (path.parent, *(one for pattern in inner for one in sorted(path.parent.glob(pattern)))):
            with contextlib.suppress(*_UNREADABLE):
                self._members[canonicalize_name(_read_toml(member / "pyproject.toml")["project"]["name"])] = member

    def _lines(self, lines: list[str], path: Path, are_limits: bool) -> None:
        for raw in lines:
            line = re.sub(r"(?:^|\s)#.*|\s--hash[= ]\S+", "", raw).strip()
            if len(line) > MAX_LINE:
                self._skip(line[:MAX_LINE], path, f"it is over {MAX_LINE:,} characters")
                continue
            try:
                self._line(line, path, are_limits)
            except (OSError, RuntimeError, ValueError, LookupError):  # an impossible path, or an unknown marker
                self._skip(line, path, "it cannot be followed")

    def _line(self, line: str, path: Path, are_limits: bool) -> None:
        option = re.fullmatch(r"(--[\w-]+|-\w)[=\s]*(.*)", line)
        if option:
            self._option(option[1], option[2].strip("'\""), line, path, are_limits)
        elif (
            line.startswith((".", "/"))
            or _URL.fullmatch(line)
            or _FILE_URL.fullmatch(line)
            or re.fullmatch(r"[^@\s]+\.(whl|zip|tar\.gz)", line)
        ):
            self._unnamed("", line, path)
        elif line:
            self._requirement(line, path, are_limits)

    def _option(self, name: str, value: str, line: str, path: Path, are_limits: bool) -> None:
        if name in ("-r", "--requirement", "-c", "--constraint"):
            other = (path.parent / value).resolve() if value.isprintable() else path.parent
            if other.is_relative_to(self._folder) and other.is_file():
                self.requirements(other, are_limits=are_limits or name in ("-c", "--constraint"))
            else:
                self.found.indexes.append(UNKNOWN)
                self._skip(line, path, "there is no such file in the folder")
        elif name in ("-e", "--editable"):
            self._unnamed("-e ", value, path)
        elif name in _INDEX_OPTIONS and value:
            option = _INDEX_OPTIONS[name]
            place = _VARIABLE.sub(lambda one: self._variables.get(one[1], one[0]), value)
            index = index_at(place, path.parent, is_flat=option == "--find-links")
            self.found.indexes.append(index)
            self._open_to_box(option, value, index)
        elif name not in ("--prefer-binary", "--require-hashes"):
            self._skip(line, path, "that option is not passed on")

    def _open_to_box(self, option: str, url: str, index: Index) -> None:
        """A `${NAME}` in it is one that the user hands to the box with --secret."""
        has_password = index.login and not re.search(r"\}:?@", url)
        if _URL.fullmatch(url) and not index.is_public and not has_password:
            self.found.index_options.setdefault(index.url, f"{option} {url}")

    def _unnamed(self, prefix: str, target: str, path: Path) -> None:
        found = self.found
        if _URL.fullmatch(target) or target.startswith("git+file:"):
            found.places[target] = target
            return
        place, bracket, extras = target.partition("[")
        if not place.isprintable():
            raise ValueError(place)
        where = (
            local_path(place.partition("#")[0])
            if place.startswith("file:/")
            else self.base / place.removeprefix("file:")
        ).resolve()
        if where.is_relative_to(self._folder):
            found.places[f"{prefix}./{where.relative_to(self._folder).as_posix()}{bracket}{extras}"] = where
            with contextlib.suppress(*_UNREADABLE):
                table = _read_toml(where / "pyproject.toml")["project"]
                optional = table.get("optional-dependencies", {})
                lines = [line for extra in re.findall(r"[\w.-]+", extras) for line in optional.get(extra, [])]
                self.found.of_local_packages += map(Requirement, _strings([*table.get("dependencies", []), *lines]))
        else:
            found.places[target] = where
            found.outside.add(target)

    def _requirement(self, line: str, path: Path, are_limits: bool) -> None:
        try:
            # A local version such as +cpu names the laptop's build.
            requirement = Requirement(line if "@" in line else re.sub(r"(==\s*[\w.!]+)\+[\w.]+", r"\1", line))
        except InvalidRequirement:
            return self._skip(line, path, "it is not a requirement")
        name = canonicalize_name(requirement.name)
        if not _holds_on_linux(requirement):
            return None
        if requirement.url and not _URL.fullmatch(requirement.url):
            # `pip freeze` names the folders in which conda's packages were built. The laptop's version is taken.
            is_real = requirement.url.startswith("git+file:") or local_path(requirement.url).exists()
            return (
                self._unnamed("", requirement.url, path) if is_real and _FILE_URL.fullmatch(requirement.url) else None
            )
        if name in self._sourced and not are_limits:
            return self._from_source(requirement, self._sourced[name], path)
        (self.found.limits if are_limits else self.found.requirements)[name] = requirement
        return None

    def _skip(self, line: str, path: Path, why: str) -> None:
        shown = re.sub(r"//[^/@\s]+@", "//", line)
        self.found.warnings.append(f"Left out {quoted(shown)} of {path.name}: {why}.")


def _read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(read_text(path, MAX_FILE_BYTES))


def _holds_on_linux(requirement: Requirement) -> bool:
    """Whether its marker holds on a box. A marker about the processor is left for uv to judge there."""
    if not requirement.marker or "platform_machine" in str(requirement.marker):
        return True
    return requirement.marker.evaluate({"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"})


def _strings(entries: object) -> list[str]:
    if not isinstance(entries, list) or len(entries) > MAX_ENTRIES or not all(isinstance(e, str) for e in entries):
        raise TypeError
    return entries
