"""Weights that came from a file stay off the laptop's link, on a box that shares nothing with it."""

import contextlib
import hashlib

import pytest

from tests.support.host import Host
from tests.support.model_hub import ModelHub, safetensors, weights
from tests.support.waiting import until

FILE = safetensors(**weights())
#: What a loader does: the numbers of the file, here as doubles.
LOAD = """
import numpy as np
def load(path):
    data = open(path, "rb").read()
    values = np.frombuffer(data[-10_000_000:], "f4").astype("f8")
    return {"a": values[:2_000_000].copy(), "b": values[2_000_000:].copy(), "adapter": np.zeros(100)}
"""
DOWNLOAD = """
import os, urllib.request
path = os.path.expanduser("~/.cache/huggingface/hub/models--lab--net/snapshots/{commit}/model.safetensors")
if not os.path.exists(path):
    os.makedirs(os.path.dirname(path))
    os.mkdir(blobs := path.partition("snapshots")[0] + "blobs")
    urllib.request.urlretrieve("{url}/lab/net/resolve/{commit}/model.safetensors", blobs + "/1")
    os.symlink("../../blobs/1", path)
model = load(path)
"""
CHANGE = "model['adapter'] += 1; model['a'][0] = 5"
STATE = "__import__('hashlib').sha256(b''.join(array.tobytes() for array in model.values())).hexdigest()"


@pytest.fixture
def hub(laptop):
    with contextlib.closing(ModelHub()) as hub:
        laptop.env |= hub.env
        hub.commit = hub.publish("lab/net", {"model.safetensors": FILE})
        hub.load = LOAD + DOWNLOAD.format(url=hub.url, commit=hub.commit)
        yield hub


@pytest.fixture
def host(namespaces, tmp_path, hub):
    """Its own environment names the stand-in, since an address on the laptop's loopback is not passed on."""
    with contextlib.closing(Host(tmp_path / "container", **hub.env)) as host:
        yield host


@contextlib.contextmanager
def little_on_the_link(host, besides=0):
    """The model has 20 MB, and each new box gets our own code."""
    before = host.link.bytes_passed
    yield
    assert host.link.bytes_passed - before < besides + 4_000_000


def sleep(kernel, host):
    kernel.run("%gpu sleep")
    host.wipe()


def test_a_download_is_fetched_again_and_one_that_is_gone_costs_none_of_the_users_changes(laptop, host, hub):
    kernel = laptop.attached(host.target)
    assert kernel.value("__import__('os').environ['HF_ENDPOINT']") == hub.url
    with little_on_the_link(host):
        kernel.run(hub.load + CHANGE)
        state = kernel.value(STATE)
        sleep(kernel, host)
        hub.publish("lab/net", {"model.safetensors": safetensors(**weights(1))})
        assert kernel.value(STATE) == state and hub.sent == 2 * len(FILE)
        sleep(kernel, host)

    good, hub.commits = laptop.json("checkpoints")[0]["id"], {}
    woken = kernel.run(
        "'model' in globals(), model_incomplete['adapter'].sum().item(), model_incomplete['a'][0].item()"
    )
    assert woken.result == "(False, 100.0, 5.0)" and "Run the cells" not in woken.stderr
    assert all(words in woken.stderr for words in ("lab/net", "it is gone", f"`restore {good}`", "model_incomplete"))
    (laptop.folder / "found.safetensors").write_bytes(FILE)
    kernel.run(f"%gpu restore {good}")
    assert kernel.value(STATE) == state

    # The source is still gone, so now the weights come home.
    sleep(kernel, host)
    (laptop.folder / "found.safetensors").unlink()
    assert kernel.value(STATE) == state


def test_attach_and_detach_move_only_the_changes_of_a_model_that_the_laptop_has(laptop, host, hub):
    kernel = laptop.kernel()
    kernel.run(hub.load + "model['b'][-1] = 7")
    state = kernel.value(STATE)
    with little_on_the_link(host):
        kernel.run(f"%gpu attach {host.target}")
        assert kernel.value(STATE) == state
        kernel.run(CHANGE + "\nsingle = {name: array.astype('f4') for name, array in model.items()}")
        state = kernel.value(STATE)
        kernel.run("%gpu pull model")
        kernel.run("%gpu detach")
    assert kernel.value(STATE) == state and hub.sent == 2 * len(FILE)
    assert kernel.value("bool((single['a'] == model['a']).all())")


