"""Opens the runs of W&B and MLflow again for a cell that goes on, since the lines that opened them do not run."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

Runs = dict[str, dict[str, str]]


def open_runs() -> Runs:
    found: Runs = {}
    with contextlib.suppress(Exception):
        found["wandb"] = _describe_wandb(sys.modules["wandb"].run)
    with contextlib.suppress(Exception):
        found["mlflow"] = _describe_mlflow(sys.modules["mlflow"].active_run())
    return found


def reopen(runs: Mapping[str, dict[str, str]]) -> None:
    if "wandb" in runs:
        wandb_run(runs["wandb"])
    if "mlflow" in runs:
        mlflow_run(runs["mlflow"])


def reducers() -> dict[type, Any]:
    kinds = {
        getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", None): _reduce_wandb,
        getattr(sys.modules.get("wandb.sdk.wandb_config"), "Config", None): _reduce_config,
        getattr(sys.modules.get("mlflow.tracking.fluent"), "ActiveRun", None): _reduce_mlflow,
    }
    return {kind: reducer for kind, reducer in kinds.items() if kind}


def wandb_run(run: dict[str, str]) -> Any:
    wandb = importlib.import_module("wandb")
    if wandb.run is not None and wandb.run.id == run["id"]:
        return wandb.run
    options: dict[str, Any] = {name: run[name] or None for name in ("id", "project", "entity", "name", "mode", "dir")}
    options["resume"] = "allow" if run["mode"] == "online" else None
    return wandb.init(**options, config=json.loads(run["config"]))


def wandb_config(run: dict[str, str]) -> Any:
    return wandb_run(run).config


def mlflow_run(run: dict[str, str]) -> Any:
    mlflow = importlib.import_module("mlflow")
    wanted = run["ids"].split()
    if wanted[-1] not in _mlflow_stack():
        os.environ.pop("MLFLOW_RUN_ID", None)  # or the next new run would be this one again
        mlflow.set_tracking_uri(run["uri"])
        mlflow.set_experiment(experiment_id=run["experiment"])
        for one in (one for one in wanted if one not in _mlflow_stack()):
            mlflow.start_run(one, nested=bool(_mlflow_stack()))
    return _mlflow_stack()[wanted[-1]]


def _describe_wandb(run: Any) -> dict[str, str]:
    names = {name: str(getattr(run, name) or "") for name in ("id", "project", "entity", "name")}
    config = json.dumps(run.config.as_dict(), default=str)
    return names | {"mode": str(run.settings.mode), "dir": str(run.settings.root_dir), "config": config}


def _describe_mlflow(run: Any) -> dict[str, str]:
    """With the runs that it is nested in."""
    ids = list(_mlflow_stack())
    return {
        "ids": " ".join(ids[: ids.index(run.info.run_id) + 1]),
        "experiment": str(run.info.experiment_id),
        "uri": str(sys.modules["mlflow"].get_tracking_uri()),
    }


def _mlflow_stack() -> dict[str, Any]:
    stack = importlib.import_module("mlflow.tracking.fluent")._active_run_stack
    return {run.info.run_id: run for run in (stack if isinstance(stack, list) else stack.get())}


def _reduce_wandb(run: Any) -> Any:
    return (wandb_run, (_describe_wandb(run),)) if run is sys.modules["wandb"].run else object.__reduce_ex__(run, 5)


def _reduce_config(config: Any) -> Any:
    run = sys.modules["wandb"].run
    if run is not None and config is run.config:
        return wandb_config, (_describe_wandb(run),)
    return object.__reduce_ex__(config, 5)


def _reduce_mlflow(run: Any) -> Any:
    is_open = run.info.run_id in _mlflow_stack()
    return (mlflow_run, (_describe_mlflow(run),)) if is_open else object.__reduce_ex__(run, 5)
