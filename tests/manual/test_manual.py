"""The manual matches the code: its generated page, links and commands, and the tests and messages it names."""

import re
import shlex

import pytest

from jupyter_gpuext import settings
from jupyter_gpuext.cli import grammar
from jupyter_gpuext.model.targets import parse_target
from tests.support.clouds import Stock
from tests.support.kernel import ROOT

from . import reference

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "vscode/README.md"])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def commands(page):
    """Those of its blocks, and those in its sentences that are whole: no placeholder, and more than a verb."""
    lines = [line.removeprefix("$ ") for _, block in blocks(page) for line in block.splitlines()]
    inline = [span for span in re.findall(r"`([^`\n]+)`", read(page)) if span.count(" ") > 1]
    lines += [span for span in inline if not re.search(r"\b[A-Z]{2,}\b(?![-0-9])|[…\[]", span)]
    return [line for line in lines if re.match(r"(%gpu|gpuext) [a-z]", line)]


def stock(cloud):
    for one in (Stock("A100-40GB", "0.50", spot=True), Stock("A100-40GB", "1.20"), Stock("H100", "8.00", count=8)):
        cloud.stock(one)


def test_the_generated_page_is_up_to_date():
    assert read(reference.PAGE) == reference.page(), "run scripts/generate"


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (path, anchor)


@each_page
def test_commands_scripts_and_settings_are_understood(page, tmp_path):
    for command in commands(page):
        program, *words = grammar.split(command)
        try:
            args = grammar.parse(words, in_notebook=program == "%gpu")
        except grammar.HelpWanted:
            continue
        if getattr(args, "target", None):
            parse_target(args.target)
    for script in re.findall(r"`(scripts/[\w-]+)", read(page)):
        assert (ROOT / script).exists(), script
    for block in (block for language, block in blocks(page) if language == "toml" and "[project" not in block):
        (tmp_path / "config.toml").write_text(block, encoding="utf-8")
        settings.read_file(tmp_path / "config.toml")


def test_the_pages_do_hold_commands():
    assert {"%gpu attach local", "gpuext down --all"} <= {command for page in PAGES for command in commands(page)}


def test_each_line_about_security_names_a_test_that_exists():
    claims, _, limits = read("docs/security.md").partition("## Limits")
    rows = [line for line in claims.splitlines() if line.startswith("| ") and not line.endswith("| test |")]
    assert len(rows) > 25 and [row for row in rows if "::test_" not in row] == []
    for file, name in re.findall(r"`([\w/.]+)::(\w+)`", claims + limits):
        assert f"def {name}(" in read(f"tests/{file}"), name


def test_the_messages_that_troubleshooting_quotes_exist():
    source = " ".join(read(path) for path in ROOT.glob("jupyter_gpuext/**/*.py"))
    quoted = re.findall(
        r"^\| `([A-Za-z][^`]* [^`]*|[A-Z]+)` \|.*\|.*\|$", read("docs/troubleshooting.md"), re.MULTILINE
    )
    assert len(quoted) > 5 and [message for message in quoted if message not in source] == []


@pytest.mark.slow
def test_the_quickstart_runs_as_written(clouds, stranger):
    """With Vast's simulator for the account. `scripts/installs` runs the lines that call pip."""
    stock(clouds["vast"])
    kernel, said = stranger.kernel(), ""
    for language, block in blocks("docs/quickstart.md"):
        if language == "python":
            said += kernel.run(block).stdout
        for program, *words in map(shlex.split, block.splitlines() if language == "sh" else ()):
            if program != "pip":
                said += stranger.cli(*words, program=program, typed=clouds["vast"].key * (words[0] == "login")).stdout
    assert (stranger.folder / "result.txt").read_text().startswith("3 steps on ")
    assert "0.55" in said and [one.state for one in clouds["vast"].instances] == ["gone"]


@pytest.mark.slow
def test_every_command_in_the_manuals_blocks_runs(clouds, stranger):
    """Each page on one laptop, from a session on a simulated cloud. Some name what only a reader has."""
    readers_own = re.compile(
        r"NAME|--volume|train\.py|/mnt/sets|restore \w{8}|://|--nodes|--provider|\brun\b|\blogin\b|^gpuext shell *(#|$)"
    )
    stranger.env |= clouds["vast"].key_env
    stock(clouds["vast"])
    for included in (stranger.user_home / "datasets/coco", stranger.user_home / "weights", stranger.root / "shared"):
        included.mkdir(parents=True)
        (included / "base.pt").touch()
    kernel, ran = stranger.kernel(), 0
    for page in (page for page in PAGES if page.name != "quickstart.md"):
        in_blocks = "\n".join(block for _, block in blocks(page))
        for command in (one for one in commands(page) if one in in_blocks and not readers_own.search(one)):
            if command.endswith("--with train"):
                stranger.attached("A100 --spot", notebook="train.ipynb")
                stranger.kernel("second.ipynb").run(command)
                for name in ("second", "train"):
                    stranger.cli("down", name)
            elif command.startswith("%gpu"):
                kernel.run(command)
            else:
                if not stranger.json("status"):
                    kernel.run("%gpu attach A100 --spot")
                stranger.cli(*grammar.split(command)[1:])
            ran += 1
    stranger.cli("down", "--all")
    assert ran >= 6 and clouds["vast"].live() == []
