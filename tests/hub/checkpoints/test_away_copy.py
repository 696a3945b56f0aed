"""With the laptop away, a box keeps its work in the bucket or on the volume."""

import asyncio
import contextlib
import random
import shutil
import sqlite3

import httpx
import pytest

from jupyter_gpuext.agent.shutdown.away_packs import PackWriter
from jupyter_gpuext.checkpoint.storage.manifest import Manifest
from jupyter_gpuext.hub.checkpoints.away_copies import AwayCopies, read_index
from jupyter_gpuext.hub.checkpoints.buckets import Bucket
from jupyter_gpuext.hub.files.stored_files import refusals
from jupyter_gpuext.model.errors import GpuextError
from jupyter_gpuext.model.stores import parse_store
from jupyter_gpuext.protocol.away_copy import PACKS, AllowCopy
from tests.conftest import new_laptop
from tests.hub.cells.test_run_all import state_of, until_on_box
from tests.support.clouds import Stock
from tests.support.s3_server import SECRET, s3_server
from tests.support.stops import Stops
from tests.support.waiting import PATIENCE_S, gate, mark, until

BEFORE = (
    "import random\nfrom stops import step\nfrom jupyter_gpuext import resumable\nfrozen = random.randbytes(3 << 20)"
)
LOOP = """
random.seed(1)
drawn = []
for i in resumable(range(10), every=3):
    step()
    drawn.append(random.random())
    print(i, file=open('log.txt', 'a'), flush=True)
    print('item', i, flush=True)
"""


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("minio")) as found:
        yield found


def left_in(bucket):
    keys = [one for one in bucket.objects.all() if one.key.endswith("/0")]
    return keys and read_index(keys[0].get()["Body"].read())


def place_in(index):
    loop = index and index.body and Manifest.decode(bytes(index.body)).loop
    return loop and loop.place


def box_knows_of(laptop, checkpoint):
    (path,) = laptop.home.state.glob("sessions/*/away.json")
    return checkpoint.id in [writer.head for writer in AwayCopies.read(path.parent).writers.values()]


def test_a_new_laptop_goes_on_from_the_bucket_in_the_middle_of_a_loop(laptop, host, minio, tmp_path):
    environ, s3 = minio
    bucket = s3.create_bucket(Bucket="work")
    laptop.env |= environ
    stops, kernel = Stops(laptop), laptop.kernel()
    assert (
        "folder of its own in s3://work/runs for "
        in kernel.run(f"%gpu attach {host.target} --store s3://work/runs").stdout
    )
    frozen = kernel.run(BEFORE + "; __import__('zlib').crc32(frozen)").result
    stops.reset(wait=[2, 7])
    kernel.start(LOOP)
    stops.reach(2, kernel)
    until(
        lambda: (saved := laptop.session().checkpoint) and "frozen" in saved.variables and box_knows_of(laptop, saved)
    )
    kernel.kill_tree()
    laptop.kill_hub()
    stops.go_on(2)
    stops.reach(7)
    index = until(lambda: "item 6" in (place_in(index := left_in(bucket)) or "") and index)
    assert sum(size for chunks in index.packs.values() for _, size in chunks) < 1 << 20, "what is there went again"
    assert not [path for path in host.path(".").rglob("*.json") if SECRET in path.read_text(errors="replace")]
    host.wipe()
    shutil.rmtree(laptop.home.state)
    before = {one.key: one.e_tag for one in bucket.objects.all()}

    (tmp_path / "new").mkdir()
    with new_laptop(tmp_path / "new") as other:
        other.env |= environ
        shutil.copy(laptop.folder / "stops.py", other.folder)
        kernel = other.kernel()
        attach = f"%gpu attach {host.target} --resume --store s3://work/runs"
        assert "one of these to --name: notebook" in kernel.fail(f"{attach} --name another").error
        assert "item 5\n" in kernel.run(attach).stdout
        assert "Going on from item 6" in kernel.run(LOOP).stderr
        assert stops.count == 7 + 4
        assert kernel.value("drawn, str(__import__('zlib').crc32(frozen))") == (draws(), frozen)
        assert (other.folder / "log.txt").read_text().split() == list("0123456789")
        kernel.run("%gpu sleep")
        assert before.items() <= {one.key: one.e_tag for one in bucket.objects.all()}.items()
        bucket.delete_objects(Delete={"Objects": [{"Key": key} for key in before]})
        assert kernel.value("len(frozen), drawn") == (3 << 20, draws())


