"""On a box: install a recipe's packages with uv. One that fails is reported, and the others are installed."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from subprocess import CompletedProcess

from . import box_root, gpu, site_packages
from .box_root import STATE, locked, recall, remember, say

BATCH = 40
#: Whatever the box's own settings say, a later index never stands in for the first that has a name.
_FIRST_INDEX = ["--index-strategy", "first-index"]


class Installer:
    """Installs packages in batches, under the environment's lock."""

    def __init__(self) -> None:
        self._uv = box_root.plan()["uv"]
        self.recipe = box_root.recipe()
        self._options = self.recipe.box_only_options

    def need(self, names: Sequence[str], announce: Callable[[list[str]], None]) -> dict[str, str]:
        """Install those that are missing. Returns why any of them is not there."""
        with locked():
            before = site_packages.installed()
            if missing := self._missing(names, before):
                announce(missing)
                remember("before", before)
                failed = self._of_recipe(missing, self._install)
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
            if failed := self._of_recipe(self._missing(batch, site_packages.installed()), self._fetch):
                with locked():
                    remember("failed", recall("failed", {}) | failed)
                batch = [name for name in batch if name not in failed]
            self.need(batch, lambda missing: None)

    def install_for_user(self, lines: dict[str, str], options: Sequence[str], *, with_deps: bool) -> dict[str, str]:
        """These are not ours, so they count as the user's own from now on. Returns why any failed."""
        with locked():
            self._options = [*self.recipe.box_only_options, *options]
            before = site_packages.installed()
            extra = [] if with_deps else ["--no-deps"]
            failed = self._each(lines, lambda some: self._install(some, lines, extra))
            brought = {n: v for n, v in site_packages.installed().items() if n not in before and n not in lines}
            remember("ours", recall("ours", {}) | brought)
            return failed

    def would_bring(self, pip_arguments: Sequence[str]) -> list[str]:
        """Those of the laptop's packages that a `pip install` involves. None, if uv does not understand it."""
        plain = [
            word for word in pip_arguments if not re.fullmatch(r"-[qvU]+|--(quiet|upgrade|user|no-cache-dir)", word)
        ]
        planned = self._pip_install(["--dry-run", *self._private_arguments(()), *plain]).stderr
        names = re.findall(r"^ \+ ([\w.-]+)[= ]", planned, re.MULTILINE)
        return [name for name in names if name in self.recipe.requirements]

    def is_the_boxs_fault(self, name: str, reason: str) -> bool:
        """Whether another box might well get that package."""
        if name in self.recipe.left_out or name in self.recipe.sent or " @ " in self.recipe.requirements[name]:
            return False
        needs_rare_build = name == "torch" and [] not in self._torch_builds()
        return needs_rare_build or (_is_about_the_network(reason) and not self._options)

    def _missing(self, names: Sequence[str], present: dict[str, str]) -> list[str]:
        hopeless = {name for name, why in recall("failed", {}).items() if not _is_about_the_network(why)}
        installed = {*present, *recall("ours", {})} - self._lacking_extras(present)
        passed_over = {*installed, *hopeless, *recall("removed", [])}
        return [name for name in names if name in self.recipe.requirements and name not in passed_over]

    def _lacking_extras(self, present: dict[str, str]) -> set[str]:
        """The packages that came as a dependency, and so without their extras. JAX needs its extra to use a GPU."""
        ours = recall("ours", {})
        done = recall("done", [])
        with_extras = (name for name, line in self.recipe.requirements.items() if line.startswith(f"{name}["))
        return {
            name for name in with_extras if name in present and ours.get(name) == present[name] and name not in done
        }

    def _settle(self, names: Sequence[str]) -> None:
        """Tells the import hook what it need not wait for. One that failed is left out, so that it says why."""
        present = site_packages.installed()
        settled = {*recall("settled", []), *present, *names} - set(recall("failed", {})) - self._lacking_extras(present)
        remember("settled", sorted(settled))

    def _of_recipe(self, names: Sequence[str], attempt: Callable[[dict[str, str]], str | None]) -> dict[str, str]:
        left_out = {name: why for name, why in self.recipe.left_out.items() if name in names}
        lines = {name: self.recipe.requirements[name] for name in names if name not in left_out}
        return left_out | self._each(lines, attempt)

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
        extra = [*self._private_arguments(free), *extra]
        reason = self._run(lines, ["-c", self._versions_file(held), *extra])
        if reason and len(lines) == 1 and not _is_about_the_network(reason):
            # The laptop's own versions may contradict each other, or not exist for this platform.
            for versions in (held, present):
                if not self._run(lines, ["--overrides", self._versions_file(versions), *extra]):
                    if "nvidia-" in reason:
                        (name,) = lines
                        say("warning", f"{name} got another framework's CUDA libraries, and may fail: {reason}.")
                    return None
        return reason

    def _fetch(self, lines: dict[str, str]) -> str | None:
        scratch = STATE / "fetched"
        try:
            return self._run(lines, ["--no-deps", "--target", str(scratch), *self._private_arguments(())])
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _run(self, lines: dict[str, str], arguments: Sequence[str]) -> str | None:
        """Returns uv's reason for a failure. Requirements go through standard input, as a URL may hold a token."""
        # Nothing is known of what these depend on.
        has_place = any(re.search(r" @ |://|^(-e )?\.", line) for line in lines.values())
        text = "\n".join([*dict.fromkeys([*self._options, *self.recipe.index_options * has_place]), *lines.values()])
        place = box_root.folder() if box_root.folder().is_dir() else STATE
        reason = None
        for build in self._torch_builds():
            done = self._pip_install(["-q", *_FIRST_INDEX, *arguments, *build, "-r", "-"], text, place)
            if not done.returncode:
                return None
            reason = reason or _reason(done.stderr)
            if not re.search("torch", done.stderr):
                break
        return reason

    def _pip_install(self, words: list[str], feed: str = "", cwd: Path | None = None) -> CompletedProcess[str]:
        # `--project` hides the folder's own uv.toml, which may come from a stranger's repository.
        command = [self._uv, "pip", "install", "--python", sys.executable, "--project", str(STATE), *words]
        environ = {**os.environ, box_root.INSTALLING: "1", "NO_COLOR": "1"}
        return subprocess.run(command, input=feed, capture_output=True, text=True, cwd=cwd, env=environ)

    def _torch_builds(self) -> list[list[str]]:
        """uv's arguments for each that is worth a try. Left to itself, uv goes by the driver alone."""
        if not (self.recipe.has_gpu and self.recipe.sees_driver):
            return [[]]
        builds = gpu.torch_builds(self.recipe.versions.get("torch", ""))
        if builds is None:
            return [["--torch-backend", "auto"], []]
        # With none that fits, the index's own still runs on the CPU.
        return [[] if build.is_on_pypi else ["--torch-backend", build.backend] for build in builds] or [[]]

    def _private_arguments(self, but: Collection[str]) -> list[str]:
        """uv's arguments that keep private packages off the box's index, also where they are dependencies."""
        pins = {name: line for name, line in box_root.private_pins(self.recipe).items() if name not in but}
        dropped = [f"{name}; sys_platform == 'never'" for name in self.recipe.left_out if name not in but]
        dropped += [line for name, line in pins.items() if name in self.recipe.named_by_url]
        kind = "users" if but else "all"  # the background reads these without the lock
        return [
            *(["-c", _file(f"sent-{kind}", list(pins.values()))] if pins else []),
            *(["--overrides", _file(f"left-out-{kind}", dropped)] if dropped else []),
        ]

    def _versions_file(self, versions: dict[str, str]) -> str:
        private = {*box_root.private_pins(self.recipe), *self.recipe.left_out}
        return _file("held", [f"{name}=={version}" for name, version in versions.items() if name not in private])


def _file(name: str, lines: list[str]) -> str:
    box_root.write(f"{name}.txt", "".join(f"{line}\n" for line in lines).encode())
    return str(STATE / f"{name}.txt")


def _reason(errors: str) -> str:
    words = re.sub(r"[×╰├│─▶]|error:|cause:|No solution found when resolving dependencies:?", " ", errors).split()  # noqa: RUF001
    text = re.sub(r"//[^/@\s]+@", "//", " ".join(words)).partition(" hint:")[0]
    return (text if len(text) < 400 else f"{text[:150]} … {text[-240:]}").rstrip(".") or "uv gave no reason"


def _is_about_the_network(reason: str) -> bool:
    return "error sending request" in reason and "git" not in reason
