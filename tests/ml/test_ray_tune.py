"""The example of Ray Tune, as a user runs it."""

import csv
import shutil

import nbformat
import pytest

from tests.support.kernel import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_the_example_tunes_on_two_nodes_and_leaves_nothing(laptop):
    pytest.importorskip("ray")
    for name in ("ray-tune.ipynb", "spirals.csv"):
        shutil.copy(ROOT / "examples" / name, laptop.folder)
    said = laptop.cli("run", "ray-tune.ipynb", "-p", "trials=8", RAY_USAGE_STATS_ENABLED="0").stdout
    with open(laptop.folder / "trials.csv") as file:
        trials = list(csv.DictReader(file))
    assert "Best of 8 trials" in said and max(float(trial["accuracy"]) for trial in trials) > 0.7
    assert nbformat.read(laptop.folder / "ray-tune.out.ipynb", 4).cells[4].outputs[-1].data["text/plain"] == "2"
    assert not laptop.boxes() and not list(laptop.folder.rglob("*.conflict-*"))
