"""Turn a source image's header into that of an image derived from it."""

import hashlib
import uuid
from dataclasses import dataclass, field
from datetime import datetime

from pydicom import Dataset, uid
from pydicom.datadict import dictionary_has_tag, dictionary_VR, keyword_for_tag

from ldct_ext import __version__
from ldct_ext.scans.dicom import tags
from ldct_ext.scans.dicom.encoding import append_to_text, make_plain
from ldct_ext.scans.provenance import Derivation

STALE = (
    *("SmallestImagePixelValue", "LargestImagePixelValue", "SmallestPixelValueInSeries", "LargestPixelValueInSeries"),
    *("IconImageSequence", "HistogramSequence", "DigitalSignaturesSequence", "MACParametersSequence"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", "EncapsulatedPixelDataValueTotalLength"),
    *("InstanceCreatorUID", "DerivationCodeSequence", "PlanarConfiguration", "SourceImageSequence"),
)
PROPORTIONAL_TO_DOSE = {
    *("CTDIvol", "XRayTubeCurrent", "XRayTubeCurrentInmA", "XRayTubeCurrentInuA", "Exposure", "ExposureInmAs"),
    *("ExposureInuAs", "ImageAndFluoroscopyAreaDoseProduct", "GeneratorPower"),
}
LOSSY_METHODS = {uid.JPEGBaseline8Bit: "ISO_10918_1", uid.JPEGExtended12Bit: "ISO_10918_1"}
LOSSY_METHODS |= {uid.JPEGLSNearLossless: "ISO_14495_1", uid.JPEG2000: "ISO_15444_1"}


@dataclass(frozen=True)
class DerivedSeries:
    """Its UIDs follow from the source and the settings, so an archive that gets it twice holds it once."""

    derivation: Derivation
    source_identity: str
    created: datetime = field(default_factory=datetime.now)

    def new_uid(self, *parts: str) -> str:
        name = repr((self.derivation.command, self.derivation.details, self.source_identity, *parts))
        return f"2.25.{uuid.UUID(bytes=hashlib.sha256(name.encode()).digest()[:16], version=5).int}"  # PS3.5 B.2

    def derive(self, header: Dataset, fingerprint: str, content: str) -> None:
        """Change the header in place.

        Args:
            fingerprint: of the source file.
            content: tells the source image from any other under its UID, in whatever transfer syntax it came.
        """
        syntax, sop_class, source_uid = (
            header.file_meta.TransferSyntaxUID,
            tags.class_of(header),
            tags.instance_uid(header),
        )
        make_plain(header)
        for keyword in STALE:
            header.pop(keyword, None)
        if source_uid:
            _put(header, SourceImageSequence=_source(sop_class, source_uid))
        if "PerFrameFunctionalGroupsSequence" in header:
            self._derive_frames(header, sop_class, source_uid)
        else:
            image_type = ["DERIVED", "SECONDARY", *(tags.terms(header, "ImageType")[2:] or ["AXIAL"])]
            _put(header, ImageType=image_type, DerivationCodeSequence=_code(*self.derivation.code))
        if syntax in LOSSY_METHODS and "LossyImageCompression" not in header:
            _put(header, LossyImageCompression="01", LossyImageCompressionMethod=LOSSY_METHODS[syntax])
        if concatenation := tags.text(header, "ConcatenationUID"):
            _put(
                header,
                ConcatenationUID=self.new_uid("concatenation", concatenation),
                SOPInstanceUIDOfConcatenationSource=self.new_uid("concatenation source", concatenation),
            )
        if self.derivation.dose:
            _scale_dose(header, self.derivation.dose)
        _put(
            header,
            SOPClassUID=sop_class,
            SOPInstanceUID=self.new_uid("image", source_uid, content),
            SeriesInstanceUID=self.new_uid("series"),
            SeriesNumber=(int(tags.number(header, "SeriesNumber")) + 1000) % 2**31,
            InstanceCreationDate=f"{self.created:%Y%m%d}",
            InstanceCreationTime=f"{self.created:%H%M%S}",
            DerivationDescription=self.derivation.describe(fingerprint),
            ContributingEquipmentSequence=[*tags.items(header, "ContributingEquipmentSequence"), self._equipment()],
        )
        label = "unchanged" if self.derivation.unchanged else self.derivation.label
        append_to_text(header, "SeriesDescription", f" [{label}]")

    def _equipment(self) -> Dataset:
        return _item(
            Manufacturer="ldct-ext",
            ManufacturerModelName=self.derivation.command,
            SoftwareVersions=__version__,
            ContributionDateTime=f"{self.created:%Y%m%d%H%M%S}",
            PurposeOfReferenceCodeSequence=_code("109102", "Processing Equipment"),
        )

    def _derive_frames(self, header: Dataset, sop_class: str, source_uid: str) -> None:
        """Enhanced CT records derivation frame by frame, and its second type must stay PRIMARY."""
        _put(header, ImageType=["DERIVED", *tags.terms(header, "ImageType")[1:]])
        frames = tags.items(header, "PerFrameFunctionalGroupsSequence")
        for groups in (*tags.items(header, "SharedFunctionalGroupsSequence"), *frames):
            groups.pop("DerivationImageSequence", None)
            for item in tags.items(groups, "CTImageFrameTypeSequence"):
                _put(item, FrameType=["DERIVED", *tags.terms(item, "FrameType")[1:]])
        for number, groups in enumerate(frames, 1):
            source = _source(sop_class, source_uid, ReferencedFrameNumber=number) if source_uid else []
            derivation = _item(DerivationCodeSequence=_code(*self.derivation.code), SourceImageSequence=source)
            _put(groups, DerivationImageSequence=[derivation])
        if source_uid:
            image = _item(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=source_uid)
            series = _item(SeriesInstanceUID=tags.text(header, "SeriesInstanceUID"), ReferencedSOPSequence=[image])
            study = _item(StudyInstanceUID=tags.text(header, "StudyInstanceUID"), ReferencedSeriesSequence=[series])
            _put(header, SourceImageEvidenceSequence=[study])


def _put(dataset: Dataset, **attributes: object) -> None:
    """Set attributes afresh. Assigning would parse the old value, and keep its VR, and either may be wrong."""
    for keyword, value in attributes.items():
        dataset.add_new(keyword, dictionary_VR(keyword), value)


def _item(**attributes: object) -> Dataset:
    item = Dataset()
    _put(item, **attributes)
    return item


def _code(value: str, meaning: str) -> list[Dataset]:
    return [_item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)]


def _source(sop_class: str, source_uid: str, **more: object) -> list[Dataset]:
    purpose = _code("121322", "Source image for image processing operation")
    reference = _item(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=source_uid, **more)
    _put(reference, PurposeOfReferenceCodeSequence=purpose, SpatialLocationsPreserved="YES")
    return [reference]


def _scale_dose(dataset: Dataset, share: float) -> None:
    """At every depth: enhanced and dual-source CT keep these in sequences."""
    for tag in filter(dictionary_has_tag, list(dataset.keys())):
        keyword, vr = keyword_for_tag(tag), dictionary_VR(tag)
        if vr == "SQ":
            for item in tags.items(dataset, keyword):
                _scale_dose(item, share)
        elif keyword in PROPORTIONAL_TO_DOSE and (lowered := share * tags.number(dataset, keyword)):
            dataset.add_new(tag, vr, {"IS": max(round(lowered), 1), "DS": f"{lowered:.6g}"}.get(vr, lowered))
