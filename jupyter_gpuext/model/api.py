"""The bodies of the hub's REST API. Its OpenAPI document is generated from these classes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from .capabilities import Capabilities
from .errors import ErrorInfo as ErrorInfo
from .guard import Way
from .hints import Step
from .states import State

API_VERSION = 1
API_ROOT = "/gpuext/api"
#: An SSH client that sends this variable runs a job, and not an editor's server: the session stays awake for it.
KEEP_AWAKE = "GPUEXT_KEEP_AWAKE"
#: An SSH client's variable with the subfolder of the project to start in, as UTF-8 in hex.
START_IN = "GPUEXT_START_IN"
#: Begins the id of a run that comes from `exec`, and not from the notebook.
EXEC = "exec-"
LONGEST_NOTICE_S = 600
MAX_REQUEST_BYTES = 16 << 20
#: A request's header with the client's working folder, percent-encoded. A project that has moved may be there.
CWD_HEADER = "Gpuext-Cwd"
EVENT_LINES = "application/x-ndjson"

#: `sleepy` comes shortly before an idle sleep, which `wake` puts off.
News = Literal[
    "finished", "preempted", "near_limit", "limit_reached", "release_failed", "unguarded", "stray", "sleepy", "silent"
]


@dataclass
class Editable:
    """A package that the client runs from its source."""

    name: str
    version: str
    paths: list[str]
    requires: list[str]
    entry_points: str


@dataclass
class ClientContext:
    """What the hub needs from the client's environment, which may differ from its own."""

    python: str
    python_version: str
    environ: dict[str, str] = field(default_factory=dict)
    #: Distribution name to version, and importable name (or `!command`) to distributions.
    versions: dict[str, str] = field(default_factory=dict)
    modules: dict[str, list[str]] = field(default_factory=dict)
    #: For each distribution, those of its optional dependencies that are installed.
    optional: dict[str, list[str]] = field(default_factory=dict)
    editables: list[Editable] = field(default_factory=list)
    #: Importable name to a distribution that came from a URL or a folder.
    unfetchable: dict[str, str] = field(default_factory=dict)
    #: Libraries' switches that a box gets, such as `WANDB_MODE`, and the variables that say where logins are stored.
    switches: dict[str, str] = field(default_factory=dict)
    login_places: dict[str, str] = field(default_factory=dict)


@dataclass
class AttachRequest:
    """A request to start a session, or to join or change the one that `key` has."""

    key: str
    context: ClientContext
    #: The notebook's folder, or the terminal's. Without `folder`, the project around it is synced.
    default_folder: str
    folder: str | None = None
    target: str | None = None
    name: str | None = None
    notebook: str | None = None
    kernel: str | None = None
    #: The id under which the client will open the session's WebSocket.
    relay: str | None = None
    #: Flags by setting name, as typed: {"idle": "30m"}.
    options: dict[str, str] = field(default_factory=dict)
    #: A parcel of variables to carry over.
    parcel: str | None = None
    resume: bool = False
    fresh: bool = False
    dry_run: bool = False
    yes: bool = False
    #: The id of the one offer to rent.
    offer: str | None = None
    #: The name or id of the session whose box it shares.
    with_session: str | None = None
    provider_environ: dict[str, str] = field(default_factory=dict, repr=False)
    #: The values of the variables that `secret` names, or that may be offered. The hub keeps them in memory only.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    #: Those of them that cells have set.
    secrets_of_cells: list[str] = field(default_factory=list)
    #: A cell has caused it, and nobody has seen a price. So a box may cost no more than a wake would pay.
    as_wake: bool = False


@dataclass
class ProviderRequest:
    """A request for which the hub asks providers."""

    #: The client's variables that bear on providers: keys, endpoints, proxies. They never enter the ledger.
    provider_environ: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass
class OffersRequest(ProviderRequest):
    """The arguments of `offers`."""

    gpu: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    hours: str | None = None
    #: A folder of the project whose `gpuext.toml` applies.
    folder: str | None = None


@dataclass
class LoginRequest(ProviderRequest):
    """The arguments of `login`."""

    #: Null asks for it.
    key: str | None = field(default=None, repr=False)
    #: Whether boxes may hold the key, to end themselves. Null asks, where that matters.
    share_key: bool | None = None
    #: Remove the stored key.
    forget: bool = False


