"""`git` on the box. In a copy of the laptop's repository it refuses what that cannot do. Elsewhere it is git."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from itertools import pairwise
from typing import Any, NoReturn

from ...sync.git.pointer import COPIES, target_of
from . import verbs
from .facts import FACTS_FILE, SOCKET, UNCONFIRMED, Facts, find_git
from .indexes import prepared

#: How long to wait for the laptop. Only `clean` refuses after that: the rest answer as of the last update.
WAIT_S = 5
CLEAN_WAIT_S = 60
#: As git's own.
FATAL = 128
_LACKS_OBJECT = re.compile(
    rb"^(error|fatal): .*(unable to (read|parse)|bad (object|tree|file|revision)|could not (read|get object)|is empty|"
    rb"invalid object|not a (valid object|tree object|blob)|unknown revision|exists on disk, but not in|not exist in)",
    re.IGNORECASE | re.MULTILINE,
)
_READ_ONLY = "the repository is on the laptop, and the box has only a read-only copy of the checked-out commit"
_ONLY_HEAD = "the box has the content of only the checked-out commit, and of only the files that are synced"


def main() -> NoReturn:
    own, state, work, *words = sys.argv[1:]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and git would inherit that
        signal.signal(number, signal.SIG_DFL)
    program = find_git(own)
    if not program:
        print("git: command not found", file=sys.stderr)
        sys.exit(127)
    options, verb, rest = verbs.split(words)
    git = [program, *options]
    if verb == "clone" and _clones_copy(options, rest):
        _refuse(verb, _READ_ONLY)
    if verbs.is_independent(verb, rest) or (verb == "init" and not _initialises_copy(options, rest)):
        os.execv(program, [program, *words])
    git_dir = _git_dir(git)
    is_in_work = _place(options).startswith(work + "/")
    if COPIES in git_dir or (is_in_work and (not git_dir or verb == "clean")):
        answer = _ask_agent(state, verb)
        git_dir = _git_dir(git)
        if (COPIES in git_dir or not git_dir) and (
            refusal := answer["refusals"].get(git_dir, answer["refusals"].get(""))
        ):
            _refuse(verb, refusal)
        if COPIES in git_dir:
            _run_in_copy(git, verb, rest, git_dir, answer["unsafe_to_clean"])
        if verb == "clean" and os.path.dirname(git_dir) in answer["tops"]:
            _refuse(verb, "this repository was made on the box, and the laptop has another in its place")
    os.execv(program, [program, *words])


def _run_in_copy(git: list[str], verb: str, words: list[str], git_dir: str, unsafe_to_clean: str) -> NoReturn:
    try:
        with open(f"{git_dir}/{FACTS_FILE}") as file:
            facts = Facts(*json.load(file))
    except OSError:
        _refuse(verb, "the box's copy of the repository is not ready")
    if not verbs.is_answerable(verb, words):
        _refuse(verb, _READ_ONLY)
    if verb == "show" and verbs.shows_no_content(words):
        verb = "log"
        words = ["--no-walk", *(word for word in words if word != "--quiet")]  # `show` reads trees even so
    if verb in ("clean", "rev-list", "for-each-ref", "tag") and _is_too_old(git):
        _refuse(verb, "the box's git is older than 2.24")
    if verb == "clean" and unsafe_to_clean:
        _refuse(verb, f"it could delete more than on the laptop, since {unsafe_to_clean}")
    if (
        verb in verbs.LOGGING
        and not verbs.prints_only_ids(verb, words)
        and _prints_other_commits(git, verb, words, facts.head)
    ):
        _refuse(verb, "of the commits before the checked-out one, the box has only the ids")
    if verb == "cat-file":
        git = [*git, "--no-replace-objects"]
    if verb == "cat-file" and any(word.startswith("--batch") for word in words):
        os.execv(git[0], [*git, verb, *words])  # its caller keeps it for long, and ends it by its id
    signal.signal(signal.SIGINT, lambda *_: None)  # git gets it too, and we tidy up after it
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(FATAL + signal.SIGTERM))
    with prepared(git, verb, words, git_dir, facts) as (words, environ):
        done = subprocess.run([*git, *words], env=environ, stderr=subprocess.PIPE, close_fds=False)
    sys.stderr.buffer.write(done.stderr)
    sys.stderr.flush()
    if _LACKS_OBJECT.search(done.stderr) and facts.head:
        print(f"gpuext: {_ONLY_HEAD}. {verbs.NEXT_STEP}", file=sys.stderr)
        sys.exit(done.returncode or FATAL)
    sys.exit(done.returncode if done.returncode >= 0 else FATAL - done.returncode)


def _refuse(verb: str, reason: str) -> NoReturn:
    print(f"gpuext: this `git {verb}` cannot run on the box: {reason}. {verbs.NEXT_STEP}", file=sys.stderr)
    sys.exit(FATAL)


def _git_dir(git: list[str]) -> str:
    """Empty if there is none. That of a copy is given even while the copy is missing."""
    done = subprocess.run([*git, "rev-parse", "--git-dir"], input=b"", capture_output=True)
    place = _place(git)
    if not done.returncode:
        return os.path.join(place, os.fsdecode(done.stdout).removesuffix("\n"))
    while place != os.path.dirname(place) and not os.path.lexists(f"{place}/.git"):
        place = os.path.dirname(place)
    return target_of(f"{place}/.git")


def _place(options: list[str], *more: str) -> str:
    """Where git is asked to work, with a slash at its end."""
    steps = [value for option, value in pairwise(options) if option == "-C"]
    try:
        return os.path.realpath(os.path.join(".", *steps, *more)) + "/"
    except OSError:
        return ""


def _initialises_copy(options: list[str], words: list[str]) -> bool:
    values = {after for before, after in pairwise(words) if before in ("-b", "--initial-branch")}
    folders = [word for word in words if not word.startswith("-") and word not in values]
    return bool(target_of(_place(options, *folders[-1:]) + ".git"))


def _is_too_old(git: list[str]) -> bool:
    """Those may clean out ignored files and inner repositories, and miscount commits that the box lacks."""
    version = re.findall(rb"\d+", subprocess.run([git[0], "version"], capture_output=True).stdout)
    return list(map(int, version[:2])) < [2, 24]


def _clones_copy(options: list[str], words: list[str]) -> bool:
    places = (word.removeprefix("file://").removesuffix("/.git") for word in words if not word.startswith("-"))
    return any(target_of(_place(options, place) + ".git") for place in places)


def _prints_other_commits(git: list[str], verb: str, words: list[str], head: str) -> bool:
    options = verbs.options_of(words)
    listing = [*git, "log", *["--no-walk"] * (verb == "show"), *options, "--no-patch", "--format=%x00commit %H"]
    done = subprocess.run([*listing, *words[len(options) :]], stdin=subprocess.DEVNULL, capture_output=True)
    is_unknown = verb == "shortlog" and done.returncode != 0
    return is_unknown or any(id != head.encode() for id in re.findall(rb"\0commit (\w+)", done.stdout))


def _ask_agent(state: str, verb: str) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as agent, contextlib.suppress(OSError, ValueError):
        here = os.open(".", os.O_RDONLY)
        try:
            os.chdir(state)  # a socket's path may have only about 100 bytes
            agent.connect(SOCKET)
        finally:
            os.fchdir(here)
        agent.settimeout(CLEAN_WAIT_S if verb == "clean" else WAIT_S)
        agent.sendall(os.fsencode(verb) + b"\n")
        with contextlib.suppress(TimeoutError):
            agent.recv(1, socket.MSG_PEEK)
        with contextlib.suppress(OSError):
            agent.shutdown(socket.SHUT_WR)  # the agent then says what it knows
        return dict(json.load(agent.makefile("rb")))
    return {"refusals": {}, "unsafe_to_clean": UNCONFIRMED, "tops": []}
