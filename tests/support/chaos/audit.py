"""What must hold, judged by the simulators' own books."""

from collections import Counter

from jupyter_gpuext.hub.billing.cost import cost_report

from .agent import value_of
from .clocks import EPOCH

TOLERANCE, MOMENT_S = 0.02, 3


def label_of(world, instance):
    """Thunder's machines have none, but their keys do."""
    return instance.label or next(label for label in world.session_of if label in str(instance.asked))


def check_for_doubles(world, instances):
    billed = [one for one in instances if one.state in ("booting", "running")]
    renters = Counter(one for instance in billed for one in _renters(world, instance)) if billed[1:] else {}
    if max(renters.values(), default=0) > 1:
        world.complain(f"double rental: two of {billed} are for one session, or for sessions that share")
        raise AssertionError(world.problems[-1])


def _renters(world, instance):
    """A stopped machine that alone has a session's work is started for that, though the others have a new one."""
    label = label_of(world, instance)
    if label in world.started_for_work and world.groups_on[label]:
        return []
    return [world.session_of[label], *world.groups_on[label]]


async def close_books(world):
    hub = world.hub
    _check_for_leaks(world)
    for user in world.users:
        if user.supervisor(hub):
            user.steps = [("down", None)]
            await user.act(hub)
            _check_variables(world, user, user.supervisor(hub).session)
    _check_for_leaks(world, disks_too=True)
    by_label = Counter()
    for sim in world.clouds:
        for instance in sim.instances:
            if not instance.foreign:
                world.counts["boxes"] += 1
                world.counts["billed"] += (billed := sum(sim.billed(instance)))
                by_label[label_of(world, instance)] += billed
                world.note(f"{instance}: {[(phase, round(at)) for phase, at in instance.history]}")
            elif len(instance.history) > 2:
                world.complain(f"foreign box touched: {instance}")
    for label, billed in by_label.items():
        spans = [
            span
            for span in hub.ledger.spans.all()
            if label.endswith(span.box.partition(".")[0]) and span.kind != "sleep"
        ]
        world.note(f"{label}: billed {billed:.4f}, estimated {sum(span.cost(0) for span in spans):.4f}")
        world.note(f"  by {[(one.kind, round(one.began - EPOCH), round(one.seconds(0)), one.most_s) for one in spans]}")
    _check_cost(world, cost_report(hub.ledger.spans, hub.ledger.clock.now(), {}))
    for violation in world.clouds.violations:
        world.complain(violation)


def _check_cost(world, report):
    billed, doubt = world.counts["billed"], report.range
    world.counts["estimated"] = report.total
    has_seen_all = world.stays_on and not world.missed_an_end
    world.counts["laptops that saw every end"] += has_seen_all
    world.counts["laptops with a range"] += bool(doubt)
    beyond = (abs(report.total - billed) - TOLERANCE * billed) * (has_seen_all or not doubt)
    world.counts["laptops off by over 2%"] += beyond > 0
    if beyond > _steps_in_doubt(world):
        world.complain(f"wrong cost: {report.total:.4f} USD against a bill of {billed:.4f}, {doubt}")
    elif doubt and not doubt.low <= billed <= doubt.high:
        world.complain(f"wrong cost: the bill of {billed:.4f} USD is outside {doubt}")


def _steps_in_doubt(world):
    """USD. No client can tell whether a run that ended within moments of a billing step had begun the next."""
    return sum(
        float(sim.hourly(instance)) * step_s / 3600
        for sim in world.clouds
        if (step_s := sim.billing_step_s) > 2 * MOMENT_S
        for instance in sim.instances
        for run_s in instance.stretches(*sim.billed_states)
        if not instance.foreign and (run_s + MOMENT_S) % step_s <= 2 * MOMENT_S
    )


def _check_for_leaks(world, *, disks_too=False):
    """Before the last `down`, a disk may stay if the ledger has it."""
    known = {box.label for box in world.hub.ledger.all_boxes()}
    for sim in world.clouds:
        for instance in sim.live():
            if disks_too or instance.state != "stopped" or label_of(world, instance) not in known:
                world.complain(f"leaked box: {instance}")


def _check_variables(world, user, session):
    store, head = session.checkpoints.store, session.record.head

    def held_by(checkpoint):
        parts = store.manifest(checkpoint).parts
        return {part.names[0] for part in parts if store.get(part.pickle.chunks[0]) == value_of(part.names[0])}

    kept = set().union(*(held_by(info.id) for info in session.checkpoints.list()))
    if lost := (user.home - (held_by(head) if head else set())) | (user.owed - kept):
        world.complain(f"lost variables: {sorted(lost)}")
    world.counts["variables"] += len(kept)
    world.counts["agreed losses"] += user.has_agreed_to_loss
