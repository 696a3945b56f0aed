"""A box on a Slurm cluster: a folder on its shared disk, and one job after another whose program is the agent."""

from __future__ import annotations

import asyncio
import contextlib
import re
import shlex
import time
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

from ....link.agent_commands import remove_root
from ....link.tasks import polls, uninterrupted
from ....link.transport import Transport
from ....model.box_files import UNCLAIMED
from ....model.capabilities import Capabilities
from ....model.errors import BoxStopped, GpuextError, NoCapacity, Refused, Transient, UnknownOutcome, Unreachable
from ....model.offers import Offer
from ....model.targets import Target
from ....model.units import format_duration
from ....retry import Backoff
from ...abilities import LoginNode, Stop
from ...base import Access, Box, Provider
from ...hosts.ssh import check_ssh_files, remote_root
from .commands import JUMP, Job, JobStatus, Queue, with_modules
from .login_node import LoginNodes, SharedLogin

#: Slurm gives a cancelled job's processes half a minute by default.
CONFIRM_S = 120
LONGEST_POLL_S = 15
#: Without `--unbuffered`, a step's output is held back until a line ends.
_SRUN = "srun --overlap --nodes=1 --ntasks=1 --gres=none --mem=0 --mpi=none --unbuffered --quiet"
#: Slurm keeps such a job waiting, though it can never run as it is.
_HOPELESS = re.compile(r"Partition(Time|Node)Limit|BadConstraints|Invalid(Account|QOS)|NotAllowed|PerJob|QOSMin")
_ENDS = {
    "CANCELLED": "was cancelled",
    "COMPLETING": "is ending",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory; ask for more with --min-ram",
    "PENDING": "was put back in the queue",
    "PREEMPTED": "was preempted",
    "TIMEOUT": "reached its time limit; ask for more with --slurm-time",
}


class Slurm(Stop, LoginNode, Provider):
    """The provider for `slurm://` targets."""

    title = "Slurm"
    capabilities = Capabilities("job", spot=True, can_stop=True)

    def __init__(self, state: Path) -> None:
        self._logins = LoginNodes()
        self._without_jump: set[object] = set()

    async def offers(self, target: Target, access: Access) -> list[Offer]:
        check_ssh_files(access.settings)
        await (await self._queue(target, access)).try_out(target.place)
        return [Offer("slurm", Decimal(0), spot=True)]

    def root(self, label: str, session: str, access: Access) -> str:
        return remote_root(label, access.settings)

    async def connect_login_node(self, box: Box, access: Access) -> Transport:
        return await self._through_login(box, access, lambda line: ["sh", "-c", line])

    async def create(self, box: Box, access: Access) -> None:
        began = time.monotonic()
        trouble_since = None
        job = _Start(box, access)
        while True:
            try:
                if await job.advance(await self._queue(box.target, access)):
                    return
                trouble_since = None
            except (Unreachable, Transient, UnknownOutcome) as error:  # the place in the queue outlasts a dropped login
                trouble_since = trouble_since or time.monotonic()
                if not job.was_seen and time.monotonic() - trouble_since > CONFIRM_S:
                    raise
                access.progress(f"Looking for the job again: {error}")
                await asyncio.sleep(min(1 + time.monotonic() - trouble_since, LONGEST_POLL_S))
            wait_s = access.settings.wait
            if wait_s and time.monotonic() - began > wait_s:
                raise NoCapacity(f"The job did not start within {format_duration(wait_s)}. Try again later.")

    start = create

    async def connect(self, box: Box, access: Access) -> Transport:
        try:
            queue = await self._queue(box.target, access)
            status = await queue.look(box.label, box.root)
        except Transient as error:
            raise Unreachable(str(error)) from None
        job = status.job
        if not job or job.is_ending or job.state == "PENDING":
            raise BoxStopped(_how_it_ended(status))
        if job.state != "RUNNING":
            raise Unreachable(f"Job {job.id} is {job.state.lower()}. Wait for it to go on.")
        if await self._jumps(box, access, queue, job):
            way = [*JUMP, job.node]
            return await self._through_login(box, access, lambda line: [*way, _in_login_shell(_lasting(line), access)])
        step = [*_SRUN.split(), f"--jobid={job.id}"]
        return await self._through_login(box, access, lambda line: [*step, *_lasting(line)])

    async def stop(self, box: Box, access: Access) -> None:
        queue = await self._queue(box.target, access)
        job = None
        with contextlib.suppress(Transient):  # a list that fails must not keep the job, and only a list confirms
            await queue.cancel(box.label)
        async for waited in polls(CONFIRM_S):
            job = (await queue.look(box.label, box.root)).job
            if not job or job.is_over:
                return
            if not job.is_ending and waited:
                await queue.cancel(box.label)
        if job and not job.is_ending:  # one that hangs in its epilog is for the administrators
            raise Transient(f"Slurm still lists job {job.id}.")

    async def destroy(self, box: Box, access: Access) -> None:
        await self.stop(box, access)
        assert box.target.address
        await remove_root(await self._logins.reach(box.target.address, access), box.root)

    async def _queue(self, target: Target, access: Access) -> Queue:
        assert target.address
        return Queue(await self._logins.reach(target.address, access), str(target.address), access.settings)

    async def _through_login(self, box: Box, access: Access, argv_for: Callable[[str], list[str]]) -> Transport:
        assert box.target.address
        login = await self._logins.reach(box.target.address, access)
        return SharedLogin(login, lambda line: _in_login_shell(argv_for(line), access))

    async def _jumps(self, box: Box, access: Access, queue: Queue, job: Job) -> bool:
        """ssh is quicker than srun, which lets small messages wait. A cluster that refuses it is not asked again."""
        if box.target.address not in self._without_jump:
            with contextlib.suppress(Transient):
                if await queue.can_jump(job):
                    return True
            self._without_jump.add(box.target.address)
        return False


