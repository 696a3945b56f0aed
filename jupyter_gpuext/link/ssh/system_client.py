"""Connect with the system's ssh, for what only it can do: ControlMaster, Kerberos, hardware keys."""

from __future__ import annotations

import re
import shutil

from ...model.errors import GpuextError, UsageError
from ...model.targets import SshAddress
from ...model.text import last_lines
from ...system import POSIX, socket_dir
from ..peer import LinkLost
from ..tasks import within
from ..transport import Subprocess
from . import common
from .askpass import Askpass
from .common import SshOptions

_SSH_FAILED = 255
_READY = b"gpuext-ready"
#: Whatever ssh_config says: a box gets no agent, and a terminal would mangle the link's bytes.
_FIXED = (
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "RequestTTY=no",
    "PermitLocalCommand=no",
    f"ServerAliveInterval={common.KEEPALIVE_S}",
)


class _Command(Subprocess):
    async def wait(self) -> tuple[int, str]:
        status, errors = await super().wait()
        if status == _SSH_FAILED or status < 0:
            raise LinkLost
        return status, errors


class SystemSsh:
    """A `Transport` that logs in once, and shares that login through the user's ControlMaster or one of our own."""

    def __init__(self, address: SshAddress, options: SshOptions) -> None:
        self._address = address
        self._environ = dict(options.environ)
        program = shutil.which("ssh", path=self._environ.get("PATH"))
        if not program:
            raise UsageError("There is no ssh on your PATH. Install OpenSSH, or use --ssh-client asyncssh.")
        self._argv = [program, *(part for option in _FIXED for part in ("-o", option))]
        for flag, value in (
            ("-F", options.config),
            ("-i", options.identity),
            ("-l", address.user),
            ("-p", address.port),
        ):
            if value:
                self._argv += [flag, str(value)]
        self._askpass = Askpass(options.ask)
        self._folder = socket_dir()
        self._running: list[Subprocess] = []
        #: Without a ControlMaster, as on Windows, each command logs in anew and may ask for a password.
        self.shares_login = False

    async def log_in(self) -> None:
        self._environ.update(await self._askpass.start(self._folder))
        master = []
        configured = await self._configuration()
        if POSIX and not re.search(r"^controlpath (?!none)", configured, re.MULTILINE):
            self._argv += ["-S", str(self._folder / "master")]
            master = ["-o", "ControlMaster=yes", "-o", "ControlPersist=no"]
        self.shares_login = bool(master or (POSIX and re.search(r"^controlmaster (auto|true)$", configured, re.M)))
        if not re.search(r"^connecttimeout [1-9]", configured, re.MULTILINE):
            self._argv += ["-o", f"ConnectTimeout={common.CONNECT_TIMEOUT_S}"]
        # `cat` holds the login open, and ends it even if the hub is killed.
        first = await self._spawn(Subprocess, *master, "--", self._address.host, f"echo {_READY.decode()}; exec cat")
        self._first = first
        self._argv += ["-o", "ControlMaster=no"]
        seen = b""
        while _READY not in seen:
            data = await first.read()
            if not data:
                raise self._explain((await first.wait())[1])
            seen = seen[-len(_READY) :] + data

    @property
    def is_closed(self) -> bool:
        return self._first.has_ended

    async def start(self, command: str) -> Subprocess:
        return await self._spawn(_Command, "--", self._address.host, command)

    def close(self) -> None:
        for process in self._running:
            process.close()
        self._askpass.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _spawn(self, kind: type[Subprocess], *arguments: str) -> Subprocess:
        process = await kind.start([*self._argv, *arguments], self._environ)
        self._running = [*(other for other in self._running if not other.has_ended), process]
        return process

    async def _configuration(self) -> str:
        process = await self._spawn(Subprocess, "-G", "--", self._address.host)
        text = b""
        while data := await process.read():
            text += data
        status, errors = await within(process.wait(), common.CONNECT_TIMEOUT_S)
        if status:
            raise UsageError(f"ssh rejects its configuration: {last_lines(errors)}. Correct it and try again.")
        return text.decode(errors="replace")

    def _explain(self, errors: str) -> GpuextError:
        if "IDENTIFICATION HAS CHANGED" in errors or "has changed" in errors:
            advice = re.search(r"""ssh-keygen -f (["'].+?["']) -R (\S+)""", errors)
            entry = f"{advice[2]} -f {advice[1]}" if advice else self._address.host
            return common.host_key_changed(self._address, entry)
        if "Host key verification failed" in errors:
            return common.host_key_unknown(self._address)
        if "Permission denied" in errors or "Too many authentication failures" in errors:
            return common.key_refused(self._address)
        return common.unreachable(self._address, last_lines(errors, 1).removeprefix("ssh: ") or "ssh ended")


async def connect(address: SshAddress, options: SshOptions) -> SystemSsh:
    transport = SystemSsh(address, options)
    try:
        await transport.log_in()
    except BaseException:
        transport.close()
        raise
    return transport
