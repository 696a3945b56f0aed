import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from jupyter_gpuext.checkpoint import mapped_files

from .round_trip import cell, check_survives, checkpoint, loaded_from, revive

SURVIVES = {
    "a view before its base": ("pair = (lambda a: [a[:2], a])(np.zeros(10**6))", "assert pair[0].base is pair[1]"),
    "a tiny view of a base in a later variable": (
        "a = np.zeros(10**6)[:2]; z = {'base': a.base}",
        "assert a.base is z['base']",
    ),
    "overlapping views of an unheld base": (
        "a, b = (lambda base: (base[:9], base[5:20]))(np.zeros(10**6))",
        "a[5] = 1; assert b[0] == 1",
    ),
    "a read-only view": (
        "a = np.zeros(9); b = a[:]; b.flags.writeable = False",
        "a[0] = 1; assert b[0] == 1 and not b.flags.writeable",
    ),
    "a writable view of a read-only base": (
        "a = np.zeros(9); b = a[1:]; a.flags.writeable = False",
        "b[0] = 1; assert a[1] == 1 and not a.flags.writeable",
    ),
    "windows and broadcasts": (
        "a = np.zeros(9); w = np.lib.stride_tricks.sliding_window_view(a, 3); b = np.broadcast_to(a, (10**9, 9))",
        "a[2] = 1; assert w[1, 1] == w[2, 0] == b[-1, 2] == 1",
    ),
    "another dtype": (
        "a = np.zeros(9000, 'i8,f4'); field = a['f1']; days = a['f0'].view('M8[D]')",
        "a[1] = (1, 2); assert field[1] == 2 and str(days[1]) == '1970-01-02'",
    ),
    "permuted axes": (
        "a = np.arange(24000).reshape(20, 30, 40).transpose(1, 2, 0).copy('K'); strides = a.strides; b = a[1]",
        "assert a.strides == strides and a[1, 2, 3] == 3642 and b.base is a",
    ),
    "two arrays over one buffer": (
        "a, b = (lambda raw: (np.frombuffer(raw, 'u1'), np.frombuffer(raw, 'u1', offset=4)))(bytearray(9))",
        "a[4] = 1; assert b[0] == 1",
    ),
    "no dimensions, and no items": (
        "a = np.array(3.0); b = np.zeros((0, 2)); c = np.array('', 'U1')",
        "assert a == 3 and a.shape == () and b.shape == (0, 2) and c == ''",
    ),
    "a subclass": (
        "class Tagged(np.ndarray): pass\na = np.zeros(3); b = a.view(Tagged); b.tag = 'x'; r = np.rec.array([(1, 2)])",
        "a[0] = 1; assert isinstance(b, Tagged) and b[0] == 1 and b.tag == 'x' and r.f1[0] == 2",
    ),
}


@pytest.mark.parametrize(("code", "check"), SURVIVES.values(), ids=SURVIVES)
def test_survives(store, code, check):
    check_survives(store, "import numpy as np\n" + code, check)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), array_shapes(max_dims=3, min_side=2, max_side=20), st.sampled_from("CF"))
def test_any_view_shows_the_same_part_of_its_base(store, data, shape, order):
    base = np.arange(np.prod(shape)).reshape(shape).copy(order)
    view = np.asarray(base[data.draw(basic_indices(shape, min_dims=1, allow_newaxis=True))]).T
    revived, _ = revive(checkpoint({"base": base, "view": view}, store), store)
    revived["base"] += 1
    assert np.array_equal(revived["view"], view + 1)


@pytest.mark.parametrize("index", [np.s_[:, 7], np.s_[::-2, ::3], np.s_[1:3, ::2]], ids=str)
@pytest.mark.parametrize("shape", [(5000, 100), (4, 300_000)], ids=str)
def test_a_little_of_an_unheld_base_is_stored_alone_and_out_of_band(store, shape, index):
    view = np.random.default_rng(0).random(shape)[index]
    manifest = checkpoint({"view": view}, store)
    assert manifest.new_bytes < view.nbytes + 1000 and manifest.parts[0].pickle.size < 1000
    assert np.array_equal(revive(manifest, store)[0]["view"], view)


