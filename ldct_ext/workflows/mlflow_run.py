"""One MLflow run, in the user's own store."""

import logging
import os
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)
EXPERIMENT, STORE, ARTIFACTS = "ldct", "mlruns.db", "mlartifacts"
PRIVATE_SETTINGS = ("held_out", "patients")  # they name patients


class TrackedRun:
    """A new run in `folder`/mlruns.db, or at MLFLOW_TRACKING_URI. As a context, it ends FINISHED, KILLED or FAILED."""

    def __init__(self, folder: Path, name: str, config: Mapping[str, Any]) -> None:
        _switch_off_telemetry()
        from mlflow import MlflowClient

        folder = folder.resolve()
        folder.mkdir(parents=True, exist_ok=True)
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        self.client = MlflowClient(uri or f"sqlite:///{folder / STORE}")
        artifacts = None if uri else (folder / ARTIFACTS).as_uri()
        experiment_id = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", EXPERIMENT), artifacts)
        if artifacts:
            _follow_move(folder / STORE, artifacts)

        # A killed process cannot close its run, so the next one in the same folder does.
        self.marker = folder / ".mlflow_run"
        if self.marker.exists():
            for stale in self.client.search_runs([experiment_id], "attributes.status = 'RUNNING'"):
                if stale.info.run_id == self.marker.read_text():
                    self.client.set_terminated(stale.info.run_id, "KILLED")
        self.id = self.client.create_run(experiment_id, run_name=name).info.run_id
        self.marker.write_text(self.id)

        config = {key: "(withheld)" if key in PRIVATE_SETTINGS and value else value for key, value in config.items()}
        self.client.log_dict(self.id, config, "config.json")
        self._log_settings({key: value for key, value in config.items() if key not in ("train", "validate")})

    def _experiment(self, title: str, artifacts: str | None) -> str:
        experiment = self.client.get_experiment_by_name(title)
        if experiment and experiment.lifecycle_stage == "active":
            return experiment.experiment_id
        if experiment:  # a deleted one still holds its name, and only an active one can be renamed
            self.client.restore_experiment(experiment.experiment_id)
            self.client.rename_experiment(experiment.experiment_id, f"{title} (deleted, {experiment.experiment_id})")
            self.client.delete_experiment(experiment.experiment_id)
        kind = {"mlflow.experimentKind": "custom_model_development"}  # or the page opens in its GenAI view
        return self.client.create_experiment(title, artifacts, kind)

    def _log_settings(self, settings: Mapping[str, Any], prefix: str = "") -> None:
        for key, value in settings.items():
            if isinstance(value, Mapping):
                self._log_settings(value, f"{prefix}{key}.")
            elif "@" not in str(value) and not str(value).startswith(("$", "['$")):  # wiring, not a setting
                self.client.log_param(self.id, prefix + key, value)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        for name, value in metrics.items():
            self.client.log_metric(self.id, name, value, step=step)

    def log_file(self, path: Path, folder: str | None = None) -> None:
        self.client.log_artifact(self.id, str(path), folder)

    def __enter__(self) -> "TrackedRun":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        status = "FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED"
        self.client.set_terminated(self.id, status)
        self.marker.unlink(missing_ok=True)


def _follow_move(store: Path, artifacts: str) -> None:
    """MLflow records where artifacts lie as absolute paths, and has no call to change them after a move."""
    with closing(sqlite3.connect(store)) as database, database:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            for (location,) in database.execute(f"SELECT {column} FROM {table}").fetchall():
                _, ours, inside = location.rpartition(f"/{ARTIFACTS}")
                if ours and location != artifacts + inside:
                    query = f"UPDATE {table} SET {column} = ? WHERE {column} = ?"
                    database.execute(query, (artifacts + inside, location))


def _switch_off_telemetry() -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads this before each event that it would send


def can_track(wanted: bool) -> bool:
    _switch_off_telemetry()  # also for any MLflow handler that the config adds
    if wanted and not find_spec("mlflow"):
        logger.warning("MLflow is not installed, so this run is not tracked: pip install '.[mlflow]'")
        return False
    return wanted
