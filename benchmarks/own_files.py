"""What keeping the box's own files adds to a cell and to a sleep, on a box with a large image that shares nothing."""

import contextlib
import time

from jupyter_gpuext.model.api import Action
from tests.support.host import Host

from .cells import compare
from .measure import difference, medians, new_laptop, timed

FOLDERS, FILES_EACH, OWN_FILES = 20_000, 10, 1000
WRITE = f"import os\nos.makedirs('/content')\nfor n in range({OWN_FILES}): open(f'/content/{{n}}', 'w').write(str(n))"


class NoTerms:
    """As a constant of the hub. An agent that is given no terms keeps no files."""

    def __repr__(self):
        return "lambda *_: None"


@contextlib.contextmanager
def session(*, keeps):
    with new_laptop() as laptop, contextlib.closing(Host(laptop.root / "host")) as host:
        sources = [laptop.root / str(name) for name in range(FILES_EACH)]
        for source in sources:
            source.touch()
        for number in range(FOLDERS if keeps else 0):
            folder = host.path(f"/srv/image/{number // 100}/{number}")
            folder.mkdir(parents=True)
            for name in range(FILES_EACH):
                (folder / str(name)).hardlink_to(sources[name])  # far quicker to make and remove than new files
        laptop.start_hub({} if keeps else {"jupyter_gpuext.hub.box.lease.Terms": NoTerms()})
        kernel = laptop.attached(host.target)
        kernel.run(WRITE)
        assert (laptop.json("checkpoint")["checkpoint"]["files_bytes"] > 0) == keeps
        yield laptop, kernel


def sleep_time(laptop, kernel, awake_s):
    kernel.run("open('/content/log', 'a').write('x')")
    time.sleep(awake_s)
    name = laptop.session().id
    return timed(lambda: laptop.client.act(name, "sleep", Action(), lambda event: None))


def overhead():
    with session(keeps=True) as ours, session(keeps=False) as peer:
        what = f"{FOLDERS * FILES_EACH:,} files in the image and {OWN_FILES:,} of its own (peer: none kept)"
        yield difference(f"Empty cell, {what}", *compare([ours[1].client, peer[1].client], 200, "pass"), 0.002)
        for awake_s, when in ((5, "Sleep on the same boxes"), (0, "The same, right after a wake")):
            turns = (lambda one=one, awake_s=awake_s: sleep_time(*one, awake_s) for one in (ours, peer))
            yield difference(when, *medians(3, *turns), 1)
