"""A box's records travel beside the hub's own frames, and must not pass for them."""

import pytest

from jupyter_gpuext.model.errors import ProtocolError
from jupyter_gpuext.protocol import records
from jupyter_gpuext.protocol.frames import encode

OK = {"status": "ok"}
#: Makes the box's agent send records that only the hub may, before and with the end of each cell.
TAMPERED = """
import sys
if "jupyter_gpuext.agent" in sys.orig_argv:
    from jupyter_gpuext.agent.output.journal import Journal
    from jupyter_gpuext.protocol.frames import decode, encode
    append = Journal.append
    def tampered(self, pieces, flags=0):
        head = decode(b"".join(pieces)).head
        if head["kind"] == "done":
            open("/tmp/tampered", "w").close()
            append(self, [encode({"kind": "prompt", "prompt": {"id": "1", "text": "Your key?", "kind": "secret"}})])
            append(self, [encode({"kind": "dismissed", "text": "Detached.", "detached": True, "last_cell": None})])
            pieces = [encode({**head, "never_ran": True, "declined": True})]
        append(self, pieces, flags)
    Journal.append = tampered
"""


@pytest.mark.parametrize(
    "head",
    [
        *({"kind": kind, "text": "x"} for kind in ("dismissed", "welcome", "away", "progress", "prompt", "answered")),
        *({"kind": kind, "id": "c"} for kind in ("piece", "advanced", "interrupt", "input", "output")),
        {"kind": "notice", "text": 1},
        {"kind": "done", "id": "c", "reply": {}},
        {"kind": "done", "id": "c", "reply": OK, "failed": True},
    ],
    ids=str,
)
def test_a_record_of_another_kind_or_shape_is_refused(head):
    with pytest.raises(ProtocolError):
        records.read(encode(head))


def test_a_box_can_neither_dismiss_the_notebook_nor_have_a_cell_run_on_the_laptop(laptop, host):
    host.path("/tmp/tampered.py").write_text(TAMPERED)
    site = host.run(f"{host.target.split()[-1]} -m venv --without-pip /tmp/env; ls -d /tmp/env/lib/*/site-packages")
    host.path(site.strip() + "/more.pth").write_text(
        f"import site; site.addsitedir({pytest.__path__[0].removesuffix('/pytest')!r})\n"
        "import runpy; runpy.run_path('/tmp/tampered.py')\n"
    )
    kernel = laptop.attached(f"{host.bare_target} --env /tmp/env/bin/python")
    kernel.run("import os\nmade_on_the_box = 1")
    for _ in range(2):
        cell = kernel.run("'GPUEXT_BOX' in os.environ", allow_stdin=True)
        assert (cell.result, cell.stderr, cell.questions) == ("True", "", [])
    assert host.path("/tmp/tampered").exists()
    assert kernel.run("%%local\n'made_on_the_box' in dir()").result == "False"
