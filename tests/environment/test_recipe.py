"""What is to be installed on a box, from the laptop's packages and the project's files."""

import json
from pathlib import PurePath

import pytest

from jupyter_gpuext.agent.host.usage import amd_gpus, nvidia_gpus
from jupyter_gpuext.environment import laptop
from jupyter_gpuext.environment.declared import Declared, read_declared
from jupyter_gpuext.environment.imports import used_by
from jupyter_gpuext.environment.translate import Platform, oldest_cuda, translate
from jupyter_gpuext.model.api import ClientContext, Editable, GpuUsage
from jupyter_gpuext.model.data import parse_data
from jupyter_gpuext.model.errors import UsageError
from jupyter_gpuext.sync.disk.ignore import IgnoreRules

NVIDIA = Platform("Linux x86_64", "NVIDIA")


def mac(**versions):
    versions = {name.replace("_", "-"): version for name, version in versions.items()}
    return ClientContext("python", "3.12", {}, versions, {name.replace("-", "_"): [name] for name in versions})


def recipe_of(context, used=(), declared=None, platform=NVIDIA):
    return translate(context, declared or Declared(), used, PurePath("/project"), platform)


def declared_in(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_declared(folder)


def test_the_laptops_real_packages_are_read():
    context = laptop.describe(with_packages=True)
    assert context.modules["PIL"] == ["pillow"] and context.modules["!pytest"] == ["pytest"]
    assert context.modules["_pytest"] == ["pytest"] and "jupyter-gpuext" not in context.versions
    assert "matplotlib" in context.optional["ipython"] and "pytest" not in context.optional["ipython"]
    (ours,) = (one for one in context.editables if one.name == "jupyter-gpuext")
    assert "httpx" in ours.requires and PurePath(__file__).is_relative_to(ours.paths[0])


def test_a_macs_frameworks_become_the_boxs():
    context = mac(torch="2.9.1", jax="0.7.0", tensorflow_macos="2.16.2", tensorflow_metal="1.2", appnope="0.1")
    context.versions |= {"nvidia-cublas-cu12": "12.1", "triton": "3.1", "jupyterlab": "4.4", "nvidia-ml-py": "13"}
    recipe, _ = recipe_of(context)
    assert recipe.has_gpu and sorted(recipe.requirements.values()) == [
        "jax[cuda12]==0.7.0",
        "nvidia-ml-py==13",
        "tensorflow[and-cuda]==2.16.2",
        "torch==2.9.1",
    ]
    assert recipe_of(context, platform=Platform("Linux x86_64", "AMD"))[0].requirements["jax"] == "jax[rocm]==0.7.0"
    arm = recipe_of(context, platform=Platform("Linux aarch64", "NVIDIA"))[0]
    assert arm.requirements["tensorflow"] == "tensorflow==2.16.2"
    assert (oldest_cuda(context.versions), oldest_cuda({"torch": "2.4.0"})) == (12.6, 0)


def test_what_is_imported_comes_first_with_what_it_probes_for():
    context = mac(transformers="5", peft="1", pandas="2", pyarrow="20", flask="3")
    context.optional["pandas"] = ["pyarrow"]
    recipe, _ = recipe_of(context, {"transformers", "pandas", "sklearn", "os"})
    assert recipe.first == ["pandas", "pyarrow", "transformers", "peft"] and "flask" in recipe.requirements
    assert "sklearn" not in recipe.modules


def test_editables_inside_the_folder_follow_it_and_others_are_named():
    context = mac(attrs="25")
    context.editables = [
        Editable("mine", "1", ["/project/src"], ["attrs", "absent"], ""),
        Editable("my-lib", "1", ["/elsewhere"], [], ""),
    ]
    context.unfetchable = {"clip": "clip"}
    recipe, (warning,) = recipe_of(context, {"my_lib", "clip"})
    assert [(one["name"], one["paths"]) for one in recipe.editables] == [("mine", ["src"])] and recipe.first == [
        "attrs"
    ]
    assert "clip, my-lib" in warning and not {"clip", "my-lib", "mine"} & recipe.requirements.keys()


def test_a_projects_declarations_are_honoured(tmp_path):
    declared = declared_in(
        tmp_path,
        requirements_txt="\ufeffnumpy>=1 # fine\r\npandas==2.0 \\\n --hash=sha256:00\n-r more.txt\n-c limits.txt\n"
        "torch==2.9.1+cpu\npywinrm; sys_platform == 'win32'\n-e .\n--extra-index-url https://example.com/simple\n"
        "-i https://download.pytorch.org/whl/cpu\nclip @ git+https://example.com/clip\ntqdm @ file:///build/tqdm",
        more_txt="httpx[http2]\n-r requirements.txt",
        limits_txt="h2==4.1",
        pyproject_toml="[project]\ndependencies = ['rich', 'sibling']\n[tool.uv.sources]\nsibling = {path = '../x'}",
        uv_lock="[[package]]\nname = 'rich'\nversion = '13.0'\nsource = {registry = 'https://pypi.org/simple'}",
        environment_yml="channels: [bioconda]\ndependencies: [python=3.9, ffmpeg=7.0=h1_mac, {pip: [einops]}]",
    )
    recipe, (outside, warning) = recipe_of(mac(numpy="2.1", pandas="2.2", torch="2.9.1", tqdm="4"), declared=declared)
    assert recipe.requirements == {
        "numpy": "numpy==2.1",
        "pandas": "pandas==2.0",
        "torch": "torch==2.9.1",
        "tqdm": "tqdm==4",
        "httpx": "httpx[http2]",
        "clip": "clip @ git+https://example.com/clip",
        "rich": "rich==13.0",
        "einops": "einops",
    }
    assert sorted(recipe.first) == ["clip", "einops", "httpx", "rich"] and recipe.versions["h2"] == "4.1"
    assert (recipe.unnamed, recipe.index_options) == (["-e ./."], ["--extra-index-url https://example.com/simple"])
    assert (recipe.conda_channels, recipe.conda_specs) == (["bioconda"], ["ffmpeg=7.0"])
    assert "pandas ==2.0 (here 2.2)" in warning and "../x: it is outside the folder" in outside


def test_uvs_sources_need_no_lock_and_the_nearest_files_count_last(tmp_path):
    (tmp_path / "libs/one").mkdir(parents=True)
    (tmp_path / "nb").mkdir()
    (tmp_path / "libs/one/pyproject.toml").write_text("[project]\nname = 'Member_One'")
    (tmp_path / "nb/requirements.txt").write_text("rich==14\n-e ../tool\ngit+file:///srv/x@v1#egg=x")
    (tmp_path / "pyproject.toml").write_text(
        "[project]\ndependencies = ['rich==13', 'g>=1', 'member-one[gpu]', 'p']\n"
        "[tool.uv.workspace]\nmembers = ['libs/*']\n[tool.uv.sources]\nmember-one = {workspace = true}\n"
        "p = {path = 'p'}\ng = {git = 'https://example.com/g', tag = 'v2', subdirectory = 'py'}"
    )
    recipe, _ = recipe_of(mac(), declared=read_declared(tmp_path, start="nb"))
    assert recipe.requirements == {"rich": "rich==14", "g": "g @ git+https://example.com/g@v2#subdirectory=py"}
    assert recipe.unnamed == ["-e ./libs/one[gpu]", "./p", "-e ./tool", "git+file:///srv/x@v1#egg=x"]


def test_poetrys_files(tmp_path):
    declared = declared_in(
        tmp_path,
        pyproject_toml="[tool.poetry.dependencies]\npython = '^3.10'\na = '^1.2'\nb = '^0.2.3'\nc = '~1.2.3'\n"
        "d = {version = '2.0', extras = ['x']}\ne = '*'\nf = {version = '1', optional = true}\n"
        "g = {git = 'git@example.com:o/g.git', branch = 'main'}\nh = {path = 'h', develop = true}\n"
        "i = [{version = '1', platform = 'darwin'}, {version = '>=2, <3', platform = 'linux'}]",
        poetry_lock="[[package]]\nname = 'e'\nversion = '4.1'\n[[package]]\nname = 'g'\nversion = '1'\n"
        "source = {type = 'git', url = 'git@example.com:o/g.git', reference = 'main', resolved_reference = 'abc1'}",
    )
    recipe, warnings = recipe_of(mac(), declared=declared)
    assert sorted(recipe.requirements.values()) == [
        *("a<2,>=1.2", "b<0.3,>=0.2.3", "c<1.3,>=1.2.3", "d[x]==2.0", "e==4.1"),
        *("g @ git+ssh://git@example.com/o/g.git@abc1", 'i<3,>=2; sys_platform == "linux"'),
    ]
    assert recipe.unnamed == ["-e ./h"] and not warnings


@pytest.mark.parametrize(("name", "top"), [("pixi_toml", ""), ("pyproject_toml", "tool.pixi.")])
def test_pixis_files(tmp_path, name, top):
    tables = {
        "workspace": "channels = ['conda-forge', {channel = 'bioconda'}]",
        "dependencies": "python = '3.12.*'\nffmpeg = '>=7, <8'\nsamtools = {channel = 'bioconda'}",
        "pypi-dependencies": "rich = '==13.0'\nme = {path = '.', editable = true}\nours = {index = 'https://x.example'}",
        "target.linux-64.dependencies": "gcc = '*'",
        "target.osx-arm64.dependencies": "clang = '*'",
    }
    declared = declared_in(tmp_path, **{name: "".join(f"[{top}{key}]\n{text}\n" for key, text in tables.items())})
    recipe, warnings = recipe_of(mac(), declared=declared)
    assert recipe.conda_specs == ["ffmpeg >=7,<8", "bioconda::samtools", "gcc"] and not warnings
    assert recipe.conda_channels == ["conda-forge", "bioconda"] and list(declared.pinned) == ["ours"]
    assert recipe.requirements == {"rich": "rich==13.0", "ours": "ours"} and recipe.unnamed == ["-e ./."]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("requirements_txt", "not a requirement!\nnumpy", "it is not a requirement"),
        ("requirements_txt", "-r ../../etc/passwd\nnumpy", "no such file in the folder"),
        ("requirements_txt", "-e ../outside\nnumpy", "outside the folder"),
        ("requirements_txt", "--trusted-host https://me:hunter2@x\nnumpy", "not passed on"),
        ("requirements_txt", f"-r {'x' * 300}\nnumpy", "Left out"),
        ("requirements_txt", b"\xff\x00\xfe", "not UTF-8"),
        ("pyproject_toml", "[project", "pyproject.toml is not applied"),
        ("uv_lock", "package = 3", "uv.lock is not applied"),
        ("environment_yml", "dependencies: [--prefix=/]", "not a conda package"),
        ("environment_yml", "name: x\n```", "at line 2"),
        ("environment_yml", "- a list", "environment.yml is not applied"),
    ],
)
def test_what_cannot_be_read_is_named_and_costs_nothing_else(tmp_path, name, text, said):
    declared = declared_in(tmp_path, **{name: text})
    (warning,) = recipe_of(mac(), declared=declared)[1]
    assert said in warning and "hunter2" not in warning
    assert list(declared.requirements) == ["numpy"] * ("numpy" in str(text))