def draws():
    generator = random.Random(1)
    return [generator.random() for _ in range(10)]


def test_a_run_all_whose_box_is_lost_in_the_night_goes_on_from_where_it_got_to(laptop, host, minio, signals):
    environ, s3 = minio
    bucket = s3.create_bucket(Bucket="night")
    laptop.env |= environ
    stops, kernel = Stops(laptop), laptop.attached(f"{host.target} --store s3://night")
    stops.reset(wait=[7])
    (laptop.folder / "both.txt").write_text("old")
    writes = """
import sqlite3
database = sqlite3.connect('trials.db'); database.execute('pragma journal_mode = wal')
database.execute('create table t as select 42'); database.commit()
open('both.txt', 'w').write('box'); print('prepared')
"""
    codes = [gate(signals / "go") + mark(signals / "once") + BEFORE + writes, LOOP, "print(len(drawn))"]
    cells = [kernel.start(code) for code in codes]
    until_on_box(state_of(laptop, host), cells[-1])
    host.link.cut(refuse=True)
    (laptop.folder / "both.txt").write_text("laptop")
    (signals / "go").touch()
    until(lambda: "item 6" in (place_in(left_in(bucket)) or ""))
    host.wipe()
    host.link.restore()
    assert [kernel.finish(cell).status for cell in cells] == ["ok"] * 3
    assert [cell.stdout for cell in cells] == ["prepared\n", "".join(f"item {n}\n" for n in range(10)), "10\n"]
    assert (signals / "once").read_text() == "x" and kernel.value("drawn") == draws()
    assert (laptop.folder / "log.txt").read_text().split() == list("0123456789")
    assert sorted(path.read_text() for path in laptop.folder.glob("both*")) == ["box", "laptop"]
    with contextlib.closing(sqlite3.connect(laptop.folder / "trials.db")) as database:
        assert database.execute("select * from t").fetchall() == [(42,)]
    kernel.run("%gpu down")
    laptop.cli("clean", "--yes")
    assert list(bucket.objects.all()) == []


def test_the_next_box_takes_up_what_the_last_one_left_on_the_volume(renter, clouds, signals):
    cloud = clouds["runpod"]
    cloud.stock(Stock("H100", "2.50"))
    volume = cloud.add_volume("data")
    kernel = renter.attached("H100 --volume runpod:data --yes")
    stops = Stops(renter)
    (renter.folder / "both.txt").write_text("old")
    kernel.run("old = 1")
    writes = "new = 2; open('model.txt', 'w').write('m'); open('both.txt', 'w').write('box'); print('ok')"
    kernel.start(mark(signals / "in") + gate(signals / "go") + writes)
    until((signals / "in").exists)
    kernel.kill_tree()
    renter.kill_hub()
    (signals / "go").touch()

    def has(name):
        index = next((read_index(path.read_bytes()) for path in volume.folder.glob("gpuext-away/*/0")), None)
        return index and index.body and name in Manifest.decode(bytes(index.body)).variables and index

    until(lambda: has("new"))
    (renter.folder / "both.txt").write_text("laptop")
    with cloud.lock:
        cloud.destroy(*cloud.live())
    kernel = renter.kernel()
    assert "ok\n" in kernel.run("%gpu attach H100 --volume runpod:data --yes --resume").stdout
    assert kernel.value("old, new, open('model.txt').read()") == (1, 2, "m")
    assert (renter.folder / "model.txt").read_text() == "m" and not (volume.folder / "gpuext-away").exists()
    assert sorted(path.read_text() for path in renter.folder.glob("both*")) == ["box", "laptop"]

    # The hub last saw the loop running. It does not run again on the variables of the cells behind it.
    kernel.run(BEFORE)
    stops.reset(wait=[5])
    cells = [kernel.start(code) for code in (LOOP, mark(signals / "once") + "old += 1; last = 1; print(old)")]
    stops.reach(5, kernel)
    until_on_box(next(cloud.live()[0].home.glob(".gpuext/*/state")), cells[-1])
    until(lambda: renter.session().checkpoint.loop)
    kernel.process.suspend()
    try:
        renter.kill_hub()
        stops.go_on(5)
        until(lambda: (index := has("last")) and not index.state.cell)
        with cloud.lock:
            cloud.destroy(*cloud.live())
    finally:
        kernel.process.resume()
    assert [kernel.finish(cell).stdout for cell in cells] == ["".join(f"item {n}\n" for n in range(10)), "2\n"]
    assert kernel.value("old, drawn") == (2, draws())
    assert (stops.count, (signals / "once").read_text()) == (10, "x")


