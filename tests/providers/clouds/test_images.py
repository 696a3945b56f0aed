"""`--image`, and the variables that a container's image sets."""

import pytest

from jupyter_gpuext.hub.box.health import Unhealthy
from jupyter_gpuext.hub.offers.listing import list_offers
from jupyter_gpuext.model.api import OffersRequest
from jupyter_gpuext.model.box_files import IMAGE_ENVIRON
from jupyter_gpuext.model.errors import NotFound, UsageError
from jupyter_gpuext.providers.images import cuda_of
from tests.support.clouds import Stock
from tests.support.harness import only


def rented_image(harness, image, target="H100"):
    harness.configure(image=image)
    harness.check_health(harness.rent_best(target))
    asked = harness.sim.instances[-1].asked
    (name,) = (asked[field] for field in ("image", "templateId", "template", "os", "ImageId") if field in asked)
    if harness.name == "aws":
        return harness.sim.account.region(harness.sim.instances[-1].stock.region).amis[name].name
    return name["id"] if harness.name == "lambda" else name


def listing(harness, gpu, **options):
    request = OffersRequest(gpu=gpu, options=options)
    return harness.wait(list_offers(harness.market, harness.access, request, harness.root / "config.toml"))


@pytest.mark.parametrize(
    ("harness", "expected"),
    [
        ("vast", {"PyTorch": "vastai/pytorch:@vastai-automatic-tag", "me/Own:1": None, "me/own:V1": "me/own:V1"}),
        ("runpod", {"cuda": "runpod/base:1.0.2-cuda1281-ubuntu2404", "ubuntu": None, "a/b; reboot": None}),
        ("lambda", {"jax": "lambda-stack-24-04-x86_64-us-east-1", "gpu-base-22-04": "gpu-base-22-04-x86_64-us-east-1"}),
        ("paperspace", {"pytorch": "tilqt47t", "mliab-u22-241108-1x-h100": "tilqt47t", "jax": None, "t0": None}),
        ("thunder", {"pytorch": "base", "ollama": "ollama", "tensorflow": None, "olama": None}),
        ("shadeform", {"ubuntu22.04_cuda12.4_shade_os": "ubuntu22.04_cuda12.4_shade_os", "pytorch": None, "x": None}),
        (
            "aws",
            {
                "pytorch": "Deep Learning OSS Nvidia Driver AMI GPU PyTorch 2.8 (Ubuntu 24.04) 20251101",
                "jax": None,
                "ami-0123456789abcdef0": None,
            },
        ),
    ],
    indirect=["harness"],
)
def test_a_provider_rents_the_image_or_says_that_it_cannot(harness, expected):
    harness.sim.stock(Stock("H100", "2.50"))
    for image, name in expected.items():
        if name:
            assert rented_image(harness, image) == name
        else:
            with pytest.raises(UsageError, match=f"cannot be had(?s:.*)leaves out {harness.name}. It "):
                rented_image(harness, image)
    assert len(harness.sim.instances) == len([*filter(None, expected.values())])


@only("runpod")
def test_an_image_that_is_not_runpods_gets_our_key_and_an_ssh_server(harness):
    harness.sim.stock(Stock("H100", "2.50"))
    harness.configure(image="nvidia/cuda:12.4.1-devel-ubuntu22.04")
    box = harness.rent_best()
    assert "openssh-server" in harness.sh(box, "apt-mark showmanual").output
    (instance,) = harness.sim.instances
    assert (instance.boots, instance.asked["gpu"]["minCudaVersion"]) == (1, "12.4")


@only("aws")
def test_an_ami_pins_its_region_and_processor(harness):
    for gpu, price, region in (("T4", "0.30", "us-east-1"), ("T4G", "0.40", "us-west-2"), ("T4", "0.50", "us-west-2")):
        harness.sim.stock(Stock(gpu, price, region=region))
    ami = next(one for one in harness.sim.account.region("us-west-2").amis.values() if one.architecture == "x86_64")
    assert rented_image(harness, ami.id, "T4,T4G") == ami.name
    assert harness.sim.instances[0].stock.price == "0.50"


