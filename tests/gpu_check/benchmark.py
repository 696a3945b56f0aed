"""The `gpu` benchmark, at the largest size that ends in the time that is left."""

import os
import sys

from benchmarks import checkpoints, report

from .steps import tell

if __name__ == "__main__":
    for result in checkpoints.gpu(float(os.environ["GPU_CHECK_SECONDS"]), device=sys.argv[1]):
        tell("measured", name=report.row(result))
