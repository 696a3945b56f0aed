"""Secrets: which names `--secret` takes, what looks like one, and which bytes must not be stored or shown."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

from .errors import Refused, UsageError
from .text import some

#: On a box, it lists the names of the secrets.
NAMES_VARIABLE = "GPUEXT_SECRETS"
#: Among those names, it stands for the project's `.env` files.
DOTENV = ".env"
#: On a box, it starts the names under which the secrets of those files are known.
STAND_IN = "GPUEXT_FILE_"
#: In a saved variable, it stands for the synced folder. No real value holds a zero byte.
FOLDER_MARK = "\0folder\0"
#: A shorter value turns up everywhere by chance, so it is not looked for.
MIN_GUARDED = 8
#: They go with a key, and are no secret themselves.
_PLAIN = re.compile(r"\w+_REGION|AWS_ENDPOINT_URL|WANDB_(PROJECT|ENTITY)|KAGGLE_USERNAME")
MAX_BYTES = 64 << 10
_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|COOKIE|WEBHOOK)(_|\d*$)"
    r"|(^|_)(PASS|PWD?|PAT|AUTH|AUTHORIZATION|DSN|SALT)(_|$)",
    re.IGNORECASE,
)
#: Such as TOKEN_FILE, MAX_TOKEN_LENGTH and PAD_TOKEN.
_ABOUT_A_SECRET = re.compile(
    r"_(FILE|PATH|DIR|NAME|TYPE|LENGTH|LIMIT|COLUMN)$|(^|_)(PAD|EOS|BOS|UNK|MASK|SEP|CLS)_TOKEN", re.IGNORECASE
)
#: A password in a URL or a connection string, a private key, a well-known token, or a long run of random characters.
_SECRET_VALUE = re.compile(
    r"://[^/@\s]+@|(?i:(password|pwd|key|token|secret|sig|signature)\"?[=:]\s*[^\s,;]{4})|PRIVATE KEY|^Bearer "
    r"|^(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox.-|AKIA|AIza)[\w-]{16}"
    r"|(?<![A-Za-z0-9])(?=[A-Za-z0-9]*[a-z])(?=[A-Za-z0-9]*[A-Z])(?=([A-Za-z]*[0-9]){3})[A-Za-z0-9]{24}"
)
#: So much of a secret's start may be shown while the rest has yet to come.
_HARMLESS_BYTES = 3


def parse_names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(filter(None, re.split(r"[,\s]+", text))))
    # Not echoed, as it may be the secret itself. Tokens have small letters, and the names of variables seldom do.
    if not all(re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}|[a-z_]{1,20}|\.env", name) for name in names):
        raise UsageError("Give the name of an environment variable, such as HF_TOKEN, and not its value.")
    if ours := [name for name in names if name in ("PATH", "HOME", "VIRTUAL_ENV") or name.startswith("GPUEXT_")]:
        raise UsageError(f"The box has a {ours[0]} of its own, which cannot be replaced. Leave it out.")
    return () if names == ("off",) else names


def require(names: Iterable[str], values: Mapping[str, str]) -> dict[str, str]:
    if missing := [name for name in names if not values.get(name)]:
        raise Refused(
            f"--secret names {some(missing)}, which is not set here. Set it where this command runs (in a notebook, "
            "in os.environ in a %%local cell) and run `attach` again, or use --secret off."
        )
    if odd := [name for name in names if len(values[name]) > MAX_BYTES or "\0" in values[name]]:
        raise UsageError(f"{odd[0]} is over {MAX_BYTES >> 10} KiB, or holds a zero byte. Pass it in a file instead.")
    return {name: values[name] for name in names}


def looks_secret(name: str, value: str) -> bool:
    """For a variable that nobody has named as one."""
    is_a_setting = value.lower() in ("", "0", "1", "true", "false") or (
        value.startswith(("/", "./", "~/")) and re.search(r"\.\w+$", value)
    )
    # Such as SORT_KEY=timestamp. To guard that word would keep every table with such a column out of the checkpoints.
    is_a_column = re.fullmatch(r"(?!.*(API|ACCESS|SECRET|PRIV|PASS)).*_KEY=[A-Z_]{1,16}", f"{name}={value}".upper())
    is_named_so = _SECRET_NAME.search(name) and not _ABOUT_A_SECRET.search(name) and not (is_a_setting or is_a_column)
    return bool(is_named_so or _SECRET_VALUE.search(value))


def guarded_values(environ: Mapping[str, str], names: Iterable[str] | None = None) -> list[bytes]:
    """Each value as it is, as a terminal ends its lines, and as JSON spells it."""
    named = environ.get(NAMES_VARIABLE, "").split(",") if names is None else names
    # A number also turns up by chance, and asterisks in its place would break JSON.
    values = (environ.get(name, "") for name in named if not _PLAIN.fullmatch(name))
    values = (value for value in values if not re.fullmatch("[0-9.eE+-]+", value))
    texts = (text for value in values if len(value) >= MIN_GUARDED for text in (value, value.replace("\n", "\r\n")))
    forms = (form for text in texts for form in (text, json.dumps(text)[1:-1]))
    return [form.encode(errors="surrogatepass") for form in dict.fromkeys(forms)]


class StreamMask:
    """Puts asterisks in place of secrets in a stream, wherever its pieces are cut."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        # A terminal ends its lines in another way.
        forms = {form for secret in secrets for form in (secret, secret.replace(b"\n", b"\r\n"))}
        self._secrets = sorted(forms, key=len, reverse=True)
        #: The end of the stream so far, if a secret starts so, and how much of that has been passed on.
        self._open = b""
        self._passed = 0

    def feed(self, piece: bytes) -> bytes:
        """Returns what may be shown now. No bytes end the stream."""
        data = self._open + piece
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        size = max((_overlap(data, secret) for secret in self._secrets), default=0) if piece else 0
        start = len(data) - size
        # A prompt may end as a secret starts, and must still be seen.
        end = max(self._passed, start if size > _HARMLESS_BYTES else len(data))
        shown = data[self._passed : end]
        self._open = data[start:]
        self._passed = end - start
        return shown


def _overlap(data: bytes, secret: bytes) -> int:
    """The length of the longest end of `data` that `secret` starts with."""
    at = max(len(data) - len(secret), 0)
    while (at := data.find(secret[:1], at)) >= 0:
        if secret.startswith(data[at:]):
            return len(data) - at
        at += 1
    return 0
