"""Headers as real systems write them: what is read from them, and what the derived ones say."""

import io
import shutil
import subprocess
import tempfile
import tracemalloc

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import encapsulate, generate_frames
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import Tag
from samples import SPACING, ct_image, ct_series, enhanced_ct, hu_in, images_in, item, noisy, save

import ldct_ext
from ldct_ext.jobs.runner import Batch
from ldct_ext.scans.dicom.discovery import find_series
from ldct_ext.scans.provenance import Derivation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BRIGHTER = Derivation("ldct denoise", "test", "denoised", ("113087", "Smoothing"))


def brighten(source, target):
    """The file path alone, with 10 HU added in place of a network."""
    return Batch(source, target, lambda stack: (hu + 10 for hu in stack), BRIGHTER, False, False).run()


def derived(image, folder):
    summary = brighten(save(image, folder / "in.dcm"), folder / "out")
    assert not summary.failures
    return images_in(folder / "out")[0]


def with_raw(image, keyword, vr, data):
    """Bytes that pydicom would refuse to assign."""
    buffer = io.BytesIO()
    image.save_as(buffer, enforce_file_format=True)
    image = pydicom.dcmread(io.BytesIO(buffer.getvalue()))
    data += b" " * (len(data) % 2)
    image[keyword] = RawDataElement(Tag(keyword), vr, len(data), data, 0, False, True)
    return image


@pytest.mark.parametrize(
    ("vr", "data"),
    [("DS", b"0,8\\0,8"), ("UT", b"0.8\\0.8"), ("UN", b" 0.8\\.8\0"), ("FD", np.array([0.8, 0.8]).tobytes())],
)
def test_a_number_is_read_however_it_is_written(tmp_path, vr, data):
    derived(with_raw(ct_image(noisy()), "PixelSpacing", vr, data), tmp_path)
    assert find_series(tmp_path / "out").whole()[0].frames[0].spacing == (0.8, 0.8)


NEEDLESS = ["SeriesNumber", "InstanceNumber", "Exposure", "SliceThickness", "KVP", "ConvolutionKernel", "ImageType"]
NEEDLESS += ["PixelPaddingValue", "SourceImageSequence", "SeriesDescription", "TemporalPositionIndex", "WindowWidth"]
NEEDLESS += ["ContributingEquipmentSequence", "RealWorldValueMappingSequence", "PatientID", "InstanceCreationDate"]


@pytest.mark.parametrize("keyword", NEEDLESS)
@given(
    vr=st.sampled_from(["DS", "IS", "LO", "FD", "UL", "UN"]), data=st.sampled_from([b"n/a", b"1\\2,5", b"", b"1e99"])
)
def test_a_tag_that_is_not_needed_never_stops_the_job(tmp_path_factory, keyword, vr, data):
    image = derived(with_raw(ct_image(noisy()[:8, :8]), keyword, vr, data), tmp_path_factory.mktemp("tag"))
    assert image.pixel_array.max() == noisy()[:8, :8].max() + 1024 + 10


@pytest.mark.parametrize("keyword", ["PixelSpacing", "ImagePositionPatient", "RescaleIntercept", "BitsStored"])
def test_a_tag_that_is_needed_is_named_once_a_series(tmp_path, keyword):
    (failure,) = brighten(ct_series(tmp_path / "in", **{keyword: None}), tmp_path / "out").failures
    assert f"{keyword} is missing or invalid (and in 2 more" in failure


