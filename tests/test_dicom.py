"""What scanners and archives really export, and what comes out."""

import shutil

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from samples import SPACING, ct_image, ct_series, enhanced_ct, hu_in, images_in, item, noisy, save

import ldct_ext
from ldct_ext.physics.phantom import scanned
from ldct_ext.scans.dicom.discovery import find_series
from ldct_ext.scans.values import to_stored


def stacks_in(folder):
    return [stack for series in find_series(folder).whole() for stack, _ in series.stacks]


def is_denoised(stored, hu, spacing=SPACING, bundle="ldct_ddpm"):
    """To the nearest HU. Files may go through ONNX Runtime, whose last digits are not PyTorch's."""
    return np.abs(stored - ldct_ext.denoise_array(hu, spacing, bundle)).max() < 0.51


def test_output_is_a_derived_series_with_the_sources_header(tmp_path, ldct):
    old_source = item(ReferencedSOPInstanceUID="1.9")
    source = ct_series(
        tmp_path / "in", LargestImagePixelValue=None, SourceImageSequence=old_source, IconImageSequence=[]
    )
    before = {path: path.read_bytes() for path in source.iterdir()}
    assert "1 series written (3 slices)" in ldct("denoise", source, tmp_path / "out")
    assert before == {path: path.read_bytes() for path in source.iterdir()}
    outputs = images_in(tmp_path / "out")
    assert len({image.SeriesInstanceUID for image in outputs}) == 1
    for old, new in zip(images_in(source), outputs, strict=True):
        for keyword in (
            "PatientName",
            "StudyInstanceUID",
            "FrameOfReferenceUID",
            "ImagePositionPatient",
            "PixelSpacing",
        ):
            assert new[keyword] == old[keyword]
        assert new.SeriesInstanceUID != old.SeriesInstanceUID
        assert new.file_meta.MediaStorageSOPInstanceUID == new.SOPInstanceUID != old.SOPInstanceUID
        assert [each.ReferencedSOPInstanceUID for each in new.SourceImageSequence] == [old.SOPInstanceUID]
        assert new.ImageType[0] == "DERIVED" and "IconImageSequence" not in new
        for part in (ldct_ext.__version__, "bundle=ldct_ddpm", "weights=", "steps=1", "strength=1"):
            assert part in new.DerivationDescription
    assert is_denoised(hu_in(tmp_path / "out"), hu_in(source), (2, SPACING, SPACING))


def save_encoded(image, path, syntax):
    path.parent.mkdir(exist_ok=True)
    if syntax.is_compressed:
        image.compress(syntax)
    elif syntax == uid.ExplicitVRBigEndian:
        image.PixelData = image.pixel_array.byteswap().tobytes()
    image.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(path, image, enforce_file_format=True)
    return path


LOSSLESS = [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian]
LOSSLESS += [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless]


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_lossless_encodings_give_the_same_output(tmp_path, syntax):
    ldct_ext.denoise(save_encoded(ct_image(noisy()), tmp_path / "no_extension", syntax), tmp_path / "out")
    assert is_denoised(hu_in(tmp_path / "out")[0], noisy())
    assert images_in(tmp_path / "out")[0].PatientName == "Phantöm^Made"


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_frames_are_read_one_at_a_time_in_any_encoding(tmp_path, syntax):
    save_encoded(enhanced_ct([noisy(0), noisy(1)], [2, 0]), tmp_path / "enhanced.dcm", syntax)
    assert np.array_equal(list(stacks_in(tmp_path)[0]), [noisy(1), noisy(0)])


def test_a_file_without_a_preamble_is_found(tmp_path):
    image = ct_image(noisy())
    del image.file_meta
    image.save_as(tmp_path / "bare", implicit_vr=True)
    ldct_ext.denoise(tmp_path / "bare", tmp_path / "out")
    assert is_denoised(hu_in(tmp_path / "out")[0], noisy())


