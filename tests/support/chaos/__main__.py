import argparse
import math
import multiprocessing
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from .world import World

SESSIONS = 5
#: Of real time, for one world.
PATIENCE_S = 300
FINDINGS = ("leaked box", "double rental", "foreign box touched", "lost variables", "over its worst case", "wrong cost")


class Outcome(NamedTuple):
    #: Its seed, and the points at which it was told to kill the hub.
    job: tuple
    counts: Counter
    passed: set
    killed_at: set
    problems: list
    story: list
    raised_at: set
    most_of_worst_case: float


def live_through(seed, *must_kill_at):
    with tempfile.TemporaryDirectory(prefix="chaos", ignore_cleanup_errors=True) as root:
        world = World(Path(root), seed, SESSIONS, must_kill_at)
        world.run()
    seen = world.counts, world.passed, world.killed_at, world.problems, world.story
    return Outcome((seed, *must_kill_at), *seen, world.tripwire.hit, world.most_of_worst_case)


def run(pool, jobs):
    for job, result in [(job, pool.apply_async(live_through, job)) for job in jobs]:
        outcome = result.get(PATIENCE_S)
        for problem in outcome.problems:
            print(f"--world {job[0]}" + "".join(f" --kill-at {at!r}" for at in job[1:]) + f": {problem}", flush=True)
        yield outcome


def unkilled(outcomes):
    """Each point at which no hub was killed, with a world that passed it."""
    killed = set().union(*(one.killed_at for one in outcomes))
    return {point: one.job for one in outcomes for point in sorted(one.passed - killed)}


def report(outcomes):
    """Returns whether all is well."""
    counts = sum((one.counts for one in outcomes), Counter())
    billed, estimated, problems = counts.pop("billed", 0), counts.pop("estimated", 0), Counter()
    for problem in (problem for one in outcomes for problem in one.problems):
        problems[kind if (kind := problem.partition(":")[0]) in FINDINGS else "other faults"] += 1
    points, missed = set().union(*(one.passed for one in outcomes)), unkilled(outcomes)
    exact = [one.counts for one in outcomes if one.counts["billed"] and not one.counts["laptops with a range"]]
    off = [abs(one["estimated"] / one["billed"] - 1) for one in exact]
    print(", ".join(f"{name} {count}" for name, count in sorted(counts.items()) if name != "finished"))
    print(f"the hub was killed at {len(points) - len(missed)} of the {len(points)} points that it passed")
    print(", ".join(f"{kind} {problems[kind]}" for kind in (*FINDINGS, "other faults")))
    print(f"billed {billed:.2f} USD, cost says {estimated:.2f}: {estimated / (billed or 1) - 1:+.2%}")
    print(f"{len(off)} of {len(outcomes)} laptops give no range, and the worst is off by {max(off, default=0):.1%}")
    print(f"exceptions were raised at {len(set().union(*(one.raised_at for one in outcomes)))} lines of the watchdog")
    print(f"the dearest box came to {max(one.most_of_worst_case for one in outcomes):.0%} of its worst case")
    return not problems


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=sys.modules[__package__].__doc__)
    parser.add_argument("--lifecycles", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="do not go back for the points that no kill hit")
    parser.add_argument("--world", help="tell the whole story of one world, as a failure names it")
    parser.add_argument("--kill-at", action="append", default=[], help="with --world")
    args = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=1) as pool:
        if args.world:
            outcomes = list(run(pool, [(args.world, *args.kill_at)]))
            print(*outcomes[0].story, sep="\n")
            return report(outcomes)
        outcomes, tried = [], set()
        while (lacking := args.lifecycles - sum(one.counts["lifecycles"] for one in outcomes)) > 0:
            numbers = range(len(outcomes), len(outcomes) + math.ceil(lacking / SESSIONS))
            outcomes += run(pool, [(f"{args.seed}.{number}",) for number in numbers])
            if any(one.problems for one in outcomes):
                return report(outcomes)
        while not args.quick and (jobs := {(*job, point) for point, job in unkilled(outcomes).items()} - tried):
            tried |= jobs
            outcomes += run(pool, sorted(jobs))
    return report(outcomes) and (args.quick or not unkilled(outcomes))


sys.exit(not main())
