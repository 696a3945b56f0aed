"""Settings: flags beat the folder's `gpuext.toml`, which beats the user's `config.toml`."""

from __future__ import annotations

import codecs
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from traitlets import HasTraits, TraitType

from .model import clusters
from .model.data import parse_data
from .model.errors import UsageError
from .model.filters import Filters
from .model.roster import MAX_NODES
from .model.secrets import parse_names
from .model.stores import BucketAddress, parse_exclusions, parse_store
from .model.targets import parse_target
from .model.text import quoted, suggestion
from .model.units import parse_duration, parse_money, parse_number

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
FOLDER_FILE = "gpuext.toml"
MAX_FILE_BYTES = 64 * 1024
#: A folder may lengthen the idle time up to this, whatever the user's own setting.
FOLDER_IDLE_S = 3600
LIMITS = ("idle", "away", "budget", "max_time", "max_price")
#: Either of these takes the place of the default `away`.
REPLACE_AWAY = ("budget", "max_time")
#: The settings that belong to no session, so that only `config.toml` sets them.
LAPTOP_WIDE = ("monthly_cap", "webhook", "share_webhook", "notify_after", "keep_ended", "keep_ended_gb")
FILTERS = (
    *("spot", "provider", "region", "max_price", "min_reliability", "secure", "community"),
    *("disk", "min_ram", "min_cpus", "min_net", "min_cuda", "sort"),
)
#: The metavar of a setting whose flag takes no value.
SWITCH = "true|false"
#: Their flags may be repeated. The values are then joined by line ends.
REPEATED = ("include", "secret", "data")
PATHS = ("ssh_config", "identity", "kubeconfig")
#: What a job or a pod is asked for.
OF_ALLOCATION = (
    *("gpus", "slurm_account", "slurm_qos", "slurm_time", "slurm_modules", "slurm_flags"),
    *("k8s_selector", "k8s_tolerations", "k8s_scheduler", "k8s_labels", "k8s_annotations"),
)
#: What says which box a session gets and how it is reached. Sessions that share a box have the same.
OF_BOX = (
    *(name for name in FILTERS if name not in LIMITS),
    *OF_ALLOCATION,
    *("gpu", "image", "volume", "wait", "boot_timeout", "keep_disk", "notice_from", "env"),
    *("ssh_client", "ssh_config", "identity", "remote_dir", "kubeconfig"),
)
#: The table of `config.toml` that holds the `command` provider's commands.
COMMAND_TABLE = "command"
_LISTS = (
    "include",
    "gpu",
    "provider",
    "region",
    "secret",
    "setup",
    "checkpoint_exclude",
    "slurm_modules",
    "k8s_tolerations",
)
_TABLES = ("data", "k8s_selector", "k8s_labels", "k8s_annotations")
SAVING = ("checkpoint", "checkpoint_exclude", "save_loops")
FOLDER_MAY_SET = (*LIMITS, *FILTERS, *SAVING, "gpu", "autoreload", "image", "setup", "data")
#: The settings that say who may hold the user's data.
_TRUST = ("provider", "region", "secure", "community", "min_reliability")

V = TypeVar("V")


class Parsed(TraitType[V, str]):
    """A setting that is written as text, the same way in a flag and in a file."""

    def __init__(self, parse: Callable[[str], V], default: str, metavar: str, help: str) -> None:
        super().__init__(default, allow_none=True, help=help)
        self.parse = parse
        self.default_text = default
        self.metavar = metavar

    def validate(self, obj: Any, value: str | V) -> V:
        return self.parse(value) if isinstance(value, str) else value  # traitlets validates twice


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        word = text.strip().lower()
        if word not in choices:
            hint = suggestion(word, choices)
            raise UsageError(f"{quoted(text)} is not a choice here.{hint} Use {' or '.join(choices)}.")
        return word

    return parse


