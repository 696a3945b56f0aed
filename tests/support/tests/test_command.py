import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support import web


def test_the_clouds_run_by_themselves_until_interrupted(namespaces, tmp_path):
    options = {"cwd": Path(__file__).parents[3], "env": os.environ | {"TMPDIR": str(tmp_path)}, "text": True}
    with subprocess.Popen([sys.executable, "-m", "tests.support.clouds"], stdout=subprocess.PIPE, **options) as process:
        try:
            exported = {}
            while "GPUEXT_OFFLINE" not in exported:
                name, value = process.stdout.readline().strip().removeprefix("export ").split("=")
                exported[name] = value
            prices = web.get(exported["GPUEXT_THUNDER_URL"] + "/v2/pricing").json()["pricing"]
        finally:
            process.send_signal(signal.SIGINT)
    assert (prices["a6000_x1"], process.returncode, [*tmp_path.iterdir()]) == (0.35, 0, [])
    assert {"VAST_API_KEY", "AWS_SECRET_ACCESS_KEY", "GPUEXT_CATALOG_URL"} <= set(exported)
