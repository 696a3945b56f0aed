"""Chunks that are made again from their source, within one process. Each machine is a home folder and a store."""

import contextlib
import hashlib
import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest

from jupyter_gpuext.checkpoint.sources import caches, datasets, download_notes, downloads
from jupyter_gpuext.checkpoint.sources.conversions import convert
from jupyter_gpuext.checkpoint.sources.finder import SourceFinder
from jupyter_gpuext.checkpoint.sources.remake import Remaker, explain
from jupyter_gpuext.checkpoint.sources.weight_files import spans_in
from jupyter_gpuext.checkpoint.storage.errors import Abandoned
from jupyter_gpuext.checkpoint.storage.manifest import CHUNK_BYTES, Loop, Manifest, Source
from jupyter_gpuext.checkpoint.storage.store import Store
from jupyter_gpuext.model.errors import Damaged
from tests.support.model_hub import ModelHub, safetensors, weights

from .round_trip import checkpoint, loaded_from

FILE = safetensors(**weights())


class Machine:
    """The newest one is the one that this process runs on."""

    def __init__(self, root, monkeypatch):
        self.folder, self.store = root / "project", Store(root / "store")
        self.folder.mkdir()
        self.finder = SourceFinder(self.store, self.folder)
        monkeypatch.setenv("XDG_CACHE_HOME", str(root / "cache"))

    def cache(self, commit, data=FILE, repository="lab/net"):
        path = caches.download_place(Source("hub", "model.safetensors", repository=repository, revision=commit))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def save(self, **variables):
        manifest = checkpoint(variables, self.store)
        self.finder.stamp(manifest)
        return Manifest.decode(manifest.encode())

    def wake(self, manifest, earlier):
        """With only the chunks that travel. Returns the variables, those that failed, and what is said of sources."""
        for digest in manifest.to_copy:
            self.store.put(earlier.store.get(digest))
        failures = Remaker(self.store, self.folder, lambda text: None).make(manifest.all_sources)
        self.finder.adopt(manifest)
        namespace, loaded = loaded_from(manifest, self.store)
        return namespace, list(loaded.failed), " ".join(explain(*failure) for failure in failures)


