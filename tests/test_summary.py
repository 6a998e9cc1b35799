"""What `ldct denoise` says of each scan, and what it does once they are written."""

import re

import nibabel
import numpy as np
import pytest
from dicom_peers import LOOPBACK, storescp
from hypothesis import given
from hypothesis import strategies as st
from samples import ct_series, hu_in, images_in, nifti
from scipy import ndimage

import ldct_ext
from ldct_ext.jobs.noise import NoiseMeter

RADIUS = np.hypot(*(np.indices((128, 128)) - 63.5))
DISC = np.where(RADIUS < 56, 40, -1000) + 300.0 * (RADIUS < 8)


def white(seed):
    return np.random.default_rng(seed).normal(size=DISC.shape)


@given(sigma=st.floats(2, 100), share=st.floats(0.2, 1), grain=st.floats(0, 0.8), fill=st.sampled_from([0, -3024]))
def test_noise_is_that_of_flat_tissue_before_and_after(sigma, share, grain, fill):
    meter = NoiseMeter(3)
    for seed in range(3):
        noise = ndimage.gaussian_filter(white(seed), grain)
        meter.add(*(np.where(RADIUS > 62, fill, DISC + noise * scale * sigma / noise.std()) for scale in (1, share)))
    assert meter.noise() == pytest.approx((sigma, share * sigma), rel=0.1)  # the flattest regions read low


def test_each_series_has_its_noise_printed_and_returned(tmp_path, ldct):
    source = ct_series(tmp_path / "in", slices=[DISC + 25 * white(n) for n in range(3)])
    (written,) = ldct_ext.denoise(source, tmp_path / "out").written
    tissue = (RADIUS > 14) & (RADIUS < 50)
    assert written.noise_before == pytest.approx(25, rel=0.05) and written.source == source and not written.unchanged
    # The flattest regions read low, and most where the noise that is left is coarse.
    assert written.noise_after == pytest.approx(hu_in(written.path)[:, tissue].std(), rel=0.15)
    figures = f"noise {written.noise_before:.1f} -> {written.noise_after:.1f} HU"
    assert figures in ldct("denoise", source, tmp_path / "again")


@pytest.mark.parametrize(("noise", "options"), [(0, ()), (25, ("--strength", 0))])
def test_a_scan_that_is_not_improved_is_written_and_called_unchanged(tmp_path, ldct, noise, options):
    slices = [(DISC + noise * white(n)).round() for n in range(2)]
    ct_series(tmp_path / "in", count=2, slices=slices, SeriesDescription="Head")
    nifti(tmp_path / "in" / "a.nii", slices=slices)
    output = ldct("denoise", tmp_path / "in", tmp_path / "out", *options)
    assert output.count("HU, unchanged") == 2 and "2 of them unchanged" in output
    assert {image.SeriesDescription for image in images_in(tmp_path / "out")} == {"Head [unchanged]"}
    volume = nibabel.load(tmp_path / "out" / "a.nii")
    assert b"[unchanged]" in volume.header["descrip"].item()
    assert np.array_equal(hu_in(tmp_path / "out"), slices) and np.array_equal(volume.get_fdata().T, slices)
    assert (
        len(re.findall(r"Already done.*unchanged", ldct("denoise", tmp_path / "in", tmp_path / "out", *options))) == 2
    )


def test_a_change_to_one_slice_is_never_thrown_away():
    meter = NoiseMeter(40)
    for index in range(40):
        meter.add(DISC, DISC + 5 * (index == 1))
    assert not meter.is_futile()


def test_a_slight_simulated_noise_is_kept(tmp_path):
    source = ct_series(tmp_path / "in", count=1, slices=[DISC + 8 * white(0)])
    (written,) = ldct_ext.simulate(source, tmp_path / "out", 0.98).written
    assert not written.unchanged and not np.array_equal(hu_in(written.path), hu_in(source))


def test_a_preview_shows_the_longest_scan_and_survives_a_rerun(tmp_path, ldct):
    ct_series(tmp_path / "in" / "short", count=1)
    ct_series(tmp_path / "in" / "long", count=2)
    for _ in range(2):
        ldct("denoise", tmp_path / "in", tmp_path / "out", "--preview")
        (page,) = (tmp_path / "out").rglob("*.html")
        assert page.parent.name == "long" and page.with_suffix("").is_dir()


def test_a_named_preview_replaces_nothing_and_a_bad_name_is_refused_first(tmp_path, ldct):
    arguments = ("denoise", nifti(tmp_path / "in.nii"), tmp_path / "out.nii", "--preview")
    assert ".html" in ldct(*arguments, tmp_path / "page.txt", fails=True) and not (tmp_path / "out.nii").exists()
    assert "page.html" in ldct(*arguments, tmp_path / "page.html")
    assert "exists" in ldct(*arguments, tmp_path / "page.html", fails=True)


def test_what_was_written_is_sent_even_if_another_series_failed(tmp_path, ldct):
    ct_series(tmp_path / "in" / "good", count=2)
    ct_series(tmp_path / "in" / "bad", RescaleSlope=None)
    with storescp(tmp_path / "archive") as port:
        arguments = ("denoise", tmp_path / "in", tmp_path / "out", "--send-to", f"PACS@{LOOPBACK}:{port}")
        assert "RescaleSlope" in ldct(*arguments, fails=True)
    assert len(images_in(tmp_path / "archive")) == 2
    assert np.array_equal(hu_in(tmp_path / "archive"), hu_in(tmp_path / "out"))