@pytest.mark.slow
def test_a_model_of_the_laptop_travels_to_a_box_that_has_no_token_for_it(laptop, host, hub):
    kernel = laptop.kernel()
    kernel.run(hub.load + "open(os.path.expanduser('~/key'), 'w').write('hf_key')")
    hub.tokens["lab/net"] = "hf_key"
    kernel.run(f"os.environ['HF_TOKEN_PATH'] = {str(laptop.user_home / 'key')!r}")
    state = kernel.value(STATE)
    kernel.run(f"%gpu attach {host.target}")
    assert kernel.value(STATE) == state and hub.sent == len(FILE)


def test_the_weights_of_a_file_in_the_project_outlast_that_file(laptop, host):
    (laptop.folder / "net.safetensors").write_bytes(FILE)
    kernel = laptop.attached(host.target)
    with little_on_the_link(host, besides=len(FILE)):
        kernel.run(f"{LOAD}model = load('net.safetensors'); {CHANGE}")
        state = kernel.value(STATE)
        sleep(kernel, host)
        assert kernel.value(STATE) == state
    sleep(kernel, host)
    (laptop.folder / "net.safetensors").write_bytes(safetensors(**weights(1)))
    assert kernel.value(STATE) == state


@pytest.mark.slow
def test_the_weights_of_a_data_entry_do_not_travel_and_a_sleeping_session_gives_a_download(laptop, host, hub):
    other = safetensors(**weights(1))
    hub.publish("lab/other", {"model.safetensors": other})
    address = f"{hub.storage_url}/stored/{hashlib.sha256(other).hexdigest()}"
    (laptop.folder / "gpuext.toml").write_text(f'[data]\n"net.safetensors" = "{address}"\n')
    kernel = laptop.attached(host.target)
    with little_on_the_link(host):
        kernel.run(f"{hub.load}{CHANGE}; other = load('net.safetensors')")
        state, total = kernel.value(f"{STATE}, other['a'].sum().item()")
        sleep(kernel, host)
        assert kernel.value("other['a'].sum().item()") == total
        sleep(kernel, host)
    said = kernel.run("%gpu detach").stderr
    assert kernel.value(STATE) == state and "Cannot fetch net.safetensors" in said


@pytest.mark.slow
@pytest.mark.index
def test_a_data_entry_of_the_hub_is_pinned_to_the_commit_that_was_used(laptop, host, hub):
    (laptop.folder / "gpuext.toml").write_text('[data]\n"net" = "hf://lab/net"\n')
    kernel = laptop.attached(host.target)
    with little_on_the_link(host):
        kernel.run(f"{LOAD}model = load('net/model.safetensors'); {CHANGE}")
        state = kernel.value(STATE)
        sleep(kernel, host)
        assert kernel.value(STATE) == state and hub.sent == 2 * len(FILE)
    with little_on_the_link(host):
        sleep(kernel, host)
        hub.publish("lab/net", {"model.safetensors": safetensors(**weights(1))})
        assert kernel.value(STATE) == state


@pytest.mark.slow
def test_the_next_box_downloads_during_its_set_up(laptop, host, hub, signals):
    (laptop.folder / "gpuext.toml").write_text(f'setup = "while [ -e {signals}/hold ]; do sleep 0.1; done"\n')
    kernel = laptop.attached(f"{host.target} --yes")
    kernel.run(hub.load)
    sleep(kernel, host)
    (signals / "hold").touch()
    cell = kernel.start("len(model['a'])")
    until(lambda: hub.sent == 2 * len(FILE))
    (signals / "hold").unlink()
    assert kernel.finish(cell).result == "2000000" and hub.sent == 2 * len(FILE)
