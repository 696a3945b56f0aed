"""EC2 through the AWS SDK: with the client's credentials alone, no retries of its own, and our errors."""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ..model.errors import (
    BadKey,
    GpuextError,
    NoCapacity,
    NoCredit,
    ProviderError,
    RateLimited,
    Transient,
    UnknownOutcome,
)
from ..model.text import last_lines
from .accounts import Account
from .endpoints import check_allowed, proxy_for
from .http import TIMEOUT_S, USER_AGENT, Missing, despite_faults, failure
from .keys import user_home

T = TypeVar("T")
PROFILE = "profile:"
_making = threading.Lock()
#: Its own, so that requests that hang do not hold up the hub's work on files.
_threads = ThreadPoolExecutor(16, "aws")


class Duplicate(ProviderError):
    pass


#: By the end of EC2's error code. The first that fits counts.
_KINDS: list[tuple[tuple[str, ...], type[ProviderError]]] = [
    (("RequestLimitExceeded", "Throttling"), RateLimited),
    (("AuthFailure", "InvalidClientTokenId", "SignatureDoesNotMatch", "RequestExpired", "ExpiredToken"), BadKey),
    (("UnauthorizedOperation",), BadKey),
    (("Capacity", "CapacityNotAvailable", "SpotMaxPriceTooLow", "Unsupported"), NoCapacity),
    (("LimitExceeded", "CountExceeded", "PendingVerification", "OptInRequired", "Blocked"), NoCredit),
    (("InvalidInstanceID.NotFound",), Missing),
    (("InvalidGroup.NotFound",), Transient),  # a new group takes a moment to be known everywhere
    ((".Duplicate",), Duplicate),
]
#: To the SDK every field is optional. These are read without a check, so a reply must have them, each as one word.
_NEEDED = {
    "describe_images": ["Images.ImageId", "Images.RootDeviceName"],
    "describe_instances": ["Reservations.Instances.InstanceId"],
    "describe_regions": ["Regions.RegionName"],
    "describe_security_groups": ["SecurityGroups.GroupId"],
    "describe_volumes": ["Volumes.VolumeId", "Volumes.AvailabilityZone"],
}


def config_files(environ: Mapping[str, str]) -> tuple[Path, Path]:
    folder = user_home(environ) / ".aws"
    credentials = environ.get("AWS_SHARED_CREDENTIALS_FILE") or folder / "credentials"
    return Path(credentials), Path(environ.get("AWS_CONFIG_FILE") or folder / "config")


async def request(account: Account, operation: str, **parameters: Any) -> Any:
    """One attempt."""
    environ = account.access.environ
    region = account.region or environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    host = urlsplit(account.url).hostname or f"ec2.{region}.amazonaws.com"
    check_allowed(host, environ)
    if not importlib.util.find_spec("botocore"):
        raise GpuextError("AWS needs boto3. Run `pip install 'jupyter-gpuext[aws]'`, then `gpuext hub stop`.")
    assert account.key
    secret = account.key.secret

    def send() -> Any:
        from botocore import exceptions

        try:
            with _making:
                client = _client(secret, config_files(environ), region, account.url, proxy_for(host, environ))
            reply = getattr(client, operation)(**parameters)
            for path in _NEEDED.get(operation, []):
                _require(reply, *path.split("."))
            return reply
        except exceptions.ClientError as error:
            raise _from_reply(error.response) from None
        except exceptions.SSLError:  # also in the middle of a reply
            raise UnknownOutcome("The secure connection to AWS failed. Try again.") from None
        except exceptions.ConnectionError:
            raise Transient("Cannot reach AWS: no connection. Check your network, then try again.") from None
        except exceptions.ParamValidationError as error:
            raise failure(ProviderError, "aws", "AWS", last_lines(str(error))) from None
        except exceptions.HTTPClientError:
            raise UnknownOutcome("AWS did not answer. Try again.") from None
        except exceptions.BotoCoreError as error:  # such as a missing profile, or a sign-on that has expired
            _client.cache_clear()
            _session.cache_clear()
            raise failure(BadKey, "aws", "AWS", last_lines(str(error))) from None
        except Exception:  # its parser's errors have no common base
            raise UnknownOutcome("AWS sent a reply that we cannot read. Try again later.") from None

    asked_at = account.access.clock.now()
    reply = await asyncio.get_running_loop().run_in_executor(_threads, send)
    account.access.clock.hear(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}), asked_at)
    return reply


async def call(account: Account, operation: str, **parameters: Any) -> Any:
    """For a request that bears being carried out twice."""
    return await despite_faults(lambda: request(account, operation, **parameters))


def where(name: str, value: str) -> list[dict[str, Any]]:
    return [{"Name": name, "Values": [value]}]


def tag(row: Any, key: str) -> str:
    return next((one.get("Value", "") for one in row.get("Tags", []) if one.get("Key") == key), "")


async def enabled_regions(account: Account) -> set[str]:
    return {one["RegionName"] for one in (await call(account, "describe_regions"))["Regions"]}


async def in_every_region(account: Account, look: Callable[[Account], Awaitable[list[T]]]) -> list[T]:
    """A region that refuses the key is passed over, unless all do: many organisations allow only a few."""
    looks = (look(replace(account, region=region)) for region in sorted(await enabled_regions(account)))
    answers = await asyncio.gather(*looks, return_exceptions=True)
    lists = [answer for answer in answers if isinstance(answer, list)]
    for answer in answers:
        if isinstance(answer, BaseException) and not (lists and isinstance(answer, BadKey)):
            raise answer
    return [one for found in lists for one in found]


def _require(value: Any, name: str, *below: str) -> None:
    if below:
        for item in value[name]:
            _require(item, *below)
    elif not re.fullmatch(r"[\w./-]{1,200}", value[name], re.ASCII):
        raise ValueError(name)


def _from_reply(reply: Mapping[str, Any]) -> ProviderError:
    code, said = (str(reply.get("Error", {}).get(name) or "") for name in ("Code", "Message"))
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    otherwise = UnknownOutcome if status >= 500 else ProviderError
    kind = next((kind for endings, kind in _KINDS if code.endswith(endings)), otherwise)
    error = failure(kind, "aws", "AWS", last_lines(said or code)[:200])
    if isinstance(error, NoCredit):
        error.is_regional = True
    return error


@functools.lru_cache(maxsize=4)
def _session(secret: str, files: tuple[Path, Path]) -> Any:
    import botocore.session

    profile = secret.removeprefix(PROFILE) if secret.startswith(PROFILE) else None
    fixed = {"credentials_file": str(files[0]), "config_file": str(files[1]), "profile": profile}
    session = botocore.session.Session({name: (None, None, value, None) for name, value in fixed.items()})
    if not profile:
        session.set_credentials(*secret.split(":", 2))
    # The hub's own variables are not the client's, and a laptop has no metadata service to ask.
    for source in ("env", "container-role", "iam-role"):
        session.get_component("credential_provider").remove(source)
    return session


@functools.lru_cache(maxsize=64)
def _client(secret: str, files: tuple[Path, Path], region: str, url: str, proxy: str | None) -> Any:
    from botocore.config import Config

    config = Config(
        retries={"total_max_attempts": 1, "mode": "standard"},
        connect_timeout=10,
        read_timeout=TIMEOUT_S,
        proxies={"https": proxy} if proxy else {},
        user_agent_extra=USER_AGENT,
        defaults_mode="legacy",  # `auto` asks the metadata service
        ignore_configured_endpoint_urls=True,
    )
    return _session(secret, files).create_client("ec2", region, endpoint_url=url or None, config=config)
