"""Ask a cloud's metadata service whether this machine is about to be preempted."""

from __future__ import annotations

import http.client
import json
import urllib.request
from collections.abc import Mapping

TIMEOUT_S = 2
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def announces_preemption(kind: str, url: str) -> bool:
    """No answer means no: AWS says so with a 404."""
    try:
        return {"aws": _aws, "gcp": _gcp, "azure": _azure}[kind](url)
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
        return False


def _aws(url: str) -> bool:
    token = _ask(f"{url}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    answer = _ask(f"{url}/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
    return bool(json.loads(answer)["action"])


def _gcp(url: str) -> bool:
    return _ask(f"{url}/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"}).strip() == "TRUE"


def _azure(url: str) -> bool:
    answer = _ask(f"{url}/metadata/scheduledevents?api-version=2020-07-01", {"Metadata": "true"})
    return any(event["EventType"] == "Preempt" for event in json.loads(answer)["Events"])


def _ask(url: str, headers: Mapping[str, str], method: str = "GET") -> str:
    with _direct.open(urllib.request.Request(url, headers=dict(headers), method=method), timeout=TIMEOUT_S) as answer:
        return str(answer.read(1 << 16).decode())
