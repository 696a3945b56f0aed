"""On a box: install a recipe's packages with uv. One that cannot be had is named, and costs no other."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence

from . import box_root, site_packages
from .box_root import STATE, locked, recall, remember, say

BATCH = 40
#: uv takes a package from the first index that has its name, where pip looks at them all.
_EVERY_INDEX = ["--index-strategy", "unsafe-best-match"]


class Installer:
    def __init__(self) -> None:
        self._uv, self.recipe = box_root.plan()["uv"], box_root.recipe()
        self._picks_torch_build = self.recipe.has_gpu and self.recipe.sees_driver

    def need(self, names: Sequence[str], announce: Callable[[list[str]], None]) -> dict[str, str]:
        """Install those that are missing. Returns why any of them is not there."""
        with locked():
            before = site_packages.installed()
            if missing := self._missing(names, before):
                announce(missing)
                remember("before", before)
                failed = self._each({name: self.recipe.requirements[name] for name in missing}, self._install)
                remember("failed", {n: why for n, why in recall("failed", {}).items() if n not in missing} | failed)
                remember("done", [*recall("done", []), *(name for name in missing if name not in failed)])
                now = site_packages.installed()
                remember("ours", recall("ours", {}) | {n: v for n, v in now.items() if before.get(n) != v})
                remember("before", None)
            self._settle(names)
            return {name: why for name, why in recall("failed", {}).items() if name in names}

    def install_rest(self) -> None:
        """Each batch is fetched into uv's cache first, so that the lock is held only to link it."""
        names = list(self.recipe.requirements)
        for start in range(0, len(names), BATCH):
            batch = names[start : start + BATCH]
            wanted = {name: self.recipe.requirements[name] for name in self._missing(batch, site_packages.installed())}
            if failed := self._each(wanted, self._fetch):
                with locked():
                    remember("failed", recall("failed", {}) | failed)
                batch = [name for name in batch if name not in failed]
            self.need(batch, lambda missing: None)

    def install_for_user(self, lines: dict[str, str], options: Sequence[str], *, with_deps: bool) -> dict[str, str]:
        """These are not ours, so they count as the user's own from now on. Returns why any failed."""
        with locked():
            self.recipe.index_options = [*self.recipe.index_options, *options]
            before, extra = site_packages.installed(), [] if with_deps else ["--no-deps"]
            failed = self._each(lines, lambda some: self._install(some, lines, extra))
            brought = {n: v for n, v in site_packages.installed().items() if n not in before and n not in lines}
            remember("ours", recall("ours", {}) | brought)
            return failed

    def would_bring(self, pip_arguments: Sequence[str]) -> list[str]:
        """Those of the laptop's packages that a `pip install` involves. None, if uv does not understand it."""
        plain = [
            word for word in pip_arguments if not re.fullmatch(r"-[qvU]+|--(quiet|upgrade|user|no-cache-dir)", word)
        ]
        command = [self._uv, "pip", "install", "--dry-run", "--python", sys.executable, "--project", str(STATE), *plain]
        environ = {**os.environ, box_root.INSTALLING: "1", "NO_COLOR": "1"}
        planned = subprocess.run(command, capture_output=True, text=True, env=environ, stdin=subprocess.DEVNULL).stderr
        return [
            name for name in re.findall(r"^ \+ ([\w.-]+)==", planned, re.MULTILINE) if name in self.recipe.requirements
        ]

    def _missing(self, names: Sequence[str], present: dict[str, str]) -> list[str]:
        hopeless = {name for name, why in recall("failed", {}).items() if not _is_about_the_network(why)}
        passed_over = {*present, *recall("ours", {})} - self._lacking_extras(present) | {
            *hopeless,
            *recall("removed", []),
        }
        return [name for name in names if name in self.recipe.requirements and name not in passed_over]

    def _lacking_extras(self, present: dict[str, str]) -> set[str]:
        """One that came as another's dependency has none, and JAX's is its whole use of the GPU."""
        ours, done = recall("ours", {}), recall("done", [])
        with_extras = (name for name, line in self.recipe.requirements.items() if line.startswith(f"{name}["))
        return {
            name for name in with_extras if name in present and ours.get(name) == present[name] and name not in done
        }

    def _settle(self, names: Sequence[str]) -> None:
        """Tells the import hook what it need not wait for. One that failed is left out, so that it says why."""
        present = site_packages.installed()
        settled = {*recall("settled", []), *present, *names} - set(recall("failed", {})) - self._lacking_extras(present)
        remember("settled", sorted(settled))

    def _each(self, lines: dict[str, str], attempt: Callable[[dict[str, str]], str | None]) -> dict[str, str]:
        """Halves a batch that fails, until it knows which ones do."""
        if not lines or not (reason := attempt(lines)):
            return {}
        if len(lines) == 1 or _is_about_the_network(reason):
            return dict.fromkeys(lines, reason)
        items = list(lines.items())
        halves = (dict(items[: len(items) // 2]), dict(items[len(items) // 2 :]))
        return {name: why for half in halves for name, why in self._each(half, attempt).items()}

    def _install(self, lines: dict[str, str], free: Collection[str] = (), extra: Sequence[str] = ()) -> str | None:
        """What is there stays as it is, and what is not gets the laptop's version."""
        present = {name: version for name, version in site_packages.installed().items() if name not in free}
        held = {name: version for name, version in (self.recipe.versions | present).items() if name not in free}
        reason = self._run(lines, ["-c", self._file("held", held), *extra])
        if reason and len(lines) == 1 and not _is_about_the_network(reason):
            strategy = ["-c", str(STATE / "held.txt"), *_EVERY_INDEX, *extra]
            if self.recipe.index_options and not self._run(lines, strategy):
                return None
            # The laptop's own versions may contradict each other, or not exist for this platform.
            for versions in (held, present):
                if not self._run(lines, ["--overrides", self._file("held", versions), *extra]):
                    if "nvidia-" in reason:
                        say(
                            "warning",
                            f"{', '.join(lines)} got another framework's CUDA libraries, and may fail: {reason}.",
                        )
                    return None
        return reason

    def _fetch(self, lines: dict[str, str]) -> str | None:
        scratch = STATE / "fetched"
        strategy = _EVERY_INDEX if self.recipe.index_options else []
        try:
            return self._run(lines, ["--no-deps", "--target", str(scratch), *strategy])
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _run(self, lines: dict[str, str], arguments: Sequence[str]) -> str | None:
        """Returns uv's reason for a failure. Requirements go through standard input, as a URL may hold a token."""
        # Not the folder's own uv.toml, which may come from a stranger's repository.
        command = [self._uv, "pip", "install", "-q", "--python", sys.executable, "--project", str(STATE), *arguments]
        text = "\n".join([*self.recipe.index_options, *lines.values()])
        place = box_root.folder() if box_root.folder().is_dir() else STATE
        environ = {**os.environ, box_root.INSTALLING: "1", "NO_COLOR": "1"}
        reason = None
        for build in (["--torch-backend", "auto"], []) if self._picks_torch_build else ([],):
            done = subprocess.run(
                [*command, *build, "-r", "-"], input=text, capture_output=True, text=True, cwd=place, env=environ
            )
            if not done.returncode:
                return None
            reason = _reason(done.stderr)
            if not re.search("torch", done.stderr):  # else the index's own build is better than none
                break
        return reason

    @staticmethod
    def _file(name: str, versions: dict[str, str]) -> str:
        box_root.write(f"{name}.txt", "".join(f"{name}=={version}\n" for name, version in versions.items()).encode())
        return str(STATE / f"{name}.txt")


def _reason(errors: str) -> str:
    words = re.sub(r"[×╰├│─▶]|error:|cause:|No solution found when resolving dependencies:?", " ", errors).split()  # noqa: RUF001
    text = re.sub(r"//[^/@\s]+@", "//", " ".join(words)).partition(" hint:")[0]
    return (text if len(text) < 400 else f"{text[:150]} … {text[-240:]}").rstrip(".") or "uv gave no reason"


def _is_about_the_network(reason: str) -> bool:
    return "error sending request" in reason and "git" not in reason
