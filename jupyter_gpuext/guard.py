"""The guard's second stage: a process of its own that releases the box when the hub cannot.

It runs without site-packages, so nothing that a user installs or removes can break it. `arm` takes the hub's orders,
`start` runs on every boot, `replace` after an upgrade, and `watch` is the process itself. All run in the agent's state
folder.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from . import sharers
from .model.box_files import AGENT_LOCK
from .model.guard import (
    CANNOT_KEEP,
    COUNT_FILE,
    FORMAT_VERSION,
    GUARD_FOLDER,
    LAST_SAVE_S,
    RELEASE_FILE,
    UNDER_WAY,
    AgentReport,
    GuardState,
    Terms,
    Way,
)
from .model.text import last_lines
from .sharers import ask_agent as _ask_agent

FOLDER = Path(GUARD_FOLDER)
#: Running this with sh starts the guard, unless it runs already.
STARTER = FOLDER / "start.sh"
_ORDERS = FOLDER / "orders.json"
_COUNT = FOLDER / COUNT_FILE
_RELEASE = FOLDER / RELEASE_FILE
TICK_S = 2
RETRY_S = 15
AGENT_RETRY_S = 60
PROOF_RETRY_S = 60
ANSWER_S = 20
SYNC_S = 30
CALL_S = 150
#: Of one core, for when the agent cannot say whether the user's processes work.
WORKING_SHARE = 0.1
_NOT_KEPT = {CANNOT_KEEP: "its work cannot be kept", UNDER_WAY: "its work is being copied"}
_GUARD = [sys.executable, "-S", "-m", "jupyter_gpuext.guard"]


class Guard:
    """The loop that asks the agents what they see, and calls the provider when the box is due to go."""

    def __init__(self, *, after_boot: bool) -> None:
        orders = json.loads(_ORDERS.read_text())
        self._box: str = orders["box"]
        self._ways: frozenset[Way] = frozenset(orders["ways"])
        terms = _read_terms(orders["terms"])
        #: By the hub's clock: when it first stopped the box since it last heard a hub's terms.
        self._stopped_at: float | None = None
        if after_boot:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                count = json.loads(_COUNT.read_text())
                terms = _read_terms(count["terms"])
                self._stopped_at = count["stopped_at"]
        self._has_asked = False
        self._watch = GuardState(terms, self._ways, after_boot=after_boot)
        self._problem: str | None = None if after_boot else orders["problem"]
        self._looked_at = time.monotonic()
        self._release_at = 0.0
        self._prove_at: float | None = 0 if after_boot or self._problem else None
        self._cpu_s: float | None = None
        #: By state folder: the last start of an agent, and when another may follow.
        self._starts: dict[Path, tuple[subprocess.Popen[bytes], float]] = {}

    def run(self) -> None:
        while True:
            try:
                self._tick()
            except Exception as error:  # such as no memory or no process ids for a moment
                _log(f"A round failed: {error!r}")
            time.sleep(TICK_S)

    def _tick(self) -> None:
        self._look()
        reason = self._watch.reason
        if reason and self._watch.way and time.monotonic() >= self._release_at:
            self._release(reason)
        if self._prove_at is not None and time.monotonic() >= self._prove_at:
            self._problem = prove()
            self._prove_at = time.monotonic() + PROOF_RETRY_S if self._problem else None

    def _look(self) -> None:
        answers = _ask_agents({"problem": self._problem}, ANSWER_S)
        now = time.monotonic()
        seconds = now - self._looked_at
        self._looked_at = now
        reports = [sharers.read_report(answer) for answer in answers.values()]
        silent = [state for state, answer in answers.items() if not answer]
        if not silent:
            self._cpu_s = None
        elif self._sees_work(seconds, silent):
            reports.append(AgentReport(active_s_ago=0))
        seen = sharers.of_machine(reports)
        self._watch.advance(seconds, seen)
        if seen.terms or self._has_asked:  # it runs on, so that stop did not happen
            self._stopped_at = None
        self._save_count()
        for state in silent:
            self._start_agent(state)

    def _start_agent(self, state: Path) -> None:
        """On a shared machine, one that has no lock yet is being set up, and is the hub's to start."""
        last, next_at = self._starts.get(state, (None, 0.0))
        is_wanted = sharers.listed() is None or (state in sharers.awake() and (state / AGENT_LOCK).exists())
        if is_wanted and time.monotonic() >= next_at and (not last or last.poll() is not None):
            argv = ["../env/bin/python", "-m", "jupyter_gpuext.agent", "start"]
            with contextlib.suppress(OSError):
                self._starts[state] = subprocess.Popen(argv, cwd=state, env=_login()), time.monotonic() + AGENT_RETRY_S

    def _save_count(self) -> None:
        count = {"version": FORMAT_VERSION, "terms": asdict(self._watch.terms), "stopped_at": self._stopped_at}
        with contextlib.suppress(OSError):  # on a full disk it counts on in memory
            _write(_COUNT, json.dumps(count))

    def _sees_work(self, seconds: float, states: list[Path]) -> bool:
        before = self._cpu_s
        boxes = [one.box for one in sharers.listed() or () if sharers.state_of(one) in states] or [self._box]
        self._cpu_s = sum(map(_cpu_seconds, boxes))
        return before is not None and self._cpu_s - before > WORKING_SHARE * seconds

    def _release(self, reason: str) -> None:
        """Only its own end confirms a release, so this is called again and again."""
        watch = self._watch
        if not watch.attempts:  # also where all seems safe: a last scan may find a file that no event told of
            _ask_agents({"wind_down": f"The guard ends the box, since {reason}."}, LAST_SAVE_S)
            self._look()
        way = watch.way
        if not watch.reason or not way:
            return
        _log(f"Asking to {way} the box, since {reason}")
        if self._stopped_at is None:
            self._stopped_at = watch.terms.hub_time
            self._has_asked = True
        self._save_count()
        if not watch.is_copying:  # a sync would wait for the copy, which begins anew after so long a pause
            syncing = threading.Thread(target=os.sync, daemon=True)
            syncing.start()  # a network disk may never answer
            syncing.join(SYNC_S)
        status, problem = _call(way)
        watch.asked(way, status)
        if problem:
            _log(problem)
        self._release_at = time.monotonic() + RETRY_S


