"""Bad input, interrupted runs, and what must never be overwritten."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import TORCHRUN, ct_image, ct_series, hu_in, images_in, noisy, save

import ldct_ext
from ldct_ext.bundle.writing import copy_bundle
from ldct_ext.scans.dicom.discovery import find_series
from ldct_ext.scans.staging import staged


def test_missing_and_empty_input(tmp_path, ldct):
    assert "absent: no such file" in ldct("denoise", tmp_path / "absent", tmp_path / "out", fails=True)
    (tmp_path / "notes.txt").write_text("not a scan")
    assert "no CT slices" in ldct("denoise", tmp_path, tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("length", [0, 100, 140, 400, 700, 2000, -2])
def test_a_cut_file_stops_its_series_and_no_other(tmp_path, ldct, length):
    cut = ct_series(tmp_path / "in" / "bad") / "002.dcm"
    cut.write_bytes(cut.read_bytes()[:length])
    ct_series(tmp_path / "in" / "good", count=2)
    message = ldct("denoise", tmp_path / "in", tmp_path / "out", fails=True)
    assert str(cut) in message and "\n" not in message
    assert len([path for path in (tmp_path / "out").rglob("*") if path.is_file()]) == 2


@given(length=st.integers(0, 900))
def test_a_header_cut_anywhere_is_noticed(tmp_path_factory, length):
    folder = ct_series(tmp_path_factory.mktemp("cut"), count=2)
    (folder / "001.dcm").write_bytes((folder / "001.dcm").read_bytes()[:length])
    inventory = find_series(folder)
    assert not inventory.series if inventory.failures else len(inventory.series[0].frames) == 2


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"RescaleIntercept": 0}, "not Hounsfield"),
        ({"RescaleSlope": None}, "RescaleSlope"),
        ({"PixelSpacing": [0, 0]}, "PixelSpacing"),
        ({"Rows": 60000, "Columns": 60000}, "limit"),
        ({"NumberOfFrames": 10**9}, "limit"),
    ],
)
def test_impossible_headers_are_refused_by_name(tmp_path, ldct, tags, cause):
    message = ldct("denoise", save(ct_image(noisy(), **tags), tmp_path / "a.dcm"), tmp_path / "out", fails=True)
    assert "a.dcm" in message and cause in message and not images_in(tmp_path / "out")


def test_a_rerun_skips_what_is_done_and_never_overwrites(tmp_path, ldct):
    source, target = ct_series(tmp_path / "in"), tmp_path / "in" / "out"
    ldct("denoise", source, target)
    first = hu_in(target)
    ct_series(source / "more", count=1)
    output = ldct("denoise", source, target)
    assert "1 series written (1 slices), 1 already done" in output and "already the result" in output
    assert "--overwrite" in ldct("denoise", source, target, "--raw", fails=True)
    assert np.array_equal(hu_in(next(target.glob("series-*"))), first)
    ldct("denoise", source, target, "--raw", "--overwrite")
    assert len(images_in(target)) == 4 and not np.array_equal(hu_in(next(target.glob("series-*"))), first)


def test_a_series_that_has_grown_is_not_taken_as_done(tmp_path, ldct):
    source = ct_series(tmp_path / "in", SeriesInstanceUID="1.2.3.4")
    ldct("denoise", source, tmp_path / "out")
    save(ct_image(noisy(), z=6), source / "late.dcm")
    assert "--overwrite" in ldct("denoise", source, tmp_path / "out", fails=True)


def test_a_full_disk_keeps_the_earlier_output(tmp_path, ldct, monkeypatch):
    source = ct_series(tmp_path / "in")
    ldct("denoise", source, tmp_path / "out")
    before, write = hu_in(tmp_path / "out"), pydicom.dcmwrite

    def fill_up(path, image, **options):
        if path.name == "00003.dcm":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, image, **options)

    monkeypatch.setattr(pydicom, "dcmwrite", fill_up)
    assert "No space left" in ldct("denoise", source, tmp_path / "out", "--raw", "--overwrite", fails=True)
    assert np.array_equal(hu_in(tmp_path / "out"), before)


def test_a_killed_run_leaves_no_series_and_the_next_finishes(tmp_path, ldct):
    source, target = ct_series(tmp_path / "in", count=8), tmp_path / "out"
    with subprocess.Popen([sys.executable, "-m", "ldct_ext", "denoise", source, target, "--steps", "150"]) as process:
        while process.poll() is None and not list(target.rglob("*.dcm")):
            time.sleep(0.01)
        process.kill()
    assert [path.name[0] for path in target.iterdir()] == ["."]
    ldct("denoise", source, target)
    assert len(list(target.iterdir())) == 1 and len(images_in(target)) == 8


@pytest.mark.filterwarnings("ignore")
def test_header_text_never_chooses_a_path(tmp_path):
    hostile = dict.fromkeys(("SeriesInstanceUID", "SeriesDescription", "PatientID"), "../../escape")
    ldct_ext.denoise(ct_series(tmp_path / "in", count=1, **hostile), tmp_path / "deep" / "er" / "out")
    assert len(images_in(tmp_path / "deep" / "er" / "out")) == 1 and not list(tmp_path.rglob("*escape*"))


def test_a_checkpoint_with_pickled_code_is_not_run(tmp_path, ldct):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    copy_bundle("ldct_ddpm", tmp_path / "bundle")
    torch.save({"weight": Code()}, tmp_path / "bundle" / "models" / "model.pt")
    arguments = ("denoise", ct_series(tmp_path / "in"), tmp_path / "out", "--bundle", tmp_path / "bundle")
    assert "more than tensors" in ldct(*arguments, fails=True) and not (tmp_path / "ran").exists()


def test_torchrun_does_each_series_once_even_if_one_fails(tmp_path):
    for name in "abcd":
        ct_series(tmp_path / "in" / name, count=2, RescaleIntercept=0 if name == "b" else -1024)
    command = [*TORCHRUN, "-m", "ldct_ext", "denoise", tmp_path / "in", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and "3 series written (6 slices), 0 already done" in result.stdout
    assert len(images_in(tmp_path / "out")) == 6


def test_a_python_call_inside_someone_elses_torchrun_does_all_of_its_own_input(tmp_path, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "theirs", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert len(ldct_ext.denoise(ct_series(tmp_path / "in"), tmp_path / "out").written) == 1


def test_files_of_one_series_denoised_one_by_one_do_not_collide(tmp_path):
    for path in ct_series(tmp_path / "in").iterdir():
        ldct_ext.denoise(path, tmp_path / "out", overwrite=True)
    assert len(images_in(tmp_path / "out")) == 3


@pytest.mark.parametrize("content", [b"", bytes(100), bytes(9000), b"\x08\x00\x05\x00"], ids=len)
@pytest.mark.parametrize("places", ["IM{}", "{}/IM0001", "part{half}/1.2.{}"])
def test_a_lost_slice_holds_back_its_series_wherever_its_files_lie(tmp_path, content, places):
    paths = [tmp_path / "bad" / places.format(z, half=z // 2) for z in range(4)]
    for z, path in enumerate(paths):
        save(ct_image(noisy(), 2 * z), path)
    paths[2].write_bytes(content)
    good = ct_series(tmp_path / "good")
    inventory = find_series(tmp_path)
    assert [series.folder for series in inventory.series] == [good]
    assert inventory.failures == [f"{paths[2]}: the file is empty or cut short"]


def test_stray_files_and_pages_hold_back_nothing(tmp_path):
    ct_series(tmp_path, suffix="", SeriesInstanceUID="1.2.3.4")
    strays = {"LOCKFILE": b"", "notes1.txt": b"", "x.bin": b"\x02\x00\x01\x00" + b"x" * 300, "y": b"\x08\0\0\0" * 300}
    for name, content in strays.items():
        (tmp_path / name).write_bytes(content)
    geometry = dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))
    save(ct_image(noisy(), ImageType=["DERIVED", "SECONDARY", "OTHER"], **geometry), tmp_path / "page")
    inventory = find_series(tmp_path)
    assert len(inventory.whole()[0].frames) == 3 and {path.name for path in inventory.skipped} == {*strays, "page"}


def edit(path, **tags):
    image = pydicom.dcmread(path)
    image.update(tags)
    image.save_as(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda source, _: [edit(path, PatientName="Anonymous") for path in source.iterdir()],
        lambda source, _: edit(source / "002.dcm", InstitutionName="Elsewhere"),
        lambda source, _: edit(source / "002.dcm", PixelData=ct_image(noisy(7)).PixelData),
        lambda _, output: os.truncate(output / "00002.dcm", (output / "00002.dcm").stat().st_size - 2),
        lambda _, output: os.truncate(output / "00002.dcm", 0),
        lambda _, output: (output / "00003.dcm").unlink(),
    ],
    ids=["anonymised", "header", "pixels", "output cut", "output empty", "output missing"],
)
def test_done_means_this_very_source_and_a_whole_output(tmp_path, ldct, change):
    source = ct_series(tmp_path / "in")
    (written,) = ldct_ext.denoise(source, tmp_path / "out").written
    change(source, written.path)
    assert "add --overwrite" in ldct("denoise", source, tmp_path / "out", fails=True)
    ldct("denoise", source, tmp_path / "out", "--overwrite")
    assert [image.PatientName for image in images_in(tmp_path / "out")] == [i.PatientName for i in images_in(source)]
    assert "Already done" in ldct("denoise", source, tmp_path / "out")


@pytest.mark.parametrize("name", ["notes.txt", "00009.dcm", "contours/1.dcm"])
def test_overwrite_never_deletes_the_users_files(tmp_path, ldct, name):
    source = ct_series(tmp_path / "in", count=1)
    (written,) = ldct_ext.denoise(source, tmp_path / "out").written
    theirs = save(ct_image(noisy()), written.path / name)
    assert "never replaced" in ldct("denoise", source, tmp_path / "out", "--overwrite", fails=True)
    assert theirs.exists()


def test_sigterm_leaves_no_image_behind(tmp_path):
    code = """if True:
        import os, signal, sys, time
        from pathlib import Path
        from ldct_ext.jobs.runner import Batch
        from ldct_ext.scans.provenance import Derivation

        def process(stack):
            yield stack.read(0)
            while not list(Path(sys.argv[2]).rglob("*.dcm")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

        Batch(*map(Path, sys.argv[1:]), process, Derivation("a", "b", "c", ("d", "e")), False, False).run()
    """
    result = subprocess.run([sys.executable, "-c", code, ct_series(tmp_path / "in"), tmp_path / "out"], timeout=50)
    assert result.returncode == 128 + signal.SIGTERM and not list((tmp_path / "out").iterdir())


def test_staging_leaves_the_signals_alone_and_never_lists_the_output_folder(tmp_path, monkeypatch):
    listed = []
    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, lambda path, real=getattr(os, name): listed.append(str(path)) or real(path))  # noqa: B008
    handler = signal.getsignal(signal.SIGTERM)
    with staged(tmp_path / "a") as path:
        path.touch()
    assert str(tmp_path) not in listed and signal.getsignal(signal.SIGTERM) == handler
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_an_archive_is_refused_with_what_is_accepted(tmp_path, ldct):
    archive = shutil.make_archive(tmp_path / "scans", "zip", ct_series(tmp_path / "in"))
    message = ldct("denoise", archive, tmp_path / "out", fails=True)
    assert all(word in message for word in ("scans.zip", "DICOM", ".nii.gz", ".nrrd", ".mha", "unpack"))
