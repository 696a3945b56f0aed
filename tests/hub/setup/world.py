"""A laptop with a small environment, a host, and a public and a private index on loopback."""

import json
import sys
from pathlib import Path

from tests.support.pythons import small_laptop, uv, write_wheel

PASSWORD = "correct-horse-battery"


class World:
    def __init__(self, laptop, host, public, private):
        self.laptop, self.host, self.public, self.private = laptop, host, public, private
        self.environment = laptop.root / "env"
        uv("venv", "--python", sys.executable, self.environment)

    def publish(self, name, **more):
        """Ours on the private index, and a stranger's on the public one."""
        write_wheel(self.public.folder, name, code="who = 'stranger'", summary="a stranger's")
        return write_wheel(self.private.folder, name, code="who = 'ours'", **more)

    def install(self, *paths):
        """By name, as from an index, and as on a Mac."""
        for path in map(Path, paths):
            source = ["--no-index", "--find-links", path.parent, "--python-platform", "aarch64-apple-darwin"]
            uv("pip", "install", "--python", self.environment, "--no-deps", *source, path.name.partition("-")[0])

    def attached(self, imports, notebook="notebook.ipynb", flags="", **environ):
        cells = [{"cell_type": "code", "source": f"import {imports}"}]
        (self.laptop.folder / notebook).write_text(json.dumps({"cells": cells}))
        kernel = small_laptop(self.laptop.kernel(notebook, **environ), self.environment)
        return kernel, kernel.run(f"%gpu attach {self.host.bare_target} {flags}")

    def assert_nothing_leaked(self):
        assert [name for name in self.public.fetched if name.startswith("acme")] == []
        assert self.host.files_holding(PASSWORD) == []
        assert PASSWORD not in json.dumps(self.laptop.json("logs")) + self.laptop.home.hub_log.read_text()
