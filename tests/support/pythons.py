"""Python environments for a laptop's kernel, and wheels to put in them."""

import subprocess
import sys
import zipfile
from pathlib import Path

from .kernel import ROOT
from .laptop import BIN

#: The kernel needs the product, and describes a small environment in place of its own.
_DESCRIBE = """
import sys
from importlib import metadata
from unittest import mock
real = metadata.distributions
def only_the_laptops(**given): return real(**given) if given else real(path=[%r])
mock.patch.object(metadata, "distributions", only_the_laptops).start()
from jupyter_gpuext.environment import laptop
laptop.sys = mock.Mock(executable=%r, version_info=sys.version_info)
"""


def uv(*words):
    subprocess.run([BIN / "uv", "-q", *map(str, words)], check=True)


def laptop_python(path, *requirements):
    """A new environment with the product and these."""
    uv("venv", "--python", sys.executable, path)
    uv("pip", "install", "--python", path, "-e", ROOT, *requirements)
    return Path(path, "bin", "python")


def small_laptop(kernel, environment):
    """Makes `kernel` attach as if it ran in `environment`, which is much quicker than `laptop_python`."""
    (packages,) = environment.glob("lib/*/site-packages")
    kernel.run(f"exec({_DESCRIBE % (str(packages), str(environment / 'bin/python'))!r}, {{}})")
    return kernel


def write_wheel(folder, name, version="1.0", code="", requires=(), summary="", tag="py3-none-any"):
    Path(folder).mkdir(exist_ok=True)
    info, path = f"{name}-{version}.dist-info", Path(folder, f"{name}-{version}-{tag}.whl")
    files = {
        f"{name}.py": f"__version__ = {version!r}\n{code}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {summary}\n"
        + "".join(f"Requires-Dist: {one}\n" for one in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in {
            **files,
            f"{info}/RECORD": "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD")),
        }.items():
            wheel.writestr(file, text)
    return path
