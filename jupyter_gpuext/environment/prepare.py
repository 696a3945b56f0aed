"""On a box: the installer's command line. Its lines of output are for the hub, or for the import that waits."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import sys
from typing import Any

from ..model.errors import GpuextError
from ..model.text import some, with_reasons
from ..system import spawn_detached, write_atomically
from .box import additions, box_root, conda, data, gpu, layers
from .box.box_root import recall, remember, say
from .box.installer import Installer
from .recipe import Additions


def install_first(request: dict[str, Any]) -> None:
    """All that needs nothing of the folder. What the user replaced or removed on an earlier box is passed over."""
    installer = Installer()
    users = Additions(**request["additions"]).pip
    recipe = installer.recipe
    remember("removed", list(users))
    version = recipe.versions.get("torch", "")
    if "torch" in recipe.first and recipe.has_gpu and recipe.sees_driver and gpu.torch_builds(version) == []:
        say("unfit", f"No build of PyTorch {version} runs on the box's GPU under its driver. Take another version.")
        if request["may_be_replaced"]:
            return
    if recipe.conda_specs and recall("environment", None) != recipe.conda_specs:
        say("progress", "Installing environment.yml with micromamba")
        try:
            channels = [f"--channel={channel}" for channel in recipe.conda_channels]
            conda.install([*channels, *recipe.conda_specs], for_user=False)
            remember("environment", recipe.conda_specs)
        except GpuextError as error:
            say("warning", f"environment.yml is not applied, and the laptop's packages are used. {error}")
    if failed := installer.need(recipe.first, lambda names: say("progress", f"Installing {some(names)}")):
        kind = "unfit" if any(installer.is_the_boxs_fault(*one) for one in failed.items()) else "warning"
        say(kind, f"Not installed on the box: {with_reasons(failed, 3)}.")


def install_after_files(request: dict[str, Any]) -> None:
    installer = Installer()
    wanted = Additions(**request["additions"])
    if lines := installer.recipe.unnamed:
        say("progress", "Installing what the project names by path or URL")
        if failed := installer.install_for_user({line.rpartition("@")[2]: line for line in lines}, [], with_deps=True):
            say("warning", f"Not installed on the box: {with_reasons(failed, 3)}.")
    additions.replay(wanted, is_rented=bool(request["is_rented"]))
    remember("removed", [name for name, line in wanted.pip.items() if not line])


def install_rest() -> None:
    os.nice(10)
    with open(box_root.STATE / "background", "w") as only_one, contextlib.suppress(BlockingIOError):
        fcntl.flock(only_one, fcntl.LOCK_EX | fcntl.LOCK_NB)
        Installer().install_rest()
        print("All packages are installed.")


def wait_for_import(names: list[str]) -> None:
    def tell(kind: str, text: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # the import was interrupted
            say(kind, text)

    if box_root.is_busy():
        tell("progress", "Waiting for other packages to be installed on the box…")
    failed = Installer().need(names, lambda missing: tell("progress", f"Installing {some(missing)} on the box…"))
    if names[0] in failed:  # the others are optional
        is_left_out = names[0] in box_root.recipe().left_out
        advice = "Put its wheel in the folder, and %pip install that" if is_left_out else "Try %pip install"
        tell("warning", f"Could not install {names[0]}: {failed[names[0]]}. {advice}.")
        sys.exit(1)


def before_pip(arguments: list[str]) -> None:
    """So that pip finds what it would on the laptop, and does not bring newer versions in their place."""
    installer = Installer()
    if not set(installer.recipe.requirements) <= {*recall("settled", []), *recall("failed", {})}:
        installer.need(installer.would_bring(arguments), lambda missing: None)


def main(step: str, *arguments: str) -> None:
    if step == "lay":
        layers.lay()
    elif step == "use-uv":
        write_atomically(
            box_root.ROOT / "code" / "plan.json", json.dumps(box_root.plan() | {"uv": arguments[0]}).encode()
        )
    elif step == "first":
        install_first(json.load(sys.stdin))
    elif step == "all":
        install_first(json.load(sys.stdin))
        say("progress", "Installing the laptop's other packages")
        Installer().install_rest()
    elif step == "gpu":
        if trouble := gpu.try_out():
            say(*trouble)
    elif step == "after-files":
        install_after_files(json.load(sys.stdin))
    elif step == "data":
        data.fetch_all(**json.load(sys.stdin))
    elif step == "before-pip":
        before_pip(list(arguments))
    elif step in ("before-setup", "after-setup"):
        additions.set_apart(starts=step == "before-setup")
    elif step == "background":
        command = [sys.executable, "-m", "jupyter_gpuext.environment.prepare", "rest"]
        spawn_detached(
            command, cwd=box_root.STATE, log=box_root.STATE / "log", environ={**os.environ, box_root.BACKGROUND: "1"}
        )
    elif step == "rest":
        install_rest()
    else:
        wait_for_import(list(arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
