"""News while the laptop is away, and a laptop that stays awake while it is needed."""

import contextlib
import json
import signal

import wakepy

from jupyter_gpuext.hub import keep_awake
from jupyter_gpuext.system import box_processes
from tests.support.clouds.api.listener import Listener, Reply
from tests.support.waiting import gate, mark, until

RECORDS_ITS_USE = """
import contextlib, pathlib

class keep:
    @contextlib.contextmanager
    def running(on_fail):
        pathlib.Path({path!r}).write_text("awake")
        yield
        pathlib.Path({path!r}).write_text("free")
"""


def test_a_box_posts_the_news_while_the_hub_is_away_once_the_user_has_agreed(laptop, signals):
    posts = []

    def answer(request):
        posts.append(json.loads(request.raw))
        return Reply(200)

    def leave_during(name, code):
        """Returns the box's agent. The kernel is gone too, or it would start another hub."""
        kernel = laptop.attached("local --fresh")
        (agent,) = [one for one in box_processes(laptop.session().box_id) if one.cmdline()[-1:] == ["serve"]]
        kernel.start("import time; time.sleep(1)  # long enough to be news\n" + mark(signals / name) + code)
        until((signals / name).exists)
        kernel.kill_tree()
        laptop.kill_hub()
        return agent

    with contextlib.closing(Listener(answer)) as listener:
        laptop.home.create()
        config = f'webhook = "{listener.origin}/a-secret-path"\nnotify_after = "1s"\n'
        laptop.home.config_file.write_text(config)
        leave_during("unshared", gate(signals / "go"))
        state = next(laptop.home.state.glob("providers/local/*/state"))
        (signals / "go").touch()
        until(lambda: "done" in (state / "cell").read_text())

        laptop.home.config_file.write_text(config + "share_webhook = true")
        agent = leave_during("shared", gate(signals / "fail") + "raise ValueError('a private text')")
        agent.send_signal(signal.SIGTERM)
        until(lambda: posts)
        (signals / "fail").touch()
        until(lambda: len(posts) == 2)
    assert [(post["event"], post["session"]) for post in posts] == [("preempted", "notebook"), ("finished", "notebook")]
    assert posts[1]["text"].endswith("has failed.") and "private" not in str(posts)
    assert [path.name for path in laptop.state_files_holding(b"a-secret-path")] == ["config.toml"]


def test_the_laptop_is_kept_awake_until_the_work_is_home(laptop, host, tmp_path):
    use = tmp_path / "use"
    (laptop.root / "site").mkdir()
    (laptop.root / "site" / "wakepy.py").write_text(RECORDS_ITS_USE.format(path=str(use)))
    laptop.start_hub({"jupyter_gpuext.hub.keep_awake.LEAST_S": 0})
    kernel = laptop.attached(host.target)
    host.link.bytes_per_s = 200_000
    kernel.run("import os; work = os.urandom(30_000_000)")
    until(lambda: use.exists() and use.read_text() == "awake")
    host.link.bytes_per_s = None
    until(lambda: (saved := laptop.session().checkpoint) and "work" in saved.variables)
    until(lambda: use.read_text() == "free")


def test_the_library_is_asked_for_as_long_as_the_need_lasts(monkeypatch):
    monkeypatch.setenv("WAKEPY_FAKE_SUCCESS", "1")  # it then asks no desktop
    awake = keep_awake.KeepAwake()
    awake.update(is_needed=True)
    assert wakepy.modecount() == 0
    monkeypatch.setattr(keep_awake, "LEAST_S", 0)
    awake.update(is_needed=True)
    until(lambda: [mode.active for mode in wakepy.global_modes()] == [True])
    awake.update(is_needed=False)
    until(lambda: wakepy.modecount() == 0)
