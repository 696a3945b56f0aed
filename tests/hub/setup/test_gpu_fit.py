"""A rented box gets the build of PyTorch that its GPU can run, and is given up if that does not compute."""

import contextlib
import json
import shutil
import sys

import pytest

from jupyter_gpuext.environment.box.gpu import try_out
from jupyter_gpuext.model.cuda_builds import fitting
from tests.support.clouds import Stock
from tests.support.index import Index
from tests.support.laptop import BIN
from tests.support.pythons import small_laptop, uv, write_wheel

A100 = "A100-40GB"
#: As much of PyTorch as the trial uses. It computes unless the box's driver is the one that is broken.
TORCH = """
import subprocess, types
version = types.SimpleNamespace(cuda="13.0", hip=None)
cuda = types.SimpleNamespace(device_count=lambda: 1)
class ones:
    def __init__(self, *size, device):
        if "580.0.1" in subprocess.getoutput("nvidia-smi"):
            raise RuntimeError("CUDA error: unknown error")
    __matmul__ = sum = lambda self, *other: self
    item = lambda self: 64**3
"""
#: It notes which build is asked for, and takes the package from the tests' index.
UV = f"""#!/bin/sh
for word; do
    shift
    if [ "$word" = --torch-backend ]; then skip=yes
    elif [ "$skip" ]; then echo "$word" >>~/backends; skip=
    else set -- "$@" "$word"; fi
done
exec {BIN}/uv "$@"
"""


@pytest.mark.parametrize(
    ("version", "capability", "cuda", "backends"),
    [
        ("2.13.0", 7.0, 13.0, ["cu126"]),
        ("2.13.0", 8.0, 12.8, ["cu126"]),
        ("2.13.0", 9.0, 13.0, ["cu130", "cu126", "cu132"]),
        ("2.13.0", 12.0, 12.8, []),
        ("2.11.0", 12.0, 12.8, ["cu128"]),
        ("2.11.0", 7.0, 12.8, ["cu126"]),
        ("2.10.0", 7.0, 13.0, ["cu128", "cu126"]),
        ("2.8.0", 6.1, 12.9, ["cu126"]),
        ("2.7.1", 10.0, 13.0, ["cu128"]),
        ("2.6.0", 12.0, 13.0, []),
        ("2.5.1", 8.9, 12.2, ["cu121", "cu118", "cu124"]),
        ("2.99.0", 8.0, None, ["cu130", "cu132", "cu126"]),
    ],
)
def test_the_builds_for_a_gpu_and_a_driver(version, capability, cuda, backends):
    assert [build.backend for build in fitting(version, capability, cuda)] == backends


def test_pypis_build_for_arm_is_for_cpus_until_2_11():
    assert [fitting(one, 9.0, 13.0, is_arm=True)[0].is_on_pypi for one in ("2.10.0", "2.11.0")] == [False, True]
    assert fitting("2.13.0", 7.5, 13.0, is_arm=True) == [] and fitting("1.13.1", 8.0, 12.0) is None


@pytest.fixture
def vast(clouds, renter, tmp_path, agents_wheels):
    """Its boxes build their environment from an index on loopback, and the laptop has PyTorch 2.13."""
    renter.home.config_file.unlink()
    shutil.copytree(agents_wheels, tmp_path / "index")
    write_wheel(tmp_path / "index", "torch", "2.13.0", TORCH)
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env", "--no-index", "--find-links", tmp_path / "index", "torch")
    (renter.folder / "notebook.ipynb").write_text(
        json.dumps({"cells": [{"cell_type": "code", "source": "import torch"}]})
    )
    (tools := tmp_path / "tools").mkdir()
    (tools / "uv").write_text(UV)
    (tools / "uv").chmod(0o755)
    with contextlib.closing(Index(tmp_path / "index")) as index:
        clouds["vast"].lent.append(tools)
        clouds["vast"].box_environ |= {"UV_DEFAULT_INDEX": index.url, "PATH": f"{tools}:{BIN}:/usr/bin:/bin"}
        yield clouds["vast"]


def test_an_offer_that_no_build_fits_is_left_out_and_a_gpu_that_fails_gives_way(vast, renter, tmp_path):
    vast.image_environ = {
        "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64:/usr/local/cuda/lib64:/image/lib",
        **dict.fromkeys(["HF_HUB_ENABLE_HF_TRANSFER", "UV_NO_CACHE", "PYTHONPATH", "IMAGE_TYPE"], "1"),
    }

    def with_libraries(instance):
        for library in ("nvidia/lib64/libcuda.so.1", "cuda/lib64/libcublas.so.12"):
            (instance.box.sandbox.programs / "local" / library).parent.mkdir(parents=True)
            (instance.box.sandbox.programs / "local" / library).touch()

    vast.equip = with_libraries
    vast.stock(Stock("RTX5090", "0.10", cuda="12.8"))
    kernel = small_laptop(renter.kernel(), tmp_path / "env")
    assert "PyTorch 2.13.0" in kernel.fail("%gpu attach RTX5090").error
    vast.stock(Stock(A100, "0.20", cuda="13.0", really={"driver": "580.0.1"}))
    vast.stock(Stock("V100", "0.30", cuda="13.0"))
    attached = kernel.run("%gpu attach any")
    assert "operation on its GPU with torch failed (RuntimeError: CUDA error: unknown error)" in attached.stderr
    assert [(one.stock.gpu, one.state) for one in vast.instances] == [(A100, "gone"), ("V100", "running")]
    assert set((vast.live()[0].home / "backends").read_text().split()) == {"cu126"}

    environ = kernel.value("dict(__import__('os').environ)")
    assert environ["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64:/image/lib" and environ["IMAGE_TYPE"] == "1"
    assert not {"HF_HUB_ENABLE_HF_TRANSFER", "UV_NO_CACHE", "PYTHONPATH"} & environ.keys()


def test_a_framework_that_cannot_be_imported_is_not_the_boxs_fault(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('it needs another NumPy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert try_out() == ("warning", "torch cannot be imported on the box (ImportError: it needs another NumPy).")


def test_the_images_python_is_the_one_that_has_its_packages(clouds, renter):
    def with_environment(instance):
        uv("venv", "--python", sys.executable, place := instance.box.path("/venv/main"))
        (packages,) = place.glob("lib/*/site-packages")
        (packages / "torch.py").write_text(f"__version__ = '2.13.0'\n{TORCH}")
        (packages / "rest.pth").write_text(next(path for path in sys.path if path.endswith("site-packages")))

    clouds["vast"].equip = with_environment
    clouds["vast"].stock(Stock(A100, "0.50"))
    kernel = renter.attached("A100 --image pytorch --env image")
    assert kernel.value("__import__('torch').__file__").startswith("/venv/main/")