def _line(text: str) -> str:
    if len(text) > 1000 or not text.isprintable():
        raise UsageError(f"{quoted(text)} is not a usable path. Give one line of up to 1,000 characters.")
    return text.strip()


def _lines(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(_line, text.split("\n"))))


def absolute_paths(text: str, start: Path) -> str:
    """Of a setting that has a path on each line."""
    return "\n".join(os.path.abspath(start / os.path.expanduser(line)) for line in _lines(text))


def _script(text: str) -> str:
    if len(text) > 20_000 or "\0" in text:
        raise UsageError("The script is over 20,000 characters, or is not text. Put it in a file, and run that.")
    return text.strip()


def _target(text: str) -> str:
    return str(parse_target(text)) if text else ""


def _switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("on", "off", "true", "false"):
        raise UsageError(f"{quoted(text)} is not a choice here. Use true or false.")
    return word in ("on", "true")


def _names(text: str) -> tuple[str, ...]:
    names = tuple(filter(None, (name.strip() for name in text.lower().split(","))))
    if len(text) > 300 or not all(re.fullmatch(r"\w[\w .()-]*", name) for name in names):
        raise UsageError(f"{quoted(text)} is not a list of names. Separate them with commas, or write any.")
    return () if "any" in names else names


def _number(lowest: float, highest: float, unit: str = "") -> Callable[[str], float]:
    return lambda text: parse_number(text, lowest, highest, unit)


def _nodes(text: str) -> int:
    digits = text.strip()
    if not re.fullmatch("[0-9]{1,3}", digits) or not 1 <= int(digits) <= MAX_NODES:
        raise UsageError(f"{quoted(text)} is not a number of nodes. Give a whole number from 1 to {MAX_NODES}.")
    return int(digits)


def _deadline(text: str) -> float:
    seconds = parse_duration(text)
    if seconds is None:
        raise UsageError("This cannot be off, since a box that never answers is billed. Give a time such as 20m.")
    return seconds


def _webhook(text: str) -> str:
    """Never echoed, since whoever knows it can post there."""
    place = r"https://[\w.-]+|http://(?:localhost|127(?:\.[0-9]{1,3}){3}|\[::1\])"
    found = re.fullmatch(rf"(?:{place})(?::([0-9]{{1,5}}))?(?:[/?][!-~]{{0,2000}})?", text.strip(), re.ASCII)
    if text.strip() and (not found or int(found[1] or 0) > 65535):
        raise UsageError("That is not a URL to post to. Write it like https://host/path; http is for loopback only.")
    return text.strip()


