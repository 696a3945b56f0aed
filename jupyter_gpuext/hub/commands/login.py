"""`login`, and what `doctor` says about each provider."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from ...link.tasks import within
from ...model.api import LoginRequest, Outcome, ProviderInfo
from ...model.errors import GpuextError, UsageError
from ...model.text import printable, quoted, suggestion
from ...providers.abilities import Keys, ability
from ...providers.base import Access, Provider
from ...providers.endpoints import Offline, variable
from ...providers.keys import Key, clean_key
from ...providers.registry import Providers
from ..state.events import Reporter

CHECK_TIMEOUT_S = 20


def cloud(providers: Providers, name: str) -> Provider:
    clouds, broken = providers.clouds()
    if name in broken:
        raise GpuextError(broken[name])
    if name not in clouds:
        # Only a word is echoed, as a key may have been typed here.
        shown = f" {quoted(name)}" if name.replace(".", "").isalpha() and len(name) < 16 else ""
        raise UsageError(
            f"There is no provider{shown} to rent from.{suggestion(name, clouds)} Use {', '.join(clouds)}."
        )
    return clouds[name]


async def login(providers: Providers, name: str, request: LoginRequest, access: Access, report: Reporter) -> Outcome:
    provider = cloud(providers, name)
    if how := provider.capabilities.how_to_set_up:
        raise UsageError(f"{name} takes no key. {how}")
    if request.forget:
        was_stored = await access.keys.forget(name)
        text = f"Removed the stored key for {provider.title}." if was_stored else "No key was stored."
        other = await provider.key(access)
        return Outcome(text + (f" The one in {other.source} is still used." if other else ""))
    about = ""
    if not (secret := (signed_in := await ability(provider, Keys).sign_in(replace(access, progress=report.progress)))):
        secret = await _get_secret(provider, name, request, access, report)
        report.progress(f"Checking the key with {provider.title}")
        about = await _check(provider, replace(access, only_keys=(Key(secret, "login"),)))
    may_share = provider.capabilities.self_release == "account key"
    shared = may_share and await _wants_sharing(provider, name, secret, request, access, report)
    place = await access.keys.put(name, secret, shared=shared)
    lines = [f"The key for {provider.title} works{f' ({about})' if about else ''}, and is stored in {place}."]
    if signed_in:
        unused = " The key that you gave was not used." * bool(request.key)
        lines = [f"{provider.title} can be rented from now, with the key that its own tools keep.{unused}"]
    if may_share:
        lines.append(
            "Its boxes hold it, to end themselves." if shared else "You are asked before a box is rented there."
        )
    if (used := await provider.key(access)) and used.secret != secret:
        report.warn(f"{used.source} holds another key, which is used while it is set.")
    return Outcome(printable(" ".join(lines)))


async def check_providers(providers: Providers, access: Access) -> list[ProviderInfo]:
    async def check(name: str, provider: Provider) -> ProviderInfo:
        can = provider.capabilities
        info = ProviderInfo(name, provider.title, can, None, "note", "", provider.key_page)
        try:
            if not (key := await provider.key(access)):
                prices = "Live prices work. " if can.open_prices else ""
                detail = can.how_to_set_up or f"No key. {prices}To rent, run `gpuext login {name}`."
                return replace(info, detail=detail, summary=can.how_to_set_up)
            info.key_source = key.source
            about = await _check(provider, replace(access, only_keys=(key,)))
        except GpuextError as error:
            source = f"The key is from {info.key_source}. " if info.key_source else ""
            status = "note" if isinstance(error, Offline) else "problem"
            info = replace(
                info, detail=printable(f"{source}{error}"), summary=printable(f"{error.message} {source}".strip())
            )
            return replace(info, status=status)  # type: ignore[arg-type]
        detail = (
            f"The {'set-up' if can.how_to_set_up else 'key'} from {key.source} works{f' ({about})' if about else ''}."
        )
        summary = detail
        if can.self_release == "account key" and not key.is_shared:
            summary += " Its boxes cannot end themselves."
            detail += f" Its boxes cannot end themselves: see {can.how_to_guard or f'`gpuext login {name} --help`'}."
        return replace(info, status="ok", detail=printable(detail), summary=printable(summary))

    clouds, broken = providers.clouds()
    infos = await asyncio.gather(*(check(name, provider) for name, provider in clouds.items()))
    return [
        *infos,
        *(ProviderInfo(name, name, None, None, "problem", why, summary=why) for name, why in broken.items()),
    ]


async def _check(provider: Provider, access: Access) -> str:
    try:
        return await within(ability(provider, Keys).check_key(access), CHECK_TIMEOUT_S)
    except asyncio.TimeoutError:
        raise GpuextError(f"{provider.title} did not answer, so the key was not checked. Try again.") from None


async def _get_secret(provider: Provider, name: str, request: LoginRequest, access: Access, report: Reporter) -> str:
    if request.key:
        return clean_key(request.key, "That")
    try:
        found = await provider.key(access)
    except GpuextError:
        found = None
    if found and request.share_key is not None:
        return found.secret
    hint = f"Enter takes the one in {found.source}" if found else f"from {provider.key_page}"
    if typed := (await report.ask(f"Key for {provider.title} ({hint}):", "secret") or "").strip():
        return clean_key(typed, "That")
    if not found:
        raise UsageError(
            f"No key was given. Get one at {provider.key_page}. Then type it here in a terminal, "
            f"pipe it to this command, or set {variable(name, 'KEY')}."
        )
    return found.secret


async def _wants_sharing(
    provider: Provider, name: str, secret: str, request: LoginRequest, access: Access, report: Reporter
) -> bool:
    if request.share_key is not None:
        return request.share_key
    question = (
        f"A box on {provider.title} can end itself only with this key, which any code on the box could then read. "
        "Let your boxes hold it?"
    )
    if (answer := await report.ask(question, "confirm")) is not None:
        return answer == "yes"
    try:
        stored = await access.keys.get(name)
    except GpuextError:
        return False
    return bool(stored and stored.secret == secret and stored.is_shared)
