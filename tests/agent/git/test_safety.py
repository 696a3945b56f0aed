"""Git on the box loses no work, and stays ordinary git in a repository that a cell makes."""

import sys

import pytest

from jupyter_gpuext.sync.git.config import config_for_box, without_credentials
from tests.support.pair import contents
from tests.support.waiting import gate, mark, until


def files(folder):
    return {path for path in contents(folder) if ".git" not in path.split("/")}


def test_clean_removes_what_it_would_on_the_laptop(both, host, tmp_path, signals):
    both.write({".gitignore": "*.log\n", "src/a.py": "a", "src/a.log": "", "src/new.py": "", "notebook.ipynb": "{}"})
    both.write({"tool/t.py": "t", "tool/kept.log": "", "src/forced.log": ""})
    both.sh(f"""
        (cd tool; git init -q; git add -A; git commit -qm 1); git clone -q tool {tmp_path}/far
        git init -q; git -c protocol.file.allow=always submodule -q add {tmp_path}/far sub
        git add -f .gitignore src/a.py src/forced.log notebook.ipynb; git commit -qm 1; touch sub/work tool/work
    """)
    both.attach(host)
    before = files(both.top)
    both.kernel.run("!cd src && git clean -fdX")
    assert before - files(both.top) == {"src/a.log"}
    both.agree("git clean -ndx", "git clean -ndff", "cd tool && git clean -ndX", "git -C sub clean -nx", "git clean")
    assert both.box("/usr/bin/git clean -ndx") == both.sh("git clean -ndx")

    # The laptop's git moves on while the cell runs.
    cell = both.kernel.start(mark(signals / "running") + gate(signals / "go") + "!git clean -fdx")
    until((signals / "running").exists)
    both.sh("git add src/new.py; git clone -q tool later; touch junk")
    until(both.on_box_path("later/t.py").exists)
    (signals / "go").touch()
    assert both.kernel.finish(cell).stdout.split() == ["Removing", "junk"]

    clean = f"!git clean -fd > {signals}/said 2>&1; git status --short >> {signals}/said; touch {signals}/done"
    cell = both.kernel.start(mark(signals / "again") + gate(signals / "cut") + clean)
    until((signals / "again").exists)
    host.link.cut(refuse=True)
    both.laptop.reaches("reconnecting")
    (signals / "cut").touch()
    until((signals / "done").exists)
    said = (signals / "said").read_text()
    assert "has not confirmed" in said and "%%local" in said and "A  src/new.py" in said
    host.link.restore()
    both.kernel.finish(cell)

    both.write({".gpuignore": "/src/.gitignore\n", "src/.gitignore": "precious\n", "src/precious": ""})
    assert "src/.gitignore" in both.refused("git clean -fd")[0]
    assert files(both.top) >= before - {"src/a.log"} | {"src/precious", "later/t.py"}


def test_what_would_change_the_repository_is_refused_and_other_repositories_are_ordinary(both, host):
    both.write({"a.py": "a\n"})
    both.sh("git init -q; git add -A; git commit -qm 1; git tag v1; git commit -qm 2 --allow-empty; echo b >> a.py")
    both.attach(host)
    both.box("git config --global user.name n; git config --global user.email e; git config --global alias.ci commit")
    changes = ("commit -am x", "ci -am x", "-C . -c a.b=c add -A", "stash", "checkout v1", "checkout -- a.py", "init")
    changes += ("switch -c x", "reset --hard", "restore .", "merge v1", "rebase v1", "fetch", "pull", "push", "tag v2")
    changes += ("tag -d v1", "branch x", "branch -D main", "rm -f a.py", "mv a.py b.py", "config a.b c", "gc")
    changes += ("remote add o /tmp/o", "submodule update --init", "update-ref HEAD v1", "apply --index /dev/null")
    both.refused(*(f"git {words}" for words in changes))
    past_ours = both.on_box(*(f"/usr/bin/git {words}" for words in ("commit -am x", "stash", "reset --hard")))
    assert all(status for status, _, _ in past_ours)
    assert (both.top / "a.py").read_text() == "a\nb\n"
    both.agree()

    both.box("""
        git init -q made; cd made; echo 'print(1)' > m.py; git add -A; git commit -qm first; git tag v9; cd ..
        git clone -q file://$PWD/made tool; cd tool; git checkout -qb work; git commit -qm second --allow-empty
        git push -q origin work; git init -q /tmp/elsewhere; git -C /tmp/elsewhere pull -q $PWD
    """)
    assert both.box("git -C /tmp/elsewhere log --format=%s; git -C made describe --tags") == "second\nfirst\nv9\n"
    assert both.box("git clean -nd") == "Would remove notebook.ipynb\n"