@dataclass
class TrialRequest(ProviderRequest):
    """The arguments of `doctor --live`."""

    yes: bool = False


@dataclass
class CleanRequest(ProviderRequest):
    """The arguments of `clean`."""

    dry_run: bool = False
    yes: bool = False


@dataclass
class Action:
    """What every action on a session may carry."""

    #: Agrees to every question. `interrupt` agrees only to ending a running cell or script.
    yes: bool = False
    interrupt: bool = False
    environ: dict[str, str] | None = None
    provider_environ: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass
class SetRequest(Action):
    """The arguments of `set`."""

    options: dict[str, str] = field(default_factory=dict)


@dataclass
class DetachRequest(Action):
    """The arguments of `detach`."""

    keep: bool = False
    #: Only save, and pack the variables as a parcel. The notebook stays attached while it loads them.
    prepare: bool = False
    #: The checkpoint that it has loaded.
    loaded: str | None = None


@dataclass
class RestoreRequest(Action):
    """The arguments of `restore`."""

    checkpoint: str | None = None


@dataclass
class DrillRequest(Action):
    """The arguments of `drill`."""

    #: The warning that the box gets.
    notice_seconds: float = 0


@dataclass
class RunRequest(Action):
    """A notebook for the box to run to its end, with or without the laptop."""

    #: In the format of an .ipynb file.
    notebook: str = field(default="", repr=False)
    #: Where the executed notebook goes, or a script's output unless this ends in .ipynb.
    output: str = ""


@dataclass
class ExecRequest(Action):
    """The arguments of `exec`."""

    code: str = field(default="", repr=False)
    #: The wait for its turn and for a box counts too.
    timeout_seconds: float | None = None


@dataclass
class ForwardRequest(Action):
    """The arguments of `forward`."""

    port: int = 0
    local: int | None = None
    #: Stop forwarding it.
    remove: bool = False


@dataclass
class ConflictRequest(Action):
    """Which of a conflict's two files goes on under the original's name. The other goes to the trash."""

    #: The conflict copy, relative to the synced folder.
    copy: str = ""
    keep: Literal["original", "copy"] = "original"


@dataclass
class PushRequest(Action):
    """The packed variables that `push` copies to the box."""

    parcel: str = ""


@dataclass
class PullRequest(Action):
    """The variables that `pull` copies from the box."""

    names: list[str] = field(default_factory=list)


@dataclass
class TrashRequest(Action):
    """The arguments of `trash`."""

    #: Files, folders or patterns, relative to the synced folder.
    paths: list[str] = field(default_factory=list)
    restore: bool = False
    version: str | None = None


@dataclass
class FilesRequest(Action):
    """The arguments of `files`."""

    #: Paths on the box to fetch. Without any, the files are listed.
    get: list[str] = field(default_factory=list)
    #: The laptop's folder that they go into.
    to: str = ""
    #: The caller's home folder, which its shell has put in the place of a `~`.
    home: str = ""


@dataclass
class OwnFile:
    """One of the box's own files."""

    #: One in the project is relative to it.
    path: str
    #: `file`, `folder` or `link`.
    kind: str
    bytes: int
    #: Why no checkpoint holds it, if so.
    not_kept: str | None = None


@dataclass
class TrashedFile:
    """One version of a file that the box deleted or overwrote."""

    path: str
    #: Names this version, together with all that were replaced at the same moment.
    version: str
    replaced: str
    bytes: int


@dataclass
class CheckpointInfo:
    """One saved state of a session's variables."""

    id: str
    created: str
    variables: list[str]
    skipped: list[str]
    #: Why each skipped variable was not saved.
    reasons: dict[str, str]
    bytes: int
    new_bytes: int
    safe: bool
    #: The bytes of its largest variables. Those that share objects are named together.
    sizes: dict[str, int] = field(default_factory=dict)
    #: Of `bytes`, what is made again from a download or by a `%%gpu setup` cell, and so need not travel.
    remade_bytes: int = 0
    #: Where its cell stood, if it was made in the middle of one.
    loop: str | None = None
    #: The bucket that holds it. Null is the laptop.
    store: str | None = None
    #: Whether `keep_ended` holds for it. One that 0.1.0 stored stays until `clean`.
    expires: bool = False
    #: When its session ended with it.
    ended: str | None = None
    #: Of `bytes`, the box's own files.
    files_bytes: int = 0
    #: If only those files have changed, the checkpoint whose variables it has.
    repeats: str | None = None
    #: The last cell that it holds: its execution count, and its first line.
    cell_count: int | None = None
    cell_line: str | None = None