def test_imports_are_found_in_the_notebook_and_the_folder(tmp_path):
    cells = [
        "%matplotlib inline\nimport a.b as c, d\n!accelerate launch",
        "%load_ext e\nif broken(",
        "%%local\nimport no",
    ]
    (tmp_path / "n.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": [c]} for c in cells]}))
    (tmp_path / "other.ipynb").write_text('{"cells": [{"cell_type": "code", "source": "import no"}]}')
    for path, code in {
        "src/x.py": "def f():\n    from g.h import i\n    from . import no",
        ".venv/y.py": "import no",
    }.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(code)
    found = used_by(tmp_path, str(tmp_path / "n.ipynb"), IgnoreRules().ignores)
    assert found == {"matplotlib", "a", "d", "!accelerate", "e", "g"}


@pytest.mark.parametrize(
    "line",
    [
        "../x=s3://b/k",
        "/x=s3://b/k",
        ".git/hooks=s3://b/k",
        "x=ftp://h/f",
        "x=http://h/f",
        "https://h/f?sig=hunter2",
        "x",
    ],
)
def test_a_bad_data_entry(line):
    with pytest.raises(UsageError) as refusal:
        parse_data(line)
    assert "hunter2" not in str(refusal.value)


def test_the_gpu_tools_figures():
    assert nvidia_gpus("97, 1024, 40960\n[N/A], 0, 81920\n") == [
        GpuUsage(97, 2**30, 40 * 2**30),
        GpuUsage(None, 0, 80 * 2**30),
    ]
    gpu = {"usage": {"gfx_activity": {"value": 5}}, "mem_usage": {"used_vram": {"value": 1024}, "total_vram": "N/A"}}
    for reply in ([gpu], {"gpu_data": [gpu]}):
        assert amd_gpus(json.dumps(reply)) == [GpuUsage(5, 2**30, None)]
    assert nvidia_gpus("NVIDIA-SMI has failed") == amd_gpus("") == []
