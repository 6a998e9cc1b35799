import gzip
import io
import itertools
import tracemalloc

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import SPACING, ct_series, hu_in, nifti, noisy

import ldct_ext
from ldct_ext.scans.catalogue import find_scans
from ldct_ext.scans.compression import inflate
from ldct_ext.scans.volumes import data_file_for, read_volume

SUFFIXES = [".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"]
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
    volumes = data.T.reshape(-1, *np.atleast_3d(data).shape[2::-1])
    wanted = np.array([ldct_ext.denoise_array(slices, (2, SPACING, SPACING)) for slices in volumes])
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


def volume_file(path, spacing=(SPACING, SPACING, 2.0)):
    if ".nii" in path.name:
        return nifti(path, slices=SLICES)
    import itk

    image = itk.image_from_array(SLICES.astype(np.int16))
    image.SetSpacing(spacing)
    itk.imwrite(image, str(path), compression=True)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("place", [-3000, -5], ids=["voxels", "end"])
def test_a_volume_that_fails_its_checksum_is_refused(tmp_path, ldct, suffix, place):
    source = volume_file(tmp_path / f"in{suffix}")
    packed = data_file_for(source) or source
    data = bytearray(packed.read_bytes())
    data[place] ^= 4
    packed.write_bytes(data)
    assert f"in{suffix}: is cut short, damaged" in ldct("denoise", source, tmp_path / f"out{suffix}", fails=True)
    assert not list(tmp_path.glob("*out*"))


@given(st.lists(st.binary(max_size=50), min_size=1, max_size=3), st.sampled_from([1, 50_000]))
def test_inflating_gives_every_stream_and_notices_a_cut(parts, repeats):
    packed = b"".join(gzip.compress(part * repeats) for part in parts)
    assert b"".join(inflate(io.BytesIO(packed))) == b"".join(part * repeats for part in parts)
    with pytest.raises(EOFError):
        list(inflate(io.BytesIO(packed[:-1])))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_is_an_error_and_leaves_no_file(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    source, limits = volume_file(tmp_path / f"in{suffix}"), resource.getrlimit(resource.RLIMIT_FSIZE)
    ldct_ext.denoise(source, tmp_path / "whole" / source.name)
    size = max(path.stat().st_size for path in (tmp_path / "whole").iterdir())
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 20, limits[1]))
    try:
        with pytest.raises(ldct_ext.InputError, match="cannot be written"):
            ldct_ext.denoise(source, tmp_path / "out" / source.name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cut_output_is_not_done_and_a_name_in_capitals_is_kept(tmp_path, ldct, suffix):
    source, target = volume_file(tmp_path / f"in{suffix}"), tmp_path / "out" / f"X{suffix.upper()}"
    ldct("denoise", source, target)
    assert set(target.parent.iterdir()) == {target, data_file_for(target) or target}
    assert "Already done" in ldct("denoise", source, target)
    packed = data_file_for(target) or target
    packed.write_bytes(packed.read_bytes()[:-3])
    assert "add --overwrite" in ldct("denoise", source, target, fails=True)
    assert "1 series written" in ldct("denoise", source, target, "--overwrite")


def test_a_changed_header_is_another_source(tmp_path, ldct):
    ldct("denoise", volume_file(tmp_path / "in.mhd"), tmp_path / "out.mhd")
    assert "--overwrite" in ldct(
        "denoise", volume_file(tmp_path / "in.mhd", (1, 1, 1)), tmp_path / "out.mhd", fails=True
    )


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_overwrite_spares_the_inputs_data_and_other_peoples_volumes(tmp_path, ldct, suffix):
    source = volume_file(tmp_path / f"liver{suffix}").rename(tmp_path / f"noisy{suffix}")
    volume_file(tmp_path / f"full{suffix}")
    volume_file(tmp_path / f"old{suffix}").rename(tmp_path / f"renamed{suffix}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("liver", "full", "old"):
        assert "never replaced" in ldct("denoise", source, tmp_path / f"{name}{suffix}", "--overwrite", fails=True)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(("scale", "unit"), [(0.001, "unknown"), (1, "meter"), (1, "micron")])
def test_a_nifti_in_the_wrong_unit_is_refused(tmp_path, ldct, scale, unit):
    image = nibabel.Nifti1Image(SLICES.T, np.diag([SPACING * scale] * 3 + [1]))
    image.header.set_xyzt_units(unit)
    image.to_filename(tmp_path / "in.nii")
    assert "limit of 0.02 to 20 mm" in ldct("denoise", tmp_path / "in.nii", tmp_path / "out.nii", fails=True)


def test_the_units_of_a_nrrd_count_and_are_kept(tmp_path, ldct):
    def in_metres(path):
        path.write_bytes(path.read_bytes().replace(b"\nencoding", b'\nspace units: "m" "m" "m"\nencoding', 1))
        return path

    ldct("denoise", in_metres(volume_file(tmp_path / "in.nrrd", (0.0008, 0.0008, 0.002))), tmp_path / "out.nrrd")
    assert find_scans(tmp_path / "out.nrrd")[0].stacks[0].spacing == pytest.approx((0.8, 0.8))
    assert "800 x 800 mm" in ldct(
        "denoise", in_metres(volume_file(tmp_path / "a.nrrd")), tmp_path / "b.nrrd", fails=True
    )


@pytest.mark.parametrize("qform_code", [0, 1])
def test_an_sform_of_zeros_gives_way_to_the_qform_or_the_voxel_sizes(tmp_path, ldct, qform_code):
    image = nibabel.Nifti1Image(SLICES.T, None)
    image.header.set_qform(np.diag([-0.7, -0.6, 2, 1]), qform_code)
    image.header.set_sform(np.zeros((4, 4)), 1)
    image.to_filename(tmp_path / "in.nii")
    ldct("denoise", tmp_path / "in.nii", tmp_path / "out.nii")
    assert find_scans(tmp_path / "out.nii")[0].stacks[0].spacing == pytest.approx((0.6, 0.7))


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_matrix_past_the_limit_is_refused_from_the_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((20000, 20000, 4))
    (tmp_path / "wide.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))

    def read():
        with pytest.raises(ldct_ext.InputError, match="20000x20000 are outside the limit"):
            read_volume(tmp_path / "wide.nii.gz")

    assert peak_memory(read) < 10**7


def test_a_gzipped_volume_is_held_once(tmp_path):
    stored = np.full((256, 256, 200), -1000, np.int16)
    nibabel.Nifti1Image(stored, np.eye(4)).to_filename(tmp_path / "in.nii.gz")
    peak = peak_memory(lambda: read_volume(tmp_path / "in.nii.gz").save(tmp_path / "out.nii.gz", "copy"))
    assert peak < 1.3 * stored.nbytes
