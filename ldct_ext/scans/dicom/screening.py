"""Tell CT slices in HU from everything else that an archive holds."""

import re
from pathlib import Path

from pydicom import Dataset, uid

from ldct_ext.scans.dicom import tags
from ldct_ext.scans.dicom.frames import ORIENTATION, POSITION, SPACING, frame_indices, read_frames

CT_CLASSES = {uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage}
NOT_SLICES = {"LOCALIZER", "SCOUT", "TOPOGRAM", "SURVIEW", "SCREEN SAVE", "DOSE_INFO", "PROJECTION IMAGE"}
# Defined terms of PS3.3 C.8.2.1.1.1 and C.8.15.2.1.1 for images of something other than attenuation.
MAP_TYPES = {"RCBF", "RCBV", "MTT", "TTP", "EFF_ATOMIC_NUM", "ELECTRON_DENSITY", "MAT_FRACTIONAL", "MAT_VALUE_BASED"}
HOUNSFIELD = re.compile(r"^\W*(h\.?u(?![a-z])|hounsfield|hnsf)", re.IGNORECASE)
OTHER_UNITS = re.compile(r"^(od|edw?|pct|z_?eff|%|s|sec)$|[mu]g\W?(ml|cc|cm)|ml\W?100", re.IGNORECASE)


def reason_to_skip(header: Dataset, path: Path) -> str | None:
    """Why this file is not a CT slice in HU, in words that quote no free text from it."""
    sop_class = tags.class_of(header)
    if sop_class not in CT_CLASSES:
        return f"not a CT image ({sop_class.name})" if sop_class.keyword else "not a CT image"
    photometric = tags.text(header, "PhotometricInterpretation") or "MONOCHROME"
    if tags.number(header, "SamplesPerPixel") > 1 or "MONOCHROME" not in photometric:
        return "a colour image"
    image_type = {term.upper() for term in tags.terms(header, "ImageType")}
    if image_type & NOT_SLICES:
        return "a localizer or report page, not a slice"
    if "projections" in tags.text(header, "SeriesDescription").lower() and POSITION[1] not in header:
        return "projection data, not a slice"
    indices = frame_indices(header, path)
    if indices == [None] and _is_page(header, image_type):
        return "a page with no place in the patient, not a slice"
    if image_type & MAP_TYPES or not _may_be_hounsfield(header, path, indices):
        return "a map that is not in Hounsfield units"
    return None


def _is_page(header: Dataset, image_type: set[str]) -> bool:
    """An axial image with a pixel size is a slice even so, and skipping it would leave a hole."""
    if tags.text(header, POSITION[1]) or tags.text(header, ORIENTATION[1]):
        return False
    return not (tags.text(header, SPACING[1]) and "AXIAL" in image_type)


def _may_be_hounsfield(header: Dataset, path: Path, indices: list[int | None]) -> bool:
    verdicts = [_is_hounsfield(header, index) for index in indices]
    if False in verdicts:
        return False
    unknown = [n for n, verdict in enumerate(verdicts) if verdict is None]
    if not unknown or tags.terms(header, "ImageType")[:1] == ["ORIGINAL"]:
        return True
    return bool(read_frames(header, path)[unknown[len(unknown) // 2]].hu().min() < -800)  # look for air


def _is_hounsfield(header: Dataset, index: int | None) -> bool | None:
    """What the header says of one frame. None if its word for the unit is an unknown one."""
    if MAP_TYPES.intersection(
        tags.terms(tags.holder(header, index, "CTImageFrameTypeSequence", "FrameType"), "FrameType")
    ):
        return False
    rescaled = tags.text(tags.holder(header, index, "PixelValueTransformationSequence", "RescaleType"), "RescaleType")
    mapped = _mapped_units(header, index)
    units = mapped or [rescaled or "HU"]  # CT need only name its unit when it is not HU
    if any(map(HOUNSFIELD.search, units)):
        return True
    if any(map(OTHER_UNITS.search, units)):
        return False
    return bool(HOUNSFIELD.search(rescaled)) if mapped else None


def _mapped_units(header: Dataset, index: int | None) -> list[str]:
    keyword = "RealWorldValueMappingSequence"
    mappings = tags.functional_group(header, index, keyword) or tags.items(header, keyword)
    codes = [code for mapping in mappings for code in tags.items(mapping, "MeasurementUnitsCodeSequence")]
    return [tags.text(code, "CodeValue") or tags.text(code, "LongCodeValue") for code in codes]
