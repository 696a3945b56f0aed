"""On a box: add the image's frameworks and the project's editable packages to our environment."""

from __future__ import annotations

import contextlib
import json
import marshal
import shutil
import subprocess
import sys
import zipfile
import zlib
from importlib import metadata

from ..recipe import SENT_FOLDER, Recipe
from . import box_root, gpu, image_environ, site_packages
from .box_root import CONDA, CONDA_SITE, recall, remember

#: Worth gigabytes. Without one of them, the image's packages are left out of sight.
HEAVY = ("torch", "tensorflow", "jaxlib", "vllm")
_USUAL_PYTHONS = ("/opt/conda/bin/python", "/venv/main/bin/python", "/opt/venv/bin/python", "/opt/pytorch/bin/python")
_DESCRIBE = "import json, site, sys; print(json.dumps([sys.version_info[:2], site.getsitepackages()]))"


def lay() -> None:
    """Write the .pth files and the metadata. It runs before the agent, as a running Python reads no new ones."""
    _forget_half_installed()
    recipe = box_root.recipe()
    _forget_outdated(recipe)
    before = site_packages.installed()
    sources = []
    for editable in recipe.editables:
        sources += [str(box_root.folder() / path) for path in editable["paths"]]
        site_packages.stand_in(str(editable["name"]), str(editable["version"]), "", str(editable["entry_points"]))
    (CONDA / "conda-meta").mkdir(parents=True, exist_ok=True)
    (CONDA / "conda-meta" / "history").touch()
    CONDA_SITE.mkdir(parents=True, exist_ok=True)
    # A plain line is dropped unless its folder exists, and these come with the sync.
    lines = [f"import sys; {path!a} in sys.path or sys.path.append({path!a})" for path in sources]
    # The name sorts before that of the layers below.
    site_packages.add_paths("gpuext-first", [*lines, str(CONDA_SITE)])
    if not recall("image", None) and (image := _reuse_image(recipe)):
        site_packages.add_paths("gpuext_image", image)
        remember("image", image)
    now = site_packages.installed()
    remember("ours", recall("ours", before) | {name: now[name] for name in now.keys() - before.keys()})
    remember("failed", {})
    remember("settled", sorted(now))
    box_root.write("modules", marshal.dumps(recipe.modules))


def _forget_half_installed() -> None:
    """Sleep may have ended the installer in the middle of a batch, which is then installed anew."""
    before = recall("before", None)
    if before is not None:
        for name, info in site_packages.metadata_folders().items():
            if name not in before:
                shutil.rmtree(info)
        remember("ours", {name: version for name, version in recall("ours", {}).items() if name in before})
        remember("before", None)


def _forget_outdated(recipe: Recipe) -> None:
    """The laptop's source may have changed since this disk was last used, under the same version."""
    sums = {}
    folder = box_root.folder()
    present = site_packages.installed()
    for name in recipe.sent.keys() & set(recipe.from_laptop):
        path = box_root.ROOT / SENT_FOLDER / recipe.sent[name]
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as wheel:
            sums[name] = zlib.crc32(repr([(one.filename, one.CRC) for one in wheel.infolist()]).encode())
    changed = [name for name, earlier in recall("sums", {}).items() if sums.get(name, earlier) != earlier]
    sent = str(box_root.ROOT / SENT_FOLDER)  # one that the user has replaced stays
    if outdated := [
        n for n in changed if n in present and site_packages.requirement_for(n, "", folder).startswith(sent)
    ]:
        subprocess.run([box_root.plan()["uv"], "pip", "uninstall", "-q", "--python", sys.executable, *outdated])
        remember("ours", {name: version for name, version in recall("ours", {}).items() if name not in outdated})
    remember("sums", sums)


def _reuse_image(recipe: Recipe) -> list[str]:
    """Returns the image's package folders, if a framework there has the laptop's version."""
    if recipe.versions.keys().isdisjoint(HEAVY):
        return []
    on_path = shutil.which("python3", path=image_environ.applied().get("PATH"))
    for python in filter(None, dict.fromkeys([on_path, *_USUAL_PYTHONS])):
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            version, folders = json.loads(subprocess.check_output([python, "-c", _DESCRIBE], timeout=30))
            found = [dist for dist in metadata.distributions(path=folders) if dist.metadata["Name"]]
            fitting = {site_packages.canonical(dist.metadata["Name"]): dist for dist in found if _fits(dist, recipe)}
            if tuple(version) == sys.version_info[:2] and any(n in fitting and n in recipe.versions for n in HEAVY):
                for dist in fitting.values():
                    site_packages.stand_in_for(dist)
                box_root.say("progress", f"Using the image's {', '.join(name for name in HEAVY if name in fitting)}")
                return list(folders)
    return []


def _fits(dist: metadata.Distribution, recipe: Recipe) -> bool:
    version, _, build = dist.version.partition("+")
    is_the_laptops = recipe.versions.get(site_packages.canonical(dist.metadata["Name"]), version) == version
    if dist.metadata["Name"] == "torch" and build.startswith("cu") and (builds := gpu.torch_builds(version)):
        return is_the_laptops and build in {one.backend for one in builds}
    return is_the_laptops and not (recipe.has_gpu and build == "cpu")
