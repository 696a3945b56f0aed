"""What a `--via` host is given for one run, and the user's consent to that."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ...environment.imports import used_by
from ...environment.translate import travels
from ...model.errors import Refused, needs_consent
from ...model.secrets import DOTENV
from ...model.stores import BucketAddress
from ...model.text import printable, some
from ...model.via import ViaRequest
from ...providers.base import Access
from ...providers.clouds.aws import credentials as aws
from ...settings import PATHS, Settings, read_file
from ...sync.disk.ignore import IgnoreFile
from ..fleet.fleet import Fleet
from ..state.events import Reporter
from ..state.records import Setup
from ..state.session_secrets import secret_files, secret_names, secret_values
from .messages import Order

#: They say how to reach the host, or hold for the laptop alone.
_LAPTOPS_OWN = (*PATHS, "ssh_client", "remote_dir", "include", "monthly_cap")
#: Nothing may expire on the host before it is home.
_KEEP_ALL = {"keep_ended": "off", "keep_ended_gb": "100000"}
_ENDPOINT = re.compile(r"GPUEXT_(\w+_URL|OFFLINE|SSH_PORT)|AWS_(DEFAULT_)?REGION")
_AZURE = ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ENDPOINT")
_GOOGLE = "GOOGLE_APPLICATION_CREDENTIALS"


def refuse_laptops_packages(setup: Setup, notebook: str | None) -> None:
    """Only the laptop can pack what it has from a folder, a repository or a URL."""
    folder = Path(setup.folder)
    context = setup.context
    outside = [one.name for one in context.editables if not any(Path(at).is_relative_to(folder) for at in one.paths)]
    by_module = context.unfetchable | {name.replace("-", "_"): name for name in outside}
    if Settings(**setup.settings).env == "auto":
        used = used_by(folder, notebook, IgnoreFile(folder).rules().ignores)
        if names := sorted({name for module, name in by_module.items() if module in used and travels(name)}):
            raise Refused(
                f"The project uses {some(names)}, which only this laptop can send to a box. "
                "Move that into the project, or leave out --via."
            )


async def keys_for(fleet: Fleet, access: Access, providers: Collection[str]) -> tuple[dict[str, tuple[str, bool]], str]:
    """Also returns why those that are left out cannot be used."""
    keys = {}
    troubles = []
    for name in providers:
        provider = fleet.providers[name]
        if not (key := await provider.key(access)):
            continue
        secret = key.secret
        if name == "aws":
            profile = secret.removeprefix("profile:") if secret.startswith("profile:") else None
            secret = await _lasting_aws_keys(aws.as_identity(access.environ, profile=profile, keys=secret.split(":")))
            why = "" if secret else "its keys expire"
        else:
            is_ours = type(provider).__module__.startswith(__name__.partition(".")[0] + ".")
            why = "" if is_ours and getattr(provider, "key_variable", None) else "it needs the laptop's programs"
        if why:
            troubles.append(f"The host cannot rent at {provider.title}, as {why}.")
        else:
            keys[name] = (secret, key.is_shared)
    return keys, " ".join(troubles)


async def make_order(
    session: str,
    request: ViaRequest,
    setup: Setup,
    keys: dict[str, tuple[str, bool]],
    config_file: Path,
) -> Order:
    attach = request.attach
    settings = Settings(**setup.settings)
    environ = {name: value for name, value in attach.provider_environ.items() if _ENDPOINT.fullmatch(name)}
    key_files = {}
    if settings.store and settings.store.scheme == "gs":
        key_files[_GOOGLE] = Path(attach.provider_environ[_GOOGLE]).read_bytes()
    elif settings.store:
        environ |= await _bucket_variables(settings.store, attach.provider_environ)
    if "aws" in keys:  # or the bucket's keys would come first
        environ["GPUEXT_AWS_KEY"] = keys["aws"][0]
    values = secret_values(setup, settings, attach.secrets)
    files = {file.path: file.content for file in secret_files(setup, settings)}
    names = [name for name in secret_names(setup, settings) if name in values or (name == DOTENV and files)]
    options = {name: text for name, text in attach.options.items() if name not in _LAPTOPS_OWN}
    config = {name: text for name, text in read_file(config_file).items() if name not in _LAPTOPS_OWN}
    hosts_request = replace(
        attach,
        context=replace(attach.context, environ={}, login_places={}, unfetchable={}),
        folder=setup.folder,
        options=options | {"secret": ",".join(names) or "off"},
        provider_environ=environ,
        secrets=values,
    )
    suffix = Path(request.output).suffix
    return Order(session, hosts_request, request.notebook, suffix, config | _KEEP_ALL, "off", keys, files, key_files)


async def agree(order: Order, setup: Setup, fleet: Fleet, host: str, report: Reporter) -> None:
    store = Settings(**setup.settings).store
    given = [
        *(f"your key for {fleet.providers[name].title}" for name in order.keys),
        *[f"your keys for {store}"] * bool(store),
        *(f"the secret {name}" for name in order.request.secrets),
        *order.secret_files,
        *["the webhook's address"] * bool(order.config.get("webhook")),
    ]
    text = printable(
        f"To rent and replace boxes for this run, {host} gets a copy of the project, and {', '.join(given)}. "
        "Whoever can log in there as you or as root can read them. They are removed when the run has ended."
    )
    if not await report.confirm(f"{text} Go on?"):
        raise needs_consent(text, "Add --yes to agree.")


async def _lasting_aws_keys(environ: Mapping[str, str]) -> str:
    found = await asyncio.to_thread(aws.keys_of, environ)
    return f"{found.access_key}:{found.secret_key}" if found and not found.token else ""


async def _bucket_variables(store: BucketAddress, environ: Mapping[str, str]) -> dict[str, str]:
    if store.scheme == "az":
        return {name: environ[name] for name in _AZURE if name in environ}
    if not (keys := await _lasting_aws_keys(environ)):
        raise Refused(f"Your keys for {store} expire, and the host cannot renew them. Use an access key.")
    variables = {
        **dict(zip(aws.KEY_VARIABLES, keys.split(":", 1), strict=False)),
        "AWS_REGION": aws.region_of(environ),
        "AWS_ENDPOINT_URL_S3": aws.endpoint_of(environ, "s3"),
        "R2_ACCOUNT_ID": environ.get("R2_ACCOUNT_ID"),
    }
    return {name: value for name, value in variables.items() if value}
