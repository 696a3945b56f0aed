"""EC2 through the AWS SDK: with the client's credentials alone, no retries of its own, and our errors."""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import re
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ....model.errors import (
    BadKey,
    GpuextError,
    NoCapacity,
    NoCredit,
    ProviderError,
    RateLimited,
    Transient,
    UnknownOutcome,
)
from ....model.text import last_lines
from ...accounts import Account
from ...endpoints import check_allowed, proxy_for
from ...http import TIMEOUT_S, USER_AGENT, Missing, despite_faults, failure
from ...rows import every_page
from . import credentials

T = TypeVar("T")
PROFILE = "profile:"
#: On each machine and disk of ours.
TAG = "gpuext-label"
#: Its own, so that requests that hang do not hold up the hub's work on files.
_threads = ThreadPoolExecutor(16, "aws")


class Duplicate(ProviderError):
    """What the request would create exists already."""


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


async def request(account: Account, operation: str, **parameters: Any) -> Any:
    """One attempt."""
    check_allowed(urlsplit(account.url).hostname or "amazonaws.com", account.access.environ)
    if not importlib.util.find_spec("botocore"):
        raise GpuextError("AWS needs boto3. Run `pip install 'jupyter-gpuext[aws]'`, then `gpuext hub stop`.")
    assert account.key
    secret = account.key.secret
    profile = secret.removeprefix(PROFILE) if secret.startswith(PROFILE) else None
    environ = credentials.as_identity(account.access.environ, profile=profile, keys=secret.split(":", 2))

    def send() -> Any:
        from botocore import exceptions

        # First, so that a failure here is never taken for a request whose outcome is unknown.
        if not (keys := credentials.keys_of(environ)):
            raise failure(BadKey, "aws", "AWS", "its profile has no keys")
        region = account.region or credentials.region_of(environ)
        host = urlsplit(account.url).hostname or f"ec2.{region}.amazonaws.com"
        try:
            with credentials.making:
                session = credentials.session_for(environ)
                client = _client(session, tuple(keys[:3]), region, account.url, proxy_for(host, environ))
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
        except exceptions.BotoCoreError as error:
            raise failure(BadKey, "aws", "AWS", last_lines(str(error))) from None
        except Exception:  # its parser's errors have no common base
            raise UnknownOutcome("AWS sent a reply that we cannot read. Try again later.") from None

    asked_at = account.access.clock.now()
    reply = await asyncio.get_running_loop().run_in_executor(_threads, send)
    account.access.clock.hear(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}), asked_at)
    return reply


async def call(account: Account, operation: str, **parameters: Any) -> Any:
    """For a request that is safe to carry out twice."""
    return await despite_faults(lambda: request(account, operation, **parameters))


async def all_pages(account: Account, operation: str, field: str, **parameters: Any) -> list[Any]:
    async def page(cursor: str | None) -> tuple[list[Any], Any]:
        reply = await call(account, operation, **parameters, **({"NextToken": cursor} if cursor else {}))
        return reply[field], reply.get("NextToken")

    return await every_page(page, "AWS")


async def machines_where(account: Account, name: str, value: str) -> list[Any]:
    groups = await all_pages(account, "describe_instances", "Reservations", Filters=where(name, value), MaxResults=1000)
    return [one for group in groups for one in group["Instances"]]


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


@functools.lru_cache(maxsize=64)
def _client(session: Any, keys: tuple[str, ...], region: str, url: str, proxy: str | None) -> Any:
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
    named = dict(zip(("aws_access_key_id", "aws_secret_access_key", "aws_session_token"), keys, strict=True))
    return session.create_client("ec2", region, endpoint_url=url or None, config=config, **named)
