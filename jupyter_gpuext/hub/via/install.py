"""Checks a `--via` host, and gives it this package and what a hub imports."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ... import __version__
from ...environment.provision import Plan, provision
from ...environment.recipe import Recipe
from ...environment.translate import Platform
from ...link.shell import Shell, facts, quote_path
from ...link.tasks import Progress
from ...link.transport import Transport
from ...model.errors import GpuextError, Refused, Unreachable
from ...model.units import format_bytes
from ...providers.base import LABEL_PREFIX
from ...providers.first_stage import boot_file
from ...providers.registry import ENTRY_POINT_GROUP
from ...system import BOX_VARIABLE
from .host import Host

#: For a Python and the hub's packages, and for our code and state alone.
ENVIRONMENT_BYTES = 500_000_000
STATE_BYTES = 50_000_000
_PACKAGE = "jupyter-gpuext"
#: A shell in any box of ours has the variable. A rented one has a guard's script, or a plan that says so.
_IS_A_BOX = (
    f'if [ -n "${BOX_VARIABLE}" ] || ls "$HOME"/{boot_file(LABEL_PREFIX + "*")} >/dev/null 2>&1 || '
    f"""grep -qs '"is_rented": true' "$HOME"/.gpuext/{LABEL_PREFIX}*/code/plan.json; then echo gpuext:box=yes; fi"""
)


async def check(host: Host, transport: Transport, python: str | None, project_bytes: int) -> bool:
    """Changes nothing there. Returns whether the Python that was named is 3.10, which needs one package more."""
    room = (
        f'at={quote_path(host.root)}; until [ -d "$at" ]; do at=${{at%/*}}; at=${{at:-/}}; done; '
        'echo gpuext:free=$(df -Pk "$at" | tail -n 1)'
    )
    version = f"echo gpuext:python=$({quote_path(python)} -V 2>&1)" if python else "true"
    output = (await Shell(transport, "/").attempt(f"{_IS_A_BOX}; {room}; {version}")).output
    if facts(output, "box"):
        raise Refused(f"{host.address} is one of our boxes, and a box never rents. Give --via a machine of your own.")
    free = re.search(r" (\d+) \d+% ", "".join(facts(output, "free")))
    needed = 2 * project_bytes + STATE_BYTES + (0 if python else ENVIRONMENT_BYTES)
    if free and int(free[1]) * 1024 < needed:
        raise Refused(
            f"{host.address} has {format_bytes(int(free[1]) * 1024)} free, and the run needs {format_bytes(needed)} "
            "there. Make room, or choose another disk with --remote-dir."
        )
    found = re.match(r"Python 3\.(\d+)", "".join(facts(output, "python")))
    if python and not (found and int(found[1]) >= 10):
        raise Refused(f"{python} on {host.address} is not Python 3.10 or later. Correct --via-python, or leave it out.")
    return not found or found[1] == "10"


async def install(
    host: Host,
    transport: Transport,
    python: str | None,
    python_version: str,
    extras: Collection[str],
    progress: Progress,
    *,
    may_be_old: bool,
) -> None:
    """As a box gets its agent, with the versions that the laptop's hub has."""
    needs = _needs(extras, "3.10" if may_be_old else "3.11")
    recipe = Recipe()
    for name in needs:
        with contextlib.suppress(metadata.PackageNotFoundError):
            recipe.versions[name] = metadata.version(name)

    async def recipe_for(platform: Platform) -> Recipe:
        return recipe

    async def describe_package(shell: Shell) -> None:
        """Providers are found by their entry points."""
        points = metadata.distribution(_PACKAGE).entry_points.select(group=ENTRY_POINT_GROUP)
        lines = [f"[{ENTRY_POINT_GROUP}]", *(f"{point.name} = {point.value}" for point in points)]
        info = f"code/jupyter_gpuext-{__version__}.dist-info"
        about = f"printf 'Metadata-Version: 2.1\\nName: {_PACKAGE}\\nVersion: {__version__}\\n' > {info}/METADATA"
        script = f"mkdir -p {info} && {about} && cat > {info}/entry_points.txt"
        await shell.must(script, "\n".join(lines).encode(), to="store a file", otherwise="Try again.")

    def reworded(text: str) -> str:
        return text.replace("the box", str(host.address)).replace("--env PYTHON", "--via-python PYTHON")

    plan = Plan(
        host.root,
        "hub",
        "project",
        python,
        python_version,
        recipe_for,
        describe_package,
        needs_uv=False,
        is_rented=False,
        is_here=False,
        needs=needs,
        runs_hub=True,
    )
    try:
        await provision(transport, plan, lambda text: progress(reworded(text)))
    except Unreachable:
        raise
    except GpuextError as error:
        raise GpuextError(reworded(str(error))) from None


def _needs(extras: Collection[str], python_version: str) -> dict[str, list[int]]:
    needs = {}
    for wanted in map(Requirement, metadata.requires(_PACKAGE) or ()):
        cases = ({"extra": extra, "python_version": python_version} for extra in ("", *extras))
        if not wanted.marker or any(map(wanted.marker.evaluate, cases)):
            oldest = next((one.version for one in wanted.specifier if one.operator == ">="), "0")
            needs[str(canonicalize_name(wanted.name))] = [int(part) for part in re.findall("[0-9]+", oldest)]
    return needs
