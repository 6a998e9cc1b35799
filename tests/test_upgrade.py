"""Bundles and runs that earlier versions made. The scripts in tests/data wrote them."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import ct_series, hu_in, last_checkpoint, pairs, run_config, train, write_json

import ldct_ext
from ldct_ext.bundle import load_denoiser, read_config
from ldct_ext.bundle.files import SHIPPED, read_json
from ldct_ext.bundle.format1 import upgraded

TRAINED = ["ldct_ddpm", "cecdm", "redcnn", "unconditional", "paper", "cecdm_paper", "guard"]
SPACING = 2, 0.8, 0.8


@pytest.fixture(autouse=True)
def old_folder(tmp_path, monkeypatch):
    for path in Path(__file__).parent.glob("data/*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def old_pixels(name):
    return np.load("pixels.npz")[name] / 8


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", [*TRAINED, "retrofit"])
def test_an_old_run_gives_its_old_pixels_before_and_after_an_upgrade(ldct, name):
    run, low = Path("runs", name), old_pixels("input")
    raw, guarded = old_pixels(f"{name}/raw"), old_pixels(f"{name}/guarded")
    assert np.abs(raw - low).max() > 3 and np.abs(raw - guarded).max() > 1.5
    assert np.abs(ldct_ext.denoise_array(low, SPACING, run, raw=True) - raw).max() < 1
    assert np.abs(ldct_ext.denoise_array(low, SPACING, run) - guarded).max() < 0.5

    originals = contents(run)
    assert "inference.json" in ldct("upgrade", run)
    run_config(run, "inference", "inference", dataset_dir=ct_series(Path("in"), slices=low), output_dir="out")
    assert np.abs(hu_in(Path("out")) - guarded).max() <= 1

    assert "fades faint lesions" in (run / "configs/metadata.json").read_text()
    once = contents(run)
    assert "up to date" in ldct("upgrade", run) and contents(run) == once
    for path, content in originals.items():
        assert content in (once[path], once.get(run / "before_upgrade" / path.relative_to(run)))


@pytest.mark.parametrize("own_config", [True, False], ids=["from its own config", "by the same command"])
@pytest.mark.parametrize("name", TRAINED)
def test_an_old_run_resumes(ldct, routine, name, own_config):
    run, (bundle, overlays, settings) = Path("runs", name), json.loads(Path("commands.json").read_text())[name]
    before = last_checkpoint(run)
    changes = {"dataset_dir": routine, "output_dir": run, "iterations": before["iteration"] + 2}
    if own_config:
        ldct("upgrade", run)
        run_config(run, "training", "train_guard" if name == "guard" else "train", **changes)
    else:
        ldct("upgrade", Path("bundles", bundle))
        run_config(Path("bundles", bundle), "training", "train", *overlays, **settings | changes)
    after = last_checkpoint(run)
    assert (after["iteration"], after["patients"]) == (before["iteration"] + 2, before["patients"])
    moves = torch.stack([(after["network"][key] - old).abs().max() for key, old in before["network"].items()])
    assert 0 < moves.max() < 0.1
    assert np.isfinite(ldct_ext.denoise_array(old_pixels("input"), SPACING, run)).all()


@pytest.mark.parametrize("name", ["ldct_ddpm", "cecdm"])
@pytest.mark.parametrize("version", ["0.3.0", "0.4.0", "0.5.0"])
def test_a_later_run_gives_its_pixels_and_resumes_with_no_upgrade(routine, version, name):
    run, pixels = Path(version, name), np.load(f"{version}/pixels.npz")
    assert np.abs(pixels[name] - pixels["input"]).max() > 3
    assert np.abs(ldct_ext.denoise_array(pixels["input"], SPACING, run, device="cpu") - pixels[name]).max() < 0.05
    run_config(run, "training", "train", dataset_dir=routine, output_dir=run, iterations=32)
    assert last_checkpoint(run)["iteration"] == 32


def test_todays_config_says_how_to_resume_an_old_run(routine):
    with pytest.raises(ldct_ext.InputError, match=r"ldct upgrade runs/cecdm.*runs/cecdm/configs/train\.json"):
        train("cecdm", routine, "runs/cecdm")


@pytest.mark.parametrize("name", ["ldct_ddpm", "cecdm"])
def test_an_upgraded_run_is_evaluated_and_fine_tuned(ldct, name):
    run, data = Path("runs", name), pairs(Path("pairs"))
    ldct("upgrade", run)
    run_config(run, "evaluation", "evaluate", dataset_dir=data, output_dir="report", mlflow=False)
    assert name in Path("report/summary.csv").read_text()
    train(run, data, "tuned", finetune=True, learning_rate=1e-9)
    tuned = ldct_ext.denoise_array(old_pixels("input"), SPACING, Path("tuned"))
    assert np.abs(tuned - old_pixels(f"{name}/guarded")).max() < 0.5


@pytest.mark.parametrize("overlay", ["corediff", "no_compound_loss", "no_sobel_cbam", "no_tam", "t1", "t200"])
def test_the_overlays_of_a_copied_old_bundle_train(ldct, routine, overlay):
    ldct("upgrade", "bundles/cecdm")
    small = {"network_def#backbone#widths": [4, 4], "guard#widths": [4, 4], "inferer#steps": 1}
    train(Path("bundles/cecdm"), routine, "out", overlay, **small)
    assert load_denoiser(Path("out")).name == read_json(Path(f"bundles/cecdm/configs/{overlay}.json"))["name"]


def test_the_users_own_edits_are_carried_over(ldct, routine):
    root = Path("runs/ldct_ddpm")
    stats = {"_target_": "StatsHandler", "name": "mine"}
    training = json.loads((root / "configs/train.json").read_text())
    training["imports"].append("$import math")
    training["batch_size"] = 3
    training["train"]["inferer"]["skew"] = "$math.pi"
    training["train"]["handlers"].append(stats)
    transforms = training["train"]["preprocessing"]["transforms"]
    transforms[3] |= {"noise_hu": [5, 9], "kept": 0.25}
    del transforms[1:3]
    training["validate"]["evaluator"]["val_handlers"] = [stats]
    write_json(root / "configs/train.json", training)
    inference = json.loads((root / "configs/inference.json").read_text())
    inference["denoiser"]["strength"] = 0.5
    write_json(root / "configs/inference.json", inference)
    datalist = write_json(root / "configs/scans.json", [{"image": "a"}])

    assert "before_upgrade" in ldct("upgrade", root)
    workflow = train(root, routine, "out")
    assert read_config(root / "configs/train.json")["batch_size"] == 3
    assert workflow.train_inferer.skew == np.pi and workflow.train_handlers[-1].logger.name == "mine"
    assert workflow.parser["validate#evaluator#val_handlers"] == [stats]
    _, lowering, *flips = workflow.train_preprocessing.transforms
    assert (lowering.noise_hu, lowering.label_share, len(flips)) == ([5, 9], 0.25, 2)
    assert load_denoiser(root).strength == 0.5 and json.loads(datalist.read_text()) == [{"image": "a"}]


def test_todays_configs_need_no_upgrade():
    for path in SHIPPED.glob("*/configs/*.json"):
        config = json.loads(path.read_text())
        assert upgraded(config) == config, path


def test_a_checkpoint_from_a_later_version_is_refused_and_nothing_changes(ldct):
    run = Path("runs/cecdm")
    torch.save(last_checkpoint(run) | {"format": 99}, run / "models/last.pt")
    before = contents(run)
    assert "later version" in ldct("upgrade", run, fails=True) and contents(run) == before
