"""A real SSH server on loopback that runs commands as this user, for one key. It needs no sshd and no root."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path

import asyncssh

from ..peer import LinkLost
from ..transport import READ_BYTES, Readable
from .asyncssh_transport import CIPHERS, PACKET_BYTES, WINDOW_BYTES, AsyncsshTransport
from .asyncssh_tuning import tune


class LoopbackServer:
    """An SSH server whose host key and client key are made for it alone, and never leave memory."""

    def __init__(self, cwd: Path, environ: Mapping[str, str]) -> None:
        self._cwd = cwd
        self._environ = environ
        self._host_key = asyncssh.generate_private_key("ssh-ed25519")
        self._client_key = asyncssh.generate_private_key("ssh-ed25519")
        self._acceptor: asyncssh.SSHAcceptor | None = None

    async def connect(self) -> AsyncsshTransport:
        if self._acceptor is None:
            self._acceptor = await asyncssh.listen(
                "127.0.0.1",
                0,
                server_host_keys=[self._host_key],
                authorized_client_keys=asyncssh.import_authorized_keys(self._client_key.export_public_key().decode()),
                process_factory=self._run,
                acceptor=tune,
                encoding=None,
                allow_pty=False,
                agent_forwarding=False,
                gss_host=None,
                config=None,
                window=WINDOW_BYTES,
                max_pktsize=PACKET_BYTES,
            )
        try:
            connection = await asyncssh.connect(
                "127.0.0.1",
                self._acceptor.get_port(),
                username="box",
                client_keys=[self._client_key],
                known_hosts=([self._host_key.convert_to_public()], [], []),
                agent_path=None,
                gss_host=None,
                config=None,
                encryption_algs=CIPHERS,
            )
        except (OSError, asyncssh.Error):
            raise LinkLost from None
        return AsyncsshTransport([connection])

    def close(self) -> None:
        if self._acceptor:
            self._acceptor.close()

    async def _run(self, session: asyncssh.SSHServerProcess[bytes]) -> None:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", session.command or "exit 1"),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=self._cwd,
            env=self._environ,
            limit=READ_BYTES,
            start_new_session=True,
        )
        assert process.stdin and process.stdout and process.stderr
        stdin = process.stdin
        feeding = asyncio.ensure_future(_copy(session.stdin, stdin))
        feeding.add_done_callback(lambda _: stdin.close())
        await asyncio.gather(_copy(process.stdout, session.stdout), _copy(process.stderr, session.stderr))
        feeding.cancel()
        session.exit(await process.wait())


async def _copy(source: Readable, sink: asyncio.StreamWriter | asyncssh.SSHWriter[bytes]) -> None:
    """Reads to the end even when the sink is gone, so that the command is never stuck writing."""
    with contextlib.suppress(OSError, asyncssh.Error):
        while data := await source.read(READ_BYTES):
            with contextlib.suppress(OSError, asyncssh.Error):
                sink.write(data)
                await sink.drain()
