"""A sweep on four boxes of the simulated Vast.ai, beside the start of one box."""

import json
import logging
import sys

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

from tests.support.clouds import Clouds, Stock

from .measure import medians, new_laptop, ratio, timed

RUN_S = 20


def sweeps():
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # the proxies write to boxes that have just been released
    with new_laptop() as laptop, Clouds(laptop.root / "clouds") as clouds:
        clouds["vast"].stock(Stock("H100", "2.00"))
        laptop.env |= clouds.urls | clouds["vast"].key_env
        cells = [
            new_code_cell("seed = 0", metadata={"tags": ["parameters"]}),
            new_code_cell(f"import time\ntime.sleep({RUN_S})\nseed"),
        ]
        nbformat.write(new_notebook(cells=cells), laptop.folder / "train.ipynb")
        flags = ["--provider", "vast", "--env", sys.executable, "--yes"]
        folders = (f"round-{number}" for number in range(100))

        def start():
            seconds = timed(lambda: laptop.cli("attach", "H100", *flags))
            laptop.cli("down")
            return seconds

        def sweep():
            line = ["--sweep", "seed=1,2,3,4,5,6,7,8", "--boxes", 4, "-o", next(folders), "--json"]
            assert json.loads(laptop.cli("run", "train.ipynb", "--gpu", "H100", *flags, *line).stdout)["ok"]

        start()  # starts the hub and the simulator
        ours, one = medians(3, lambda: timed(sweep), start)
        what = (
            f"Eight {RUN_S} s notebooks on four boxes, until all are released (peer: one box's start + {2 * RUN_S} s)"
        )
        yield ratio(what, ours, one + 2 * RUN_S, 1.3)
