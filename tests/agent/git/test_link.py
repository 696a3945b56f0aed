"""What git on the box costs, and that it is right again after each kind of break."""

import random

import psutil

from tests.support.pair import write
from tests.support.waiting import gate, mark, until


def test_synced_content_does_not_travel_again_and_outlasts_each_break(both, host):
    noise = random.Random(1).randbytes
    both.write({f"small/{n}": noise(5000).hex() for n in range(200)} | {"large": noise(3_000_000), "a": "a\n"})
    both.write({"zeros": bytes(70_000_000)})
    both.sh("git init -q; git add -A; git commit -qm 1; git tag v1")
    both.attach(host)
    before = host.link.bytes_passed
    both.agree("git status --short")
    assert host.link.bytes_passed - before < 60_000
    until(lambda: both.on_box("git cat-file -e HEAD:zeros")[0][0] == 0)

    both.write({"new": noise(1_000_000)})
    both.kernel.run("pass")
    before = host.link.bytes_passed
    both.sh("git add new; git commit -qm 2")
    assert both.box("git rev-parse HEAD") == both.sh("git rev-parse HEAD")
    assert host.link.bytes_passed - before < 15_000

    def agree():
        both.sh("echo more >> a; git commit -qm more a")
        both.agree("git diff HEAD --stat", "git describe --tags --dirty", "git clean -n", "git status --short")

    both.box("echo edit | tee -a large small/1 new")
    host.link.drop_connections()
    agree()
    both.laptop.kill_hub()
    agree()
    (agent,) = (process for process in host.processes() if process.cmdline()[-1:] == ["serve"])
    agent.kill()
    psutil.wait_procs([agent])
    until(lambda: both.kernel.execute("pass").status == "ok")
    agree()
    both.kernel.run("%gpu sleep")
    host.wipe()
    agree()


def test_a_cell_does_not_run_the_laptops_git_unless_the_repository_has_changed(both, host, tmp_path):
    calls, counting = tmp_path / "calls", tmp_path / "bin" / "git"
    write(counting, f'#!/bin/sh\necho >> {calls}\nexec /usr/bin/git "$@"\n')
    counting.chmod(0o755)
    both.sh("git init -q; echo a > a; git add -A; git commit -qm 1")
    both.attach(host, PATH=f"{counting.parent}:{both.laptop.env['PATH']}")
    both.kernel.run("pass")
    before = calls.read_text()
    both.write({"a": "edited"})
    both.kernel.run("pass")
    assert "+edited" in both.box("git diff") and calls.read_text() == before
    # This goes past our command, which would ask the laptop itself.
    both.sh("git commit -qam 2")
    assert both.box("/usr/bin/git describe --always --dirty") == both.sh("git describe --always --dirty")
    assert calls.read_text() != before


def test_a_full_disk_costs_git_but_not_the_link(both, host):
    both.write({"a": "a\n"})
    both.sh("git init -q; git add -A; git commit -qm 1")
    host.small_disk(60)
    both.attach(host)
    both.agree("git status --short")
    host.run("cat /dev/zero > ~/filler || true")
    both.sh("git commit -qm 2 --allow-empty")
    assert "No space left" in both.kernel.run("pass").stderr
    assert "No space left" in both.refused("git status", "git clean -fdx")[1]
    assert both.on_box("/usr/bin/git clean -fdx")[0][0] and (both.top / "a").exists()
    host.run("rm ~/filler")
    both.agree()


def test_git_answers_for_the_project_while_it_moves_and_afterwards(both, host, signals):
    both.write({"study/a": "a", "study/notebook.ipynb": "{}"})
    both.sh("git init -q; git add -A; git commit -qm 1; git tag v1")
    both.attach(host, "study")
    asking = f"!git describe --tags > {signals}/said 2>&1; git clean -n >> {signals}/said 2>&1"
    cell = both.kernel.start(mark(signals / "began") + gate(signals / "go") + asking)
    until((signals / "began").exists)
    old = both.top
    both.top = both.laptop.folder = old.rename(old.with_name("moved"))  # which sends the folder no event
    both.folder = both.top / "study"
    both.sh(f"git init -q {old}; mkdir {old}/study; touch {signals}/go")
    both.kernel.finish(cell)
    assert (signals / "said").read_text() == "v1\n"
    both.sh("echo b >> study/a; git commit -qam 2; touch study/new")
    both.agree()
