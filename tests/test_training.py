"""The real training configs."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from samples import TINY_TRAINING, TORCHRUN, ct_series, noisy, pairs, train

import ldct_ext
from ldct_ext.bundle import NAMES, copy_bundle, find_bundle, read_config
from ldct_ext.data.datasets import PatchDataset
from ldct_ext.data.splits import Split
from ldct_ext.workflows.training import Checkpoints

OVERLAYS = [
    (bundle, path.stem)
    for bundle in NAMES
    for path in sorted((find_bundle(bundle) / "configs").glob("*.json"))
    if path.stem not in ("train", "inference", "evaluate", "metadata", "guard")
]


@pytest.fixture(scope="module")
def routine(tmp_path_factory):
    root = tmp_path_factory.mktemp("routine")
    for number in range(3):
        ct_series(root / str(number), noise=10, PatientID=f"HEADER-ID-{number}")
    return root


def runs_in(folder):
    client = MlflowClient(f"sqlite:///{folder}/mlruns.db")
    return client, client.search_runs([client.get_experiment_by_name("ldct").experiment_id], order_by=["start_time"])


def last(folder):
    return torch.load(folder / "models" / "last.pt", weights_only=True)


def command(bundle, data, output, **settings):
    settings = TINY_TRAINING | {"dataset_dir": data, "output_dir": output} | settings
    options = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
    return [
        "-m",
        "monai.bundle",
        "run",
        "training",
        "--config_file",
        find_bundle(bundle) / "configs/train.json",
        *options,
    ]


@pytest.mark.parametrize(("bundle", "overlay"), OVERLAYS)
def test_each_overlay_trains_a_bundle_that_denoises(tmp_path, routine, bundle, overlay):
    steps = {} if overlay in ("redcnn", "unconditional", "t1") else {"inferer#steps": 2}
    train(bundle, routine, tmp_path, overlay, **steps)
    assert 0 < np.abs(ldct_ext.denoise_array(noisy(), 1, tmp_path, raw=True) - noisy()).mean() < 1000
    name = json.loads((find_bundle(bundle) / "configs" / f"{overlay}.json").read_text())["name"]
    assert read_config(tmp_path / "configs" / "inference.json")["name"] == name


@pytest.mark.parametrize("bundle", NAMES)
def test_a_crashed_run_resumes_exactly(tmp_path, routine, bundle, monkeypatch):
    settings = {"iterations": 6, "val_interval": 2}
    train(bundle, routine, tmp_path / "whole", **settings)

    def crash(self, trainer, original=Checkpoints.reseed):
        original(self, trainer)
        assert trainer.state.iteration < 4

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(Checkpoints, "reseed", crash)
        train(bundle, routine, tmp_path / "resumed", **settings)
    assert last(tmp_path / "resumed")["iteration"] == 2
    train(bundle, routine, tmp_path / "resumed", **settings)
    for part in ("network", "average"):
        torch.testing.assert_close(last(tmp_path / "resumed")[part], last(tmp_path / "whole")[part], rtol=0, atol=0)


def test_a_killed_run_resumes_as_a_new_mlflow_run_that_names_nobody(tmp_path, routine):
    settings = {"val_interval": 2, "mlflow": True, "held_out": "HEADER-ID-1"}
    with subprocess.Popen(
        [sys.executable, *command("cecdm", routine, tmp_path, iterations=9999, **settings)]
    ) as process:
        while process.poll() is None and not (tmp_path / "models" / "last.pt").exists():
            time.sleep(0.01)
        process.kill()
    steps = last(tmp_path)["iteration"] + 3
    train("cecdm", routine, tmp_path, iterations=steps, **settings)
    assert last(tmp_path)["iteration"] == steps
    assert json.loads((tmp_path / "split.json").read_text())["validation"] == ["HEADER-ID-1"]
    assert ldct_ext.denoise_array(noisy(), 1, tmp_path).shape == noisy().shape

    client, (killed, finished) = runs_in(tmp_path)
    assert (killed.info.status, finished.info.status) == ("KILLED", "FINISHED")
    assert {"train_loss", "val_psnr_gain"} <= finished.data.metrics.keys()
    assert finished.data.params["network_def.backbone.tam"] == "True"
    assert {each.path for each in client.list_artifacts(finished.info.run_id)} == {
        "bundle",
        "config.json",
        "validation",
    }
    logged = next((tmp_path / "mlartifacts").rglob("bundle"))
    assert np.array_equal(ldct_ext.denoise_array(noisy(), 1, logged), ldct_ext.denoise_array(noisy(), 1, tmp_path))
    for path in (tmp_path / "mlruns.db", *(tmp_path / "mlartifacts").rglob("*.*")):
        assert not any(secret in path.read_bytes() for secret in (b"HEADER-ID", b"^Made", b"19991231"))


def test_two_gloo_ranks_match_one_process_with_their_joint_batch(tmp_path, routine):
    # RED-CNN draws no random level, so the two must agree.
    settings = {"iterations": 3, "network_def#width": 8}
    configs = [str(find_bundle("ldct_ddpm") / "configs" / f"{name}.json") for name in ("train", "redcnn")]
    subprocess.run(
        [*TORCHRUN, *command("ldct_ddpm", routine, tmp_path / "two", config_file=configs, **settings)], check=True
    )
    train("ldct_ddpm", routine, tmp_path / "one", "redcnn", batch_size=4, **settings)
    torch.testing.assert_close(last(tmp_path / "two")["network"], last(tmp_path / "one")["network"], atol=1e-4, rtol=0)


def test_fine_tuning_starts_from_the_shipped_weights(tmp_path):
    train("ldct_ddpm", pairs(tmp_path / "data"), tmp_path / "out", finetune=True, learning_rate=1e-9, workers=1)
    assert np.allclose(
        ldct_ext.denoise_array(noisy(), 1, tmp_path / "out"), ldct_ext.denoise_array(noisy(), 1), atol=0.01
    )


@pytest.mark.parametrize(("own_noise", "cleaned"), [(4, False), (25, True)])
def test_a_teacher_cleans_the_targets_unless_they_are_quiet(tmp_path, own_noise, cleaned):
    noise, routine = [], ct_series(tmp_path / "data", slices=[noisy(0, own_noise, 256)], count=1)
    for teacher in (None, "ldct_ddpm"):
        workflow = train("ldct_ddpm", routine, tmp_path / str(teacher), teacher=teacher)
        noise.append(workflow.train_dataset.load(0, 0).full[104:136, 64:96].std())
    assert (noise[1] < noise[0]) == cleaned


def test_a_long_scan_is_drawn_no_more_often_than_a_short_one(tmp_path):
    for patient, count in {"A": 1, "B": 9, "C": 1}.items():
        ct_series(tmp_path / patient, count=count, PatientID=patient, PixelSpacing=[count, count])
    dataset = PatchDataset(Split(tmp_path, "C").training, lambda sample: sample["spacing"])
    assert np.mean([dataset[item] == 1 for item in range(400)]) == pytest.approx(0.5, abs=0.07)


def test_a_training_scan_that_is_not_in_hounsfield_units_is_refused(tmp_path):
    ct_series(tmp_path / "good", PatientID="A")
    ct_series(tmp_path / "offset", PatientID="B", RescaleIntercept=0)
    with pytest.raises(ldct_ext.InputError, match=r"offset.*not Hounsfield"):
        Split(tmp_path, "A")


def test_the_full_dose_image_cannot_reach_the_sampler(tmp_path):
    workflow = train("ldct_ddpm", pairs(tmp_path / "data"), tmp_path / "out", finetune=True)
    evaluator, batch = workflow.evaluator, next(iter(workflow.evaluator.data_loader))
    honest = evaluator._iteration(evaluator, batch)["pred"]
    assert torch.equal(evaluator._iteration(evaluator, batch | {"label": batch["label"] * torch.nan})["pred"], honest)


def test_training_never_overwrites_a_bundle_or_another_run(tmp_path, routine):
    copy_bundle("ldct_ddpm", tmp_path / "copy")
    with pytest.raises(ldct_ext.InputError, match="never overwrites"):
        train(tmp_path / "copy", routine, tmp_path / "copy")
    train(tmp_path / "copy", routine, tmp_path / "run")
    with pytest.raises(ldct_ext.InputError, match="another 'seed'"):
        train("ldct_ddpm", routine, tmp_path / "run", seed=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"iteration": 5}, "did you mean 'iterations'"),
        ({"train#datasets": 5}, "did you mean 'train#dataset'"),
        ({"inferer#step": 5}, "'step'"),
        ({"mlflow": "false"}, "True or False"),
        ({"iterations": 0}, "above 0"),
        ({"inferer#steps": 500}, "choose from 1 to 150"),
    ],
)
def test_a_mistyped_setting_is_reported(tmp_path, routine, settings, message):
    with pytest.raises(ldct_ext.InputError, match=message):
        train("ldct_ddpm", routine, tmp_path, **settings)
    assert not list(tmp_path.iterdir())
