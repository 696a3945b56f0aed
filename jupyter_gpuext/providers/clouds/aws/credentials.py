"""AWS keys from botocore's own chain, fed with the client's variables and files: the hub's are somebody else's."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ....model.errors import BadKey, GpuextError, Transient
from ....model.text import last_lines, quoted
from ...endpoints import check_allowed, proxy_for
from ...http import TIMEOUT_S
from ...keys import user_home

KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
#: Together they say who the client is, so none may be mixed with another client's.
_IDENTITY = (*KEY_VARIABLES, "AWS_PROFILE")
#: For a `credential_process`, which may wait for a fingerprint or a browser.
HELPER_S = 120
#: A session is not safe to share between threads while it makes clients. The hub's loop must never wait for this.
making = threading.RLock()


def merged(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """A client may bring newer keys, and must not take away those that it lacks."""
    is_another = any(new.get(name) for name in _IDENTITY)
    return {name: value for name, value in old.items() if not (is_another and name in _IDENTITY)} | dict(new)


def as_identity(environ: Mapping[str, str], *, profile: str | None, keys: list[str]) -> dict[str, str]:
    return merged(environ, {"AWS_PROFILE": profile} if profile else dict(zip(KEY_VARIABLES, keys, strict=False)))


def config_files(environ: Mapping[str, str]) -> tuple[Path, Path]:
    folder = user_home(environ) / ".aws"
    credentials = environ.get("AWS_SHARED_CREDENTIALS_FILE") or folder / "credentials"
    return Path(credentials), Path(environ.get("AWS_CONFIG_FILE") or folder / "config")


def session_for(environ: Mapping[str, str]) -> Any:
    """The same one until a file changes, so that botocore renews its keys only as they expire."""
    edits = tuple(path.stat().st_mtime_ns if path.is_file() else 0 for path in config_files(environ))
    return _session(frozenset(environ.items()), edits)


def keys_of(environ: Mapping[str, str]) -> Any:
    """botocore's frozen credentials, or None. It may run a program or make a request, so call it in a thread."""
    with _telling(environ):
        with making:
            credentials = session_for(environ).get_credentials()
        return credentials and credentials.get_frozen_credentials()


def region_of(environ: Mapping[str, str]) -> str:
    with _telling(environ):
        region = environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION")
        return str(region or session_for(environ).get_scoped_config().get("region") or "us-east-1")


def endpoint_of(environ: Mapping[str, str], service: str) -> str | None:
    """From a variable, the profile, or its `services` section."""
    from botocore.configprovider import ConfiguredEndpointProvider

    with _telling(environ):
        session = session_for(environ)
        found = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), service, environ).provide()
        return str(found) if found else None


def has_default_profile(environ: Mapping[str, str]) -> bool:
    """Whether the default profile has more than a region and an output format."""
    with contextlib.suppress(ImportError, GpuextError), _telling(environ):
        profile = session_for(as_identity(environ, profile="default", keys=[])).get_scoped_config()
        return bool(set(profile) - {"region", "output", "cli_pager"})
    return False


@contextlib.contextmanager
def _telling(environ: Mapping[str, str]) -> Iterator[None]:
    from botocore import exceptions

    who = f"the AWS profile {quoted(environ.get('AWS_PROFILE') or 'default')}"
    try:
        yield
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        cause = error.kwargs.get("error")
        if isinstance(cause, GpuextError):
            raise cause from None
        raise Transient(f"Cannot reach AWS to get the keys of {who}. Check your network, then try again.") from None
    except (
        exceptions.BotoCoreError,
        exceptions.ClientError,
        OSError,
        ValueError,
        AttributeError,
        RuntimeError,
    ) as error:
        _session.cache_clear()
        step = "Sign in again, as with `aws sso login`, or correct the profile."
        if isinstance(error, exceptions.MissingDependencyException):
            why = "it needs awscrt"
            step = "Run `pip install 'botocore[crt]'`, then `gpuext hub stop`."
        elif isinstance(error, OSError):
            why = f"{error.filename or 'its helper'}: {error.strerror}"
            step = "Install that, or correct the profile."
        elif isinstance(error, exceptions.BotoCoreError | exceptions.ClientError | RuntimeError):
            why = str(error)
        else:  # not echoed: it may hold a key
            why = "its credential_process printed something else than keys"
        raise BadKey(f"Cannot get the keys of {who} ({last_lines(why)[:200].rstrip('.')}). {step}") from None


@functools.lru_cache(maxsize=8)
def _session(variables: frozenset[tuple[str, str]], edits: tuple[int, ...]) -> Any:
    import botocore.session
    from botocore.config import Config
    from botocore.utils import JSONFileCache

    environ = dict(variables)
    files = config_files(environ)
    profile = environ.get("AWS_PROFILE") or None
    region = environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION")
    fixed = {"credentials_file": str(files[0]), "config_file": str(files[1]), "profile": profile}
    known: dict[str, Any] = {name: (None, None, value, None) for name, value in fixed.items()}
    session = botocore.session.Session(known | {"region": ("region", None, region, None)})
    # For the requests that get keys. `auto` defaults would ask the metadata service.
    proxy = proxy_for("sts.amazonaws.com", environ)
    options = {"connect_timeout": 10, "read_timeout": TIMEOUT_S, "retries": {"total_max_attempts": 2}}
    session.set_default_client_config(
        Config(proxies={"https": proxy} if proxy else {}, defaults_mode="legacy", **options)
    )
    session.register("before-send", lambda request, **_: check_allowed(urlsplit(request.url).hostname, environ))

    def refuse_to_prompt(prompt: str) -> str:
        command = f"aws sts get-caller-identity --profile {profile or 'default'}"
        raise BadKey(f"The AWS profile wants an MFA code. Give that to `{command}`, whose keys we then use.")

    class Helper(subprocess.Popen[bytes]):
        """A `credential_process` that gets the client's variables and a time limit."""

        def __init__(self, command: list[str], **options: Any) -> None:
            super().__init__(command, stdin=subprocess.DEVNULL, env={**os.environ, **environ}, **options)

        def communicate(self, input: Any = None, timeout: float | None = HELPER_S) -> tuple[bytes, bytes]:
            try:
                return super().communicate(input, timeout)
            except subprocess.TimeoutExpired:
                self.kill()
                raise RuntimeError(f"its credential_process did not end within {HELPER_S} seconds") from None

    chain = session.get_component("credential_provider")
    chain.get_provider("env").environ = environ
    chain.get_provider("custom-process")._popen = Helper
    roles = chain.get_provider("assume-role")
    roles.cache = JSONFileCache(str(user_home(environ) / ".aws/cli/cache"))
    roles._prompter = refuse_to_prompt
    # A laptop has no metadata service. A profile can still name one, as its `credential_source`.
    for source in ("container-role", "iam-role", "ec2-credentials-file", "boto-config"):
        chain.remove(source)
    return session
