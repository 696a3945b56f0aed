"""Carries the questions of the system's ssh (passphrase, second factor, new host key) to a front end."""

from __future__ import annotations

import asyncio
import json
import secrets
import sys
from pathlib import Path

from ...model.api import Ask
from ...model.text import printable
from ...system import write_launcher

_CLIENT = """
import json, os, socket, sys
port, token = os.environ["GPUEXT_ASKPASS"].split(":")
with socket.create_connection(("127.0.0.1", int(port))) as hub:
    hub.sendall(json.dumps([token, " ".join(sys.argv[1:])]).encode() + b"\\n")
    answer = json.loads(hub.makefile().readline() or "null")
sys.exit(1) if answer is None else print(answer)
"""


class Askpass:
    """A socket and a script, through which ssh asks its questions."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._token = secrets.token_hex(16)
        self._server: asyncio.Server | None = None

    async def start(self, folder: Path) -> dict[str, str]:
        """Returns the environment variables that make ssh use it."""
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        script = folder / "askpass.py"
        script.write_text(_CLIENT)
        return {
            "SSH_ASKPASS": str(write_launcher(folder / "askpass", [sys.executable, "-I", "-S", str(script)])),
            "SSH_ASKPASS_REQUIRE": "force",
            "GPUEXT_ASKPASS": f"{self._server.sockets[0].getsockname()[1]}:{self._token}",
        }

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            token, question = json.loads(await reader.readline())
            if secrets.compare_digest(token, self._token):
                writer.write(json.dumps(await self._answer(printable(question).strip())).encode() + b"\n")
        except (OSError, ValueError, TypeError):
            pass
        finally:
            writer.close()

    async def _answer(self, question: str) -> str | None:
        text, is_confirmation, _ = question.partition("(yes/no")
        if is_confirmation:
            return "yes" if await self._ask(text.strip() + "?", "confirm") == "yes" else "no"
        return await self._ask(question, "secret")
