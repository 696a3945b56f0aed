"""Slurm's own commands, run on a login node. A box's jobs are known by their name, which is its label."""

from __future__ import annotations

import asyncio
import math
import re
import shlex
from dataclasses import dataclass

from ....link.agent_commands import job_command
from ....link.shell import facts, quote_path
from ....link.tasks import within
from ....link.transport import Finished, Transport, run
from ....model.box_files import AGENT_PID, ENDED_ITSELF, OF_ONE_RUN
from ....model.errors import Refused, Transient, UnknownOutcome, UsageError
from ....model.text import last_lines, printable, some, suggestion
from ....settings import Settings

#: A busy controller is slow to answer.
ANSWER_S = 120
#: How long before its time limit a job is told. Slurm may add a minute.
NOTICE_S = 120
_OVER = frozenset(
    "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT".split()  # noqa: SIM905
)
#: A profile's defaults could hide our job from these commands. And ssh takes a status of 255 for a dropped link.
_PLAIN = "unset ${!SQUEUE_@} ${!SCANCEL_@}; trap '[ $? != 255 ] || exit 1' EXIT"
_NO_ANSWER = re.compile("Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted")
_ROW = re.compile(r"([0-9]{1,12})\|(\w{1,40})\|([^|]*)\|([^|]*)\|([^|]*)\|(.*)")
_NOT_FOUND = 127
JUMP = ("ssh", "-T", "-a", "-x", "-oBatchMode=yes", "-oConnectTimeout=3", "-oControlPath=none")


@dataclass(frozen=True)
class Job:
    """A job as Slurm lists it."""

    id: int
    state: str
    partition: str
    node: str
    starts: str
    reason: str

    @property
    def is_over(self) -> bool:
        return self.state in _OVER

    @property
    def is_ending(self) -> bool:
        return self.is_over or self.state == "COMPLETING"


@dataclass(frozen=True)
class JobStatus:
    """A box's job, and what its folder says of the agent."""

    #: The newest.
    job: Job | None
    has_agent: bool
    #: Why the agent ended the job, if it did.
    ended_for: str


def with_modules(settings: Settings) -> str:
    """The start of a line of bash."""
    return f"module load {shlex.join(settings.slurm_modules)} >&2 || exit; " * bool(settings.slurm_modules)


def sbatch_flags(partition: str, settings: Settings) -> list[str]:
    """The user's own come last, and so win."""
    gpus = settings.gpus
    time_s = settings.slurm_time
    wanted = {
        "partition": partition,
        "gres": gpus.count and ":".join(filter(None, ["gpu", gpus.kind, str(gpus.count)])),
        "account": settings.slurm_account,
        "qos": settings.slurm_qos,
        "time": time_s and math.ceil(time_s / 60),
        "cpus-per-task": math.ceil(settings.min_cpus),
        "mem": settings.min_ram and f"{math.ceil(settings.min_ram * 1024)}M",
        "signal": f"B:TERM@{math.ceil(min(NOTICE_S, (time_s or math.inf) / 4))}",
    }
    if any(flag.startswith(("--gres=", "--gpus", "-G")) for flag in settings.slurm_flags):
        del wanted["gres"]
    given = [f"--{name}={value}" for name, value in wanted.items() if value]
    return ["--nodes=1", "--ntasks=1", *given, *settings.slurm_flags]