@dataclass
class Holding:
    """Something that we keep, as `clean` finds it."""

    what: str
    #: `laptop`, a provider, a host or a bucket.
    place: str
    session: str | None
    bytes: int | None
    usd_per_day: float = 0
    only_copy: bool = False
    #: `frees` is what a dry run would free. What `asks` goes only with the user's word, which it has not had.
    fate: Literal["freed", "frees", "asks", "kept"] = "kept"


@dataclass
class GpuUsage:
    """The load on one GPU."""

    percent: float | None
    #: In bytes, as are all sizes of a `Usage`.
    memory_used: float | None
    memory_total: float | None


@dataclass
class GpuHolder:
    """A process that holds memory of the box's GPUs."""

    #: As `nvidia-smi` gives it, which in a container may be the id outside.
    pid: int
    bytes: float | None
    #: `own` is this session's. `unknown` is an id that no process on the box has, so it may be anyone's.
    owner: Literal["own", "other", "unknown"]
    #: Of a process of ours: `kernel`, or its program and script.
    name: str | None = None
    #: The session whose process it is, where that is known.
    session: str | None = None


@dataclass
class Job:
    """Something of the user's that runs on a box. `interrupt` reaches all but what was started in a `terminal`."""

    kind: Literal["cell", "exec", "script", "shell", "terminal"]
    #: The first line of code, or a program and its script without their arguments, which may hold a secret.
    name: str
    #: On the box, for a job outside the kernel.
    pid: int | None = None


@dataclass
class Usage:
    """The load on a box."""

    gpus: list[GpuUsage]
    cpu_percent: float
    memory_used: float
    memory_total: float
    disk_used: float
    disk_total: float
    gpu_holders: list[GpuHolder] = field(default_factory=list)
    #: What was started from `shell`.
    jobs: list[Job] = field(default_factory=list)


@dataclass
class Forward:
    """A port of the box, and the laptop's port that leads to it."""

    port: int
    local: int


@dataclass
class GatewayInfo:
    """The hub's SSH server on loopback, and the ssh_config file whose entries lead there."""

    port: int
    config: str


@dataclass
class GuardInfo:
    """The state of a box's guard."""

    state: Literal["arming", "armed", "unguarded"]
    #: What it can do to the box while the laptop is away.
    ways: list[Way]
    #: It destroys an idle box only while this holds.
    work_is_home: bool


@dataclass
class StoppedBox:
    """A stopped box whose disk is still billed."""

    box_id: str
    #: USD for its disk.
    price_per_hour: float
    #: Null where it holds work, and stays until that is home.
    destroyed_in_seconds: float | None