class Settings(HasTraits):
    """Every setting, with its parser, its default and its help text."""

    gpu = Parsed[str](_target, "", "TARGET", "the target to use when none is given")
    idle = Parsed[float | None](parse_duration, "15m", "TIME", "sleep after this long with no work")
    away = Parsed[float | None](
        parse_duration, "24h", "TIME", "end a box that has not heard from the laptop for this long"
    )
    budget = Parsed[Decimal | None](parse_money, "off", "USD", "stop when the session has cost this much")
    max_time = Parsed[float | None](parse_duration, "off", "TIME", "stop after holding boxes for this long")
    max_price = Parsed[Decimal | None](parse_money, "10", "USD", "the most to pay for a box per hour")
    keep_disk = Parsed[float | None](
        parse_duration, "12h", "TIME", "keep a sleeping box's disk this long; unless given, only one slow to rebuild"
    )
    monthly_cap = Parsed[Decimal | None](parse_money, "off", "USD", "the most that this laptop spends in a month")
    webhook = Parsed[str](_webhook, "", "URL", "where to post news")
    share_webhook = Parsed[bool](_switch, "false", SWITCH, "let boxes know it, to post while the laptop is away")
    notify_after = Parsed[float | None](parse_duration, "10m", "TIME", "a cell that ran this long is news when it ends")
    keep_ended = Parsed[float | None](parse_duration, "30d", "TIME", "how long an ended session's variables are kept")
    keep_ended_gb = Parsed[float](
        _number(0, 100_000, "gb?"), "10", "GB", "the most that ended sessions' variables take"
    )
    spot = Parsed[bool](_switch, "false", SWITCH, "allow interruptible offers; a cheaper on-demand one still wins")
    provider = Parsed[tuple[str, ...]](_names, "any", "P[,P]", "only these providers")
    region = Parsed[tuple[str, ...]](_names, "any", "R[,R]", "only these regions, such as us, eu or us-east-1")
    min_reliability = Parsed[float](_number(0, 1), "0.95", "SHARE", "the host's least reliability, where reported")
    secure = Parsed[bool](_switch, "false", SWITCH, "data centres only")
    community = Parsed[bool](_switch, "false", SWITCH, "also RunPod's community hosts, which we may be unable to reach")
    disk = Parsed[float](_number(10, 16000, "gb?"), "50", "GB", "the size of the box's disk")
    min_ram = Parsed[float](_number(0, 100_000, "gb?"), "0", "GB", "the least main memory")
    min_cpus = Parsed[float](_number(0, 10_000), "0", "N", "the fewest virtual CPUs")
    min_net = Parsed[float](_number(0, 900_000, "mbit"), "200", "MBIT", "the least download speed, where reported")
    min_cuda = Parsed[float](_number(0, 99), "12.1", "VERSION", "the oldest CUDA that the driver may stop at")
    sort = Parsed[str](_choice("price", "value"), "price", "price|value", "cheapest first, or most TFLOPS per dollar")
    wait = Parsed[float | None](parse_duration, "off", "TIME", "keep looking this long when nothing is in stock")
    boot_timeout = Parsed[float](_deadline, "20m", "TIME", "give up on a rented box that is not up by then")
    image = Parsed[str](_line, "", "IMAGE", "pytorch, tensorflow, jax, cuda or rocm, or the provider's own name of one")
    volume = Parsed[str](_line, "", "NAME", "a volume of yours to mount, which pins the provider and the region")
    nodes = Parsed[int](_nodes, "1", "N", "this many boxes on one private network, for Ray and torchrun")
    checkpoint = Parsed[str](_choice("auto", "off"), "auto", "auto|off", "checkpoint after each cell")
    save_loops = Parsed[str](_choice("on", "off"), "on", "on|off", "save plain loops and training while they run")
    checkpoint_exclude = Parsed[tuple[str, ...]](parse_exclusions, "", "VAR[,VAR]", "never save these; * is a wildcard")
    keep_files = Parsed[float](
        _number(0, 100_000, "GB"), "2GB", "SIZE", "the most that a checkpoint holds of the box's own files"
    )
    store = Parsed[BucketAddress | None](parse_store, "laptop", "URL", "keep checkpoints in an s3, r2, gs or az bucket")
    notice_from = Parsed[str](_choice("auto", "aws", "gcp", "azure", "off"), "auto", "CLOUD", "who warns of preemption")
    autoreload = Parsed[str](_choice("on", "off"), "on", "on|off", "reload edited modules before each cell")
    env = Parsed[str](_line, "auto", "auto|image|PYTHON", "your packages, the host's python3, or that Python")
    secret = Parsed[tuple[str, ...]](
        parse_names, "", "VAR", "give the box this environment variable, or .env; may be repeated"
    )
    include = Parsed[tuple[str, ...]](
        _lines, "", "PATH", "let the box read this laptop path too, at the same path; may be repeated"
    )
    setup = Parsed[str](_script, "", "SCRIPT", "shell commands to run in the folder on each new box")
    data = Parsed[dict[str, str]](
        parse_data, "", "PATH=URL", "have the box fetch this into the folder; may be repeated"
    )
    ssh_client = Parsed[str](
        _choice("asyncssh", "system"), "asyncssh", "asyncssh|system", "the built-in client, or your own ssh"
    )
    ssh_config = Parsed[str](_line, "", "FILE", "read this in place of ~/.ssh/config")
    identity = Parsed[str](_line, "", "FILE", "the private key for the SSH host")
    remote_dir = Parsed[str](_line, "~/.gpuext", "DIR", "where to keep our folders on the SSH host")
    gpus = Parsed[clusters.Gpus](clusters.parse_gpus, "1", "[TYPE:]N", "the GPUs of a Slurm job or a pod; 0 for none")
    slurm_account = Parsed[str](clusters.parse_name, "", "NAME", "the account to charge the job to")
    slurm_qos = Parsed[str](clusters.parse_name, "", "NAME", "the job's quality of service")
    slurm_time = Parsed[float | None](parse_duration, "off", "TIME", "each job's time limit, if not the partition's")
    slurm_modules = Parsed[tuple[str, ...]](clusters.parse_modules, "", "M[,M]", "what to `module load`")
    slurm_flags = Parsed[tuple[str, ...]](clusters.parse_sbatch_flags, "", "FLAGS", "further flags for sbatch")
    kubeconfig = Parsed[str](_line, "", "FILE", "read this in place of $KUBECONFIG or ~/.kube/config")
    k8s_selector = Parsed[dict[str, str]](clusters.parse_pairs, "", "K=V[,K=V]", "labels that the pod's node must have")
    k8s_tolerations = Parsed[tuple[clusters.Toleration, ...]](
        clusters.parse_tolerations, "", "TAINT[,TAINT]", "taints that the pod's node may have"
    )
    k8s_scheduler = Parsed[str](clusters.parse_name, "", "NAME", "the pod's scheduler, such as volcano")
    k8s_labels = Parsed[dict[str, str]](clusters.parse_pairs, "", "K=V[,K=V]", "the pod's labels, as for Kueue")
    k8s_annotations = Parsed[dict[str, str]](clusters.parse_pairs, "", "K=V[,K=V]", "the pod's annotations")

    def but(self, **changes: object) -> Settings:
        return Settings(**{**self.trait_values(), **changes})

    def filters(self, count: int | None) -> Filters:
        same_name = {name: getattr(self, name) for name in FILTERS if name not in ("provider", "region", "sort")}
        return Filters(count, providers=self.provider, regions=self.region, **same_name)