def test_lossy_input_stays_marked_lossy(tmp_path):
    image = ct_image(noisy(), dtype="uint16")
    image.compress(uid.JPEGLSNearLossless, jls_error=2)
    ldct_ext.denoise(save(image, tmp_path / "a.dcm"), tmp_path / "out")
    assert images_in(tmp_path / "out")[0].LossyImageCompression == "01"


def test_an_encoding_without_a_decoder_is_refused_by_name(tmp_path, ldct):
    image = ct_image(noisy())
    image.compress(uid.RLELossless)
    image.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    assert "odd.dcm" in ldct("denoise", save(image, tmp_path / "odd.dcm"), tmp_path / "out", fails=True)
    assert not images_in(tmp_path / "out")


@pytest.mark.parametrize("value", [-3024, -2048, -1500, -1024, -500, 0, 9000])
def test_padding_is_unchanged_and_leaves_no_ring(tmp_path, value):
    radius, tissue = (
        np.hypot(*(np.indices((128, 128)) - 63.5)),
        scanned(np.zeros((128, 128), np.float32), 1, 15).round(),
    )
    outside = radius > 62
    ldct_ext.denoise(save(ct_image(np.where(outside, value, tissue)), tmp_path / "a.dcm"), tmp_path / "out")
    (result,) = hu_in(tmp_path / "out")
    assert np.all(result[outside] == value)
    rim = ~outside & (radius > 60.5)
    assert abs((result - tissue)[rim].mean()) < 1 and result[rim].std() < tissue[rim].std()


def test_declared_padding_and_metal_are_unchanged(tmp_path):
    hu = noisy().copy()
    hu[30:33, 30:33], hu[10, 30] = 12000, -1100
    image = ct_image(hu)
    image.add_new("PixelPaddingValue", "US", 65536 - 76)
    ldct_ext.denoise(save(image, tmp_path / "a.dcm"), tmp_path / "out")
    (result,) = hu_in(tmp_path / "out")
    assert np.all(result[30:33, 30:33] == 12000) and result[10, 30] == -1100


@given(st.floats(-1e6, 1e6), st.sampled_from(["i2", "u2", "u1"]), st.integers(6, 8))
def test_stored_values_round_and_never_wrap(hu, dtype, bits):
    lowest = -(2 ** (bits - 1)) if dtype == "i2" else 0
    stored = to_stored(np.array([hu]), 0.5, -10, np.dtype(dtype), bits)[0]
    assert stored == min(max(round((hu + 10) * 2), lowest), lowest + 2**bits - 1)


def test_each_slice_keeps_its_own_rescale(tmp_path):
    for n, (slope, intercept) in enumerate([(1, -1024), (0.5, -1100), (0.25, -2048)]):
        save(ct_image(noisy(), n, slope, intercept, "uint16"), tmp_path / "in" / f"{n}.dcm")
    ldct_ext.denoise(tmp_path / "in", tmp_path / "out")
    assert is_denoised(hu_in(tmp_path / "out"), [noisy()] * 3, (1, SPACING, SPACING))


