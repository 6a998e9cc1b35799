"""The real training configs."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from pydicom import dcmread, encaps, uid
from samples import TORCHRUN, ct_series, last_checkpoint, noisy, pairs, run_config, train, training_command

import ldct_ext
from ldct_ext.bundle import NAMES, find_bundle, load_denoiser, read_config
from ldct_ext.bundle.writing import copy_bundle
from ldct_ext.data.datasets import PatchDataset
from ldct_ext.data.splits import Split
from ldct_ext.physics.phantom import body_phantom, scanned
from ldct_ext.workflows.checkpoints import Checkpoints

OVERLAYS = [
    (bundle, path.stem)
    for bundle in NAMES
    for path in sorted((find_bundle(bundle) / "configs").glob("*.json"))
    if path.stem not in ("train", "inference", "evaluate", "metadata", "guard")
]


def runs_in(folder):
    client = MlflowClient(f"sqlite:///{folder}/mlruns.db")
    return client, client.search_runs([client.get_experiment_by_name("ldct").experiment_id], order_by=["start_time"])


@pytest.mark.parametrize(("bundle", "overlay"), OVERLAYS)
def test_each_overlay_trains_a_bundle_that_denoises(tmp_path, routine, bundle, overlay):
    config = read_config(*(find_bundle(bundle) / "configs" / f"{name}.json" for name in ("train", overlay)))
    fewer_steps = {"inferer#steps": 2} if config["inferer"].get("steps", 1) != 1 and overlay != "t1" else {}
    train(bundle, routine, tmp_path, overlay, **fewer_steps)
    assert 0 < np.abs(ldct_ext.denoise_array(noisy(), 1, tmp_path) - noisy()).mean() < 1000
    assert load_denoiser(tmp_path).name == config["name"]
    if "ldct_ext.diffusion.ResidualDenoiser" not in str(config) and "ColdRestorer" not in str(config):
        assert load_denoiser(tmp_path).guard is None, "a baseline's figures must be its own"


@pytest.mark.parametrize("bundle", NAMES)
def test_a_short_training_gains_on_the_phantom(tmp_path, bundle):
    for number in range(2):
        ct_series(tmp_path / "data" / str(number), 1, slices=[noisy(number, 4, 192)], PatientID=str(number))
    one_kind_of_noise = [
        {"_target_": "ldct_ext.transforms.RandReconstructiond", "size": 32, "resample_prob": 0, "cutoff": [0.4, 0.5]},
        {"_target_": "ldct_ext.transforms.RandLowDosed", "noise_hu": [30, 50], "usual_hu": [30, 50]},
    ]
    settings = {"iterations": 60, "batch_size": 4, "train#preprocessing#transforms": one_kind_of_noise}
    train(bundle, tmp_path / "data", tmp_path / "out", **settings)
    clean = body_phantom(256)[64:192, 32:160]
    low = scanned(clean, 0.8, 40, seed=9)
    errors = [np.mean((hu - clean) ** 2) for hu in (low, ldct_ext.denoise_array(low, 0.8, tmp_path / "out"))]
    assert 10 * np.log10(errors[0] / errors[1]) > 2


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
    assert last_checkpoint(tmp_path / "resumed")["iteration"] == 2
    train(bundle, routine, tmp_path / "resumed", **settings)
    for part in ("network", "average"):
        torch.testing.assert_close(
            last_checkpoint(tmp_path / "resumed")[part], last_checkpoint(tmp_path / "whole")[part], rtol=0, atol=0
        )


def test_a_killed_run_resumes_as_a_new_mlflow_run_that_names_nobody(tmp_path, routine):
    settings = {"val_interval": 2, "mlflow": True, "held_out": "HEADER-ID-1"}
    with subprocess.Popen(
        [sys.executable, *training_command("cecdm", routine, tmp_path, iterations=9999, **settings)]
    ) as process:
        while process.poll() is None and not (tmp_path / "models" / "last.pt").exists():
            time.sleep(0.01)
        process.kill()
    steps = last_checkpoint(tmp_path)["iteration"] + 3
    train("cecdm", routine, tmp_path, iterations=steps, **settings)
    assert last_checkpoint(tmp_path)["iteration"] == steps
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
    command = [*TORCHRUN, *training_command("ldct_ddpm", routine, tmp_path / "two", "redcnn", **settings)]
    subprocess.run(command, check=True, env=os.environ | {"SLURM_JOB_ID": "1"})  # as in a batch job without srun
    train("ldct_ddpm", routine, tmp_path / "one", "redcnn", batch_size=4, **settings)
    torch.testing.assert_close(
        last_checkpoint(tmp_path / "two")["network"], last_checkpoint(tmp_path / "one")["network"], atol=1e-4, rtol=0
    )


def test_fine_tuning_starts_from_the_shipped_weights(tmp_path):
    train("ldct_ddpm", pairs(tmp_path / "data"), tmp_path / "out", finetune=True, learning_rate=1e-9, workers=1)
    assert np.allclose(
        ldct_ext.denoise_array(noisy(), 1, tmp_path / "out"), ldct_ext.denoise_array(noisy(), 1), atol=0.01
    )


@pytest.mark.parametrize(("own_noise", "cleaned"), [(4, False), (25, True)])
def test_a_teacher_cleans_the_targets_unless_they_are_quiet(tmp_path, own_noise, cleaned):
    noise = []
    for patient in "AB":
        ct_series(tmp_path / "data" / patient, slices=[noisy(0, own_noise, 256)], count=1, PatientID=patient)
    for teacher in (None, "ldct_ddpm"):
        workflow = train("ldct_ddpm", tmp_path / "data", tmp_path / str(teacher), teacher=teacher, iterations=1)
        noise.append(workflow.train_dataset.load(0, 0).full[104:136, 64:96].std())
    assert (noise[1] < noise[0]) == cleaned


def test_a_patient_is_drawn_by_the_square_root_of_their_slices(tmp_path):
    for patient, count in {"A": 1, "B": 9, "C": 1}.items():
        ct_series(tmp_path / patient, count=count, PatientID=patient, PixelSpacing=[count, count])
    dataset = PatchDataset(Split(tmp_path, "C").training, dict, region=8)
    assert np.mean([dataset[item]["spacing"][1] == 1 for item in range(400)]) == pytest.approx(0.25, abs=0.07)


def test_a_file_that_a_worker_cannot_decode_ends_the_run_with_one_line(tmp_path):
    for patient in "AB":
        ct_series(tmp_path / "data" / patient, count=12, noise=10, PatientID=patient)
    path = tmp_path / "data" / "A" / "011.dcm"
    image = dcmread(path)
    image.file_meta.TransferSyntaxUID, image.PixelData = uid.RLELossless, encaps.encapsulate([bytes(500)])
    image["PixelData"].VR = "OB"
    image.save_as(path)
    Split(tmp_path / "data", "B")  # nothing is wrong until its pixels are read

    settings = {"held_out": "B", "workers": 1, "iterations": 50}
    command = [
        sys.executable,
        "-W",
        "ignore",
        *training_command("ldct_ddpm", tmp_path / "data", tmp_path / "out", **settings),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode and line.startswith(f"error: {path}: ") and "ERROR" not in result.stdout


def test_a_training_scan_that_is_not_in_hounsfield_units_is_refused(tmp_path):
    ct_series(tmp_path / "good", PatientID="A")
    ct_series(tmp_path / "offset", PatientID="B", RescaleIntercept=0)
    with pytest.raises(ldct_ext.InputError, match=r"offset.*not Hounsfield"):
        Split(tmp_path, "A")


def test_the_full_dose_image_cannot_reach_the_sampler(tmp_path):
    workflow = train("ldct_ddpm", pairs(tmp_path / "data"), tmp_path / "out", finetune=True)
    evaluator, batch = workflow.evaluator, next(iter(workflow.evaluator.data_loader))
    evaluator.state.batch = batch
    honest, blinded = (
        evaluator._iteration(evaluator, batch | {"label": batch["label"] * factor})[0]["pred"]
        for factor in (1, torch.nan)
    )
    assert torch.equal(blinded, honest)


def test_training_never_overwrites_a_bundle_or_another_run(tmp_path, routine):
    copy_bundle("ldct_ddpm", tmp_path / "copy")
    with pytest.raises(ldct_ext.InputError, match="never overwrites"):
        train(tmp_path / "copy", routine, tmp_path / "copy")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, routine):
    folder = tmp_path_factory.mktemp("finished")
    train("ldct_ddpm", routine, folder)
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 1}, "another 'seed'"),
        ({"train#inferer#skew": 3}, "another 'train'"),
        ({"validate#dataset#count": 2}, "another 'validate'"),
        ({"guard": None}, "another 'guard'"),
        ({"inferer#steps": 2, "iterations": 2}, "another 'inferer'"),
        ({"held_out": "HEADER-ID-0,HEADER-ID-1"}, "other patients"),
    ],
)
def test_a_run_is_neither_resumed_nor_republished_under_other_settings(finished, routine, settings, message):
    before = {path: path.read_bytes() for path in finished.rglob("*.*")}
    with pytest.raises(ldct_ext.InputError, match=message):
        train("ldct_ddpm", routine, finished, **{"iterations": 3} | settings)
    assert {path: path.read_bytes() for path in finished.rglob("*.*")} == before


def test_a_moved_run_goes_on_from_its_own_config(tmp_path, finished):
    shutil.copytree(finished, tmp_path / "moved")
    run_config(tmp_path / "moved", "training", "train", output_dir=tmp_path / "moved", iterations=3)
    assert last_checkpoint(tmp_path / "moved")["iteration"] == 3


def test_the_seed_alone_decides_the_weights(tmp_path, routine, finished):
    for seed in (0, 1):
        torch.rand(5)
        train("ldct_ddpm", routine, tmp_path / str(seed), seed=seed)
        same = (tmp_path / str(seed) / "models/model.pt").read_bytes() == (finished / "models/model.pt").read_bytes()
        assert same == (seed == 0)


def test_a_run_that_diverges_publishes_nothing(tmp_path, routine):
    with pytest.raises(ldct_ext.InputError, match="diverged"):
        train("ldct_ddpm", routine, tmp_path, learning_rate=1e12, iterations=4)
    assert not list(tmp_path.iterdir())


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