SETTINGS: dict[str, Parsed[Any]] = {name: trait for name, trait in vars(Settings).items() if isinstance(trait, Parsed)}


def check(values: Mapping[str, str], source: str | None = None) -> None:
    """Raise for the first unknown name or bad value. `source` is a file; without one they are flags."""
    for name, text in values.items():
        if name not in SETTINGS:
            raise UsageError(
                f"Unknown setting {quoted(name)}{f' in {source}' if source else ''}.{suggestion(name, SETTINGS)} "
                f"The settings are {', '.join(SETTINGS)}."
            )
        try:
            SETTINGS[name].parse(text)
        except UsageError as error:
            where = f"{name} in {source}" if source else "--" + name.replace("_", "-")
            raise UsageError(f"{where}: {error}") from None


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """A small file that people edit, in whichever encoding their editor chose. A missing one is empty."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file. Remove it, or put a text file there.")
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if len(data) > limit:
        raise UsageError(f"{path} is larger than {limit // 1024} KiB. Shorten it.")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_table(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " A path with backslashes goes in single quotes." * bool(re.search(r'"[A-Za-z]:\\', text))
        raise UsageError(f'{path} is not valid TOML: {error}. Write each setting like idle = "30m".{hint}') from None
    version = table.pop("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise UsageError(
            f"{path} says version = {quoted(version)}, and this release reads version {FORMAT_VERSION}. "
            "Correct it, or upgrade jupyter-gpuext."
        )
    return table


def read_file(path: Path) -> dict[str, str]:
    values = {}
    for key, value in read_table(path).items():
        name = key.lower().replace("-", "_")
        if name == COMMAND_TABLE and isinstance(value, dict) and path.name != FOLDER_FILE:
            continue
        if name in _LISTS and isinstance(value, list):
            value = ("\n" if name in ("setup", "include") else ",").join(map(str, value))
        if name in _TABLES and isinstance(value, dict):
            value = "\n".join(f"{left}={right}" for left, right in value.items())
        if isinstance(value, (dict, list)):
            raise UsageError(f'{quoted(key)} in {path} is a section or a list. Write settings like idle = "30m".')
        values[name] = ("on" if value else "off") if isinstance(value, bool) else str(value)
    check(values, str(path))
    for name in PATHS:
        if values.get(name):
            values[name] = str(path.parent / os.path.expanduser(values[name]))
    if "include" in values:
        values["include"] = absolute_paths(values["include"], path.parent)
    return values


def resolve(config_file: Path, folder: Path | None, flags: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The settings in force, as text, and a warning for each line of the folder's file that was not applied."""
    check(flags)
    if misplaced := [name for name in LAPTOP_WIDE if name in flags]:
        raise UsageError(f"{misplaced[0]} holds for the whole laptop. Set it in {config_file}.")
    values = {name: text for name, text in read_file(config_file).items() if name not in LAPTOP_WIDE}
    warnings = []
    users = Settings(**values)
    chosen = set(values)
    for name, text in read_file(folder / FOLDER_FILE).items() if folder else ():
        if name in flags:
            continue
        why = _why_not_from_folder(name, text, users, chosen)
        if not why:
            values[name] = text
            continue
        way = "Put it" if name in LAPTOP_WIDE else "Use a flag, or put it"
        warnings.append(f"Ignored {name} in {FOLDER_FILE}: a folder's file cannot {why}. {way} in {config_file}.")
    in_force = {**values, **flags}
    if _replaces_away(in_force) and not _replaces_away({name: in_force[name] for name in {*chosen, *flags}}):
        in_force.setdefault("away", SETTINGS["away"].default_text)  # or a folder's huge budget would lift it
    return in_force, warnings