class Queue:
    """Runs Slurm's commands on one login node."""

    def __init__(self, login: Transport, host: str, settings: Settings) -> None:
        self._login = login
        self._host = host
        self._settings = settings

    async def try_out(self, partition: str) -> None:
        """Raises for a job that Slurm would refuse."""
        if self._settings.slurm_modules and (loaded := await self._run(with_modules(self._settings))).status:
            raise UsageError(f"`module load` failed on {self._host}: {_said(loaded)}. Correct --slurm-modules.")
        flags = shlex.join(sbatch_flags(partition, self._settings))
        done = await self._run(f"sbatch --test-only {flags} --wrap=true")
        if done.status:
            raise await self._refusal(done, partition)

    async def submit(self, label: str, root: str, partition: str) -> None:
        flags = [*sbatch_flags(partition, self._settings), f"--job-name={label}", "--output=agent.log"]
        batch = f"#!/bin/bash -l\n{with_modules(self._settings)}{job_command(root)}"
        done = await self._run(
            f"cd {quote_path(root + '/state')} && rm -f {OF_ONE_RUN} agent.log && "
            f"sbatch {shlex.join(flags)} <<'BATCH'\n{batch}\nBATCH"
        )
        if done.status:
            refusal = await self._refusal(done, partition)
            raise UnknownOutcome(str(refusal)) if isinstance(refusal, Transient) else refusal

    async def look(self, label: str, root: str, agent_awaited_s: float = 0) -> JobStatus:
        """Raises if Slurm gives no answer. It waits on a file, so that the controller is not polled."""
        state = quote_path(root + "/state")
        has_agent = f"ls {state} 2>/dev/null | grep -qx {AGENT_PID}"  # listing is what makes NFS look again
        output = await self._must(
            f"for ((n = 0; n < {int(agent_awaited_s * 5)}; n++)); do {has_agent} && break; sleep 0.2; done\n"
            f"echo gpuext:listed=next; {has_agent} && echo gpuext:agent=yes\n"
            f"""squeue -h -a -t all -u "$(id -un)" -n {label} -o 'gpuext:job=%A|%T|%P|%B|%S|%r' || exit\n"""
            f'echo "gpuext:ended=$(cat {state}/{ENDED_ITSELF} 2>/dev/null)"; echo gpuext:listed=yes',
            to="list your jobs",
        )
        rows = [_ROW.fullmatch(row) for row in facts(output, "job")]
        if len(facts(output, "listed")) != 2 or len(rows) != output.count("gpuext:job=") or not all(rows):
            raise Transient(f"The answer of squeue on {self._host} cannot be read. Try again.")
        jobs = [Job(int(row[1]), row[2], *map(last_lines, row.groups()[2:])) for row in rows if row]
        job = max(jobs, key=lambda job: (not job.is_ending, not job.is_over, job.id), default=None)
        ended_for = last_lines("".join(facts(output, "ended")))
        return JobStatus(job, bool(facts(output, "agent")), ended_for)

    async def position(self, job: Job) -> int | None:
        """Among the partition's waiting jobs that the user may see."""
        done = await self._run(
            f"squeue -h -t PD -p {shlex.quote(job.partition)} -S -p,i -o %A | grep -nx {job.id} | sed s/^/gpuext:at=/"
        )
        found = re.search(r"gpuext:at=([0-9]{1,9}):", done.output)
        return int(found[1]) if found else None

    async def can_jump(self, job: Job) -> bool:
        """Whether ssh gets from the login node to the job's node, with no questions."""
        is_name = re.fullmatch(r"\w[\w.-]*", job.node, re.ASCII)
        return bool(is_name) and not (await self._run(f"{shlex.join(JUMP)} -n {job.node} true")).status

    async def cancel(self, label: str) -> None:
        await self._must(f'scancel -u "$(id -un)" -n {label}', to="cancel the job")

    async def log(self, root: str) -> str:
        done = await self._run(f"tail -n 3 {quote_path(root + '/state/agent.log')} | sed s/^/gpuext:log=/")
        return last_lines("\n".join(facts(done.output, "log")))

    async def _refusal(self, done: Finished, partition: str) -> Refused | Transient:
        said = re.sub(r"sbatch: (error: )?|allocation failure: |Batch job submission failed: ", "", _said(done))
        if done.status == _NOT_FOUND:
            return Refused(f"{self._host} has no sbatch. Name a login node, or use ssh://{self._host}.")
        if _NO_ANSWER.search(said):
            return Transient(f"Slurm on {self._host} does not answer: {said}. Try again later.")
        step = "Check --gpus, --slurm-account, --slurm-qos, --slurm-time and --slurm-flags."
        if re.search("partition|gres|node configuration", said, re.IGNORECASE):
            listed = facts((await self._run("sinfo -h -o 'gpuext:partition=%R %G'")).output, "partition")
            known = [(name, gres.replace("(null)", "no GPUs")) for name, _, gres in (r.partition(" ") for r in listed)]
            if known:
                names = [name for name, _ in known]
                hint = suggestion(partition, names) if partition and partition not in names else ""
                has = some((f"{name} ({gres})" for name, gres in known), 12)
                step = printable(f"{hint} Choose the partition and --gpus from {has}.").strip()
        return Refused(f"Slurm refuses the job: {said}. {step}")

    async def _must(self, script: str, *, to: str) -> str:
        done = await self._run(script)
        if done.status:
            raise Transient(f"Could not {to} on {self._host}: {_said(done)}. Try again later.")
        return done.output

    async def _run(self, script: str) -> Finished:
        """In a login shell, as that is where clusters put Slurm and `module` on the PATH."""
        try:
            return await within(run(self._login, "bash -ls", f"{_PLAIN}\n{script}\n".encode()), ANSWER_S)
        except asyncio.TimeoutError:
            raise Transient(f"Slurm on {self._host} did not answer within {ANSWER_S} s. Try again later.") from None


def _said(done: Finished) -> str:
    return last_lines(done.errors or done.output) or f"exit status {done.status}"
