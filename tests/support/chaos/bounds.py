"""Each box's bill, by the simulator's clock, against the worst case that the hub states for it."""

from dataclasses import dataclass, replace

from jupyter_gpuext.hub.billing.worst_case import WorstCase, away_s
from jupyter_gpuext.model.guard import LONGEST_SAVE_S


@dataclass
class _Run:
    """Time in which neither its guard nor a hub was alive is not counted: nobody could have ended it then."""

    billed_s: float = 0
    unheard_s: float = 0
    #: The loosest that the user has set while it ran, in USD.
    by_limits: float = 0
    by_away: float = 0
    setup: object = None


class Bounds:
    def __init__(self, world):
        self._world, self._runs, self._records = world, {}, {}
        self._at = self._awake_at = 0.0

    def note_box(self, record):
        if record.is_in_use or record.label not in self._records:
            self._records[record.label] = record

    def check(self, running):
        """`running` has each instance that is billed for compute, by its label."""
        clocks = self._world.clocks
        seconds, awake_s = clocks.true - self._at, clocks.awake - self._awake_at
        self._at, self._awake_at = clocks.true, clocks.awake
        self._runs = {label: run for label, run in self._runs.items() if label in running}
        for label, instance in running.items():
            if not (run := self._runs.get(label)):
                self._runs[label] = _Run()
                continue
            record, box = self._records[label], instance.box
            self._loosen(run, record)
            counted_s = seconds if box.can_end_itself else awake_s
            run.billed_s += counted_s
            run.unheard_s = min(run.unheard_s + counted_s, clocks.true - box.heard_hub_at)
            price = float(record.price_per_hour) / 3600
            # The worst case is for a laptop that is gone. One that is there may take longer over a save.
            used = max(run.unheard_s * price / run.by_away, (run.billed_s - LONGEST_SAVE_S) * price / run.by_limits)
            used = max(used, run.unheard_s * price / run.by_limits)
            self._world.most_of_worst_case = max(self._world.most_of_worst_case, used)
            if used > 1:
                self._world.complain(f"over its worst case: {instance} has {run}")
                raise AssertionError(self._world.problems[-1])

    def _loosen(self, run, record):
        setup = self._world.setups[record.session]
        if setup is run.setup:
            return

        def usd(**settings):
            worst = WorstCase(record.offer, record.can, replace(setup, settings=setup.settings | settings), True).usd
            return float("inf") if worst is None else float(worst)

        away = f"{away_s(setup):.0f}s" if away_s(setup) else "off"
        run.setup, run.by_limits = setup, max(run.by_limits, usd(away="off"))
        run.by_away = max(run.by_away, usd(away=away, budget="off", max_time="off"))
