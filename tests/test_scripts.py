"""The experiments, in miniature."""

import csv
import runpy
import sys
from pathlib import Path

import pytest
from samples import pairs

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")

    return run


def rows_in(folder):
    with (folder / "table.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_sampler_sweep_fills_its_grid_and_resumes(tmp_path, script):
    arguments = (
        "sampler_sweep.py",
        pairs(tmp_path / "data"),
        tmp_path / "out",
        "--slices",
        1,
        "--crop",
        32,
        "--steps",
        2,
    )
    script(*arguments)
    first = rows_in(tmp_path / "out")
    assert len(first) == 6 * 2 * 2 and {(row["invert"], row["calls"]) for row in first} == {
        ("False", "2"),
        ("True", "4"),
    }
    script(*arguments, 3)
    assert [row for row in rows_in(tmp_path / "out") if row["steps"] == "2"] == first  # the very same timings
    assert all((tmp_path / "out" / name).exists() for name in ("curves.png", "strip.png", "mlruns.db"))


def test_ablations_train_and_tabulate(tmp_path, script):
    data = pairs(tmp_path / "data")
    script("ablations.py", data, data, tmp_path / "out", "--iterations", 1, "--variants", "no_tam", "--slices", 1)
    assert [(row["seed"], row["calls"]) for row in rows_in(tmp_path / "out")] == [("1", "10"), ("0", "10")]
