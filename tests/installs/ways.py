"""Building and installing."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from jupyter_gpuext.settings import tomllib
from tests.support.kernel import ROOT
from tests.support.laptop import BIN

NODE = ("node", "nodejs", "npm", "npx")


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{' '.join(map(str, words))}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def has_python(python):
    with tempfile.TemporaryDirectory() as prefix:
        return subprocess.run([BIN / "uv", "venv", "--python", python, prefix], capture_output=True).returncode == 0


class Sources:
    def __init__(self, scratch):
        self.scratch, self.clone, built = scratch, scratch / "clone", scratch / "dist"
        self.tools = ROOT / ".tools"
        call("git", "clone", "-q", ROOT, self.clone)
        call(BIN / "uv", "build", "-o", built, self.clone)  # the wheel is made from the sdist
        self.urls = {
            "wheel": next(built.glob("*.whl")).as_uri(),
            "sdist": next(built.glob("*.tar.gz")).as_uri(),
            "git": f"git+{self.clone.as_uri()}",
        }
        self.path_without_node = scratch / "bin"
        self.path_without_node.mkdir()
        for program in (path for folder in ("/usr/bin", "/bin") for path in Path(folder).iterdir()):
            if program.name not in NODE and not os.path.lexists(link := self.path_without_node / program.name):
                link.symlink_to(program)

    def requirement(self, source, extras="examples"):
        return f"jupyter-gpuext[{extras}] @ {self.urls[source]}"

    def lowest(self):
        """Each dependency that the package declares, pinned to its lower bound."""
        project = tomllib.loads((self.clone / "pyproject.toml").read_text())["project"]
        optional = [one for extra in project["optional-dependencies"].values() for one in extra]
        return [one.replace(">=", "==") for one in (*project["dependencies"], *optional)]


class Environment:
    def __init__(self, sources, name, python, installer, *, has_node=False):
        self.prefix, self._installer = sources.scratch / name, installer
        self.bin, self.python = self.prefix / "bin", self.prefix / "bin" / "python"
        self.path = f"{self.bin}:{os.environ['PATH'] if has_node else sources.path_without_node}"
        assert bool(shutil.which("npm", path=self.path)) == has_node
        call(BIN / "uv", "venv", "--python", python, *["--seed"] * (installer == "pip"), self.prefix)

    def pip(self, verb, *words):
        if self._installer == "pip":
            command = [self.python, "-m", "pip", verb, *{"install": ["--no-compile"], "uninstall": ["-y"]}[verb]]
        else:
            # uv keeps the wheel that it built from a commit, and would not notice that Node has come or gone.
            fresh = ["--no-cache"] * any("git+" in word for word in words)
            command = [BIN / "uv", "pip", verb, "--python", self.python, *fresh]
        call(*command, *words, env={**os.environ, "PATH": self.path}, cwd=self.prefix)

    @property
    def has_sidebar(self):
        return (self.prefix / "share/jupyter/labextensions/jupyter-gpuext/package.json").exists()
