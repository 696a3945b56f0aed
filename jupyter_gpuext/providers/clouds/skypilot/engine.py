"""Install SkyPilot for one cloud, and run one request in it.

It gets a home folder of its own, with a link to that cloud's credentials alone. So it leaves the user's `~/.sky` and
`~/.ssh/config` as they are, and cannot copy the keys of other clouds to a box, which it otherwise does.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from uv import find_uv_bin

from ....link.transport import Subprocess
from ....model.errors import BadKey, GpuextError, NoCapacity, NoCredit, ProviderError, Refused, Transient, UsageError
from ....model.text import last_lines
from ....system import POSIX, private_dir
from ...base import Access
from ...endpoints import check_allowed, endpoint, variable
from ...keys import user_home

T = TypeVar("T")
#: Exact, because the driver calls SkyPilot in its own process, below the interface that it keeps stable.
VERSION = "0.14.1"
PYTHON_VARIABLE = "GPUEXT_SKYPILOT_PYTHON"
_DRIVER = Path(__file__).with_name("driver.py")
_PASSED_ON = ("GOOGLE_APPLICATION_CREDENTIALS", "SSL_CERT_FILE", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")
#: No usage reports, no search for a metadata service, and no download to build the wheel that goes to a box.
_QUIET = {
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "AZURE_CORE_COLLECT_TELEMETRY": "0",
    "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
    "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "PIP_NO_BUILD_ISOLATION": "false",  # which is how pip spells "no isolation"
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}


@dataclass(frozen=True)
class Cloud:
    """A cloud's names, and where its credentials are."""

    name: str
    title: str
    sky_name: str
    #: Under the user's home folder.
    credentials: tuple[str, ...]
    #: Where SkyPilot keeps the API's address, as `module:NAME`. Empty where a vendor's SDK holds it.
    url_constant: str


@dataclass
class _Answer:
    result: Any = None
    failure: str = ""
    reason: str = ""


class Engine:
    """One cloud's SkyPilot environment, which runs `driver.py` for each request."""

    def __init__(self, cloud: Cloud, state: Path) -> None:
        self._cloud = cloud
        self._home = state / "home"
        self._env = state / f"skypilot-{VERSION}"
        self._installing = asyncio.Lock()
        self.log = self._home / "skypilot.log"

    def is_installed(self, environ: Mapping[str, str]) -> bool:
        return bool(environ.get(PYTHON_VARIABLE)) or (self._env / "complete").exists()

    def check_usable(self, environ: Mapping[str, str]) -> None:
        if not POSIX:
            raise Refused(f"{self._cloud.title} is reached through SkyPilot, which needs Linux, macOS or WSL.")
        for url in self._urls(environ).values():
            check_allowed(urlsplit(url).hostname, environ)

    async def install(self) -> None:
        uv = str(find_uv_bin())
        python = str(self._env / "bin" / "python")
        wanted = self._requirement
        # Azure's command-line tool, which SkyPilot needs, depends on pre-releases.
        lenient = ["--prerelease", "allow"] * (self._cloud.sky_name == "azure")
        async with self._installing:
            private_dir(self._env.parent)
            for step in (
                ["venv", "--clear", "--no-project", "--python", sys.executable, str(self._env)],
                ["pip", "install", "--compile-bytecode", "--python", python, *lenient, wanted],
            ):
                with contextlib.closing(await Subprocess.start([uv, "-q", *step], os.environ)) as process:
                    status, errors = await process.wait()
                if status:
                    raise GpuextError(
                        f"Could not install {wanted}: {last_lines(errors)}. Try again, or install it in an environment "
                        f"of your own and set {PYTHON_VARIABLE} to that Python."
                    )
            (self._env / "complete").touch()

    async def call(self, verb: str, access: Access, kind: type[T], **arguments: Any) -> T:
        """If the caller is cancelled, or the hub dies, the driver ends with all that it started."""
        environ = access.environ
        cloud = self._cloud
        self.check_usable(environ)
        if not self.is_installed(environ):
            raise BadKey(f"SkyPilot is not installed for {cloud.title}. Run `gpuext login {cloud.name}`.")
        request = {
            "verb": verb,
            "version": VERSION,
            "cloud": cloud.sky_name,
            "url_constant": cloud.url_constant,
            "user_config": str(user_home(environ) / ".sky" / "config.yaml"),
            "log": str(self.log),
            **self._urls(environ),
            "arguments": arguments,
        }
        argv = [str(self._python(environ)), "-I", str(_DRIVER)]
        with contextlib.closing(await Subprocess.start(argv, self._environ(access))) as process:
            process.write(msgspec.json.encode(request) + b"\n")
            output = b""
            while data := await process.read():
                output += data
            _, errors = await process.wait()
        try:
            answer = msgspec.json.decode(output, type=_Answer)
            if not answer.failure:
                return msgspec.convert(answer.result, kind)
        except msgspec.DecodeError:
            said = last_lines(errors) or "no reason given"
            raise Transient(f"SkyPilot ended without an answer ({said}). Its log is {self.log}.") from None
        raise self._failure(answer.failure, last_lines(answer.reason[:600], 40))

    def path(self, access: Access) -> str:
        """Where SkyPilot looks for programs. Some, such as `az`, come with it."""
        users = access.context.environ.get("PATH") or os.environ.get("PATH", os.defpath)
        return f"{self._python(access.environ).parent}{os.pathsep}{users}"

    def _python(self, environ: Mapping[str, str]) -> Path:
        return Path(environ.get(PYTHON_VARIABLE) or self._env / "bin" / "python")

    @property
    def _requirement(self) -> str:
        return f"skypilot[{self._cloud.sky_name}]=={VERSION}"

    def _urls(self, environ: Mapping[str, str]) -> dict[str, str]:
        """An empty one is left to SkyPilot."""
        cloud = self._cloud
        url = endpoint(cloud.name, "", environ)
        if url and not cloud.url_constant:
            raise UsageError(f"{variable(cloud.name, 'URL')} cannot be used: the vendor's SDK decides. Unset it.")
        return {"url": url, "catalog_url": endpoint("skypilot_catalog", "", environ)}

    def _environ(self, access: Access) -> dict[str, str]:
        for place in self._cloud.credentials:
            link = private_dir(self._home) / place
            target = user_home(access.environ) / place
            if not link.is_symlink() or link.readlink() != target:
                private_dir(link.parent)
                link.unlink(missing_ok=True)
                link.symlink_to(target)
        passed = {name: access.environ[name] for name in _PASSED_ON if name in access.environ}
        return {**passed, **_QUIET, "HOME": str(self._home), "PATH": self.path(access), "LANG": "C.UTF-8"}

    def _failure(self, kind: str, reason: str) -> GpuextError:
        title = self._cloud.title
        login = f"`gpuext login {self._cloud.name}`"
        if kind == "engine":
            return BadKey(
                f"The Python for SkyPilot is of no use: {reason}. Install {self._requirement} there, "
                f"or unset {PYTHON_VARIABLE} and run {login}."
            )
        if kind == "credentials":
            return BadKey(f"SkyPilot cannot use {title}: {reason}. Put that right, then run {login}.")
        if kind == "quota":
            error = NoCredit(f"{title} refuses for want of quota: {reason}. Ask for more in its console.")
            error.is_regional = True
            return error
        if kind == "capacity":
            return NoCapacity(f"SkyPilot could not get it from {title}: {reason}.")
        return ProviderError(f"SkyPilot failed on {title}: {reason}. Try again. Its log is {self.log}.")
