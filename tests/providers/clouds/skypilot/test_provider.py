"""The bridge in this process, with SkyPilot's real package in its own."""

import asyncio
import base64
import contextlib
import json
import re
import subprocess
from dataclasses import replace
from decimal import Decimal

import psutil
import pytest

from jupyter_gpuext.link.transport import run
from jupyter_gpuext.model.api import ClientContext, nobody
from jupyter_gpuext.model.errors import BadKey, BoxGone, NoCapacity, NoCredit, ProviderError
from jupyter_gpuext.model.targets import parse_target
from jupyter_gpuext.providers import first_stage
from jupyter_gpuext.providers.base import Access, Box
from jupyter_gpuext.providers.catalog.cache import Catalog
from jupyter_gpuext.providers.clouds.skypilot import clouds
from jupyter_gpuext.providers.clouds.skypilot.provider import SET_UP_FILE, SIGNED_IN, SkyPilotProvider
from jupyter_gpuext.providers.keys import KeyStore
from jupyter_gpuext.settings import Settings
from jupyter_gpuext.system import is_alive
from tests.providers.test_contract import Guard
from tests.support.waiting import until

from .ssh_stand_in import MOVE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
TARGET = parse_target("H100")


class Adapter:
    def __init__(self, user):
        keys = KeyStore(user.root / "keys.json", "0a0a0a0a")
        self.access = Access(ClientContext("", "", user.env), Settings(), nobody, user.env, keys, Catalog(user.root))
        self.provider = clouds.Fluidstack(user.root / "fluidstack")

    def do(self, method, *arguments):
        return asyncio.run(getattr(self.provider, method)(*arguments, self.access))

    def box(self, *, shared=False):
        asyncio.run(self.access.keys.put("fluidstack", SIGNED_IN, shared=shared))
        (offer,) = self.do("offers", TARGET)
        return Box("fluidstack-0b0b0b0b", TARGET, offer, "gpuext-0a0a0a0a-fluidstack-0b0b0b0b", "~/box")

    def sh(self, box, command, stdin=""):
        async def work():
            with contextlib.closing(await self.provider.connect(box, self.access)) as transport:
                return await run(transport, command, stdin.encode())

        return asyncio.run(work())


@pytest.fixture
def adapter(user, monkeypatch):
    monkeypatch.setattr("keyring.set_password", lambda *_: None)
    monkeypatch.setattr("keyring.get_password", lambda *_: None)
    return Adapter(user)


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def drivers():
    """A box that runs is a child too."""
    return [
        child
        for child in psutil.Process().children()
        if is_alive(child.pid) and child.name() not in ("unshare", "nsenter")
    ]


def test_a_box_is_rented_entered_and_released_and_holds_no_credentials(adapter, cloud, user):
    box = adapter.box()
    assert (box.offer.gpu.name, box.offer.region, box.offer.price_per_hour) == ("H100", "NORWAY", Decimal("2.5139"))
    assert adapter.do("create", box) == box.offer.price_per_hour
    (instance,) = cloud.live()
    assert adapter.sh(box, "nvidia-smi -L").output.startswith("GPU 0: NVIDIA H100")
    assert [(one.label, one.state) for one in adapter.do("boxes")] == [(box.label, "running")]
    assert adapter.do("guard", box) is None
    assert not [path for path in instance.home.rglob("*") if path.is_file() and cloud.key.encode() in path.read_bytes()]
    commands = cloud.commands.read_text()
    assert "skypilot-runtime" in commands and "attempt_skylet" not in commands and "start --head" not in commands

    adapter.do("destroy", box)
    assert not cloud.live() and adapter.do("look", box) == "ending"
    adapter.do("destroy", box)
    assert files_under(user.user_home) == [".fluidstack/api_key"]


def test_the_box_ends_itself_with_skypilots_autostop_and_gets_no_other_clouds_key(adapter, cloud, user):
    (user.user_home / ".aws").mkdir()
    (user.user_home / ".aws" / "credentials").write_text("[default]")
    adapter.do("create", box := adapter.box(shared=True))
    (instance,) = cloud.live()
    assert ".fluidstack/api_key" in files_under(instance.home) and not (instance.home / ".aws").exists()
    assert instance.box.processes("sleep 10") or instance.box.processes("sh -s"), "the first stage waits"
    script = adapter.do("guard", box).script(box.label)
    assert adapter.sh(box, "sh -s check", script).status == 0 and cloud.live()
    cloud.fail("list", "error")
    assert adapter.sh(box, "sh -s check", script).status != 0

    adapter.sh(box, "cat >release.sh; setsid sh release.sh destroy >/dev/null 2>&1 &", script)
    until(lambda: not cloud.live())
    with pytest.raises(BoxGone):
        adapter.do("connect", box)


