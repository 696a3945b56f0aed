"""Keep a box from taking a stranger's package for a private one of the same name.

An installed package does not record its index, and a mirror of PyPI looks like a private index. So a package is
left to the box's own index only when that has the very same files. Any other is sent from the laptop, or left out.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import re
import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ...environment import indexes, wheels
from ...environment.declared import Declared
from ...environment.index_pages import File, digest_of, local_path
from ...environment.indexes import Index
from ...environment.recipe import SENT_FOLDER, Recipe
from ...environment.translate import travels
from ...link.shell import Shell, facts
from ...model.errors import ProtocolError
from ...model.units import format_bytes
from ...system import private_dir, write_atomically
from ..state.events import Reporter
from .index_client import IndexClient, NoAnswer, OutOfReach, TooLarge

#: The most that goes over the home link for one package, and from what size the box had better fetch it itself.
MAX_SENT_BYTES = 200 << 20
LARGE_BYTES = 20 << 20
_OF_PYTORCH = ("torch", "torchvision", "torchaudio")
_PYTORCH_BUILD = re.compile(r"((cpu|cu\d+|rocm|xpu).*)?")
_BOX_INDEX_IS_DOWN = "the box's index does not say whether it has the same package"


@dataclass
class _Answer:
    verdicts: list[str]
    statuses: list[int]
    python: tuple[int, int]
    machine: str
    glibc: str
    macos: str


@dataclass
class _Package:
    name: str
    specifier: SpecifierSet
    #: By index, the files of the release that it would give, where the box's index is not known to have them.
    offered: dict[Index, list[File]] = field(default_factory=dict)
    is_mirrored: bool = False
    #: Its files on an index are known not to be public.
    is_private: bool = False
    #: Why it may have come from a private index that does not give it now.
    doubt: str = ""


class PrivatePackages:
    """Finds the packages that the box's index does not have, and sends them from the laptop."""

    def __init__(
        self, recipe: Recipe, python: str, declared: Declared, environ: Mapping[str, str], kept: Path, report: Reporter
    ) -> None:
        """`python` is the laptop's. What is fetched stays in `kept`, for a wake at which the index is out of reach."""
        self._recipe = recipe
        self._python = python
        self._declared = declared
        self._progress = report.stage
        self._kept = kept
        self._installed = dict[str, wheels.Installed]()
        configured = [*declared.indexes, *indexes.of_uv(environ), *indexes.of_pip(environ, python)]
        full = indexes.with_logins([*configured, *declared.pinned.values()], environ)
        searched = (full[index] for index in configured if not index.is_explicit and not index.is_public)
        self._searched = list({index.url: index for index in searched}.values())
        self._pinned = {name: full[index] for name, index in declared.pinned.items()}
        self._with_login = {index.url for index in full.values() if index.login}
        self._client = IndexClient(environ)
        #: The project's indexes that the box uses itself, as only it reaches them or as their files are large.
        self._left_to_box = set[str]()
        self._tried_from_box = set[str]()
        self._of_large_files = set[str]()

    async def settle(self, shell: Shell) -> None:
        """Fills in the recipe's `sent` and `left_out`."""
        recipe = self._recipe
        seen = set(recipe.from_laptop)
        if not self._searched and all(index.is_public for index in self._pinned.values()):
            return
        self._installed = await asyncio.to_thread(wheels.installed_for, self._python)
        wanted = [*map(Requirement, recipe.requirements.values()), *self._declared.of_local_packages]
        try:
            while packages := self._to_look_at(wanted, seen):
                self._progress("Looking for packages from a private index")
                unproven = await self._sort_out(packages, shell)
                with tempfile.TemporaryDirectory() as scratch:
                    sent = await self._send_all(unproven, shell, Path(scratch))
                    wanted = [need for path in sent for need in await asyncio.to_thread(wheels.requirements_of, path)]
        finally:
            await self._client.close()
        options = self._declared.index_options
        recipe.index_options = [line for url, line in options.items() if url not in self._with_login or "${" in line]
        recipe.box_only_options = [
            line if url in self._left_to_box else line.replace("--index-url ", "--extra-index-url ")
            for url, line in options.items()
            if url in self._left_to_box | self._of_large_files
        ]

    async def _leave_to_box(self, shell: Shell) -> None:
        """Only what answers there: uv installs nothing at all while one of its indexes does not."""
        unreached = self._client.out_of_reach.keys() & self._declared.index_options.keys()
        urls = sorted(unreached - self._with_login - self._tried_from_box)
        self._tried_from_box.update(urls)
        self._left_to_box.update(itertools.compress(urls, (await _ask(shell, [], urls)).statuses))

    def _indexes_for(self, name: str) -> list[Index]:
        return [one for one in [self._pinned[name]] if not one.is_public] if name in self._pinned else self._searched

    def _to_look_at(self, wanted: Iterable[Requirement], seen: set[str]) -> list[_Package]:
        packages = []
        local = {one["name"] for one in self._recipe.editables}
        for one in wanted:
            name: str = canonicalize_name(one.name)
            if not (name in seen or name in local or one.url or self._is_public(name)) and self._indexes_for(name):
                version = self._recipe.versions.get(name)
                with contextlib.suppress(ValueError):  # no index has a version that is none
                    packages.append(_Package(name, SpecifierSet(f"=={version}") if version else one.specifier))
            seen.add(name)
        return packages

    def _is_public(self, name: str) -> bool:
        installed = self._on_laptop(name)
        if name in _OF_PYTORCH:  # their builds differ by index, and are chosen for the box
            return not installed or bool(_PYTORCH_BUILD.fullmatch(installed.version.partition("+")[2]))
        return bool(installed and installed.is_of_conda) or not travels(name)

    def _on_laptop(self, name: str) -> wheels.Installed | None:
        """Unless the project asks for another version."""
        found = self._installed.get(name)
        if not found or name not in self._recipe.requirements:  # from a URL or a folder, and a private one needs it
            return found
        return found if found.release == self._recipe.versions.get(name) else None

    async def _sort_out(self, packages: list[_Package], shell: Shell) -> list[_Package]:
        """Returns those that the box must not take from its own index."""
        kept = Index(self._kept.as_uri(), is_flat=True)
        pairs = ((one, index) for one in packages for index in (*self._indexes_for(one.name), kept))
        listed = await asyncio.gather(*itertools.starmap(self._list, pairs))
        found = [one for one in listed if one]
        await self._leave_to_box(shell)
        for package in packages:
            for index in self._indexes_for(package.name):
                if (error := self._client.out_of_reach.get(index.url)) and index.url not in self._left_to_box:
                    package.doubt = f"the index {index} {error}"
        questions = [(package.name, "", digests, "") for package, _, _, digests in found if all(digests)]
        verdicts = iter((await _ask(shell, questions)).verdicts)
        for package, index, release, digests in found:
            verdict = next(verdicts) if all(digests) else "unsure"
            if verdict == "same":
                package.is_mirrored |= bool(release)
            elif verdict == "down":
                package.doubt = _BOX_INDEX_IS_DOWN
            elif release:
                package.offered[index] = release
                package.is_private |= verdict == "other"
            elif index is not kept:
                package.doubt = f"the index {index} has that name, but not that version"
        unclear = [one for one in packages if not one.is_private and self._is_unclear(one)]
        comparable = {one.name: own for one in unclear if (own := self._on_laptop(one.name))}
        questions = [(name, own.release, [], own.metadata_sha256()) for name, own in comparable.items()]
        by_name = dict(zip(comparable, (await _ask(shell, questions)).verdicts, strict=True))
        return [one for one in packages if one.is_private] + [
            one
            for one in unclear
            if by_name.get(one.name) == "other" or (by_name.get(one.name) != "same" and (one.doubt or one.offered))
        ]

    def _is_unclear(self, package: _Package) -> bool:
        """A server may also answer "not found" to one who is not logged in, and a folder may not be mounted."""
        if package.name in self._pinned and not (package.offered or package.is_mirrored or package.doubt):
            if (index := self._pinned[package.name]).url in self._left_to_box:
                return False
            package.doubt = f"the index {index} does not have it"
        may_hide = any(one.is_remote or not local_path(one.url).exists() for one in self._indexes_for(package.name))
        return bool(package.doubt or package.offered or (may_hide and not package.is_mirrored))

    async def _list(self, package: _Package, index: Index) -> tuple[_Package, Index, list[File], list[str]] | None:
        """The index's files of the wanted release, and the digests by which to tell whether it is a mere mirror."""
        try:
            files = await self._client.files(index, package.name)
            release = _newest(files, package)
            digests = await asyncio.to_thread(lambda: [digest_of(file) for file in release or files[-5:]])
        except OutOfReach:  # the box may reach it
            return None
        except (NoAnswer, OSError) as error:
            package.doubt = f"the index {index} {error if isinstance(error, NoAnswer) else 'cannot be read'}"
            return None
        return (package, index, release, digests) if files else None

    async def _send_all(self, packages: list[_Package], shell: Shell, scratch: Path) -> list[Path]:
        if not packages:
            return []
        recipe = self._recipe
        sent = []
        tags = await tags_of_box(shell)
        for package in packages:
            path = await self._from_index(package, tags, shell)
            name = package.name
            if not path and name not in recipe.sent and (own := self._on_laptop(name)):
                path = await asyncio.to_thread(wheels.repack, own.info, tags, scratch, MAX_SENT_BYTES)
            if path:
                self._progress(f"Sending {name} from the laptop ({format_bytes(path.stat().st_size)})")
                await send_file(shell, name, path)
                recipe.sent[name] = path.name
                sent.append(path)
            elif name not in recipe.sent:
                why = package.doubt or "the laptop's is not the one on the box's index"
                recipe.left_out[name] = f"it may be private, and {why}"
        return sent

    async def _from_index(self, package: _Package, tags: list[Tag], shell: Shell) -> Path | None:
        for index, files in package.offered.items():
            if not (file := wheels.best_file(files, tags)):
                package.doubt = f"the index {index} has no file of it for the box's platform"
                continue
            is_open = index.url in self._declared.index_options and not index.login
            try:
                try:
                    content = await self._client.fetch(index, file, LARGE_BYTES if is_open else MAX_SENT_BYTES)
                except TooLarge:
                    if is_open and (await _ask(shell, [], [file.url])).statuses == [200]:
                        self._of_large_files.add(index.url)  # what it depends on is not seen here
                        self._recipe.sent[package.name] = file.url + f"#sha256={file.sha256}" * bool(file.sha256)
                        return None
                    content = await self._client.fetch(index, file, MAX_SENT_BYTES)
            except NoAnswer as error:
                package.doubt = f"the index {index} {error}"
                continue
            await asyncio.to_thread(write_atomically, private_dir(self._kept) / file.name, content)
            return self._kept / file.name
        return None


