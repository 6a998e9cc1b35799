import os
import subprocess
import sys

from mlflow import MlflowClient

from ldct_ext.workflows.mlflow_run import TrackedRun


def finished_run(folder):
    with TrackedRun(folder, "run", {"seed": 1}) as run:
        run.log_metrics({"loss": 1.0})
    return run


def test_a_deleted_experiment_stays_deleted_and_the_next_run_is_tracked(tmp_path):
    earlier = finished_run(tmp_path)
    for _ in range(2):
        earlier.client.delete_experiment(earlier.client.get_run(earlier.id).info.experiment_id)
        run = finished_run(tmp_path)
        experiment = run.client.get_experiment_by_name("ldct")
        assert [each.info.run_id for each in run.client.search_runs([experiment.experiment_id])] == [run.id]
        assert run.client.get_run(earlier.id).info.lifecycle_stage == "deleted"
        earlier = run


def test_a_moved_folder_keeps_its_artifacts_with_it(tmp_path):
    before = finished_run(tmp_path / "old")
    moved = (tmp_path / "old").rename(tmp_path / "new place")
    after = finished_run(moved)
    assert not (tmp_path / "old").exists() and len(list(moved.glob("mlartifacts/*/artifacts/config.json"))) == 2
    client = MlflowClient(f"sqlite:///{moved / 'mlruns.db'}")
    assert all([item.path for item in client.list_artifacts(run.id)] == ["config.json"] for run in (before, after))


def test_telemetry_is_switched_off_by_a_run_and_not_by_an_import(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    code = "import os; before = dict(os.environ); import ldct_ext.workflows.mlflow_run; assert os.environ == before"
    subprocess.run([sys.executable, "-c", code], check=True)
    finished_run(tmp_path)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
