"""Rescued files go into the project without damage to one that is in use."""

from jupyter_gpuext.hub.files.last_sync import AGREED_FILE
from jupyter_gpuext.hub.files.rescue import merge
from jupyter_gpuext.protocol.entries import FILE, Entry
from jupyter_gpuext.sync.agreed import Agreed
from jupyter_gpuext.sync.disk.stamps import content_digest
from jupyter_gpuext.sync.write.trash import Trash
from tests.support.databases import Connection

from .projects import names


def test_neither_an_open_file_nor_a_database_with_a_log_is_replaced(tmp_path):
    folder, rescue = tmp_path / "project", tmp_path / "rescue"
    for place in (folder, rescue):
        place.mkdir()
        for name in ("open.txt", "closed.txt"):
            (place / name).write_text(place.name)
        for name in ("used.db", "read.db"):
            with Connection(place / name, "PRAGMA journal_mode = wal", f"CREATE TABLE t AS SELECT '{place.name}'"):
                pass
    agreed = Agreed(tmp_path / AGREED_FILE, "pair")
    agreed.load()
    contents = {name: (folder / name).read_bytes() for name in names(folder)}
    agreed.record({name: Entry(FILE, content_digest(data), len(data)) for name, data in contents.items()})
    agreed.close()

    with (
        open(folder / "open.txt", "a"),
        Connection(folder / "used.db", "INSERT INTO t VALUES ('mine')"),
        Connection(rescue / "read.db", "SELECT * FROM t"),
    ):
        assert merge(rescue, folder, tmp_path, Trash(tmp_path / "trash", folder), []) == {}
    assert names(folder) == {*contents, "open.conflict-rescued.txt", "used.conflict-rescued.db"}
    assert ((folder / "open.txt").read_text(), (folder / "closed.txt").read_text()) == ("project", "rescue")
    with Connection(folder / "used.db") as used, Connection(folder / "read.db") as read:
        assert (used("SELECT * FROM t"), read("SELECT * FROM t")) == ([("project",), ("mine",)], [("rescue",)])
