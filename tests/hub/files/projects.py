"""A project with a history: files from the laptop, and files that a box made or deleted."""

import os
from pathlib import Path

DATA_BYTES = 3_000_000
MADE = {"notebook.ipynb", "m.py", "notes.txt", "data/set.bin", ".gpuignore", "made.txt"}


def fill(folder):
    (folder / "data").mkdir()
    (folder / "data/set.bin").write_bytes(os.urandom(DATA_BYTES))
    for name, text in {"m.py": "v = 1", "notes.txt": "notes", "old.txt": "old", ".gpuignore": "*.tmp"}.items():
        (folder / name).write_text(text)


def started(laptop, arguments):
    fill(laptop.folder)
    kernel = laptop.attached(arguments)
    kernel.run("import os; x = 1; os.remove('old.txt'); _ = open('made.txt', 'w').write('first')")
    return kernel


def names(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def on_box(laptop, host):
    return host.path(laptop.session().remote_folder)


def move(laptop, place):
    place.parent.mkdir(parents=True, exist_ok=True)
    laptop.folder = laptop.folder.rename(place)
    return place


def rescued(laptop):
    (folder,) = laptop.home.rescued.iterdir()
    return folder
