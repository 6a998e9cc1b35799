"""Reading and writing in other processes, as a long series is on a machine with many cores."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loky
import numpy as np
import pydicom
import pytest
from samples import ct_series, enhanced_ct, hu_in, images_in, noisy, save

import ldct_ext
from ldct_ext.jobs.workers import Helpers


def use_helpers(monkeypatch):
    monkeypatch.setattr(Helpers, "for_slices", lambda _: Helpers(2))


def test_helpers_write_the_same_files(tmp_path, monkeypatch):
    ct_series(tmp_path / "in" / "classic", count=12)
    save(enhanced_ct([noisy(n) for n in range(9)], range(9, 0, -1)), tmp_path / "in" / "enhanced" / "1.dcm")
    ldct_ext.denoise(tmp_path / "in", tmp_path / "alone")
    use_helpers(monkeypatch)
    ldct_ext.denoise(tmp_path / "in", tmp_path / "helped")
    paths = [path.relative_to(tmp_path / "alone") for path in (tmp_path / "alone").rglob("*.dcm")]
    assert len(paths) == len(images_in(tmp_path / "helped")) == 13
    for path in paths:
        alone, helped = (pydicom.dcmread(tmp_path / run / path) for run in ("alone", "helped"))
        assert (alone.PixelData, alone.SourceImageSequence) == (helped.PixelData, helped.SourceImageSequence)


def test_all_threads_and_series_share_the_same_few_processes():
    pids = set()
    for helpers in (Helpers(2), Helpers(2)):
        with ThreadPoolExecutor(4) as threads:
            pids |= set(threads.map(helpers, [os.getpid] * 20))
    assert len(pids) <= 2 and os.getpid() not in pids


def test_helpers_follow_the_working_folder(tmp_path, monkeypatch):
    use_helpers(monkeypatch)
    for noise in (10, 40):
        source = ct_series(tmp_path / str(noise) / "in", noise=noise)
        monkeypatch.chdir(source.parent)
        ldct_ext.denoise("in", "out", strength=0)
        assert np.array_equal(hu_in(Path("out")), hu_in(source))


def test_a_helpers_error_names_the_file_and_leaves_no_series(tmp_path, monkeypatch):
    use_helpers(monkeypatch)
    damaged = ct_series(tmp_path / "in", count=6) / "003.dcm"
    damaged.write_bytes(damaged.read_bytes()[:-500])
    with pytest.raises(ldct_ext.InputError, match=r"003\.dcm: its pixels are cut short"):
        ldct_ext.denoise(tmp_path / "in", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os; from ldct_ext.jobs.workers import Helpers; print(Helpers(2)(os.getppid) == os.getpid())"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout == "True\n"


@pytest.mark.parametrize(
    ("cores", "slices", "daemon", "count"),
    [(2, 500, False, 1), (8, 500, False, 4), (64, 500, False, 6), (64, 20, False, 1), (64, 500, True, 1)],
)
def test_helpers_start_only_where_they_can_and_would_pay(monkeypatch, cores, slices, daemon, count):
    monkeypatch.setattr(loky, "cpu_count", lambda: cores)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", daemon)
    assert Helpers.for_slices(slices).count == count
