"""Other people's tools on what we write."""

import shutil
import subprocess

import nibabel
import numpy as np
import pytest
from samples import ct_image, enhanced_ct, hu_in, noisy, save

import ldct_ext


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def errors(path):
    report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
    assert "CTImage" in report
    return {line for line in report.splitlines() if line.startswith("Error")}


@needs("dciodvfy")
@pytest.mark.parametrize("image", [ct_image(noisy()), enhanced_ct([noisy()] * 2, [0, 2])], ids=["classic", "enhanced"])
def test_dciodvfy_finds_no_new_error(tmp_path, image):
    (written,) = ldct_ext.denoise(save(image, tmp_path / "in.dcm"), tmp_path / "out").written
    assert errors(written.path / "00001.dcm") <= errors(tmp_path / "in.dcm")


@needs("dcm2niix")
def test_dcm2niix_reads_the_inputs_geometry(tmp_path):
    source = tmp_path / "in"
    for n in range(3):  # dcm2niix orders slices by InstanceNumber, and ties by the directory's order
        save(ct_image(noisy(n), 2.0 * n, InstanceNumber=n + 1), source / f"{3 - n}.dcm")
    (written,) = ldct_ext.denoise(source, tmp_path / "out").written
    for name, folder in (("before", source), ("after", written.path)):
        subprocess.run(["dcm2niix", "-f", name, "-o", tmp_path, folder], check=True)
    before, after = (nibabel.load(tmp_path / f"{name}.nii") for name in ("before", "after"))
    assert np.array_equal(before.affine, after.affine)
    assert np.array_equal(after.get_fdata().T[:, ::-1], hu_in(written.path))
