"""`gpuext shell`: the laptop's own `ssh`, through the hub to the session's box."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from typing import NoReturn

from ..model import api
from ..model.errors import GpuextError, NotFound
from .verbs import Verbs, path_below

SSH_FAILED = 255


def shell(verbs: Verbs, args: Namespace) -> NoReturn:
    if not (ssh := shutil.which("ssh")):
        raise GpuextError("There is no ssh on your PATH. Install OpenSSH's client.")
    try:
        info = verbs.act(args, "wake", api.Action()).session
    except NotFound as error:
        if args.session and not args.arguments:
            raise NotFound(f"{error} A command follows --, as in `gpuext shell -- ls`.") from None
        raise
    assert info
    if not info.ssh_host:
        raise GpuextError(f"{info.name} runs with --via, so it has no shell here. `output` shows its cells.")
    verbs.front.progress("")
    # One word is a line for the box's shell, as with ssh. Several stay the words that they are.
    command = args.arguments if len(args.arguments) < 2 else [shlex.join(args.arguments)]
    terminal = "-t" if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty() else "-T"
    start = os.fsencode(path_below(info.folder) or ".").hex()
    options = ["-o", "LogLevel=ERROR", "-o", f"SetEnv={api.KEEP_AWAKE}=1 {api.START_IN}={start}"]
    line = [ssh, "-F", verbs.client.gateway().config, *options, terminal, "--", info.id, *command]
    status = subprocess.call(line) if sys.stdout.isatty() else _call_through_pipe(line)
    if status == SSH_FAILED and not command and verbs.client.session(info.id).box_id != info.box_id:
        verbs.front.warn(f"The box of {info.name} was released, which ended this shell.")
        sys.exit(0)  # or an editor reports a failure each time that the session sleeps
    with contextlib.suppress(GpuextError):  # so that what it wrote is home when this returns
        verbs.act(args, "sync", api.Action(), info.id)
    verbs.front.progress("")
    sys.exit(status)


def _call_through_pipe(line: list[str]) -> int:
    """`ssh` tells only OpenSSH's own server that its output has closed, so after `| head` the command would run on."""
    with subprocess.Popen(line, stdout=subprocess.PIPE) as ssh:
        assert ssh.stdout
        try:
            while data := os.read(ssh.stdout.fileno(), 1 << 16):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
        except BaseException:
            ssh.terminate()
            ssh.stdout.close()
            raise
    return ssh.returncode
