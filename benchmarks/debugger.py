"""A step in the editor's debugger, beside a stock ipykernel behind `ssh -L`."""

from tests.support.debugger import Debugger
from tests.support.kernel import Kernel

from .cells import both_clients
from .measure import medians, ratio, timed

STEPS = 40
CODE = "\n".join(f"n = {number}" for number in range(2 * STEPS + 2))


class Front(Kernel):
    """A client that is connected already."""

    def __init__(self, client):
        self.client, self.cells, self.debug_events = client, {}, []


def paused(client):
    debugger = Debugger(Front(client)).switch_on()
    debugger.break_in_cell(CODE, 1)
    debugger.ask("configurationDone")
    debugger.kernel.start(CODE)
    debugger.stop()
    return debugger


def with_variables(debugger):
    debugger.step()
    assert "n" in debugger.local_variables()


def step():
    with both_clients(0.05) as clients:
        debuggers = [paused(client) for client in clients]
        for what, act in (
            ("A step, 50 ms round trip", Debugger.step),
            ("The same, with its variables", with_variables),
        ):
            times = medians(STEPS, *(lambda one=one, act=act: timed(lambda: act(one)) for one in debuggers))
            yield ratio(what, *times, 1.3)