@dataclass
class SessionInfo:
    """A session, as `status` shows it."""

    name: str
    state: State
    provider: str
    gpu: str | None
    box_id: str | None
    price_per_hour: float
    cost: float
    folder: str
    remote_folder: str | None
    id: str
    target: str
    notebook: str | None
    attached: bool
    hardware: str | None
    idle_seconds: float | None
    sleeps_in_seconds: float | None
    budget: float | None
    max_time_seconds: float | None
    max_price: float | None
    checkpoint: CheckpointInfo | None
    #: What would be lost if its boxes vanished now, stopped ones too. Empty only if that is known to be nothing.
    at_risk: list[str]
    problem: str | None
    offer: OfferInfo | None = None
    #: Rented boxes whose release is not confirmed, and stopped ones, of which `stopped` says more.
    unreleased: list[str] = field(default_factory=list)
    kept_disks: list[str] = field(default_factory=list)
    stopped: list[StoppedBox] = field(default_factory=list)
    guard: GuardInfo | None = None
    usage: Usage | None = None
    hint: str | None = None
    forwards: list[Forward] = field(default_factory=list)
    #: The names of its secrets.
    secrets: list[str] = field(default_factory=list)
    #: Its name in our ssh_config file, and that file.
    ssh_host: str | None = None
    ssh_config: str | None = None
    #: The age of the newest checkpoint that has a copy off the box.
    last_safe_seconds: float | None = None
    #: How far a detached run has got.
    run: str | None = None
    #: The id of the kernel that attached it last.
    kernel: str | None = None
    #: Whether a wake costs money, and the most that it would pay an hour. Null is no cap.
    rents: bool = False
    wakes_at_most: float | None = None
    #: The conflict copies that its present box has caused.
    conflicts: list[str] = field(default_factory=list)
    #: With `--nodes`, the boxes besides `box_id`. The price and the cost are those of all.
    workers: list[str] = field(default_factory=list)
    #: `--away`, as it is in force.
    away_seconds: float | None = None
    #: The first line of each cell that was queued last and never ran.
    not_run: list[str] = field(default_factory=list)
    #: The variables that a restarted kernel left behind, which `attach --resume` takes.
    earlier: CheckpointInfo | None = None
    #: Its notebook was sent back to the laptop.
    is_detached: bool = False
    #: The limit that keeps it from getting a box, as a sentence.
    limit_reached: str | None = None
    #: The other sessions that share its box. The price and the cost are then this session's part.
    shared_with: list[str] = field(default_factory=list)
    running: list[Job] = field(default_factory=list)


CellState = Literal["waiting", "running", "ok", "error", "not_run"]


@dataclass
class CellRun:
    """One run of a cell on a box, with its outputs as a notebook file keeps them."""

    #: The id of its `execute_request`.
    id: str
    #: The editor's id of the cell. A cell with `%gpu` lines has a run for each other part, all with the same count.
    cell_id: str | None
    count: int | None
    code: str
    state: CellState
    outputs: list[dict[str, Any]]
    #: Whether it was queued behind the one before it, as in a Run All.
    follows: bool
    #: The CRC-32 of the whole cell's source, in UTF-16-LE. `code` may be only a part, with its secrets masked.
    source_crc: int
    #: In seconds since 1970.
    queued_at: float
    #: Whether an editor has said that the notebook needs it no more.
    is_settled: bool


@dataclass
class SessionOutput:
    """What a session's cells have shown."""

    #: Those that have changed since the version that was asked for, in the order in which they were queued.
    runs: list[CellRun]
    #: Those that are kept, changed or not.
    ids: list[str]
    version: int
    #: Whether a cell or a detached run is under way.
    is_busy: bool = False
    #: Whether `run` has the session, so that more cells may come.
    is_run_going: bool = False


@dataclass
class Executed:
    """What came of the code of `exec`."""

    #: As a notebook file keeps them.
    outputs: list[dict[str, Any]]
    failure: ErrorInfo | None


@dataclass
class SeenRequest:
    """What an editor has done with runs. The id of a request stands for all of its parts."""

    #: It shows these in their cells, so `attach --resume` does not print them again.
    shown: list[str] = field(default_factory=list)
    #: These were saved, cleared or run anew, and are not to be put into the notebook again.
    settled: list[str] = field(default_factory=list)


@dataclass
class OfferInfo:
    """An offer, as `offers` lists it."""

    id: str
    provider: str
    gpu: str
    gpu_count: int
    gpu_memory_gb: int | None
    spot: bool
    price_per_hour: float
    region: str | None
    live: bool
    #: How old a price that is not live is.
    age_seconds: int | None
    #: What it takes to rent it. Null means that `attach` can.
    needs: str | None
    gpu_form: str | None
    vendor: str | None
    compute_capability: float | None
    #: Dense FP16 of the whole machine, and memory bandwidth of each GPU in GB/s.
    tflops: float | None
    bandwidth: int | None
    tflops_per_dollar: float | None
    secure: bool
    reliability: float | None
    cpus: float | None
    ram_gb: float | None
    net_mbit: float | None
    cuda: float | None
    #: USD for a typical rental's transfer, on top of the price.
    transfer_cost: float
    #: With `hours`: the price for that long, and the saving against the cheapest hyperscaler on demand.
    total: float | None = None
    saving_percent: int | None = None
    saving_against: str | None = None
    #: In a list of offers that can be rented from here: whether its box could end its own bill, and keep its work then.
    guarded: bool | None = None
    keeps_work: bool | None = None
    #: What it `needs` is `login` for its provider.
    needs_login: bool = False
    #: Its price counts so many times in a ranking: for its set-up and transfer, and more if it has a `caution`.
    handicap: float = 1
    #: For a box of the user's that is up, the session that `attach --with` names to share it.
    session: str | None = None

    @property
    def caution(self) -> str:
        """Its mark in a list."""
        return ", ".join(["unguarded"] * (self.guarded is False) + ["keeps no work"] * (self.keeps_work is False))