def prove() -> str | None:
    """Why the box cannot release itself, if so. The second try is for a rate limit."""
    if not _call("check")[1]:
        return None
    time.sleep(2)
    return _call("check")[1]


def arm() -> None:
    orders = json.load(sys.stdin)
    FOLDER.mkdir(mode=0o700, exist_ok=True)
    _write(_RELEASE, orders.pop("release"))
    # What starts the guard at boot has none of a login's variables, and keys that no cell should inherit.
    orders["environ"] = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    _write(_ORDERS, json.dumps({**orders, "problem": None}))
    problem = prove()
    _write(_ORDERS, json.dumps({**orders, "problem": problem}))
    _COUNT.unlink(missing_ok=True)
    survives_boot = _take_over(orders, "armed")
    print("gpuext:guard=" + json.dumps({"problem": problem, "survives_boot": survives_boot}))


def _take_over(orders: dict[str, Any], why: str) -> bool:
    """Start a guard in place of any that runs. Returns whether one starts after a boot too."""
    _write(STARTER, f"cd {shlex.quote(os.getcwd())} && PYTHONPATH=../code exec {shlex.join(_GUARD)} start\n")
    start(why)
    return _hook_into_boot(orders["boot"], Path.home() / orders["boot_file"])


def start(why: str) -> None:
    with open(FOLDER / "log", "ab") as log:
        subprocess.Popen(
            [*_GUARD, "watch", why],
            env={**_login(), "PYTHONPATH": "../code"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def watch(why: str) -> None:
    """A guard that replaces another is ready to run before it ends that one, so the box is never without."""
    guard = Guard(after_boot=why != "armed")
    is_replacing = why != "booted"
    with open(FOLDER / "lock", "w") as lock:
        if is_replacing:
            _end_other_guards()
        try:
            fcntl.flock(lock, fcntl.LOCK_EX if is_replacing else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        guard.run()


def _end_other_guards() -> None:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_guard = b".guard\0watch\0" in (process / "cmdline").read_bytes() and (process / "cwd").samefile(".")
            if is_guard and int(process.name) != os.getpid():
                os.kill(int(process.name), signal.SIGKILL)


def _read_terms(stored: dict[str, Any]) -> Terms:
    """Another release may have stored fields that ours lacks."""
    return Terms(**{field.name: stored[field.name] for field in fields(Terms) if field.name in stored})


def _hook_into_boot(how: str, boot_file: Path) -> bool:
    _write(boot_file, STARTER.read_text())
    if how != "cron":
        return how == "boot script"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        line = f'@reboot sh "$HOME/{boot_file.name}"'
        table = subprocess.run(["crontab", "-l"], capture_output=True, text=True, timeout=20).stdout.splitlines()
        text = "".join(f"{other}\n" for other in dict.fromkeys([*table, line]))
        return not subprocess.run(["crontab", "-"], input=text, capture_output=True, text=True, timeout=20).returncode
    return False


def _login() -> dict[str, str]:
    environ: dict[str, str] = json.loads(_ORDERS.read_text())["environ"]
    return environ


def _call(verb: str) -> tuple[int | None, str | None]:
    """Returns the exit status, and what went wrong. A reply is never kept: that of a list can hold secrets."""
    environ = _login()
    environ["PATH"] = f"{environ.get('PATH', os.defpath)}:{os.path.dirname(sys.executable)}"
    try:
        done = subprocess.run(
            ["sh", str(_RELEASE), verb],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=CALL_S,
        )
    except (OSError, subprocess.SubprocessError):
        return None, "its request got no answer"
    if not done.returncode:
        return 0, None
    if verb == "stop" and done.returncode in _NOT_KEPT:
        return done.returncode, _NOT_KEPT[done.returncode]
    said = done.stderr.decode(errors="replace")
    by_curl = [line for line in said.splitlines() if line.startswith("curl:")]
    cause = last_lines(by_curl[0] if by_curl else said, 1) or "the box is not listed"
    return done.returncode, f"its request failed: {cause}"


def _ask_agents(question: dict[str, Any], timeout_s: float) -> dict[Path, sharers.Answer]:
    return sharers.ask_each(sharers.awake(), lambda state: _ask_agent(question, timeout_s, state))


def _cpu_seconds(box: str) -> float:
    """Of the processes that were started on the box, but for an agent that is trying to start."""
    ticks = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            is_users = f"GPUEXT_BOX={box}".encode() in (process / "environ").read_bytes().split(b"\0")
            if is_users and b"jupyter_gpuext.agent\0serve" not in (process / "cmdline").read_bytes():
                ticks += sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _write(path: Path, text: str) -> None:
    staged = path.with_name(f"{path.name}.{os.getpid()}")
    with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
    os.replace(staged, path)


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        print(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), text, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "arm":
        arm()
    elif sys.argv[1] == "start":
        start("booted")
    elif sys.argv[1] == "replace":
        _take_over(json.loads(_ORDERS.read_text()), "upgraded")
    else:
        watch(sys.argv[2])
