import errno
import itertools
import json
import random

import pytest

from jupyter_gpuext.agent.output.journal import ESSENTIAL, Journal
from jupyter_gpuext.agent.output.merge import Item, collapse_redraws, merge_progress
from jupyter_gpuext.protocol import messages, records
from jupyter_gpuext.protocol.frames import decode, encode


def numbered(n, body=b""):
    return [encode({"n": n}, body)]


def read_all(journal, after=0):
    heads = []
    while after < journal.last_seq:
        for record in journal.read(after):
            assert record.seq > after
            after = record.seq
            head = decode(record.file.read(record.size)).head
            heads.append(head.get("n", "gap"))
    return heads


def disk_bytes(path):
    return sum(file.stat().st_size for file in path.iterdir())


def test_it_keeps_what_is_unconfirmed_across_a_restart(tmp_path):
    journal = Journal(tmp_path, segment_bytes=500)
    for n in range(100):
        journal.append(numbered(n, b"x" * 50))
    full = disk_bytes(tmp_path)
    journal.ack(90)
    assert read_all(journal, 90) == list(range(90, 100)) and disk_bytes(tmp_path) < full / 5

    newest = max(tmp_path.glob("*.segment"))
    newest.write_bytes(newest.read_bytes()[:-1])
    again = Journal(tmp_path)
    again.append(numbered("new"))
    assert (again.id, read_all(again, again.acked)) == (journal.id, [*range(90, 99), "new"])
    assert read_all(again, 100) == ["new"], "a client that had the torn record must still get the next"


def test_past_the_limit_it_keeps_head_tail_and_the_ends_of_cells(tmp_path):
    journal = Journal(tmp_path, limit_bytes=10_000, segment_bytes=1000)
    for n in range(5000):
        journal.append(numbered(n, b"x" * 50), ESSENTIAL * (n == 2500))
        assert n % 100 or disk_bytes(tmp_path) < 12_000
    kept = read_all(journal)
    gap = kept.index("gap")
    assert gap > 40 and kept[:gap] == list(range(gap)) and kept[gap + 1] == 2500
    assert len(kept[gap + 2 :]) > 30 and kept[gap + 2 :] == list(range(kept[gap + 2], 5000))


@pytest.mark.parametrize("seed", range(10))
def test_a_slow_reader_is_told_of_every_gap(tmp_path, seed):
    chance, journal = random.Random(seed), Journal(tmp_path, limit_bytes=5000, segment_bytes=500)
    seen, after = [], 0
    for n in range(1500):
        journal.append(numbered(n, b"x" * chance.randrange(100)))
        if chance.random() < 0.4:
            record = next(reader := journal.read(after))
            after = record.seq
            seen.append(decode(record.file.read(record.size)).head.get("n", "gap"))
            reader.close()
            if chance.random() < 0.5:
                journal.ack(after)
    seen += read_all(journal, after)
    assert "gap" in seen and seen[-1] == 1499
    assert all("gap" in pair or pair[1] == pair[0] + 1 for pair in itertools.pairwise(seen))


def test_with_a_full_disk_a_cell_still_ends(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    journal = Journal(tmp_path, segment_bytes=200)
    journal.append(numbered(0))
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_write", full)
        for n in range(1, 50):
            journal.append(numbered(n, b"x" * 80))
        journal.append(numbered("done"), flags=ESSENTIAL)
    assert read_all(journal) == [0, 1, 2, "gap", "done"]
    journal.ack(journal.last_seq)
    journal.append(numbered("on disk again"))
    assert read_all(Journal(tmp_path), journal.acked) == ["on disk again"]


def merged(*outputs):
    items = []
    for seq, (kind, content) in enumerate(outputs):
        parts = [b"{}", b"{}", b"{}", json.dumps(content).encode()]
        items.append(Item(seq, 0, messages.encode(records.Output("cell", kind, [*map(len, parts)], b"".join(parts)))))
    return [(item.seq, json.loads(bytes(records.read(item.data).parts()[3]))) for item in merge_progress(items)]


def test_a_backlog_of_progress_is_merged():
    def text(words, name="stderr"):
        return "stream", {"name": name, "text": words}

    def bar(**state):
        return "comm_msg", {"comm_id": "bar", "data": {"method": "update", "state": state, "buffer_paths": []}}

    def shown(value):
        return "update_display_data", {"data": value, "transient": {"display_id": "d"}}

    backlog = [text("\r 1%"), bar(value=1), shown(1), text("\r50%"), bar(max=9), text("\r99%\n"), text("a", "stdout")]
    backlog += [bar(value=2), shown(2), bar(msg_id="x"), bar(msg_id="")]
    assert merged(*backlog) == [(3, text("\r50%")[1]), *((n, backlog[n][1]) for n in range(4, 11))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\rb\rc", "a\rc"),
        ("\rlong one\rshort", "\rlong one\rshort"),
        ("a\r\nb\r\n", "a\r\nb\r\n"),
        ("\r\x1b[Aa\r\x1b[Ab", "\r\x1b[Aa\r\x1b[Ab"),
    ],
)
def test_only_covered_redraws_are_dropped(text, expected):
    assert collapse_redraws(text) == expected