@pytest.mark.parametrize("bundle", ["ldct_ddpm", "cecdm"])
def test_enhanced_frames_come_out_in_their_own_places(tmp_path, bundle):
    order = [2, 0, 1]
    source = save(enhanced_ct([noisy(n) for n in order], [2.0 * n for n in order]), tmp_path / "enhanced.dcm")
    ldct_ext.denoise(source, tmp_path / "out", bundle)
    (image,) = images_in(tmp_path / "out")
    by_position = image.pixel_array[np.argsort(order)] - 1024
    assert is_denoised(by_position, [noisy(n) for n in range(3)], (2, SPACING, SPACING), bundle)
    for number, groups in enumerate(image.PerFrameFunctionalGroupsSequence, 1):
        assert groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber == number
    assert image.SharedFunctionalGroupsSequence[0].CTImageFrameTypeSequence[0].FrameType[0] == "DERIVED"
    assert not ldct_ext.denoise(source, tmp_path / "out", bundle).written[0].stacks


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localizer"),
        ({"SOPClassUID": uid.MRImageStorage}, "MR Image"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, "Secondary Capture"),
        ({"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"}, "colour"),
        ({"RescaleType": "mg/ml"}, "not in Hounsfield"),
        ({"RescaleType": "Z_EFF"}, "not in Hounsfield"),
        ({"ImageType": ["DERIVED", "PRIMARY", "PERFUSION", "RCBF"]}, "not in Hounsfield"),
        ({"ImageType": ["DERIVED", "SECONDARY"], "RescaleType": "US", "RescaleIntercept": 0}, "not in Hounsfield"),
    ],
)
def test_what_is_not_a_ct_slice_is_listed_with_the_reason(tmp_path, ldct, tags, reason):
    ct_series(tmp_path / "in", SeriesInstanceUID="1.2.3.4")
    other = save(ct_image(noisy(), **tags), tmp_path / "in" / "other.dcm")
    output = ldct("denoise", tmp_path / "in", tmp_path / "out")
    assert "other.dcm" in output and reason in output and len(images_in(tmp_path / "out")) == 3
    assert reason in ldct("denoise", other, tmp_path / "alone", fails=True)


@pytest.mark.parametrize("unit", ["HU", "hu", "H.U.", "Hounsfield Unit", "HU_MOD", "US", "Houndsfield", ""])
def test_hounsfield_units_under_any_spelling(tmp_path, unit):
    save(ct_image(noisy(), RescaleType=unit, ImageType=["DERIVED", "SECONDARY", "AXIAL"]), tmp_path / "a.dcm")
    assert len(stacks_in(tmp_path)) == 1


def test_a_reformat_is_denoised_with_a_note(tmp_path, ldct):
    source = save(ct_image(noisy(), ImageOrientationPatient=[1, 0, 0, 0, 0, -1]), tmp_path / "coronal.dcm")
    assert "trained on axial" in ldct("denoise", source, tmp_path / "out")


def test_phases_under_one_series_are_separate_stacks(tmp_path):
    for phase in (1, 2, 3):
        for z in (0, 2):
            save(ct_image(noisy() + phase, z, AcquisitionNumber=phase), tmp_path / f"{z}-{phase}.dcm")
    stacks = stacks_in(tmp_path)
    assert [list(stack.joined) for stack in stacks] == [[True]] * 3
    assert all(np.array_equal(*stack) for stack in stacks)


def test_phases_that_no_tag_tells_apart_have_no_neighbours(tmp_path):
    ct_series(tmp_path, positions=[0, 2, 0, 2])
    assert [list(stack.joined) for stack in stacks_in(tmp_path)] == [[False]] * 2


def test_step_and_shoot_is_one_stack_and_a_gap_breaks_neighbours(tmp_path):
    for z in (0, 1.5, 3, 6, 7.5):
        save(ct_image(noisy(), z, AcquisitionNumber=int(z)), tmp_path / f"{z}.dcm")
    assert [list(stack.joined) for stack in stacks_in(tmp_path)] == [[True, True, False, True]]


def test_tilted_uneven_slices_keep_their_positions(tmp_path):
    ct_series(tmp_path / "in", positions=[0, 2, 7], ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28])
    ldct_ext.denoise(tmp_path / "in", tmp_path / "out", "cecdm")
    assert [image.ImagePositionPatient[2] for image in images_in(tmp_path / "out")] == [0, 2, 7]
    assert not any(stacks_in(tmp_path / "in")[0].joined)


def test_copies_of_a_series_or_of_a_file(tmp_path):
    first = ct_series(tmp_path / "first")
    shutil.copytree(first, tmp_path / "second")
    shutil.copy(first / "001.dcm", first / "001 (1).dcm")
    assert [len(stack) for stack in stacks_in(tmp_path)] == [3, 3]
