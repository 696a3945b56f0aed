"""These tests run under `.venv-ml`, which has PyTorch and its kin."""

import importlib.util
import os

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "DO_NOT_TRACK": "1"}
QUIET |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
QUIET |= {"USE_HUB_KERNELS": "0"}  # or Transformers fetches them for a GPU
os.environ.update(QUIET)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not __import__("torch").cuda.is_available():
        pytest.skip("there is no CUDA GPU")