def test_clean_is_not_left_to_a_repository_that_the_laptop_does_not_have(both, host):
    both.write({"a.py": "a"})
    host.run("git init -q ~")
    both.attach(host)
    both.agree("git clean -fdx", "/usr/bin/git clean -fdx")
    both.box("git init -q")
    both.sh("git init -q; git add -A")
    assert "made on the box" in both.refused("git clean -fd")[0]
    assert (both.top / "a.py").exists()


def test_the_box_cannot_choose_what_the_laptop_reads_or_runs(both, host, tmp_path):
    both.write({".env": "private", "patterns": "", "shared.cfg": "[core]\neol = lf\n", "a": "", "inner/b": ""})
    both.write({"watch": f"#!/bin/sh\ntouch {tmp_path}/ran"})
    both.sh("""
        git init -q; git add a; git commit -qm 1; chmod +x watch; git config core.fsmonitor ./watch
        git config core.excludesFile patterns; git -C inner init -q; git -C inner config include.path ../../shared.cfg
    """)
    both.attach(host)
    assert both.box("git ls-files") == "a\n"
    assert "shared.cfg" in both.refused("git -C inner status")[0]
    both.box("ln -sf .env patterns")
    assert "link" in both.refused("git status")[0]
    assert not (tmp_path / "ran").exists() and b"private" not in both.all_that_the_box_holds()


def test_a_box_without_git_works_and_gets_the_repository_once_it_has_git(both, host):
    both.sh("git init -q; echo a > a; git add a; git commit -qm 1")
    host.sandbox.hide("bin/git")
    host.wipe()
    both.attach(host)
    assert both.kernel.run("import shutil; print(shutil.which('git'))").of("stream") == [
        {"name": "stdout", "text": "None\n"}
    ]
    both.box("mkdir -p $VIRTUAL_ENV/../conda/bin; ln -s /usr/lib/git-core/git $VIRTUAL_ENV/../conda/bin")
    both.agree()


def test_a_laptop_without_git_works_and_git_on_the_box_says_why_it_cannot(both, host, tmp_path):
    both.sh("git init -q; echo a > a; git add a; git commit -qm 1")
    both.attach(host, PATH=sys.executable.rpartition("/")[0])
    assert "git is not installed" in both.kernel.run("pass").stderr
    assert both.kernel.run("pass").stderr == ""
    both.refused("git status", "git clean -fdx")


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://token@example.org/a.git", "https://example.org/a.git"),
        ("https://me:to/k@en@example.org/a.git?token=x#y", "https://example.org/a.git"),
        ("https://example.org/a.git?user=me@token", ""),
        ("ssh://git@example.org:22/a.git", "ssh://git@example.org:22/a.git"),
        ("ssh://git:token@example.org/a.git", "ssh://example.org/a.git"),
        ("git@example.org:me/a.git", "git@example.org:me/a.git"),
        ("me:token@example.org:a.git", "example.org:a.git"),
        ("ext::connect --password token", ""),
    ],
)
def test_a_url_loses_its_credentials_wherever_it_is_set(url, sent):
    assert without_credentials(url) == sent
    keys = ("remote.origin.url", "remote.origin.pushurl", "branch.main.remote", "submodule.a.url", "http.proxy")
    settings = [*((key, url) for key in keys), (f"url.{url}.insteadof", "x"), (f"remote.{url}.fetch", "x")]
    config = config_for_box(settings, "main", "sha1", 7).decode()
    assert "token" not in config and sent in config