@pytest.fixture
def hub(monkeypatch):
    with contextlib.closing(ModelHub()) as hub:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TORCH_HOME"))]:
            monkeypatch.delenv(name)
        for name, value in {**hub.env, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(downloads, "RETRY_DELAYS_S", (0,))
        hub.commit = hub.publish("lab/net", {"model.safetensors": FILE})
        yield hub


@pytest.fixture
def machine(hub, tmp_path_factory, monkeypatch):
    return lambda: Machine(tmp_path_factory.mktemp("machine"), monkeypatch)


def travels(manifest):
    return sum(manifest.to_copy.values())


def same(one, other):
    return {name: array.tobytes() for name, array in one.items()} == {name: a.tobytes() for name, a in other.items()}


@pytest.mark.parametrize("casts", [[], ["f2"], ["f8"], ["f2", "f4"]], ids=str)
def test_only_changed_chunks_travel_and_the_rest_comes_from_the_commit_that_was_used(hub, machine, casts):
    first = machine()
    model = weights() | {"c": weights(2)["a"]}
    first.cache(hub.publish("lab/net", {"model.safetensors": (data := safetensors(**model))}), data)
    for cast in casts:
        model = {name: array.astype(cast) for name, array in model.items()}
    model["a"][0] = 5
    manifest = first.save(model=model)
    assert CHUNK_BYTES < travels(manifest) < CHUNK_BYTES + 2000
    assert first.save(model=model).same_content(manifest)
    hub.publish("lab/net", {"model.safetensors": safetensors(**weights(3))})

    second = machine()
    got, failed, said = second.wake(manifest, first)
    assert same(got["model"], model) and (failed, said) == ([], "")
    assert second.save(model=got["model"]).to_copy == manifest.to_copy


def test_a_model_that_is_cast_or_grown_after_a_wake_is_still_known(hub, machine):
    first = machine()
    first.cache(hub.commit)
    manifest = first.save(model=weights())
    second = machine()
    model = second.wake(manifest, first)[0]["model"]
    model = {"a": np.append(model["a"].astype("f8"), [1.0, 2.0]), "b": model["b"]}
    manifest = second.save(model=model)
    assert travels(manifest) < CHUNK_BYTES and same(machine().wake(manifest, second)[0]["model"], model)


@pytest.mark.parametrize(
    ("formats", "expected"),
    [(["F32"], ["ccbc12ac7d6fccf3", "1b87c594830bce19"]), (["F32", "BF16"], ["49f227473df726f2", "1bbc55cc32249ad1"])],
)
def test_quantization_gives_the_bytes_of_bitsandbytes(formats, expected):
    """The digests are of what its `quantize_4bit` returned on a CPU, in version 0.51."""
    data = ((np.arange(1 << 16) * 2654435761 % 65521 - 32760) / np.float32(9973)).astype("f4").tobytes()
    assert [hashlib.sha256(convert(data, [*formats, end])).hexdigest()[:16] for end in ("NF4", "SCALES")] == expected


def test_a_quantized_model_does_not_travel(hub, machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", np)
    first = machine()
    weight = np.random.default_rng(0).standard_normal(1 << 24, "f4")
    first.cache(hub.publish("lab/net", {"model.safetensors": (data := safetensors(weight=weight))}), data)
    model = {end: np.frombuffer(convert(weight.tobytes(), ["F32", "BF16", end]), "u1") for end in ("NF4", "SCALES")}
    manifest = first.save(model=model)
    assert travels(manifest) < 2000 and same(machine().wake(manifest, first)[0]["model"], model)


def test_small_variables_and_zeros_never_depend_on_a_source(hub, machine):
    first = machine()
    model = weights() | {"zeros": np.append(np.ones(9, "f4"), np.zeros(1_000_000, "f4"))}
    first.cache(hub.publish("lab/net", {"model.safetensors": (data := safetensors(**model))}), data)
    manifest = first.save(model=model, part=model["b"].copy(), blank=np.zeros(1_100_000))
    hub.commits.clear()
    got, failed, _ = machine().wake(manifest, first)
    assert failed == ["model"] and (got["part"] == model["b"]).all() and not got["blank"].any()


@pytest.mark.parametrize("trouble", ["edited", "gone", "token", "down", "offline"])
def test_what_the_next_box_could_not_fetch_travels(hub, machine, monkeypatch, trouble):
    first = machine()
    model = weights()
    model["b"][400_000] += trouble == "edited"  # as `save_pretrained` into the cache would
    first.cache(hub.commit, safetensors(**model))
    hub.commits = {} if trouble == "gone" else hub.commits
    hub.tokens = {"lab/net": "key"} if trouble == "token" else {}
    hub.is_down = trouble == "down"
    monkeypatch.setenv("HF_HUB_OFFLINE", str(int(trouble == "offline")))
    manifest = first.save(model=model)
    why = {"edited": "not the one", "gone": "404", "token": "needs a token", "down": "503", "offline": "OFFLINE"}
    assert manifest.to_copy == manifest.chunks
    assert why[trouble] in manifest.not_fetchable[f"model.safetensors of lab/net at {hub.commit[:8]}"]


def test_the_server_is_asked_again_before_the_box_goes(hub, machine):
    first = machine()
    first.cache(hub.commit)

    def travels_at_a_sleep():
        first.finder.doubt()
        return travels(first.save(model=weights())) > 10_000_000

    hub.is_down = True
    assert travels_at_a_sleep()
    hub.is_down = False
    assert not travels_at_a_sleep()
    hub.is_down = True
    assert not travels_at_a_sleep()
    hub.is_down, hub.commits = False, {}
    assert travels_at_a_sleep()


def test_a_source_that_is_gone_is_named_and_the_users_changes_are_kept(hub, machine):
    first = machine()
    first.cache(hub.commit)
    model = weights() | {"adapter": np.arange(5000.0)}
    model["a"][0] = 5
    manifest = first.save(model=model, other=1)
    hub.commits.clear()

    second = machine()
    got, failed, said = second.wake(manifest, first)
    assert failed == ["model"] and "model" not in got and got["other"] == 1
    assert "model.safetensors of lab/net" in said and "it is gone" in said and "anywhere in the project" in said
    kept = got["model_incomplete"]
    assert kept["a"][0] == 5 and (kept["adapter"] == model["adapter"]).all() and np.isnan(kept["b"]).all()

    (second.folder / "other.safetensors").write_bytes(safetensors(**weights(1)))
    assert second.wake(manifest, first)[1] == ["model"]
    (second.folder / "copy.safetensors").write_bytes(FILE)
    assert same(second.wake(manifest, first)[0]["model"], model)


def test_the_token_goes_to_the_hub_alone(hub, machine, monkeypatch):
    first = machine()
    first.cache(hub.commit)
    hub.tokens["lab/net"] = "hf_key"
    (caches.hugging_face_home() / "token").write_text("hf_key\n")
    manifest = first.save(model=weights())
    assert travels(manifest) < 2000 and b"hf_key" not in manifest.encode()
    second = machine()
    assert "needs a token" in (said := second.wake(manifest, first)[2]) and "--secret HF_TOKEN" in said
    monkeypatch.setenv("HF_TOKEN", "hf_key")
    assert same(second.wake(manifest, first)[0]["model"], weights()) and not hub.tokens_at_storage


def test_a_download_goes_on_where_it_broke_and_a_wrong_file_in_the_cache_is_left_alone(hub, machine):
    first = machine()
    first.cache(hub.commit)
    manifest = first.save(model=weights())
    second = machine()
    wrong = second.cache(hub.commit, safetensors(**weights(1)))
    hub.breaks_after = 3_000_000
    assert same(second.wake(manifest, first)[0]["model"], weights()) and hub.sent == len(FILE)
    assert list(wrong.parent.iterdir()) == [wrong] and wrong.read_bytes() == safetensors(**weights(1))
    hub.takes_ranges = False
    assert "breaks off" in machine().wake(manifest, first)[2]


def test_an_early_download_is_not_made_twice(hub, machine):
    first = machine()
    first.cache(hub.commit)
    manifest = first.save(model=weights())
    second = machine()
    Remaker(second.store, second.folder, lambda text: None).download(manifest.sources)
    hub.is_down = True
    assert same(second.wake(manifest, first)[0]["model"], weights()) and hub.sent == len(FILE)


def test_a_checkpoint_inside_another_has_its_own_sources(hub, machine):
    first = machine()
    first.cache(hub.commit)
    start = first.save(model=weights())
    manifest = replace(first.save(part=weights()["b"]), loop=Loop("", "", "step 1", start=start))
    assert 2_000_000 < travels(manifest) < 2_002_000
    second = machine()
    second.wake(manifest, first)
    assert same(loaded_from(start, second.store)[0]["model"], weights())


def test_saves_that_are_abandoned_again_and_again_get_there(hub, machine):
    first = machine()
    first.cache(hub.commit)
    manifest = checkpoint({"model": weights()}, first.store)
    for patience in range(100):
        polls = iter(range(patience))
        with contextlib.suppress(Abandoned):
            first.finder.stamp(manifest, lambda polls=polls: next(polls, None) is None)
            break
    assert patience > 1 and travels(manifest) < 2000
    assert same(machine().wake(manifest, first)[0]["model"], weights())


def test_a_file_of_the_project_is_a_source_only_while_it_is_unchanged(machine):
    first = machine()
    (path := first.folder / "net.safetensors").write_bytes(FILE)
    manifest = first.save(model=weights())
    assert [(one.kind, one.path) for one in manifest.sources] == [("project", "net.safetensors")]
    assert manifest.to_copy == manifest.chunks
    path.write_bytes(safetensors(**weights(1)))
    assert first.save(model=weights()).sources == []


@pytest.mark.parametrize(
    "change",
    [
        {"path": "../x"},
        {"path": "/etc/x"},
        {"path": "C:x"},
        {"repository": "../x"},
        {"revision": ".."},
        {"kind": "url"},
        {"entry": "../x"},
    ],
    ids=str,
)
def test_a_checkpoint_cannot_name_a_place_outside_the_cache(change):
    source = Source("hub", "a/model.bin", repository="lab/net", revision="0" * 40)
    assert Manifest.decode(Manifest("", [], {}, sources=[source]).encode())
    with pytest.raises(Damaged):
        Manifest.decode(Manifest("", [], {}, sources=[replace(source, **change)]).encode())


def test_a_file_that_is_cut_short_or_is_no_weights_has_no_such_tensors(tmp_path):
    lying = json.dumps({"a": {"dtype": "F32", "data_offsets": [-9999, 5]}}).encode()
    contents = [FILE, FILE[:9_000_000], FILE[:20], b"", b"PK", b"text", len(lying).to_bytes(8, "little") + lying]
    contents.append(f"cos\nmkdir\n(V{tmp_path}/made\ntR.".encode())
    counts = []
    for content in contents:
        (tmp_path / "x.bin").write_bytes(content)
        counts.append(len(spans_in(str(tmp_path / "x.bin"))))
    assert counts == [2, 1, 0, 0, 0, 0, 0, 0] and not (tmp_path / "made").exists()


def test_an_address_that_would_not_outlast_the_box_or_holds_a_key_is_no_source():
    urls = ["http://localhost:1/w.pt", "http://127.0.0.1/w.pt", "file:///w.pt", "https://a.example/w.pt?signature=1"]
    assert not any(map(download_notes.is_lasting, [*urls, "https://me:key@a.example/w.pt"]))
    assert download_notes.is_lasting("https://a.example/w.pt")


def test_only_a_trial_build_of_a_dataset_is_given_up(monkeypatch):
    monkeypatch.setattr(datasets, "_BUILD", "import threading; threading.Event().wait()")
    monkeypatch.setattr(datasets, "TRIAL_S", 0)
    source = Source("dataset", "default/train.arrow", repository="lab/rows", revision="a" * 40)
    polls = iter(range(5))
    with contextlib.closing(datasets.Build(source)) as build:
        with pytest.raises(StopIteration):
            build.file_of(replace(source, sha256="b" * 64), lambda: next(polls))
        with pytest.raises(downloads.Unavailable, match="building it a second time takes over 0 s"):
            build.file_of(source, lambda: None)
