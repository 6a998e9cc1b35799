"""The application on the real MONAI Deploy SDK, in its own environment. `make test-deploy` runs these."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from samples import ct_image, ct_series, images_in, noisy, save

import ldct_ext
from ldct_ext.bundle import NAMES

ROOT = Path(__file__).parents[1]


def deploy(source, target, bundle="ldct_ddpm"):
    command = ["make", "deploy", f"INPUT={source}", f"OUTPUT={target}", f"BUNDLE={bundle}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"MAKEFLAGS": ""})


def pixels_by_source(folder):
    return {image.SourceImageSequence[0].ReferencedSOPInstanceUID: image.pixel_array for image in images_in(folder)}


@pytest.mark.parametrize("bundle", NAMES)
def test_the_same_pixels_as_the_command_line(tmp_path, bundle):
    source = ct_series(tmp_path / "my scans")
    save(ct_image(noisy(), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), source / "localizer.dcm")
    for phase, z in np.ndindex(3, 2):
        save(ct_image(noisy(phase + 3 * z), 2 * z, AcquisitionNumber=phase), source / "phases" / f"{phase}{z}.dcm")
    result = deploy(source, tmp_path / "deployed", bundle)
    assert result.returncode == 0 and "2 series written (9 slices)" in result.stdout, result.stderr
    ldct_ext.denoise(source, tmp_path / "direct", bundle)
    np.testing.assert_equal(pixels_by_source(tmp_path / "deployed"), pixels_by_source(tmp_path / "direct"))


def test_a_bad_series_fails_the_run_and_not_the_others(tmp_path):
    ct_series(tmp_path / "in" / "bad", RescaleIntercept=0), ct_series(tmp_path / "in" / "good")
    result = deploy(tmp_path / "in", tmp_path / "out")
    assert result.returncode and "not Hounsfield" in result.stderr and len(images_in(tmp_path / "out")) == 3
