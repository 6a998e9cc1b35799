"""Turn a source image's header into that of an image derived from it."""

import copy
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from ldct_ext.scans.dicom.screening import class_of, image_type_of

STALE = (
    *("SmallestImagePixelValue", "LargestImagePixelValue", "SmallestPixelValueInSeries", "LargestPixelValueInSeries"),
    *("IconImageSequence", "HistogramSequence", "DigitalSignaturesSequence", "MACParametersSequence"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", "EncapsulatedPixelDataValueTotalLength"),
    *("InstanceCreatorUID", "DerivationCodeSequence", "PlanarConfiguration"),
)
LOSSY_METHODS = {uid.JPEGBaseline8Bit: "ISO_10918_1", uid.JPEGExtended12Bit: "ISO_10918_1"}
LOSSY_METHODS |= {uid.JPEGLSNearLossless: "ISO_14495_1", uid.JPEG2000: "ISO_15444_1"}
WORD_BYTES = {"OW": 2, "OF": 4, "OL": 4, "OD": 8, "OV": 8}


@dataclass(frozen=True)
class Derivation:
    """What was done to a scan."""

    command: str  # starts the description, and marks scans that have had it done already
    details: str
    label: str  # for the series' description
    code: tuple[str, str]  # from PS3.16 CID 7203

    def __str__(self) -> str:
        return f"{self.command} {self.details}"


def _code(value: str, meaning: str) -> list[Dataset]:
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, "DCM", meaning
    return [item]


def _reference(header: Dataset) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID = class_of(header)
    item.ReferencedSOPInstanceUID = header.get("SOPInstanceUID") or header.file_meta.MediaStorageSOPInstanceUID
    return item


def _source(header: Dataset, frame_number: int | None = None) -> list[Dataset]:
    item = _reference(header)
    if frame_number:
        item.ReferencedFrameNumber = frame_number
    item.PurposeOfReferenceCodeSequence = _code("121322", "Source image for image processing operation")
    item.SpatialLocationsPreserved = "YES"
    return [item]


@dataclass
class DerivedSeries:
    derivation: Derivation
    uid: str = field(default_factory=lambda: uid.generate_uid(None))
    created: datetime = field(default_factory=datetime.now)

    def derive(self, header: Dataset) -> Dataset:
        """The header, changed in place where that is possible, and ready for uncompressed little-endian pixels."""
        syntax, sop_class = header.file_meta.TransferSyntaxUID, class_of(header)
        header.SourceImageSequence = _source(header)
        for keyword in STALE:
            header.pop(keyword, None)
        if "PerFrameFunctionalGroupsSequence" in header:
            self._derive_frames(header)
        else:
            header.ImageType = ["DERIVED", "SECONDARY", *(image_type_of(header)[2:] or ["AXIAL"])]
            header.DerivationCodeSequence = _code(*self.derivation.code)
        if syntax in LOSSY_METHODS and "LossyImageCompression" not in header:
            header.LossyImageCompression, header.LossyImageCompressionMethod = "01", LOSSY_METHODS[syntax]

        header.DerivationDescription = str(self.derivation)
        header.SOPClassUID, header.SOPInstanceUID = sop_class, uid.generate_uid(None)
        header.SeriesInstanceUID = self.uid
        header.SeriesNumber = (int(header.get("SeriesNumber") or 0) + 1000) % 2**31
        suffix = f" [{self.derivation.label}]"
        header.SeriesDescription = (str(header.get("SeriesDescription") or "")[: 64 - len(suffix)] + suffix).strip()
        header.InstanceCreationDate, header.InstanceCreationTime = self.created.strftime("%Y%m%d %H%M%S").split()

        if syntax == uid.ExplicitVRBigEndian:
            header = _little_endian(header)
        header.preamble = None  # a source's may be a TIFF header that points at the old pixels
        header.file_meta = FileMetaDataset()
        # An implicit source stays implicit, so that no private element needs its VR guessed.
        implicit = syntax == uid.ImplicitVRLittleEndian
        header.file_meta.TransferSyntaxUID = syntax if implicit else uid.ExplicitVRLittleEndian
        return header

    def _derive_frames(self, header: Dataset) -> None:
        """Enhanced CT records derivation frame by frame, and its second type must stay PRIMARY."""
        header.ImageType = ["DERIVED", *image_type_of(header)[1:]]
        for groups in (*header.get("SharedFunctionalGroupsSequence", []), *header.PerFrameFunctionalGroupsSequence):
            groups.pop("DerivationImageSequence", None)
            for item in groups.get("CTImageFrameTypeSequence", []):
                item.FrameType = ["DERIVED", *item.FrameType[1:]]
        for number, groups in enumerate(header.PerFrameFunctionalGroupsSequence, 1):
            item = Dataset()
            item.DerivationCodeSequence = _code(*self.derivation.code)
            item.SourceImageSequence = _source(header, number)
            groups.DerivationImageSequence = [item]
        series, study = Dataset(), Dataset()
        series.SeriesInstanceUID, series.ReferencedSOPSequence = header.get("SeriesInstanceUID"), [_reference(header)]
        study.StudyInstanceUID, study.ReferencedSeriesSequence = header.get("StudyInstanceUID"), [series]
        header.SourceImageEvidenceSequence = [study]


def _little_endian(header: Dataset) -> Dataset:
    result = Dataset({element.tag: copy.deepcopy(element) for element in header})
    for element in result.iterall():
        if element.VR in WORD_BYTES and element.value:
            element.value = np.frombuffer(element.value, f"u{WORD_BYTES[element.VR]}").byteswap().tobytes()
    return result