@dataclass
class OfferList:
    """The result of `offers`."""

    offers: list[OfferInfo]
    #: More offers pass the filters than the 1,000 that are listed.
    has_more: bool
    warnings: list[str]


@dataclass
class ProviderInfo:
    """A provider and the state of its key, as `doctor` shows it."""

    name: str
    title: str
    capabilities: Capabilities | None
    #: Where its key was found.
    key_source: str | None
    status: Literal["ok", "note", "problem"]
    detail: str
    #: Where to get a key.
    key_page: str = ""
    #: For an editor, which has a button for the key: `detail` without the command to run.
    summary: str = ""


@dataclass
class Backlog:
    """Output that an earlier kernel never showed, and the cell that is still making it."""

    journal: str
    last_seq: int
    cell: str | None = None
    #: The runs that an editor has put into their own cells.
    in_cells: list[str] = field(default_factory=list)


@dataclass
class Outcome:
    """The result of an action."""

    message: str
    session: SessionInfo | None = None
    warnings: list[str] = field(default_factory=list)
    checkpoint: CheckpointInfo | None = None
    #: The variables that were copied.
    variables: list[str] = field(default_factory=list)
    parcel: str | None = None
    backlog: list[Backlog] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    skipped_files: dict[str, str] = field(default_factory=dict)
    #: What the trash holds, or what was restored from it.
    trash: list[TrashedFile] = field(default_factory=list)
    holdings: list[Holding] = field(default_factory=list)
    #: What a dry run would try, in order.
    offers: list[OfferInfo] = field(default_factory=list)
    #: From `attach`: the most that the box can cost if the laptop never returns, storage aside. Null for no bound.
    worst_case_usd: float | None = None
    #: The box's own files.
    files: list[OwnFile] = field(default_factory=list)
    #: For an editor: `message` in short, those of its lines that the user must not miss, and its next steps as buttons.
    summary: str = ""
    notes: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    executed: Executed | None = None


@dataclass
class LogLine:
    """One line of a session's log."""

    time: str
    text: str


@dataclass
class HubInfo:
    """The running hub, and the sessions that hold a box."""

    version: str
    api_version: int
    pid: int
    awake: list[str]


@dataclass
class Prompt:
    """A question for the user. Any front end may answer it."""

    id: str
    text: str
    kind: Literal["confirm", "secret", "text"]


@dataclass
class Answer:
    """The answer to a `Prompt`. `yes` confirms, and null means that this front end has nobody to ask."""

    value: str | None


@dataclass
class Event:
    """Something that the hub tells its clients. A `notice` stays, where `progress` is replaced by the next."""

    type: Literal[
        "state",
        "progress",
        "notice",
        "warning",
        "news",
        "prompt",
        "answered",
        "checkpoint",
        "usage",
        # What the code of `exec` prints. Only its caller gets these.
        "stdout",
        "stderr",
        "outcome",
        "error",
    ]
    session: str | None = None
    text: str | None = None
    state: State | None = None
    prompt: Prompt | None = None
    outcome: Outcome | None = None
    error: ErrorInfo | None = None
    usage: Usage | None = None
    #: What kind of `news` it is. That is for a notification, and most of it comes as a `warning` too.
    news: News | None = None
    #: A `notice` that every wake has. In a cell it is only progress.
    is_routine: bool = False


#: Puts a question to the user. None means that nobody answered.
Ask = Callable[[str, Literal["confirm", "secret", "text"]], Awaitable[str | None]]


async def nobody(text: str, kind: Literal["confirm", "secret", "text"]) -> None:
    """Asks nobody, for work that must not wait for a person."""
