"""Which of the box's own files hold credentials. No checkpoint holds those: they travel in memory, as secrets do."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Sequence

MOST_BYTES = 512 << 10
MOST_BYTES_IN_ALL = 16 << 20
_BY_NAME = re.compile(
    r"""/(
        [._]netrc | \.pypirc | \.npmrc | \.pgpass | \.git-credentials | \.env(rc|\.(?!example$|sample$)[^/]*)?
        | \.boto | \.s3cfg | \.databrickscfg | \.comet\.config | \.modal\.toml | \.vault-token | \.vast_api_key
        | kaggle\.json | rclone\.conf | stored_tokens | secrets\.(toml|json|ya?ml)
        | (\w+_)?credentials(\.json|\.toml)? | client_secret[^/]*\.json | id_(rsa|ecdsa|ed25519|dsa)[^/]*
        | [^/]*\.(p12|pfx|key) | \.?((hf|access|github|wandb|openai)_)?(token|api_?key)(\.txt)?
        | (\.ssh|\.aws|\.azure|\.gnupg|\.kaggle|\.kube|\.oci|\.docker|\.config/(gcloud|gh|ngrok|pypoetry))/.*
    )\Z""",
    re.VERBOSE | re.DOTALL,
)
#: Followed by the key itself, so that source code which only names the format is not taken for one.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\n|[\w-]+: .*\n)+[A-Za-z0-9+/]{40}")
#: Settings in which an address may carry a login, as after `git clone https://TOKEN@…`.
_MAY_HOLD_LOGIN = re.compile(r"/(\.git/(.*/)?config|\.gitconfig|git/config|pip\.conf|uv\.toml|\.condarc)\Z")
_LOGIN = re.compile(rb"https?://[^/\s@]+@|(?i:authorization:)")


def is_named_so(name: str) -> bool:
    return bool(_BY_NAME.search(name))


def is_held_by(name: str, data: bytes, secrets: Sequence[bytes]) -> bool:
    if any(secret in data for secret in secrets) or (len(data) < MOST_BYTES and _PRIVATE_KEY.search(data)):
        return True
    return bool(_MAY_HOLD_LOGIN.search(name) and _LOGIN.search(data))


def encode(files: dict[str, bytes]) -> bytes:
    return json.dumps({name: base64.b64encode(data).decode() for name, data in files.items()}).encode()


def decode(body: bytes) -> dict[str, bytes]:
    """They came from another box, so what cannot be read counts as not there."""
    try:
        return {name: base64.b64decode(text) for name, text in json.loads(body).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}
