"""On a box: note what the user has installed, and install it again on the next one."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time

from ...model.box_files import ONLY_COLLECTING
from ...model.errors import GpuextError
from ...model.text import last_lines, some, with_reasons
from ..recipe import Additions
from . import box_root, conda, site_packages
from .box_root import locked, recall, remember, say
from .installer import Installer


def list_additions() -> Additions | None:
    """What the user has installed, and what could not be installed again. None while their pip is running."""
    for _ in range(10):
        with contextlib.suppress(BlockingIOError), locked(wait=False):
            return _additions_among(site_packages.installed(), recall("ours", {}))
        # Our installer may be busy for minutes, and has noted what was there when it began.
        ours = recall("ours", {})
        before = recall("before", None)
        if before is not None and ours == recall("ours", {}):
            return _additions_among(before, {name: version for name, version in ours.items() if name in before})
        time.sleep(0.1)
    return None


def _additions_among(present: dict[str, str], ours: dict[str, str]) -> Additions:
    owed = Additions(**recall("owed", {}))
    folder = box_root.folder()
    removed = {*recall("removed", []), *ours} - present.keys()
    # A fork or a patched wheel may have the very version that we installed.
    recipe = box_root.recipe()
    expected = {*recall("set apart", []), *(n for n, line in recipe.requirements.items() if " @ " in line)}
    forks = {
        n for n, info in site_packages.metadata_folders().items() if (info / "direct_url.json").exists()
    } - expected
    sent = box_root.private_pins(recipe)  # the laptop sends them again
    users = {n: v for n, v in present.items() if (ours.get(n) != v or n in forks) and n not in sent}
    own = {n: box_root.without_secrets(site_packages.requirement_for(n, v, folder)) for n, v in users.items()}
    apt = {*_apt_packages(), *owed.apt} - set(recall("apt", [])) if recall("apt", None) is not None else owed.apt
    if os.path.exists(ONLY_COLLECTING):  # on a fresh system, which was given none of them
        apt = recall("apt added", owed.apt)
    elif sorted(apt) != recall("apt added", []):
        remember("apt added", sorted(apt))
    commands = recall("conda", [])
    commands += [one for one in owed.conda if one not in commands]
    pip = {**dict.fromkeys(removed, ""), **owed.pip, **own}
    private = {name: url for name, url in recall("private", {}).items() if pip.get(name)}
    return Additions(pip, recall("indexes", []), sorted(apt), commands, private=private)


def set_apart(*, starts: bool) -> None:
    """Keep what the set-up script installs out of the user's additions, as the script runs on each box."""
    present = site_packages.installed()
    system = _apt_packages() if recall("apt", None) is not None else []
    if starts:
        return remember("before setup", [present, system])
    before, system_before = recall("before setup", [present, system])
    changed = {name: version for name, version in present.items() if before.get(name) != version}
    remember("ours", recall("ours", {}) | changed)
    remember("set apart", [*recall("set apart", []), *changed])
    return remember("apt", [*recall("apt", []), *(set(system) - set(system_before))]) if system else None


def note_system_packages() -> None:
    """Only a rented machine's are ours to track and to change."""
    if recall("apt", None) is None:
        remember("apt", _apt_packages())


def replay(additions: Additions, *, is_rented: bool) -> None:
    owed = Additions()
    present = site_packages.installed()
    remember("indexes", additions.index_options)
    remember("private", additions.private)
    missing = sorted(set(additions.apt) - set(_apt_packages()))
    if missing and (problem := _apt_install(missing, is_rented)):
        say("warning", f"Could not install {some(missing)} again: {problem}.")
        owed.apt = missing
    for arguments in additions.conda:
        try:
            if arguments not in recall("conda", []):
                say("progress", f"Installing {' '.join(arguments)} again with conda")
                conda.install(list(map(os.path.expandvars, arguments)), for_user=True)
        except GpuextError as error:
            say("warning", f"Could not repeat `%conda install {' '.join(arguments)}`. {error}")
            owed.conda.append(arguments)
    folder = box_root.folder()
    ours = recall("ours", {})
    wanted = {
        name: line
        for name, line in additions.pip.items()
        if line and (name not in present or site_packages.requirement_for(name, present[name], folder) != line)
    }
    if wanted:
        say("progress", f"Installing {some(wanted)} again")
        failed = _install_again(wanted, additions)
        owed.pip = {name: wanted[name] for name in failed}
        if failed:
            say("warning", f"Could not install again: {with_reasons(failed, 3)}.")
    if unwanted := [name for name, line in additions.pip.items() if not line and name in present and name in ours]:
        subprocess.run([box_root.plan()["uv"], "pip", "uninstall", "-q", "--python", sys.executable, *unwanted])
    remember("owed", vars(owed))


def _install_again(wanted: dict[str, str], additions: Additions) -> dict[str, str]:
    """Returns why any failed."""
    # Under a layer, uv does not see the packages below, and the list has all that pip added to those.
    installer = Installer()
    options = additions.index_options
    failed = dict[str, str]()
    with_deps = not box_root.plan()["layered"] and not additions.private
    for index in dict.fromkeys(map(additions.private.get, wanted)):
        lines = {name: line for name, line in wanted.items() if additions.private.get(name) == index}
        # The box's own settings may override the first of these.
        own = [f"--index-url {index}", f"--extra-index-url {index}"] if index else options
        troubles = installer.install_for_user(lines, own, with_deps=with_deps)
        # PyTorch's index has old copies of common packages, which hide PyPI's.
        others = [line for line in own if "//download.pytorch.org/" not in line]
        if index and len(troubles) < len(lines):  # the login works, so what that index lacks came from the box's own
            others = [f"--extra-index-url {index}"]
        if troubles and others != own:
            troubles = installer.install_for_user({name: lines[name] for name in troubles}, others, with_deps=with_deps)
        failed |= troubles
    return failed


def _apt_packages() -> list[str]:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(["apt-mark", "showmanual"], capture_output=True, text=True, timeout=60, check=True)
        return listed.stdout.split()
    return []


def _apt_install(names: list[str], is_rented: bool) -> str | None:
    if not is_rented or not shutil.which("apt-get"):
        return "this box is not rented, or has no apt"
    say("progress", f"Installing {some(names)} again with apt")
    apt = [*["sudo", "-n"] * (os.getuid() != 0), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    apt += ["-o", "DPkg::Lock::Timeout=120"]  # a new machine often updates itself first
    plain = [name for name in names if re.fullmatch(r"[a-z0-9][\w.+:-]*", name)]
    try:
        for command in (["update"], ["install", "-y", *plain]):
            done = subprocess.run([*apt, *command], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        return str(error)
    return (last_lines(done.stderr) or f"exit status {done.returncode}") if done.returncode else None