@pytest.mark.parametrize(
    ("harness", "gpu", "able", "name", "unable"),
    [
        ("aws", "T4G", "pytorch", "ARM64 AMI", "tensorflow"),
        ("lambda", "GH200", "pytorch", "arm64", "gpu-base-22-04"),
        ("vast", "GH200", "jax", "nvcr.io", ""),
        ("vast", "GH200", "me/own:arm64", "arm64", "tensorflow"),
    ],
    indirect=["harness"],
)
def test_an_arm_machine_gets_an_image_for_it_or_is_left_out(harness, gpu, able, name, unable):
    harness.sim.stock(Stock(gpu, "1.50"))
    assert name in rented_image(harness, able, gpu)
    harness.configure(image=unable)
    assert harness.survey(gpu).rentable == []


@only("vast")
def test_an_image_decides_the_vendor_and_the_driver(harness):
    harness.sim.stock(Stock("H100", "1.00", cuda="12.4"))
    harness.sim.stock(Stock("H100", "2.00", really={"cuda": "12.4"}))
    harness.sim.stock(Stock("MI300X", "3.00"))
    for image, gpu, prices in (("ROCm", "24GB", [3]), ("tensorflow", "any", [1, 2]), ("jax", "H100", [2])):
        assert [one.price_per_hour for one in listing(harness, gpu, image=image, provider="vast").offers] == prices
    with pytest.raises(NotFound, match="No offer for H100 can run --image rocm, which is for AMD GPUs"):
        listing(harness, "H100", image="rocm", provider="vast")
    with pytest.raises(Unhealthy, match=r"stops at CUDA 12\.4, and the image needs 12\.8"):
        rented_image(harness, "jax")


@only("vast")
def test_offers_say_who_is_left_out_and_catch_a_mistyped_preset(harness, clouds):
    for name in ("vast", "thunder", "lambda"):
        clouds[name].stock(Stock("H100", "2.50"))
    listed = listing(harness, "H100", image="jax")
    assert {offer.provider for offer in listed.offers} == {"vast", "lambda"}
    assert any("leaves out" in warning and "thunder" in warning for warning in listed.warnings)
    with pytest.raises(UsageError, match=r"Did you mean pytorch\?"):
        listing(harness, "H100", image="pytroch")


def test_the_cuda_version_is_read_from_an_images_name():
    names = ("a/b:cu1281-torch280", "a/b:cuda1300", "a/b:2.4.0-cuda12.4-cudnn9", "nvidia/cuda:11.8.0", "a:cu121", "a:1")
    assert [*map(cuda_of, names)] == [12.8, 13.0, 12.4, 11.8, 12.1, 0]


@only("vast", "runpod")
def test_the_images_variables_are_left_in_a_private_file_without_secrets(harness):
    kept = {"CUDA_HOME": "/usr/local/cuda", "EMPTY": "", "ODD": "a 'b' \"$(c)\" %s \\n é\nNOT_ONE=d\n"}
    secret = dict.fromkeys(("HF_TOKEN", "my_secret", "DB_PASSWORD", "SOME_KEY_ID"), "hush\nLINE=hush")
    harness.sim.image_environ = kept | secret | {"PATH": "/opt/conda/bin:/usr/bin:/bin"}
    box = harness.rent()
    (instance,) = harness.sim.instances
    text = (path := instance.home / IMAGE_ENVIRON).read_text()
    saved = dict(entry.split("=", 1) for entry in text.removesuffix("\0").split("\0"))
    assert kept.items() <= saved.items() and "/opt/conda/bin" in saved["PATH"] and "NOT_ONE" not in saved
    assert "hush" not in text and instance.key not in text
    assert path.stat().st_mode & 0o777 == 0o600
    assert harness.sh(box, 'echo "[$CUDA_HOME]"').output == "[]\n"
    assert harness.name != "vast" or len(instance.boot_script) < 3000
