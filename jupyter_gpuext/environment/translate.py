"""Turn the laptop's environment and the project's declarations into a recipe for one box. No I/O."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ..model.api import ClientContext
from ..model.text import some
from .declared import Declared
from .origins import Origin, without_login
from .recipe import Recipe

#: For one platform only, for the laptop's front end only, or ourselves.
_LAPTOP_ONLY = re.compile(
    r"appnope|appscript|applaunchservices|pyobjc.*|py?win.*|win32.*|win-.*|windows-curses|wmi|comtypes|mlx(-.*)?"
    r"|tensorflow-metal|jax-metal|torch-directml|(ana)?conda(-.*)?|menuinst|libmambapy|mkl[-_].*|navigator-updater"
    r"|jupyter|jupyterlab|jupyterlab-server|jupyter-server(-.*)?|jupyter-lsp|notebook(-shim)?|nbclassic|qtconsole"
    r"|spyder(-.*)?|jupyter-gpuext"
)
#: Parts of a framework's build for one driver. The box's build brings its own.
_OF_A_BUILD = re.compile(
    r"nvidia-(?!ml-py|dali|modelopt).*|cuda-(bindings|toolkit|pathfinder)|(pytorch-)?triton(-rocm)?|jax-(cuda|rocm).*"
)
_RENAMED = {f"tensorflow-{kind}": "tensorflow" for kind in ("macos", "cpu", "intel", "aarch64", "rocm")}
#: Looked for once, at import, although the package does not declare them.
_COMPANIONS = {
    "transformers": ("torch", "accelerate", "peft", "datasets", "bitsandbytes", "sentencepiece", "tensorboard"),
    "diffusers": ("torch", "accelerate", "peft", "transformers"),
}
#: Too large to install before the first cell on the chance that they are used.
_FRAMEWORKS = ("torch", "tensorflow", "jax", "jaxlib")
#: From each version on, the oldest CUDA for which the package has a build.
_OLDEST_CUDA = {
    "torch": {"2.8": 12.6},
    "tensorflow": {"2.15": 12.2, "2.16": 12.3, "2.18": 12.5},
    "vllm": {"0.9": 12.6},
    "cupy-cuda13x": {"0": 13.0},
}


@dataclass(frozen=True)
class Platform:
    """A box's system and the maker of its GPU."""

    #: As `uname -sm` gives it.
    system: str
    gpu_vendor: str | None = None


def translate(
    context: ClientContext,
    declared: Declared,
    used: Collection[str],
    folder: PurePath,
    platform: Platform,
    origins: Mapping[str, Origin] | None = None,
) -> tuple[Recipe, list[str]]:
    """`used` are the modules and commands that the code names. Also returns what the user should be warned of."""
    recipe = editables_only(context, folder)
    warnings = list(declared.warnings)
    origins = origins or {}
    recipe.from_laptop = _from_laptop(origins, declared, recipe)
    editable = {*(str(one["name"]) for one in recipe.editables), *recipe.from_laptop}
    versions = {_RENAMED.get(name, name): version for name, version in context.versions.items() if travels(name)}
    recipe.versions = versions
    recipe.has_gpu = platform.gpu_vendor is not None
    recipe.requirements = {name: f"{name}{_extra(name, platform)}=={version}" for name, version in versions.items()}
    overruled = []
    only_declared = []
    for name, wanted in {**declared.requirements, **declared.limits}.items():
        direct = declared.requirements.get(name)
        if not travels(name) or name in _RENAMED or name in editable:
            continue
        laptops = versions.get(name)
        url = direct.url if direct else None
        if laptops and (url or not _satisfies(laptops, wanted.specifier)):
            overruled.append(f"{name} {wanted.specifier or 'from a URL'} (here {laptops})")
            del versions[name]
        if exact := re.fullmatch(r"==([\w.!]+)", str(wanted.specifier)) if not url else None:
            versions.setdefault(name, exact[1])
        if direct or laptops:
            extras = sorted({*(direct.extras if direct else ()), *filter(None, [_extra(name, platform).strip("[]")])})
            limit = f" @ {url} " if url else f"=={versions[name]}" if name in versions else str(wanted.specifier)
            marker = f"; {direct.marker}" if direct and direct.marker else ""
            recipe.requirements[name] = f"{name}{f'[{chr(44).join(extras)}]' * bool(extras)}{limit}{marker}".strip()
        if direct and not laptops:  # we cannot tell which import would have to wait for it
            only_declared.append(name)
    for name in recipe.from_laptop:
        asked = declared.requirements.get(name)
        recipe.requirements[name] = name + (f"[{','.join(sorted(asked.extras))}]" if asked and asked.extras else "")
    recipe.modules = _waits(context, recipe.requirements)
    for module, name in [
        *context.unfetchable.items(),
        *((name.replace("-", "_"), name) for name in recipe.from_laptop),
    ]:
        if name in recipe.from_laptop and name not in recipe.modules.setdefault(module, []):
            recipe.modules[module].append(name)
    local = [one for one in context.editables if any(one.name == kept["name"] for kept in recipe.editables)]
    needed = [name for module in sorted(used) for name in recipe.modules.get(module, ())]
    needed += [name for one in local for name in one.requires if name in recipe.requirements]
    # Where frameworks want different CUDA libraries, the first one gets its own.
    recipe.first = sorted(dict.fromkeys([*needed, *only_declared]), key=lambda name: name != "torch")
    recipe.requirements = dict(sorted(recipe.requirements.items(), key=lambda item: item[0] != "torch"))
    recipe.modules = {module: names for module, names in recipe.modules.items() if not module.startswith("!")}
    present = [origins[name] for name in editable if name in origins]
    places = {line: place for line, place in declared.places.items() if not any(one.is_at(place) for one in present)}
    recipe.unnamed = [line for line in places if line not in declared.outside]
    if absent := [without_login(line) for line in places if line in declared.outside - editable]:
        warnings.append(
            f"Left out {some(absent)}: it is outside the folder. Install it on the laptop, and the box gets it too."
        )
    recipe.index_options = list(declared.index_options.values())
    recipe.conda_channels = declared.conda_channels
    recipe.conda_specs = declared.conda_specs
    if overruled:
        warnings.append(f"The box gets the project's versions, which are not the laptop's: {some(overruled)}.")
    if lost := _out_of_reach(context, used, recipe):
        warnings.append(
            f"Not installed on the box: {some(lost)}, of which the laptop does not say where it came from. "
            "Install it there again with pip or uv."
        )
    return recipe, warnings


