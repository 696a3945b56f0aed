"""What the real libraries download is fetched again, and what is saved beside it is carried."""

from jupyter_gpuext.model.api import FilesRequest

from .test_sources import served  # noqa: F401

FETCH = """
import os, subprocess, sys, torch
from huggingface_hub import snapshot_download
usual, other = snapshot_download("lab/net"), snapshot_download("lab/net", cache_dir="/content")
snapshot_download("lab/net", force_download=True)
weights = torch.hub.get_dir() + "/checkpoints"
os.makedirs(weights)
fetch = "import torch; torch.hub.download_url_to_file('file://' + {!r}, {!r})".format
exec(fetch(usual + "/config.json", weights + "/by_cell.pth"))
subprocess.run([sys.executable, "-c", fetch(usual + "/config.json", weights + "/by_program.pth")], check=True)
torch.save(1, weights + "/mine.pth")
for path in (usual + "/adapter.bin", "/content/result"):
    open(path, "w").close()
"""


def test_only_what_no_download_brought_is_kept(laptop, served):  # noqa: F811
    server, host = served
    commit = server.publish("lab/net", {"config.json": b"{}", "model.safetensors": b"weights"})
    laptop.attached(host.target).run(FETCH + "%gpu sleep")
    files = laptop.client.act(laptop.session().id, "files", FilesRequest(), lambda event: None).files
    assert {one.path for one in files} - {"/content", "/content/.locks", "/content/CACHEDIR.TAG", "~/.cache/torch"} == {
        "/content/result",
        f"~/.cache/huggingface/hub/models--lab--net/snapshots/{commit}/adapter.bin",
        "~/.cache/torch/hub/checkpoints/mine.pth",
    }