def test_a_box_that_is_left_during_skypilots_set_up_finishes_that_and_ends_itself(adapter, cloud):
    box, hang = adapter.box(shared=True), cloud.commands.with_suffix(".hang")
    hang.touch()

    async def leave():
        creating = asyncio.ensure_future(adapter.provider.create(box, adapter.access))
        await asyncio.to_thread(until, lambda: cloud.commands.exists() and "cp -rf" in cloud.commands.read_text(), 300)
        creating.cancel()
        await asyncio.wait([creating])
        await asyncio.to_thread(until, lambda: not drivers())

    asyncio.run(leave())
    (instance,) = cloud.live()
    assert not (instance.home / ".fluidstack").exists() and not (instance.home / SET_UP_FILE).exists()
    copy = re.search(rf"echo (\S+) \| base64 -d \| \(umask 077; cat >~/{SET_UP_FILE}", cloud.commands.read_text())
    set_up = base64.b64decode(copy[1]).decode()
    assert "skypilot-runtime" in set_up
    instance.box.sandbox.write(SET_UP_FILE, "\n".join(re.findall(MOVE, set_up)))  # all of it that may run here

    def has_ended():
        for nap in instance.box.processes("sleep 10"):
            with contextlib.suppress(psutil.Error):
                nap.kill()
        return not cloud.live()

    until(has_ended, 300)


def test_a_box_that_our_guard_has_claimed_is_not_ended_by_the_first_timer(adapter, cloud):
    adapter.do("create", box := adapter.box(shared=True))
    guard = Guard(cloud.live()[0])
    adapter.sh(box, first_stage.claim(box.label))
    guard.tick()
    until(lambda: guard.has_ended)
    assert adapter.sh(box, "true").status == 0


def test_a_refusal_comes_with_the_clouds_own_reason_and_rents_nothing(adapter, cloud):
    box = adapter.box()
    cloud.fail("create", "no_credit")
    with pytest.raises(NoCredit, match=r"0 of H100 allowed.*Ask for more"):
        adapter.do("create", box)
    assert not adapter.provider.may_exist(box)
    cloud.stocks[0].gone = True
    with pytest.raises(NoCapacity, match="out of stock in region NORWAY"):
        adapter.do("create", box)
    assert not cloud.instances


def test_a_create_whose_answer_is_lost_leaves_no_machine(adapter, cloud):
    box = adapter.box()
    cloud.fail("create", "lost_answer")
    with pytest.raises(ProviderError):
        adapter.do("create", box)
    adapter.do("destroy", box)
    assert cloud.instances and not cloud.live()


def test_a_launch_that_is_interrupted_is_released_and_a_failed_release_says_so(adapter, cloud):
    box = adapter.box()
    cloud.stocks[0].boot = "never"

    async def interrupt():
        creating = asyncio.ensure_future(adapter.provider.create(box, adapter.access))
        await asyncio.to_thread(until, cloud.live)
        creating.cancel()
        await asyncio.wait([creating])
        await asyncio.to_thread(until, lambda: not drivers())

    asyncio.run(interrupt())
    cloud.fail("destroy", "error", times=None)
    with pytest.raises(ProviderError, match="Internal server error"):
        adapter.do("destroy", box)
    cloud.heal()
    adapter.do("destroy", box)
    assert not cloud.live()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (clouds.Gcp, "gcloud"),
        (clouds.Azure, "az login|skypilot\\[azure\\]"),
        (clouds.Oci, "pip install oci"),
        (clouds.Nebius, "nebius iam get-access-token"),
        (clouds.Cudo, "pip install cudo-compute"),
        (clouds.DigitalOcean, "No module named"),
        (clouds.Fluidstack, "~/.fluidstack/api_key"),
    ],
)
def test_missing_tools_or_credentials_get_skypilots_reason(adapter, cloud, user, kind, reason):
    """Without GPUEXT_OFFLINE, which would refuse sooner. Any request would end at the simulator, as its proxy."""
    (user.user_home / ".fluidstack" / "api_key").unlink()
    environ = {name: value for name, value in user.env.items() if name != "GPUEXT_OFFLINE"}
    access = replace(adapter.access, environ={**environ, "HTTPS_PROXY": cloud.url})
    with pytest.raises(BadKey, match=f"SkyPilot cannot use {kind.title}: .*({reason}).*gpuext login {kind.name}"):
        asyncio.run(kind(user.root / kind.name).check_key(access))
    assert not cloud.requests


def test_what_we_say_of_each_cloud_is_what_skypilot_says(engine, tools, tmp_path):
    kinds = {kind.sky_name or kind.name: kind.capabilities for kind in SkyPilotProvider.__subclasses__()}
    code = """
import json, sys, sky
from sky.utils import registry
def lacks(name):
    cloud = registry.CLOUD_REGISTRY.from_str(name)
    features = cloud._unsupported_features_for_resources(sky.Resources())
    return [feature.name for feature in features] + ["IDENTITY"] * (not cloud.supports_service_account_on_remote())
print(json.dumps({name: lacks(name) for name in sys.argv[1:]}))
"""
    environ = {"HOME": str(tmp_path), "PATH": str(tools), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    lacking = json.loads(subprocess.run([engine, "-c", code, *kinds], env=environ, capture_output=True).stdout)
    for name, can in kinds.items():
        assert "AUTODOWN" not in lacking[name]
        assert can.spot == ("SPOT_INSTANCE" not in lacking[name]), name
        assert not can.can_stop or not {"STOP", "AUTOSTOP"} & set(lacking[name]), name
        assert (can.self_release == "instance key") == ("IDENTITY" not in lacking[name]), name
