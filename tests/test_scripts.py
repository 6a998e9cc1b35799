"""The experiments, in miniature."""

import csv
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import TINY_TRAINING, ct_series, pairs, write_json

from ldct_ext.data.layouts import find_cases
from ldct_ext.workflows.budget import BudgetHandler, spent

SCRIPTS = Path(__file__).parents[1] / "scripts"
TINY = ["--set", *(f"{name}={json.dumps(value)}" for name, value in TINY_TRAINING.items() if name != "iterations")]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")

    run.module = lambda name: runpy.run_path(str(SCRIPTS / name))
    return run


def rows_in(folder, name="table"):
    with (folder / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_sampler_sweep_fills_its_grid_and_resumes(tmp_path, script):
    arguments = "sampler_sweep.py", pairs(tmp_path / "data"), tmp_path / "out", "--slices", 2, "--crop", 32
    script(*arguments, "--steps", 2)
    *first, default = rows_in(tmp_path / "out")
    assert len(first) == 5 * 2 * 2 and (default["regime"], default["calls"]) == ("default", "1")
    assert {(row["invert"], row["calls"]) for row in first} == {("False", "2"), ("True", "4")}
    assert [float(row["latent_hu"]) > 0 for row in first if row["latent_hu"]] == [True]
    script(*arguments, "--full-to", 2, "--steps", 2, 3)
    rows = rows_in(tmp_path / "out")
    assert [row for row in rows if row["steps"] == "2"] == first  # the very same timings
    assert [row["sampler"] for row in rows if row["steps"] == "3"] == ["ddim", "ddim"]
    assert all((tmp_path / "out" / name).exists() for name in ("curves.png", "strip.png", "mlruns.db"))


def test_ablations_train_and_tabulate(tmp_path, script):
    data, options = pairs(tmp_path / "data"), ["--iterations", 3, "--variants", "no_tam", "--seeds", 1, "--slices", 1]
    script("ablations.py", data, data, tmp_path / "out", *options, *TINY)
    (row,) = rows_in(tmp_path / "out", "effects")
    assert row["calls"] == "10" and float(row["live_weights"]) > 0.5 and float(row["deepest_hu"]) > 0


def test_each_effect_stands_beside_the_spread_between_seeds(script):
    gains = [("t10", 4.0), ("t10", 4.2), ("no_tam", 3.5), ("no_tam", 3.9)]
    rest = {"ssim": 1, "calls": 10, "live_weights": 1, "deepest_hu": 1}
    table = script.module("ablations.py")["effects"]([{"variant": name, "gain": gain} | rest for name, gain in gains])
    assert np.allclose([(row["effect"], row["spread"]) for row in table], [(0, 0.2), (-0.4, 0.4)])


def test_baselines_are_scored_for_each_dose_on_other_patients_and_resume(tmp_path, script):
    for patient in "AB":
        for name, noise in (("full", 10), ("half", 20), ("tenth", 60)):
            ct_series(tmp_path / patient / name, noise=noise)
    listed = [
        {"image": f"{patient}/{name}", "label": f"{patient}/full", "patient": patient, "dose": dose}
        for patient in "AB"
        for name, dose in (("half", 0.5), ("tenth", 0.1))
    ]
    data, out = write_json(tmp_path / "list.json", {"training": listed}), tmp_path / "out"
    arguments = "baselines.py", data, data, out, "--methods", "edcnn", *TINY, "--seconds"
    script(*arguments, 0.2)
    rows, first = rows_in(out), spent(out / "edcnn")
    assert [(row["dose"], row["method"]) for row in rows] == [
        (d, m) for d in ("0.5", "0.1") for m in ("input", "EDCNN")
    ]
    assert float(rows[0]["psnr"]) > float(rows[2]["psnr"]) and rows[1]["parameters"] == "80961"
    assert first["seconds"] >= 0.2 and rows[1]["steps"] == str(first["steps"]) and (out / "mlruns.db").exists()
    assert "Left out 1 of the 2 patients" in (out / "table.md").read_text()
    script(*arguments, 0.2)
    assert spent(out / "edcnn") == first
    with pytest.raises(SystemExit, match="other settings"):
        script(*arguments, 0.1)


def test_contrast_kept_is_the_share_of_a_lesion_that_is_left(tmp_path, script):
    body = np.pad(np.full((140, 140), 60.0), 10, constant_values=-1000)
    for name, noise in (("low", 20), ("full", 5)):
        ct_series(tmp_path / "A" / name, slices=body + np.random.default_rng(noise).normal(0, noise, (3, 160, 160)))
    kept = script.module("baselines.py")["contrast_kept"](
        lambda stack: (0.6 * hu for hu in stack), find_cases(tmp_path)
    )
    assert list(kept.values()) == pytest.approx([0.6] * 3, abs=1e-3)


def test_a_budget_resumes_its_schedule(tmp_path):
    for seconds, rate in ((0, 0), (2.5, 0.5), (50, 0.5), (100, 0)):
        write_json(tmp_path / "budget.json", {"seconds": seconds, "steps": 7})
        assert BudgetHandler(100, tmp_path, None).rate(7) == pytest.approx(rate)
