"""What must hold, judged by the simulators' own books."""

from collections import Counter

from jupyter_gpuext.hub.cost import cost_report

from .agent import value_of
from .clocks import EPOCH


def label_of(world, instance):
    """Thunder's machines have none, but their keys do."""
    return instance.label or next(label for label in world.session_of if label in str(instance.asked))


def check_for_doubles(world, instances):
    billed = [one for one in instances if one.state in ("booting", "running")]
    if len(billed) > 1 and max(Counter(world.session_of[label_of(world, one)] for one in billed).values()) > 1:
        world.complain(f"double rental: two of {billed} are for one session")
        raise AssertionError(world.problems[-1])


async def close_books(world):
    hub = world.hub
    _check_for_leaks(world)
    for user in world.users:
        if user.supervisor(hub):
            user.steps = [("down", None)]
            await user.act(hub)
            _check_variables(world, user, user.supervisor(hub).session)
    _check_for_leaks(world, disks_too=True)
    for sim in world.clouds:
        for instance in sim.instances:
            if not instance.foreign:
                world.counts["boxes"] += 1
                world.counts["billed"] += (billed := sum(sim.billed(instance)))
                spans = [span for span in hub.ledger.books.all() if label_of(world, instance).endswith(span.box)]
                world.note(f"{instance}: billed {billed:.4f}, estimated {sum(span.cost(0) for span in spans):.4f}")
                world.note(f"  by {[(span.kind, round(span.began - EPOCH), round(span.seconds(0))) for span in spans]}")
            elif len(instance.history) > 2:
                world.complain(f"foreign box touched: {instance}")
    world.counts["estimated"] = cost_report(hub.ledger.books, hub.ledger.clock.now(), {}).total
    for violation in world.clouds.violations:
        world.complain(violation)


def _check_for_leaks(world, *, disks_too=False):
    """Before the last `down`, a disk may stay if the ledger has it."""
    known = {box.label for box in world.hub.ledger.all_boxes()}
    for sim in world.clouds:
        for instance in sim.live():
            if disks_too or instance.state != "stopped" or label_of(world, instance) not in known:
                world.complain(f"leaked box: {instance}")


def _check_variables(world, user, session):
    store, head = session.vault.store, session.record.head

    def held_by(checkpoint):
        parts = store.manifest(checkpoint).parts
        return {part.names[0] for part in parts if store.get(part.pickle.chunks[0]) == value_of(part.names[0])}

    kept = set().union(*(held_by(info.id) for info in session.vault.list()))
    if lost := (user.home - (held_by(head) if head else set())) | (user.owed - kept):
        world.complain(f"lost variables: {sorted(lost)}")
    world.counts["variables"] += len(kept)
    world.counts["agreed losses"] += user.has_agreed_to_loss
