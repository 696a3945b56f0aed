from dataclasses import replace

import pytest

from jupyter_gpuext.model.errors import Transient
from tests.support.harness import only

from .fuzz import FUZZERS, fuzz

#: The SDK makes each of its rounds five times as dear.
ROUNDS = {"aws": 30}


@pytest.mark.parametrize("name", FUZZERS)
def test_a_damaged_reply_gives_a_sane_value_or_an_error_of_ours(namespaces, name, tmp_path):
    rounds = ROUNDS.get(name, 60)
    assert 0 < fuzz(name, 0, rounds, tmp_path) < rounds


@only("vast", "lambda", "shadeform")
def test_a_box_that_is_listed_under_another_id_is_not_gone(harness):
    box = harness.rent()
    harness.provider.rentals.save(replace(harness.provider.rentals.find(box.id), instance="999999"))
    assert harness.do("look", box) == "running"
    harness.release(box)
    assert harness.sim.leftovers() == []


@pytest.mark.parametrize(
    ("harness", "damage"),
    [
        ("vast", lambda reply: reply.__delitem__("next_token")),
        ("vast", lambda reply: reply.update(next_token=[])),
        ("runpod", lambda reply: reply["pagination"].update(nextCursor=None)),
        ("paperspace", lambda reply: reply.update(hasMore=None)),
        ("paperspace", lambda reply: reply.update(nextPage="x" * 70_000)),
    ],
    indirect=["harness"],
)
def test_a_list_whose_later_pages_cannot_be_had_says_nothing(harness, damage):
    harness.sim.page_size = 1
    for name in ("one", "another"):
        harness.sim.add_foreign(name)
    harness.sim.mangle("list", damage)
    with pytest.raises(Transient, match="cannot read"):
        harness.do("boxes")
