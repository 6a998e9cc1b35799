"""Reading and writing beside the process: in threads, or in other processes as on a machine with many cores."""

import multiprocessing
import os
import subprocess
import sys
import weakref
from itertools import islice
from pathlib import Path

import loky
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from samples import ct_image, ct_series, enhanced_ct, hu_in, images_in, noisy, save

import ldct_ext
from ldct_ext.jobs.streaming import QUEUED, THREADS, Workers, stream
from ldct_ext.scans.stack import array_stack
from ldct_ext.scans.volumes.volume import VolumeSlice


def in_place(volume, process):
    slices = [VolumeSlice(view, 1.0, 0.0) for view in volume]

    def sink(index, before, after):
        return lambda: slices[index].overwrite(before, after)

    stream(array_stack(volume, (1, 1, 1)), slices, process, sink, Workers())


@given(count=st.integers(1, 200), batch=st.integers(1, 64), reach=st.integers(0, 3))
def test_a_volume_is_overwritten_rightly_while_a_batch_is_read_ahead(count, batch, reach):
    volume = np.random.default_rng(count).integers(0, 99, (count, 2, 2)).astype(np.float32)
    wanted = [volume[max(n - reach, 0) : n + reach + 1].sum(0) for n in range(count)]
    alive = []

    def sum_of_neighbours(stack):
        unread, window = enumerate(stack), {}
        for start in range(0, count, batch):
            for index, hu in islice(unread, batch + (reach if start == 0 else 0)):
                window[index] = hu
                alive.append(weakref.ref(hu))
            for n in range(start, min(start + batch, count)):
                yield sum(hu for index, hu in window.items() if abs(index - n) <= reach)
                window.pop(n - reach, None)
            assert sum(hu() is not None for hu in alive) <= 2 * reach + (QUEUED + 1) * THREADS + 2

    in_place(volume, sum_of_neighbours)
    assert np.array_equal(volume, wanted)


def test_a_process_is_never_given_an_overwritten_slice():
    with pytest.raises(RuntimeError, match="asked for again"):
        in_place(np.zeros((3, 2, 2)), lambda stack: (stack.read(0) + 1 for _ in range(3)))


def test_a_process_that_stops_early_is_an_error():
    with pytest.raises(ValueError, match="shorter"):
        in_place(np.zeros((3, 2, 2)), lambda stack: islice(stack, 2))


def use_processes(monkeypatch):
    monkeypatch.setattr(Workers, "for_dicom", lambda _: Workers(2))


def test_processes_write_the_same_files_as_threads(tmp_path, monkeypatch):
    ct_series(tmp_path / "in" / "classic", count=12)
    save(enhanced_ct([noisy(n) for n in range(9)], range(9, 0, -1)), tmp_path / "in" / "enhanced" / "1.dcm")
    ldct_ext.denoise(tmp_path / "in", tmp_path / "threads")
    use_processes(monkeypatch)
    ldct_ext.denoise(tmp_path / "in", tmp_path / "processes")
    paths = [path.relative_to(tmp_path / "threads") for path in (tmp_path / "threads").rglob("*.dcm")]
    assert len(paths) == len(images_in(tmp_path / "processes")) == 13
    for path in paths:
        one, other = (pydicom.dcmread(tmp_path / run / path) for run in ("threads", "processes"))
        assert (one.PixelData, one.SOPInstanceUID) == (other.PixelData, other.SOPInstanceUID)


def test_all_series_share_the_same_few_processes():
    pids = {Workers(2).submit(os.getpid).result() for _ in range(20)}
    assert len(pids) <= 2 and os.getpid() not in pids


def test_processes_follow_the_working_folder(tmp_path, monkeypatch):
    use_processes(monkeypatch)
    for noise in (10, 40):
        source = ct_series(tmp_path / str(noise) / "in", noise=noise)
        monkeypatch.chdir(source.parent)
        ldct_ext.denoise("in", "out", strength=0)
        assert np.array_equal(hu_in(Path("out")), hu_in(source))


def test_an_error_in_a_process_names_the_file_and_leaves_no_series(tmp_path, monkeypatch):
    use_processes(monkeypatch)
    damaged = ct_image(noisy(), z=20)
    damaged.compress(uid.RLELossless)
    damaged.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
    save(damaged, ct_series(tmp_path / "in", count=8, SeriesInstanceUID=damaged.SeriesInstanceUID) / "last.dcm")
    with pytest.raises(ldct_ext.InputError, match=r"last\.dcm: its pixels .* cannot be decoded"):
        ldct_ext.denoise(tmp_path / "in", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os; from ldct_ext.jobs.streaming import Workers\n"
        "print(Workers(2).submit(os.getppid).result() == os.getpid())"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout == "True\n"


@pytest.mark.parametrize(
    ("cores", "slices", "daemon", "count"),
    [(2, 500, False, 0), (8, 500, False, 4), (64, 500, False, 6), (64, 20, False, 0), (64, 500, True, 0)],
)
def test_processes_start_only_where_they_can_and_would_pay(monkeypatch, cores, slices, daemon, count):
    monkeypatch.setattr(loky, "cpu_count", lambda: cores)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", daemon)
    assert Workers.for_dicom(slices).processes == count


def test_the_jobs_import_nothing_slow():
    code = "import sys, ldct_ext.jobs.runner; print(*{'torch', 'monai', 'scipy', 'nibabel', 'loky'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "\n"
