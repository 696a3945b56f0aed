import asyncio
import sys

import pytest

from jupyter_gpuext.model.clusters import Gpus, Toleration
from jupyter_gpuext.model.errors import UsageError
from jupyter_gpuext.model.targets import parse_target
from jupyter_gpuext.providers.clusters.kubernetes.api import find_place
from jupyter_gpuext.providers.clusters.slurm.commands import sbatch_flags
from jupyter_gpuext.settings import Settings, check, read_file


@pytest.mark.parametrize(
    ("text", "parts"),
    {
        "slurm://me@login:2222/gpu,short": ("me@login:2222", "", "gpu,short"),
        "SLURM://login/": ("login", "", ""),
        "k8s://": ("None", "", ""),
        "k8s:///team": ("None", "", "team"),
        "k8s://me@prod": ("None", "me@prod", ""),
        "k8s://arn:aws:eks:eu:1:cluster/lab/": ("None", "arn:aws:eks:eu:1:cluster/lab", ""),
        "k8s://arn:aws:eks:eu:1:cluster/lab/team": ("None", "arn:aws:eks:eu:1:cluster/lab", "team"),
    }.items(),
)
def test_targets(text, parts):
    target = parse_target(text)
    assert (str(target.address), target.context, target.place) == parts and parse_target(str(target)) == target


def test_settings_may_be_lists_and_tables(tmp_path):
    lines = [
        'gpus = "a100:2"',
        'slurm-modules = ["gcc", "cuda/12.4"]',
        'k8s_tolerations = ["spot", "team=ml:NoExecute"]',
    ]
    (tmp_path / "config.toml").write_text("\n".join([*lines, "[k8s_labels]", '"kueue.x-k8s.io/queue-name" = "lab"']))
    settings = Settings(**read_file(tmp_path / "config.toml"))
    assert (settings.gpus, settings.slurm_modules) == (Gpus(2, "a100"), ("gcc", "cuda/12.4"))
    assert settings.k8s_tolerations == (Toleration("spot", None, None), Toleration("team", "ml", "NoExecute"))
    assert settings.k8s_labels == {"kueue.x-k8s.io/queue-name": "lab"}


def test_what_sbatch_is_asked_for():
    settings = Settings(gpus="h100", slurm_account="lab", slurm_qos="high", slurm_time="4m", min_ram="1.5")
    asked = "--partition=gpu --gres=gpu:h100:1 --account=lab --qos=high --time=4 --mem=1536M --signal=B:TERM@60"
    assert sbatch_flags("gpu", settings)[2:] == asked.split()
    assert sbatch_flags("", Settings(gpus="0"))[2:] == ["--signal=B:TERM@120"]
    own = Settings(slurm_flags="--gpus-per-node=4 --comment='two words' -Cnvlink --wait-all-nodes=1")
    assert sbatch_flags("", own)[3:] == ["--gpus-per-node=4", "--comment=two words", "-Cnvlink", "--wait-all-nodes=1"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("gpus", text) for text in ("", "17", "a100:", "a100:2;x", "-1")),
        *(("slurm_flags", text) for text in ("script.sh", "--arr=1-9", "-Jmine", "'", "--a\n--b", "--", "-x" * 2000)),
        ("slurm_modules", "cuda; reboot"),
        ("slurm_account", "-x"),
        ("k8s_selector", "pool"),
        ("k8s_tolerations", "spot:Never"),
    ],
)
def test_a_bad_value_is_refused(name, text):
    with pytest.raises(UsageError, match=name.replace("_", "-")):
        check({name: text})


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    with pytest.raises(UsageError, match=r"jupyter-gpuext\[kubernetes\]"):
        asyncio.run(find_place(parse_target("k8s://"), None))