def test_a_view_of_a_held_base_adds_no_bytes(store):
    base = np.random.default_rng(0).random((1000, 1000))
    assert checkpoint({"train": base[:300, 1:], "base": base}, store).new_bytes < base.nbytes + 1000


MAPPING = "import numpy as np\na = np.memmap(path, 'u1', 'w+', shape=(10, 10)); a[1, 0] = 7; b = a[1:]; x = 1"


def test_a_memmap_follows_the_folder_and_never_empties_its_file(store, tmp_path):
    (here := tmp_path / "here").mkdir()
    manifest = checkpoint(cell(MAPPING, path=here / "a.bin"), store, folder=here)
    there = shutil.copytree(here, tmp_path / "there")
    revived, _ = revive(manifest, store, folder=there)
    revived["b"][0, 1] = 8
    revived["b"].flush()
    assert (there / "a.bin").read_bytes()[10:12] == bytes([7, 8]) and revived["a"][1, 1] == 8

    revived, failed = revive(manifest, store, folder=tmp_path / "empty")
    assert failed == dict.fromkeys("ab", "its file a.bin is not in the folder") and revived["x"] == 1


def test_a_file_outside_the_folder_travels_and_overwrites_nothing(store, tmp_path):
    manifest = checkpoint(cell(MAPPING, path=(path := tmp_path / "a.bin")), store)
    assert not manifest.doubtful and str(revive(manifest, store)[0]["a"].filename) == str(path)
    path.write_bytes(b"x" * 100)
    revived, loaded = loaded_from(manifest, store)
    assert revived["b"][0, 0] == 7 and "temporary copy" in loaded.notices[0] and path.read_bytes() == b"x" * 100


def test_a_change_to_a_mapped_file_is_caught(store, tmp_path):
    namespace = cell(MAPPING, path=tmp_path / "a.bin")
    checkpoint(namespace, store)
    namespace["a"][1, 0] = 9
    manifest = checkpoint(namespace, store)
    (tmp_path / "a.bin").unlink()
    assert revive(manifest, store)[0]["b"][0, 0] == 9
    assert revive(checkpoint(namespace, store), store)[0]["b"][0, 0] == 9


def test_what_only_names_a_file_outside_the_folder_is_named_where_that_is_missing(store, tmp_path):
    for name in ("images", "labels", "vocabulary", "stays"):
        (tmp_path / name).touch()
    made = """
        class Dataset: pass
        class Tokenizer: __module__ = 'transformers.tokenization'
        dataset, tokenizer = Dataset(), Tokenizer()
        dataset.root, tokenizer.options = f'{top}/images', {'file': f'{top}/vocabulary'}
        options, kept, route = {'labels': top / 'labels'}, [top / 'stays'], '/no/file'
    """
    manifest = checkpoint(cell(made, top=tmp_path), store)
    for name in ("images", "labels", "vocabulary"):
        (tmp_path / name).unlink()
    revived, loaded = loaded_from(manifest, store)
    gone = f"dataset ({tmp_path}/images), options ({tmp_path}/labels)"
    assert loaded.notices == [f"These name a file that is not on this machine: {gone}."]
    assert not loaded.failed and revived["dataset"].root == f"{tmp_path}/images"


def test_a_file_over_the_limit_is_doubtful_and_then_named(store, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "CARRIED_BYTES", 99)
    manifest = checkpoint(cell(MAPPING, path=(path := tmp_path / "a.bin")), store)
    assert manifest.doubtful.keys() == {"a", "b"} and str(path) in manifest.doubtful["a"]
    assert revive(manifest, store)[0]["a"][1, 0] == 7
    path.unlink()
    revived, failed = revive(manifest, store)
    assert failed == dict.fromkeys("ab", f"its file {path} is not on this machine") and revived["x"] == 1