async def tags_of_box(shell: Shell) -> list[Tag]:
    box = await _ask(shell, [], even_so=True)
    return wheels.tags_of(box.python, box.machine, box.glibc, box.macos)


async def send_file(shell: Shell, name: str, path: Path) -> None:
    await shell.must(
        f"mkdir -p {SENT_FOLDER} && cat > {SENT_FOLDER}/{shlex.quote(path.name)}",
        await asyncio.to_thread(path.read_bytes),
        to=f"store {name}",
        otherwise="Free some space there, or use --remote-dir.",
    )


def _newest(files: list[File], package: _Package) -> list[File]:
    by_version: dict[Version, list[File]] = {}
    for file in files:
        with contextlib.suppress(InvalidVersion):
            by_version.setdefault(Version(Version(file.version).public), []).append(file)
    fitting = max(package.specifier.filter(by_version), default=None)
    return sorted(by_version[fitting], key=lambda file: file.version, reverse=True) if fitting else []


async def _ask(shell: Shell, packages: Sequence[object], urls: Sequence[str] = (), *, even_so: bool = False) -> _Answer:
    if not (packages or urls or even_so):
        return _Answer([], [], (0, 0), "", "", "")
    output = await shell.must(
        "env/bin/python -m jupyter_gpuext.environment.box.index_check",
        json.dumps({"packages": packages, "urls": urls}).encode(),
        to="look at the package index",
        otherwise="Try again.",
    )
    with contextlib.suppress(ValueError):
        answer = msgspec.json.decode("".join(facts(output, "answer")), type=_Answer)
        if (len(answer.verdicts), len(answer.statuses)) == (len(packages), len(urls)) and answer.python[1] < 100:
            return answer
    raise ProtocolError("The box's answer about its package index cannot be read. Try again.")
