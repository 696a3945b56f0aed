import argparse
import functools
import itertools
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from jupyter_gpuext.system import interrupt_when_told_to_end

from . import checks
from .ways import Environment, Sources, has_python


def plain(sources, pythons, source, installer, age):
    """Only a git URL needs Node for the sidebar. One of those has it, and the others show that it is optional."""
    has_node = (source, installer, age) == ("git", "uv", "newest")
    environment = Environment(sources, "env", pythons[age], installer, has_node=has_node)
    environment.pip("install", sources.requirement(source))
    assert environment.has_sidebar == (source != "git" or has_node)
    versions = checks.quickstart(environment, sources)
    checks.uninstall(environment)
    return versions


def with_tests(sources, pythons, age):
    environment = Environment(sources, "env", pythons[age], "uv")
    pins = sources.lowest() if age == "oldest" else []
    environment.pip("install", sources.requirement("wheel", "examples,aws,store"), *pins, *checks.FOR_TESTS)
    return f"{checks.quickstart(environment, sources)}; {checks.tests(environment, sources)}"


def apart(sources, pythons):
    lab = Environment(sources, "env", pythons["newest"], "uv")
    lab.pip("install", f"jupyter-gpuext @ {sources.urls['wheel']}", "jupyterlab")
    kernel = Environment(sources, "env/kernel", pythons["oldest"], "uv")
    kernel.pip("install", sources.requirement("wheel"))
    checks.sidebar(lab, kernel)
    return "the sidebar shows the session"


CASES = {
    **{
        " ".join(way): functools.partial(plain, source=way[0], installer=way[1], age=way[2])
        for way in itertools.product(("wheel", "sdist", "git"), ("uv", "pip"), ("oldest", "newest"))
    },
    "lowest dependencies": functools.partial(with_tests, age="oldest"),
    "highest dependencies": functools.partial(with_tests, age="newest"),
    "JupyterLab apart": apart,
}


def main():
    interrupt_when_told_to_end()
    parser = argparse.ArgumentParser(prog="scripts/installs", description=sys.modules[__package__].__doc__)
    parser.add_argument("only", nargs="*", help=f"run the cases that hold one of these words: {', '.join(CASES)}")
    parser.add_argument("--oldest", default="3.10", help="a Python, as `uv venv --python` takes it (default: 3.10)")
    parser.add_argument("--newest", default="3.15", help="likewise (default: 3.15)")
    asked = parser.parse_args()
    chosen = [name for name in CASES if not asked.only or any(word in name for word in asked.only)]
    if not chosen:
        parser.error("no case has such a name")
    for age in ("oldest", "newest"):
        if not has_python(python := vars(asked)[age]):
            parser.error(f"uv can neither find nor download Python {python}. Install one, and give its path to --{age}")
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        sources = Sources(Path(scratch).resolve())
        for name in chosen:
            began = time.monotonic()
            try:
                outcome = f"ok: {CASES[name](sources, vars(asked))}"
            except Exception:
                outcome, failed = f"FAILED\n{traceback.format_exc(-2)}", failed + 1
            print(f"{name} ({time.monotonic() - began:.0f} s): {outcome}", flush=True)
            shutil.rmtree(sources.scratch / "env", ignore_errors=True)
    return int(failed > 0)


sys.exit(main())
