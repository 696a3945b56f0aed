"""Source folders and repositories of small packages, whose build needs no index and takes its version from git."""

import subprocess

_BACKEND = """
import io, os, subprocess, tarfile, zipfile

def _metadata():
    if os.path.exists("PKG-INFO"):
        return open("PKG-INFO").read()
    version = subprocess.check_output(["git", "describe", "--tags", "--abbrev=0"], text=True).strip()[1:]
    needs = "".join(f"Requires-Dist: {one}\\n" for one in NEEDS)
    return f"Metadata-Version: 2.1\\nName: {NAME}\\nVersion: {version}\\n{needs}"

def _stem():
    return NAME + "-" + _metadata().split("\\n")[2].split()[1]

def _wheel(folder, files):
    info, name = _stem() + ".dist-info", f"{_stem()}-py3-none-any.whl"
    files[f"{info}/METADATA"] = _metadata()
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{info}/RECORD"] = "".join(f"{file},,\\n" for file in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return name

def build_wheel(folder, *_, **__):
    return _wheel(folder, {f"{MODULE}.py": open(f"src/{MODULE}.py").read()})

def build_editable(folder, *_, **__):
    return _wheel(folder, {f"{NAME}.pth": os.path.abspath("src")})

def build_sdist(folder, *_, **__):
    with tarfile.open(os.path.join(folder, _stem() + ".tar.gz"), "w:gz") as archive:
        for path in ("pyproject.toml", "backend.py", "src"):
            archive.add(path, f"{_stem()}/{path}")
        member = tarfile.TarInfo(f"{_stem()}/PKG-INFO")
        member.size = len(_metadata())
        archive.addfile(member, io.BytesIO(_metadata().encode()))
    return _stem() + ".tar.gz"
"""


def git(folder, *words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run(["git", "-C", folder, *identity, *words], check=True, capture_output=True)


def write_source(folder, name, *, module=None, requires=()):
    (folder / "src").mkdir(parents=True)
    (folder / f"src/{module or name}.py").write_text("who = 'ours'")
    settings = f"NAME, MODULE, NEEDS = {(name, module or name, list(requires))!r}"
    (folder / "backend.py").write_text(settings + _BACKEND)
    (folder / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
    )
    return folder


def release(folder, version="1.2"):
    """Makes it a repository, with all committed and tagged."""
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"], ["tag", f"v{version}"]):
        git(folder, *words)
    return folder
