import csv
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from mlflow import MlflowClient
from samples import ct_image, ct_series, nifti, noisy, pairs, run_config, save, write_json

import ldct_ext
from ldct_ext.bundle import NAMES, find_bundle


def table(folder, name):
    with (folder / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_methods_side_by_side(tmp_path, ldct):
    data = pairs(tmp_path / "data", BodyPartExamined="CHEST", ConvolutionKernel="B30f")
    ldct_ext.denoise(data, tmp_path / "ours")
    for patient, shift in (("A", 5), ("B", 7)):
        nifti(tmp_path / "other" / f"{patient}.nii", slices=[noisy(n, 10) + shift for n in range(3)])
    methods = (tmp_path / "ours", f"shifted={tmp_path / 'other'}", "--time", "shifted=1.5")
    ldct("evaluate", *methods, "--reference", data, "--output", tmp_path / "out", "--protocol", "full,benchmark")

    rows = {row["method"]: row for row in table(tmp_path / "out", "summary") if row["protocol"] == "full"}
    assert list(rows) == ["input", "ours", "shifted"] and float(rows["ours"]["gain"]) > 0
    assert [float(rows["shifted"][key]) for key in ("rmse", "bias_soft", "seconds")] == pytest.approx([6, 6, 1.5])
    assert float(rows["shifted"]["psnr"]) == pytest.approx(np.mean(20 * np.log10([4096 / 5, 4096 / 7])), abs=1e-3)
    slices = table(tmp_path / "out", "slices")
    assert len(slices) == 2 * 3 * 6 and {row["window_hu"] for row in slices} == {"[-1024, 3072]", "[-1350, 150]"}
    assert {row["group"] for row in table(tmp_path / "out", "groups")} == {"chest", "B30f"}
    assert all(row["over"] == "patients" and row["psnr_ci95"] for row in table(tmp_path / "out", "differences"))
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.count("<img") == page.count('src="data:image/png') > 0 and "http" not in page.split("<img")[0]
    assert "exists" in ldct("evaluate", *methods, "--reference", data, "--output", tmp_path / "out", fails=True)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ({"positions": [0, 4]}, "1 missing (at 2 mm)"),
        ({"count": 4}, "1 extra (at 6 mm)"),
        ({"slices": [noisy()[:48]] * 3}, "48x64"),
    ],
)
def test_a_slice_out_of_place_is_named(tmp_path, ldct, output, cause):
    folders = (
        "--reference",
        ct_series(tmp_path / "a"),
        "--input",
        ct_series(tmp_path / "b"),
        "--output",
        tmp_path / "out",
    )
    message = ldct("evaluate", ct_series(tmp_path / "method", **output), *folders, fails=True)
    assert "method" in message and cause in message and not (tmp_path / "out").exists()


def test_a_dose_is_not_passed_over_in_silence(tmp_path, ldct):
    scan = ct_series(tmp_path / "a")
    folders = ("--reference", scan, "--input", scan, "--output", tmp_path / "out")
    assert "--dose" in ldct("evaluate", scan, *folders, "--dose", 0.25, fails=True)


def test_an_extra_slice_of_another_size_is_named(tmp_path, ldct, caplog):
    save(ct_image(noisy()[:48], 9), ct_series(tmp_path / "method") / "extra.dcm")
    ldct("evaluate", tmp_path / "method", "--reference", pairs(tmp_path / "data", "A"), "--output", tmp_path / "out")
    assert "Not scored: 1 slices in" in caplog.text


def test_a_missing_patient_is_not_covered_by_another(tmp_path, ldct):
    data = pairs(tmp_path / "data")
    ldct_ext.denoise(data / "B", tmp_path / "ours")
    message = ldct("evaluate", tmp_path / "ours", "--reference", data, "--output", tmp_path / "out", fails=True)
    assert "has no scan for" in message and "A/low" in message