def test_images_without_instance_uids_get_their_own(tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(3):
        image = ct_image(noisy(n), 2 * n, SOPInstanceUID=None)
        image.file_meta.pop("MediaStorageSOPInstanceUID", None)
        image.save_as(tmp_path / "in" / f"{n}.dcm")
    assert brighten(tmp_path / "in", tmp_path / "out").written[0].stacks == [3]
    assert len({image.SOPInstanceUID for image in images_in(tmp_path / "out")}) == 3
    assert brighten(tmp_path / "in", tmp_path / "out").written[0].stacks == []


@pytest.mark.parametrize(
    ("marked", "implicit", "little"),
    [(uid.ExplicitVRLittleEndian, True, True), (uid.ImplicitVRLittleEndian, False, True), (None, False, False)],
)
def test_an_encoding_that_is_unmarked_or_wrongly_marked(tmp_path, marked, implicit, little):
    image = ct_image(noisy(), ReferencedImageSequence=item(ReferencedSegmentNumber=[1, 2]), CTDIvol=1.5)
    buffer = DicomBytesIO()
    if marked:
        image.file_meta.TransferSyntaxUID = marked
        buffer.write(bytes(128) + b"DICM")
        pydicom.filewriter.write_file_meta_info(buffer, image.file_meta, enforce_standard=False)
    if not little:
        image.PixelData = image.pixel_array.byteswap().tobytes()
    buffer.is_implicit_VR, buffer.is_little_endian = implicit, little
    write_dataset(buffer, image)
    (tmp_path / "I0").write_bytes(buffer.getvalue())
    assert not brighten(tmp_path / "I0", tmp_path / "out").failures
    (result,) = images_in(tmp_path / "out")
    assert np.array_equal(hu_in(tmp_path / "out")[0], noisy() + 10)
    assert (result.ReferencedImageSequence[0].ReferencedSegmentNumber, result.CTDIvol) == ([1, 2], 1.5)


@pytest.mark.skipif(not shutil.which("dcmcjpeg"), reason="DCMTK is not installed")
@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_jpeg_lossless_sv1(tmp_path, dtype):
    plain = save(ct_image(noisy(), intercept=-1024 * (dtype == "uint16"), dtype=dtype), tmp_path / "plain.dcm")
    subprocess.run(["dcmcjpeg", "--encode-lossless-sv1", plain, tmp_path / "sv1.dcm"], check=True)
    assert pydicom.dcmread(tmp_path / "sv1.dcm").file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    brighten(tmp_path / "sv1.dcm", tmp_path / "out")
    assert np.array_equal(hu_in(tmp_path / "out")[0], noisy() + 10)


@pytest.mark.parametrize("bits", [12, 16])
def test_negative_values_in_jpeg_ls(tmp_path, bits):
    image = ct_image(noisy(), intercept=0, BitsStored=bits, HighBit=bits - 1)
    image.compress(uid.JPEGLSLossless)
    assert np.array_equal(derived(image, tmp_path).pixel_array, noisy() + 10)


@pytest.mark.parametrize(
    ("tags", "joined"),
    [({"SpacingBetweenSlices": 2}, 3), ({}, 0), ({"ImagePositionPatient": None, "ImageOrientationPatient": None}, 0)],
)
def test_a_volume_in_one_classic_image(tmp_path, tags, joined):
    slices = np.array([noisy(n) for n in range(4)])
    assert np.array_equal(derived(ct_image(slices, **tags), tmp_path).pixel_array - 1024, slices + 10)
    (series,) = find_series(tmp_path / "in.dcm").whole()
    assert sum(sum(stack.joined) for stack, _ in series.stacks) == joined


def test_pixel_data_of_the_wrong_length_is_named(tmp_path):
    image = ct_image(noisy())
    image.PixelData *= 2
    (failure,) = brighten(save(image, tmp_path / "long.dcm"), tmp_path / "out").failures
    assert all(part in failure for part in ("long.dcm", "16384 bytes", "8192"))
    image = ct_image(noisy())
    image.compress(uid.RLELossless)
    image.PixelData = encapsulate([*generate_frames(image.PixelData)] * 2)
    (failure,) = brighten(save(image, tmp_path / "two.dcm"), tmp_path / "out").failures
    assert "two.dcm: its pixel data holds 2 frames" in failure


@pytest.mark.parametrize("millimetres", [SPACING / 1000, SPACING * 1000])
def test_a_pixel_size_in_the_wrong_unit_is_refused(tmp_path, millimetres):
    (failure,) = brighten(ct_series(tmp_path / "in", PixelSpacing=[millimetres] * 2), tmp_path / "out").failures
    assert f"{millimetres:g} mm" in failure and "0.02 to 20 mm" in failure


def mapping(unit):
    return item(MeasurementUnitsCodeSequence=item(CodeValue=unit, CodingSchemeDesignator="UCUM"))


@pytest.mark.parametrize(("unit", "is_slice"), [("mg/cm3", False), ("10*23/ml", False), ("[hnsf'U]", True)])
def test_a_mapped_unit_counts_at_the_top_level_and_in_any_frame(tmp_path, unit, is_slice):
    save(ct_image(noisy(), RescaleType="US", RealWorldValueMappingSequence=mapping(unit)), tmp_path / "classic.dcm")
    enhanced = enhanced_ct([noisy()] * 3, [0, 2, 4], unit="US")
    enhanced.PerFrameFunctionalGroupsSequence[2].RealWorldValueMappingSequence = mapping(unit)
    save(enhanced, tmp_path / "enhanced.dcm")
    assert len(find_series(tmp_path).skipped) == (0 if is_slice else 2)


@pytest.mark.parametrize(
    "difference",
    [{"PatientID": "B"}, {"PatientName": "B"}, {"StudyInstanceUID": "1.9"}, {"FrameOfReferenceUID": "1.9"}],
    ids=str,
)
def test_one_series_uid_does_not_make_one_series(tmp_path, difference):
    for z in range(4):
        image = ct_image(noisy(z), 2 * z, SOPInstanceUID=f"1.8.{z % 2}", **(difference if z > 1 else {}))
        save(image, tmp_path / "in" / f"{z}.dcm")
    assert [written.stacks for written in brighten(tmp_path / "in", tmp_path / "out").written] == [[2], [2]]
    images = images_in(tmp_path / "out")
    assert len({image.SeriesInstanceUID for image in images}) == 2 and len({i.SOPInstanceUID for i in images}) == 4


def test_uids_follow_the_source_and_the_settings(tmp_path):
    def uids(name, hu, **settings):
        source = save(ct_image(hu, SOPInstanceUID="1.8"), tmp_path / name / "in.dcm")
        ldct_ext.denoise(source, tmp_path / name / "out", **settings)
        (image,) = images_in(tmp_path / name / "out")
        assert image.SOPInstanceUID.is_valid
        return image.SeriesInstanceUID, image.SOPInstanceUID

    first = uids("first", noisy())
    assert uids("again", noisy()) == first and uids("other pixels", noisy(1))[1] != first[1]
    assert not set(uids("weaker", noisy(), strength=0.5)) & set(first)


def test_the_parts_of_a_concatenation_share_new_uids(tmp_path):
    old = {"ConcatenationUID": "1.7", "SOPInstanceUIDOfConcatenationSource": "1.8"}
    for part in range(2):
        image = enhanced_ct([noisy()] * 2, [4 * part, 4 * part + 2])
        image.update(old)
        save(image, tmp_path / "in" / f"{part}.dcm")
    brighten(tmp_path / "in", tmp_path / "out")
    first, second = ([image[keyword].value for keyword in old] for image in images_in(tmp_path / "out"))
    assert first == second and len({*first, *old.values()}) == 4


@pytest.mark.parametrize("repeats", [1, 12])
@pytest.mark.parametrize(
    ("character_set", "codec", "words"),
    [
        ("ISO_IR 13", "shift_jis", "ｷｮｳﾌﾞ"),
        ("ISO_IR 192", "utf-8", "胸部単純撮影"),
        ("GB18030", "gb18030", "胸部平扫增强"),
        (["", "ISO 2022 IR 87"], "iso2022_jp", "胸部単純撮影"),
        ("ISO_IR 144", "iso8859_5", "Грудь"),
    ],
)
def test_the_descriptions_text_is_kept(tmp_path, character_set, codec, words, repeats):
    image = ct_image(noisy(), SpecificCharacterSet=character_set, PatientName="A")
    image = with_raw(image, "SeriesDescription", "LO", (words * repeats).encode(codec))
    assert derived(image, tmp_path).SeriesDescription == (words * repeats)[:53] + " [denoised]"


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.parametrize("frames", [1, 2])
def test_private_groups_after_the_pixels_are_kept(tmp_path, syntax, frames):
    image = ct_image(noisy()) if frames == 1 else enhanced_ct([noisy()] * 2, [0, 2])
    if syntax.is_compressed:
        image.compress(syntax)
    image.file_meta.TransferSyntaxUID = syntax
    image.private_block(0x7FE1, "MAKER", create=True).add_new(0x10, "OB", b"data")
    assert derived(image, tmp_path).private_block(0x7FE1, "MAKER")[0x10].value == b"data"


def test_the_output_names_this_program_after_earlier_equipment(tmp_path):
    image = derived(ct_image(noisy(), ContributingEquipmentSequence=item(Manufacturer="Earlier")), tmp_path)
    earlier, ours = image.ContributingEquipmentSequence
    assert (earlier.Manufacturer, ours.SoftwareVersions) == ("Earlier", ldct_ext.__version__)
    assert ours.PurposeOfReferenceCodeSequence[0].CodeValue == "109102"


def test_a_simulation_states_its_own_dose(tmp_path):
    save(ct_image(noisy(), CTDIvol=12.0, XRayTubeCurrent=400, Exposure=201, KVP=120), tmp_path / "in" / "a" / "1.dcm")
    enhanced = enhanced_ct([noisy()], [0])
    enhanced.PerFrameFunctionalGroupsSequence[0].CTExposureSequence = item(CTDIvol=12.0, XRayTubeCurrentInmA=400.0)
    enhanced.SeriesInstanceUID = "1.9"
    save(enhanced, tmp_path / "in" / "b" / "1.dcm")
    ldct_ext.simulate(tmp_path / "in", tmp_path / "out", 0.25)
    (classic,), (enhanced,) = (images_in(tmp_path / "out" / name) for name in "ab")
    assert (classic.CTDIvol, classic.XRayTubeCurrent, classic.Exposure, classic.KVP) == (3, 100, 50, 120)
    (exposure,) = enhanced.PerFrameFunctionalGroupsSequence[0].CTExposureSequence
    assert (exposure.CTDIvol, exposure.XRayTubeCurrentInmA) == (3, 100)


def test_enhanced_ct_is_written_where_temporary_files_are_wrappers(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", tempfile.NamedTemporaryFile)  # as on Windows
    image = enhanced_ct([noisy()] * 2, [0, 2])
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    assert np.array_equal(derived(image, tmp_path).pixel_array[1] - 1024, noisy() + 10)


def test_a_deflated_multiframe_file_is_never_held_whole(tmp_path):
    image = enhanced_ct([np.kron(noisy(), np.ones((4, 4), np.float32))] * 200, range(200))
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    source = save(image, tmp_path / "in.dcm")
    tracemalloc.start()
    summary = brighten(source, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary.written[0].stacks == [200] and peak < len(image.PixelData) / 2