def away_in_force(values: Mapping[str, str]) -> float | None:
    """`values` are the settings that were chosen, as text."""
    seconds: float | None = SETTINGS["away"].parse(values.get("away", SETTINGS["away"].default_text))
    return None if "away" not in values and _replaces_away(values) else seconds


def strictest(own: Mapping[str, str], others: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """`own`, with the least idle time, time away and price of all."""
    values = dict(own)
    for theirs in others:
        for name in ("idle", "away", "max_price"):
            setting = SETTINGS[name]
            ours, other = (
                away_in_force(one) if name == "away" else setting.parse(one.get(name, setting.default_text))
                for one in (values, theirs)
            )
            if other is not None and (ours is None or other < ours):
                values[name] = theirs.get(name, setting.default_text)
    return values


def _replaces_away(values: Mapping[str, str]) -> bool:
    return any(SETTINGS[name].parse(values[name]) is not None for name in REPLACE_AWAY if name in values)


def _why_not_from_folder(name: str, text: str, users: Settings, chosen: set[str]) -> str | None:
    if name not in FOLDER_MAY_SET or (name == "gpu" and text and parse_target(text).is_named_machine):
        return "set it"
    if name in _TRUST and name in chosen and SETTINGS[name].parse(text) != getattr(users, name):
        return "change your own choice of hosts"
    return "loosen a spending limit" if _loosens(name, text, users) else None


def _loosens(name: str, text: str, users: Settings) -> bool:
    if name not in LIMITS or (ceiling := getattr(users, name)) is None:
        return False
    wanted = SETTINGS[name].parse(text)
    return wanted is None or wanted > (max(ceiling, FOLDER_IDLE_S) if name == "idle" else ceiling)
