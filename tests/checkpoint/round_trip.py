"""A namespace's way through a checkpoint, within one process."""

import linecache
import secrets
from pathlib import Path
from textwrap import dedent

from jupyter_gpuext.checkpoint.load import load
from jupyter_gpuext.checkpoint.save import save
from jupyter_gpuext.checkpoint.storage.manifest import Manifest


def cell(code, **given):
    """The namespace after `code`, whose source is cached as IPython does it."""
    namespace, filename, code = {"__name__": "__main__", **given}, f"<cell {secrets.token_hex(4)}>", dedent(code)
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    exec(compile(code, filename, "exec"), namespace)
    return namespace


def checkpoint(namespace, store, folder=Path("/laptop/project"), **options):
    variables = {name: value for name, value in namespace.items() if not name.startswith("__")}
    return Manifest.decode(save(variables, namespace, store, folder, **options).encode())


def loaded_from(manifest, store, folder=Path("/box/project")):
    namespace = {"__name__": "__main__"}
    loaded = load(manifest, store, namespace, folder)
    namespace.update(loaded.variables)
    return namespace, loaded


def revive(manifest, store, **options):
    namespace, loaded = loaded_from(manifest, store, **options)
    return namespace, loaded.failed


def check_survives(store, code, check):
    """`check` is run on what came back, and holds the assertions."""
    namespace = cell(code)
    manifest = checkpoint(namespace, store)
    assert checkpoint(namespace, store).same_content(manifest)
    revived, failed = revive(manifest, store)
    assert (manifest.skipped, failed) == ({}, {})
    exec(dedent(check), revived)
