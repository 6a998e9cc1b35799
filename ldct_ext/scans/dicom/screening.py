"""Tell CT slices in HU from everything else that an archive holds."""

import re
from pathlib import Path

from pydicom import Dataset, uid

from ldct_ext.scans.dicom.frames import frame_indices, lookup, read_frame

CT_CLASSES = {uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage}
NOT_SLICES = {"LOCALIZER", "SCOUT", "TOPOGRAM", "SURVIEW", "SCREEN SAVE", "DOSE_INFO", "PROJECTION IMAGE"}
# Defined terms of PS3.3 C.8.2.1.1.1 and C.8.15.2.1.1 for images of something other than attenuation.
MAP_TYPES = {"RCBF", "RCBV", "MTT", "TTP", "EFF_ATOMIC_NUM", "ELECTRON_DENSITY", "MAT_FRACTIONAL", "MAT_VALUE_BASED"}
HOUNSFIELD = re.compile(r"^\W*(h\.?u(?![a-z])|hounsfield|hnsf)", re.IGNORECASE)
OTHER_UNITS = re.compile(r"^(od|edw?|pct|z_?eff|%|s|sec)$|[mu]g\W?(ml|cc|cm)|ml\W?100", re.IGNORECASE)


def class_of(header: Dataset) -> uid.UID:
    return uid.UID(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or "")


def reason_to_skip(header: Dataset, path: Path) -> str | None:
    """Why this file is not a CT slice in HU, in words that quote no free text from it."""
    sop_class = class_of(header)
    if sop_class not in CT_CLASSES:
        return f"not a CT image ({sop_class.name})" if sop_class.keyword else "not a CT image"
    if header.get("SamplesPerPixel", 1) != 1 or "MONOCHROME" not in header.get(
        "PhotometricInterpretation", "MONOCHROME"
    ):
        return "a colour image"
    image_type = {term.strip().upper() for term in image_type_of(header)}
    if image_type & NOT_SLICES:
        return "a localizer or report page, not a slice"
    if "projections" in str(header.get("SeriesDescription", "")).lower() and "ImagePositionPatient" not in header:
        return "projection data, not a slice"
    if image_type & MAP_TYPES or not _may_be_hounsfield(header, path):
        return "a map that is not in Hounsfield units"
    return None


def image_type_of(header: Dataset) -> list[str]:
    terms = header.get("ImageType") or []
    return [terms] if isinstance(terms, str) else list(terms)


def _may_be_hounsfield(header: Dataset, path: Path) -> bool:
    indices = frame_indices(header, path)
    index = indices[len(indices) // 2]
    mapped = lookup(header, index, "RealWorldValueMappingSequence", "MeasurementUnitsCodeSequence")
    unit = (
        mapped[0].get("CodeValue")
        if mapped
        else lookup(header, index, "PixelValueTransformationSequence", "RescaleType")
    )
    unit = str(unit or "HU").strip()  # CT need only name its unit when it is not HU
    if HOUNSFIELD.search(unit):
        return True
    if OTHER_UNITS.search(unit):
        return False
    if image_type_of(header)[:1] == ["ORIGINAL"]:
        return True
    return bool(read_frame(header, path, index).hu().min() < -800)  # an unknown word: look for air