def test_down_reads_the_copy_of_a_box_that_it_finds_gone(laptop, host, minio, signals):
    environ, s3 = minio
    bucket = s3.create_bucket(Bucket="down")
    laptop.env |= environ
    kernel = laptop.attached(f"{host.target} --store s3://down")
    kernel.start(mark(signals / "in") + gate(signals / "go") + "open('model.txt', 'w').write('m')")
    until((signals / "in").exists)
    kernel.kill_tree()
    host.link.cut(refuse=True)
    (signals / "go").touch()
    until(lambda: (index := left_in(bucket)) and "model.txt" in index.files and not index.state.cell)
    host.wipe()
    down = laptop.spawn("down", "--yes")
    assert any("Stopping the running cell" in line for line in down.stderr)  # it is there before any recovery
    host.link.restore()
    down.communicate(timeout=PATIENCE_S)
    assert (laptop.folder / "model.txt").read_text() == "m"


def test_a_copy_cannot_write_where_the_sync_would_not(tmp_path):
    for name, text in {"sub/.gpuignore": "private*", "py/pyvenv.cfg": "", "rules.txt": "*.bin"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / ".gpuignore").symlink_to("rules.txt")
    refused = [
        "../x",
        "/x",
        "a//b",
        "a/./b",
        "a\0/b",
        ".git/hooks/x",
        ".env",
        "a.bin",
        "sub/private.txt",
        "py/lib/x.pth",
    ]
    refused += ["gpuext.toml", "GPUEXT.toml", "new/.gpuignore", "rules.txt"]
    assert sorted(refusals([*refused, "private.txt", "sub/a.txt", "new/a.txt"], tmp_path, [])) == sorted(refused)


def test_a_box_can_write_only_its_own_files_and_only_for_the_stated_time(minio):
    environ, s3 = minio
    s3.create_bucket(Bucket="fence").put_object(Key="gpuext/s/boxes/earlier/0", Body=b"work")
    bucket = Bucket(parse_store("s3://fence"), "s", environ)
    (url,) = asyncio.run(bucket.sign_for_box("this", 1, 3600))
    with httpx.Client(trust_env=False) as client:
        assert client.put(url, content=b"x").status_code == 200
        for other in ("boxes/earlier/0", "session.json", "a" * 64, "boxes/this/99"):
            assert client.put(url.replace("boxes/this/0", other), content=b"x").status_code == 403
        assert (client.get(url).status_code, client.delete(url).status_code) == (403, 403)
        (brief,) = asyncio.run(bucket.sign_for_box("this", 1, 1))
        until(lambda: client.put(brief, content=b"x").status_code == 403)
    assert s3.Object("fence", "gpuext/s/boxes/earlier/0").get()["Body"].read() == b"work"


def test_the_last_copy_is_whole_whenever_the_next_one_fails(tmp_path):
    dice = random.Random(0)
    writer = PackWriter()
    writer.allowed = AllowCopy([str(tmp_path / "box" / str(number)) for number in range(PACKS + 1)], {})
    wanted, whole = {}, {}

    def read(digest):
        if dice.random() < 0.03:
            raise GpuextError("It broke.")
        return digest.encode()

    for number in range(300):
        wanted = {one: size for one, size in wanted.items() if dice.random() < 0.98} | {f"{number:05}": 5}
        with contextlib.suppress(GpuextError):
            writer.write(wanted, read, lambda packs: repr(packs).encode())
            whole = wanted
        packs = eval((tmp_path / "box" / "0").read_text())
        for name, chunks in packs.items():
            assert (tmp_path / "box" / name).read_text() == "".join(digest for digest, _ in chunks)
        assert whole.keys() <= {digest for chunks in packs.values() for digest, _ in chunks}
    assert len(whole) > 30
