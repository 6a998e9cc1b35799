import itertools

import nibabel
import numpy as np
import pytest
from samples import SPACING, ct_series, hu_in, nifti, noisy

import ldct_ext
from ldct_ext.scans.catalogue import find_scans

SLICES = np.array([noisy(n)[:, :56] for n in range(3)])


def expected():
    return ldct_ext.denoise_array(SLICES, (2, SPACING, SPACING), "cecdm")


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_any_axis_order_is_denoised_in_the_axial_plane(tmp_path, axes):
    turn = np.column_stack([axes, [-1, 1, -1]])
    nibabel.load(nifti(tmp_path / "plain.nii", slices=SLICES)).as_reoriented(turn).to_filename(tmp_path / "in.nii.gz")
    ldct_ext.denoise(tmp_path / "in.nii.gz", tmp_path / "out.nii.gz", "cecdm")
    result = nibabel.load(tmp_path / "out.nii.gz").get_fdata()
    assert np.allclose(result, nibabel.apply_orientation(expected().T, turn), atol=0.01)


def test_scaling_type_and_both_forms_are_kept(tmp_path):
    image = nibabel.Nifti1Image(((SLICES.T + 1024) * 2).astype(np.uint16), None)
    image.set_sform(np.diag([-SPACING, -SPACING, 2, 1]), 2)
    image.set_qform(np.diag([-SPACING, -SPACING, 2, 1]) + np.eye(4, k=3), 1)
    image.header.set_slope_inter(0.5, -1024)
    image.to_filename(tmp_path / "in.nii")
    ldct_ext.denoise(tmp_path / "in.nii", tmp_path / "out.nii", "cecdm")
    result = nibabel.load(tmp_path / "out.nii")
    assert (result.get_data_dtype(), result.dataobj.slope, result.dataobj.inter) == (np.uint16, 0.5, -1024)
    for form in ("get_sform", "get_qform"):
        np.testing.assert_equal(getattr(result, form)(coded=True), getattr(image, form)(coded=True))
    assert np.abs(result.get_fdata().T - expected()).max() <= 0.26


@pytest.mark.parametrize(
    "data",
    [noisy().T, np.stack([SLICES.T] * 2, axis=-1), np.tile(SLICES.T[..., None, None], (2, 2))],
    ids=["2D", "4D", "5D"],
)
def test_single_slices_and_time_series(tmp_path, data):
    nibabel.Nifti1Image(data, np.diag([-SPACING, -SPACING, 2, 1])).to_filename(tmp_path / "in.nii")
    ldct_ext.denoise(tmp_path / "in.nii", tmp_path / "out.nii")
    wanted = ldct_ext.denoise_array(data.T.reshape(-1, *data.shape[1::-1]), SPACING)
    assert np.allclose(nibabel.load(tmp_path / "out.nii").get_fdata().T.reshape(wanted.shape), wanted, atol=0.01)


@pytest.mark.parametrize(
    ("slices", "cause"),
    [
        (np.where(SLICES > 300, np.nan, SLICES), "NaN"),
        ((SLICES + 1024) / 4096, "not Hounsfield"),
        ((SLICES - SLICES.mean()) / SLICES.std(), "not Hounsfield"),
        (SLICES + 1024, "not Hounsfield"),
        (np.where(SLICES < -990, -2000, SLICES + 1024), "not Hounsfield"),
        (np.where(SLICES < -990, -np.inf, SLICES), "infinite"),
    ],
)
def test_values_that_are_not_hu_are_refused(tmp_path, ldct, slices, cause):
    message = ldct("denoise", nifti(tmp_path / "in.nii", slices=slices), tmp_path / "out.nii", fails=True)
    assert "in.nii" in message and cause in message and not (tmp_path / "out.nii").exists()


def test_cut_and_absurd_files_are_refused(tmp_path, ldct):
    cut = nifti(tmp_path / "cut.nii.gz")
    cut.write_bytes(cut.read_bytes()[:5000])
    assert "cut.nii.gz: is cut short" in ldct("denoise", cut, tmp_path / "out.nii", fails=True)
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(4))
    assert "limit" in ldct("denoise", tmp_path / "huge.nii", tmp_path / "out.nii", fails=True)


def test_only_the_same_job_counts_as_done(tmp_path, ldct):
    first, second, target = nifti(tmp_path / "a.nii"), nifti(tmp_path / "b.nii", noise=30), tmp_path / "out.nii"
    ldct("denoise", first, target)
    assert "Already done" in ldct("denoise", first, target)
    assert "--overwrite" in ldct("denoise", second, target, fails=True)
    assert "is the input" in ldct("denoise", first, first, "--overwrite", fails=True)
    assert "already the result" in ldct("denoise", target, tmp_path / "again.nii", fails=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_itk_formats_agree_with_dicom(tmp_path, ldct, suffix):
    import itk

    source = ct_series(tmp_path / "dicom", slices=SLICES)
    (written,) = ldct_ext.denoise(source, tmp_path / "derived", "cecdm").written
    image = itk.imread(str(source), itk.SS)
    itk.imwrite(image, str(tmp_path / f"in{suffix}"))
    ldct("denoise", tmp_path / f"in{suffix}", tmp_path / f"out{suffix}", "--bundle", "cecdm")
    for result in (itk.imread(str(tmp_path / f"out{suffix}")), itk.imread(str(written.path), itk.SS)):
        assert np.array_equal(itk.array_from_image(result), hu_in(written.path))
        for geometry in (itk.origin, itk.spacing):
            assert np.allclose(geometry(result), geometry(image))
    assert np.allclose(
        find_scans(tmp_path / f"out{suffix}")[0].stacks[0].origins, find_scans(source)[0].stacks[0].origins
    )
    assert "Already done" in ldct("denoise", tmp_path / f"in{suffix}", tmp_path / f"out{suffix}", "--bundle", "cecdm")


def test_a_folder_of_volumes_is_mirrored_and_no_input_is_replaced(tmp_path, ldct):
    outer, _ = nifti(tmp_path / "in" / "a.nii"), nifti(tmp_path / "in" / "in" / "a.nii")
    before = outer.read_bytes()
    assert "never replaced" in ldct("denoise", tmp_path / "in", tmp_path, "--overwrite", fails=True)
    assert outer.read_bytes() == before
    assert "2 series written" in ldct("denoise", tmp_path / "in", tmp_path / "in" / "out")
    assert "2 already done" in ldct("denoise", tmp_path / "in", tmp_path / "in" / "out")