def editables_only(context: ClientContext, folder: PurePath) -> Recipe:
    """A recipe with only the folder's editable packages, for an environment that the user provides."""
    recipe = Recipe()
    for one in context.editables:
        paths = [
            PurePath(path).relative_to(folder).as_posix() for path in one.paths if PurePath(path).is_relative_to(folder)
        ]
        if paths and one.name != "jupyter-gpuext":
            entry = {"name": one.name, "version": one.version, "entry_points": one.entry_points}
            recipe.editables.append({**entry, "paths": paths})
    return recipe


def oldest_cuda(versions: Mapping[str, str]) -> float:
    """What the driver must support for the laptop's frameworks to have a build."""
    needs = (
        cuda
        for name, version in versions.items()
        for since, cuda in _OLDEST_CUDA.get(_RENAMED.get(name, name), {}).items()
        if _satisfies(version, SpecifierSet(f">={since}"))
    )
    return max(needs, default=0)


def travels(name: str) -> bool:
    return not _LAPTOP_ONLY.fullmatch(name) and not _OF_A_BUILD.fullmatch(name)


def _extra(name: str, platform: Platform) -> str:
    """PyTorch's builds differ by index, which uv sees to. These differ by extra."""
    if name == "jax":
        return {"NVIDIA": "[cuda12]", "AMD": "[rocm]"}.get(platform.gpu_vendor or "", "")
    return "[and-cuda]" * (name == "tensorflow" and platform == Platform("Linux x86_64", "NVIDIA"))


def _waits(context: ClientContext, requirements: Collection[str]) -> dict[str, list[str]]:
    waits = {}
    for module, names in context.modules.items():
        own = [_RENAMED.get(name, name) for name in names if travels(name)]
        optional = [other for name in names for other in context.optional.get(name, ()) if other not in _FRAMEWORKS]
        optional += [other for name in names for other in _COMPANIONS.get(name, ())]
        if own and module not in sys.stdlib_module_names:
            waits[module] = [name for name in dict.fromkeys([*own, *optional]) if name in requirements]
    return waits


def _from_laptop(origins: Mapping[str, Origin], declared: Declared, recipe: Recipe) -> list[str]:
    """Not those that the sync brings, nor those that the project wants from another URL."""
    synced = {one["name"] for one in recipe.editables}
    names = []
    for name, origin in sorted(origins.items()):
        url = declared.requirements[name].url if name in declared.requirements else None
        if travels(name) and name not in synced and (not url or origin.is_editable or origin.is_at(url)):
            names.append(name)
    return names


def _out_of_reach(context: ClientContext, used: Collection[str], recipe: Recipe) -> list[str]:
    inside = {str(one["name"]) for one in recipe.editables}
    outside = [one.name for one in context.editables if one.name not in inside and one.name.replace("-", "_") in used]
    others = [name for module, name in context.unfetchable.items() if module in used]
    return sorted({name for name in (*outside, *others) if name not in recipe.requirements and travels(name)})


def _satisfies(version: str, specifier: SpecifierSet) -> bool:
    try:
        return specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False