def test_users_text_stays_text(tmp_path, ldct):
    data = pairs(tmp_path / "data", ["=cmd<script>"], ConvolutionKernel="@<b>")
    ldct("evaluate", f"<i>={ct_series(tmp_path / 'm')}", "--reference", data, "--output", tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;" in page and not any(tag in page for tag in ("<script", "<b>", "<i>"))
    assert [table(tmp_path / "out", "slices")[0][key] for key in ("patient", "kernel")] == ["'=cmd<script>", "'@<b>"]


@pytest.mark.parametrize(("bundle", "raw"), list(zip(NAMES, (True, False), strict=True)))
def test_a_bundles_evaluation_agrees_with_its_output_folder(tmp_path, ldct, bundle, raw, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/shared.db")
    monkeypatch.chdir(tmp_path)
    data = pairs(tmp_path / "data")
    run_config(bundle, "evaluation", "evaluate", dataset_dir=data, output_dir=tmp_path / "direct", raw=raw)
    ldct_ext.denoise(data, tmp_path / "ours", bundle, raw=raw)
    ldct("evaluate", tmp_path / "ours", "--reference", data, "--output", tmp_path / "folder")
    direct, folder = (float(table(tmp_path / name, "summary")[1]["psnr"]) for name in ("direct", "folder"))
    assert direct == pytest.approx(folder, abs=0.01)
    (run,) = MlflowClient().search_runs(["1"])
    assert run.info.status == "FINISHED" and run.data.metrics["redcnn/output/psnr"] == pytest.approx(direct, abs=1e-3)


def test_routine_scans_are_evaluated_at_a_simulated_dose(tmp_path):
    data = ct_series(tmp_path / "data", noise=10)
    run_config("ldct_ddpm", "evaluation", "evaluate", dataset_dir=data, output_dir=tmp_path, simulate=0.5, mlflow=False)
    assert table(tmp_path, "slices")[0]["dose"] == "0.5" and "simulated" in (tmp_path / "report.html").read_text()


def evaluate(data, output, bundle="ldct_ddpm", **settings):
    return run_config(bundle, "run", "evaluate", dataset_dir=data, output_dir=output, mlflow=False, **settings)


def test_stock_metrics_and_handlers_are_added_by_json_alone(tmp_path):
    pair = "$monai.handlers.from_engine(['pred', 'label'])"
    overlay = {
        "validate#key_metric": {
            "val_psnr": {"_target_": "PeakSignalToNoiseRatio", "max_val": 400, "output_transform": pair}
        },
        "validate#additional_metrics": {
            "input_mae": {"_target_": "MeanAbsoluteError", "output_transform": pair.replace("pred", "image")}
        },
        "validate#postprocessing": {
            "_target_": "ScaleIntensityRanged",
            "keys": ["pred", "label"],
            **{"a_min": -160, "a_max": 240, "b_min": -160, "b_max": 240, "clip": True},
        },
        "validate#handlers": [{"_target_": "StatsHandler", "iteration_log": False}],
    }
    root = find_bundle("ldct_ddpm")
    configs = [str(root / "configs" / "evaluate.json"), str(write_json(tmp_path / "more.json", overlay))]
    settings = {"bundle_root": root, "dataset_dir": pairs(tmp_path / "data"), "output_dir": tmp_path, "mlflow": False}
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", str(configs)]
    command += [f"--{name}={value}" for name, value in settings.items()]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "Epoch[1] Metrics" in printed and "cannot be told" in printed
    psnr, mae = (float(re.findall(rf"^{name}: (\S+)", printed, re.M)[0]) for name in ("val_psnr", "input_mae"))
    assert psnr == pytest.approx(float(table(tmp_path, "summary")[1]["psnr"]), abs=1e-3)
    errors = [np.abs(noisy(n, 40) - noisy(n, 10).clip(-160, 240)).mean() for n in range(3)]
    assert mae == pytest.approx(np.mean(errors), rel=1e-4)


def test_a_trained_bundle_is_scored_on_other_patients_only(tmp_path, capsys):
    run, data = shutil.copytree(find_bundle("ldct_ddpm"), tmp_path / "run"), pairs(tmp_path / "data", ["L001", "L002"])
    write_json(run / "split.json", {"training": ["3mm/L001/full", "L003"], "validation": ["L002"]})
    evaluate(data, tmp_path / "out", run)
    assert {row["patient"] for row in table(tmp_path / "out", "slices")} == {"L002"}
    for text in (capsys.readouterr().out, (tmp_path / "out" / "report.html").read_text()):
        assert "Left out 1 of the 2 patients" in text
    with pytest.raises(ldct_ext.InputError, match="trained on every one"):
        evaluate(data / "L001", tmp_path / "seen", run)
    evaluate(data, tmp_path / "seen", run, patients="L001")
    assert "these figures flatter it" in (tmp_path / "seen" / "report.html").read_text()
