from decimal import Decimal

from jupyter_gpuext.hub.state.ledger import Ledger
from jupyter_gpuext.hub.state.records import BoxRecord, SessionRecord, Setup
from jupyter_gpuext.model.api import ClientContext
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.model.states import BoxState


def test_a_group_costs_as_all_its_nodes_and_lasts_as_one(tmp_path):
    ledger, setup = Ledger(tmp_path / "ledger.sqlite"), Setup("H100", "", ClientContext("", ""), {"nodes": "3"})
    ledger.clock.now = lambda: now
    now, session = 1000, SessionRecord("s", "name", "key", setup)
    boxes = [BoxRecord(f"b{rank}", "s", "", "", Offer("aws", Decimal(2)), setup, rank=rank) for rank in range(3)]
    for box in boxes:
        ledger.save_box(box, BoxState.CREATING)
    now += 3600
    assert ledger.usage(session) == (3600, 6) and ledger.spans.rate("s") == 6
    for box in boxes:
        ledger.save_box(box, BoxState.DESTROYED)
    ledger.note_sleep(boxes[0])
    assert ledger.usage(session) == (3600, 6)
    assert [span.price for span in ledger.spans.all() if span.kind == "sleep"] == [6]
    ledger.close()
