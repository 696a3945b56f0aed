"""One hub with many rented sessions and a long history: how fast `status` answers, and what the hub takes."""

import contextlib
import sqlite3
import statistics
import tempfile
import time
from decimal import Decimal
from pathlib import Path

from jupyter_gpuext.hub.state.ledger import Ledger
from jupyter_gpuext.hub.state.records import BoxRecord, SessionRecord, Setup
from jupyter_gpuext.model.api import ClientContext
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.model.states import BoxState, State
from tests.support.rentals import new_rentals

from .measure import Result, duration, timed

LIVE, ENDED, BOXES_EACH = 20, 1000, 50
ROUNDS, WATCH_S, LIMIT_S = 50, 20, 0.1


def write_history(path):
    """Through the ledger's own calls. Each box is a row, and so is the time for which it was billed."""
    setup, offer = Setup("H100", "/project", ClientContext("python", "3.12")), Offer("vast", Decimal("0.01"))
    with contextlib.closing(Ledger(path)) as ledger:
        ledger._file.read("PRAGMA synchronous = OFF")
        start = time.time() - ENDED * BOXES_EACH * 600
        ledger.clock.now = iter(range(int(start), 2**40, 300)).__next__
        for number in range(ENDED):
            session = SessionRecord(f"{number:012x}", f"old-{number}", f"old-{number}", setup, State.ENDED)
            for index in range(BOXES_EACH):
                box = BoxRecord(f"vast-{number:04x}{index:04x}", session.id, "", "", offer, setup)
                ledger.save_box(box, BoxState.CREATING)
                ledger.save_box(box, BoxState.DESTROYED)
            ledger.clock.now, going = time.time, ledger.clock.now
            ledger.save_session(session)
            ledger.clock.now = going
    with contextlib.closing(sqlite3.connect(path)) as database:
        tables = ("sessions", "boxes", "spans")
        return sum(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)


def sessions():
    with tempfile.TemporaryDirectory(prefix="bench") as root, new_rentals(Path(root).resolve()) as rentals:
        laptop, rows = rentals.laptop, write_history(rentals.laptop.home.ledger)
        with open(laptop.home.config_file, "a") as config:
            config.write('monthly_cap = 1000\nbudget = 100\nidle = "1h"\n')
        rentals.attach({f"live-{number}": "vast" for number in range(LIVE)})
        answering = sum(kernel.value("x") == 1 for kernel in rentals.kernels.values())
        armed = sum(info.guard.state == "armed" for info in laptop.client.sessions())
        hub, before = laptop.hub, sum(laptop.hub.cpu_times()[:2])
        time.sleep(WATCH_S)
        share = (sum(hub.cpu_times()[:2]) - before) / WATCH_S
        took = f"{hub.memory_info().rss / 1e6:.0f} MB, {share:.0%} of a core"
        held = min(answering, armed)
        yield Result("Guarded sessions that run cells, in one hub", str(held), "", took, str(LIVE), LIVE / held)

        def measure(what, action, rounds, limit_s=None):
            times = [timed(action) for _ in range(rounds)]
            median, target = statistics.median(times), f"under {duration(limit_s)}" if limit_s else ""
            return Result(
                what, duration(median), "", f"slowest {duration(max(times))}", target, limit_s and median / limit_s
            )

        yield measure(f"The hub's answer to `status`, {rows:,} ledger rows", laptop.client.sessions, ROUNDS, LIMIT_S)
        yield measure("`gpuext status`, with Python's start", lambda: laptop.cli("status"), 5)
        yield measure("The hub's answer to `cost`", laptop.client.cost, 3)
