"""A cloud that has only a command-line tool: the user's `config.toml` says how to drive it.

Values reach the commands as variables, never as text put into them.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from ....link.tasks import within
from ....link.transport import MAX_CAPTURE_BYTES, Finished, Subprocess
from ....model.capabilities import Capabilities
from ....model.errors import BadKey, GpuextError, ProviderError, Transient, UnknownOutcome, UsageError, newer_format
from ....model.offers import Offer
from ....model.targets import parse_address
from ....model.text import last_lines
from ....model.wishes import Wish
from ....settings import COMMAND_TABLE, read_table
from ....system import private_dir, shell_argv, write_atomically
from ...accounts import Account
from ...adapter import Order
from ...base import LABEL_PREFIX, Access, Instance, InstanceState
from ...cloud import CloudProvider
from ...keys import Key
from ...rentals import Rental
from ...rows import PLAIN_ID
from ...self_release import SelfRelease
from .config import Commands, SavedCommands, read_commands

#: For all but `create`, which may wait for the boot.
TIMEOUT_S = 120
MAX_OUTPUT_BYTES = 8 << 20
_CANNOT_RUN = (126, 127)


class _Process(Subprocess):
    def end_with_children(self) -> None:
        with contextlib.suppress(psutil.Error):
            shell = psutil.Process(self._process.pid)
            for process in (shell, *shell.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()

    async def finish(self) -> Finished:
        self.end_input()
        output = bytearray()
        while data := await self.read():
            output += data
            if len(output) > MAX_OUTPUT_BYTES:
                return Finished(1, "", f"it printed more than {MAX_OUTPUT_BYTES >> 20} MiB")
        status, errors = await self.wait()
        return Finished(status, output.decode("utf-8-sig", errors="replace"), errors)


class Command(CloudProvider):
    """The adapter that runs the user's commands in place of API requests."""

    name = "command"
    title = "Your own commands"
    url = "http://localhost"
    key_word = "list command"
    capabilities = Capabilities(
        "vm",
        self_release="account key",
        boot_script=False,
        how_to_set_up="Put a [command] table in config.toml, to rent from a cloud that has only a command-line tool.",
        how_to_guard="`self_destroy` in the [command] table",
    )

    def __init__(self, state: Path) -> None:
        super().__init__(state)
        self._state = state
        self._kept = state / "commands"
        #: By label, why a `create` failed although its machine is there.
        self._failed: dict[str, str] = {}

    async def key(self, access: Access) -> Key | None:
        """There is no key, so the `list` command identifies the account."""
        commands = _configured(access)
        return _key(commands) if commands else None

    async def accounts_for(self, rental: Rental, access: Access) -> list[Account]:
        return [replace(self._account(rental.url, _key(self._commands(access)), access), region=rental.offer.region)]

    async def describe_account(self, account: Account) -> str:
        return f"it lists {len(await self._names(account.access))}"

    async def list_offers(self, account: Account, wish: Wish) -> list[Offer]:
        commands = _configured(account.access)
        path = account.access.config_file
        return list(commands.offers(path.stat().st_mtime)) if commands and path else []

    async def prepare(self, account: Account, order: Order) -> str:
        """A machine that could not be listed could never be confirmed gone."""
        await self._names(account.access)
        private_dir(self._state)
        write_atomically(self._kept, msgspec.json.encode(SavedCommands(self._commands(account.access))), durable=True)
        return ""

    async def launch(self, account: Account, order: Order, prepared: str) -> str:
        access = account.access
        with tempfile.TemporaryDirectory(prefix="gpuext-") as folder:
            key_file = Path(folder, "key.pub")
            key_file.write_text(order.public_key + "\n")
            values = {"MACHINE": order.offer.name, "REGION": order.offer.region, "DISK_GB": f"{access.settings.disk:g}"}
            values |= {"LABEL": order.label, "PUBLIC_KEY": order.public_key, "PUBLIC_KEY_FILE": str(key_file)}
            try:
                done = await self._run("create", access, values, access.settings.boot_timeout)
            except Transient as error:
                raise UnknownOutcome(str(error)) from None
        if done.status:
            try:
                is_there = order.label in await self._names(access)
            except ProviderError as error:
                raise UnknownOutcome(f"{_failure('create', done)} {error}") from None
            if not is_there:
                raise ProviderError(_failure("create", done))
            self._failed[order.label] = f"create failed: {_said(done)}"
        return order.label

    async def instances(self, account: Account) -> list[Instance]:
        ours = [name for name in await self._names(account.access) if re.fullmatch(LABEL_PREFIX + PLAIN_ID, name)]
        return list(await asyncio.gather(*(self._instance(name, account.access) for name in ours)))

    async def terminate(self, account: Account, instance: str) -> None:
        done = await self._run("destroy", account.access, {"LABEL": instance})
        if done.status and instance in await self._names(account.access):
            raise ProviderError(_failure("destroy", done))

    def self_release(self, account: Account, rental: Rental) -> SelfRelease:
        def on_box(script: str | None) -> str:
            return f"GPUEXT_LABEL={rental.label} sh -c {shlex.quote(script or 'true')}"

        commands = self._commands(account.access)
        return SelfRelease(on_box(commands.self_check), on_box(commands.self_destroy))

    def _no_key(self) -> BadKey:
        return BadKey(self.capabilities.how_to_set_up)

    async def _instance(self, name: str, access: Access) -> Instance:
        if name in self._failed:
            return Instance(name, name, "failed", detail=self._failed[name])
        try:
            done = await self._run("address", access, {"LABEL": name})
            if done.status or not done.output.strip():
                state: InstanceState = "failed" if done.status in _CANNOT_RUN else "booting"
                return Instance(name, name, state, detail=f"address: {_said(done)}")
            address = parse_address(done.output.strip().splitlines()[-1].strip().removeprefix("ssh://"))
        except (UsageError, Transient):
            return Instance(name, name, "booting", detail="address printed no [user@]host[:port]")
        return Instance(name, name, "running", (address,))

    async def _names(self, access: Access) -> list[str]:
        """JSON, so that an empty account cannot be confused with a command that printed nothing."""
        done = await self._run("list", access, {})
        if done.status:
            raise ProviderError(_failure("list", done))
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            rows = json.loads(done.output)
            names = [row["name"] if isinstance(row, dict) else row for row in rows]
            if isinstance(rows, list) and all(isinstance(name, str | None) for name in names):
                return [name for name in names if name]
        raise ProviderError(
            'The list command must print a JSON list of names, or of objects with a "name". Correct it.'
        )

    async def _run(self, which: str, access: Access, values: dict[str, str], limit_s: float = TIMEOUT_S) -> Finished:
        environ = {**access.context.environ, **access.environ}
        environ |= {f"GPUEXT_{name}": value for name, value in values.items()}
        argv = shell_argv(getattr(self._commands(access), which), environ.get("PATH"))
        with contextlib.closing(await _Process.start(argv, environ)) as process:
            assert isinstance(process, _Process)
            try:
                return await within(process.finish(), limit_s)
            except asyncio.TimeoutError:
                await asyncio.to_thread(process.end_with_children)
                raise Transient(f"The {which} command did not end within {limit_s:g} s. Try it yourself.") from None

    def _commands(self, access: Access) -> Commands:
        """As the file has them now, so that a mistake in one can be put right."""
        trouble: GpuextError = self._no_key()
        try:
            if commands := _configured(access):
                return commands
        except UsageError as error:
            trouble = error
        with contextlib.suppress(OSError, ValueError):
            kept = msgspec.json.decode(self._kept.read_bytes(), type=SavedCommands)
            if kept.version != SavedCommands.version:
                raise newer_format(str(self._kept), kept.version, SavedCommands.version)
            return kept.commands
        raise trouble


def _configured(access: Access) -> Commands | None:
    table = read_table(access.config_file).get(COMMAND_TABLE) if access.config_file else None
    return None if table is None else read_commands(table, access.config_file)


def _key(commands: Commands) -> Key:
    return Key(json.dumps(commands.list), "config.toml", is_shared=bool(commands.self_destroy))


def _said(done: Finished) -> str:
    return last_lines(done.errors or done.output[-MAX_CAPTURE_BYTES:]) or f"exit status {done.status}"


def _failure(which: str, done: Finished) -> str:
    return f"The {which} command failed: {_said(done)}. Check it in config.toml."