class _Start:
    """One job's way through the queue. It is submitted only after a look has shown that there is none."""

    def __init__(self, box: Box, access: Access) -> None:
        self._box = box
        self._access = access
        self._began = time.monotonic()
        self._pause_s = 0.0
        self._backoff = Backoff(1.5, LONGEST_POLL_S)
        #: The job that was there before ours, and has ended.
        self._earlier: Job | None = None
        self._running_since: float | None = None
        self.was_seen = self._was_accepted = self._has_looked = False

    async def advance(self, queue: Queue) -> bool:
        """Returns whether the agent runs."""
        box = self._box
        now = time.monotonic()
        status = await queue.look(box.label, box.root, self._pause_s)
        job = status.job
        self._pause_s = self._backoff.next()
        if job and not job.is_ending:
            self.was_seen = self._has_looked = True
            if job.state == "RUNNING" and status.has_agent:
                return True
            if status.has_agent:  # the mark of a run before it was requeued, which ends every wait at once
                await asyncio.sleep(self._pause_s)
            await self._tell(queue, job, now)
            return False
        is_ours = self.was_seen or self._was_accepted or (self._has_looked and _id(job) > _id(self._earlier))
        if is_ours and status.ended_for != UNCLAIMED:
            said = await queue.log(box.root)
            step = f"Its log ends: {said}." if said else "Check that the compute nodes see --remote-dir, or try again."
            raise GpuextError(f"{_how_it_ended(status)} {step}")
        # Either there has been none yet, or its turn came and went while the laptop was away.
        self._earlier = job
        self._has_looked = True
        self._running_since = None
        self._pause_s = 0.4
        self._backoff.reset()
        self.was_seen = self._was_accepted = False
        await uninterrupted(queue.submit(box.label, box.root, box.target.place))
        self._was_accepted = True
        return False

    async def _tell(self, queue: Queue, job: Job, now: float) -> None:
        if job.state != "PENDING":
            self._running_since = self._running_since or now
            limit_s = self._access.settings.boot_timeout
            if now - self._running_since > limit_s:
                raise Refused(f"The agent of job {job.id} did not start within {format_duration(limit_s)}. Try again.")
            return self._access.progress(f"Starting the job: {job.id}")
        if _HOPELESS.search(job.reason):
            raise Refused(
                f"Slurm would never start the job: {job.reason}. Ask for less with --slurm-time, --gpus or --min-ram, "
                "or take another partition, account or QOS."
            )
        self._running_since = None
        position = await queue.position(job)
        details = [
            position and f"number {position:,} in {job.partition}",
            job.reason != "None" and f"reason {job.reason}",
            job.starts[:1].isdigit() and f"expected at {job.starts.replace('T', ' ')}",
        ]
        text = ", ".join(str(detail) for detail in details if detail) or "just queued"
        return self._access.progress(
            f"Waiting in the queue: job {job.id}, for {format_duration(now - self._began)}, {text}"
        )


def _in_login_shell(argv: list[str], access: Access) -> str:
    return "bash -lc " + shlex.quote(f"{with_modules(access.settings)}exec {shlex.join(argv)}")


def _lasting(line: str) -> list[str]:
    """A job that is ending signals all its processes, while the last checkpoint is still to come home."""
    return ["sh", "-c", f"trap '' TERM; {line}"]


def _id(job: Job | None) -> int:
    return job.id if job else 0


def _how_it_ended(status: JobStatus) -> str:
    name = f"Job {status.job.id}" if status.job else "The job"
    if status.ended_for:
        return f"{name} ended itself, since {status.ended_for}."
    state = status.job.state if status.job else "COMPLETED"
    return f"{name} {_ENDS.get(state, 'has ended' if state == 'COMPLETED' else f'has ended ({state})')}."
