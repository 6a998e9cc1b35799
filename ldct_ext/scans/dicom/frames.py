"""One DICOM image plane: its geometry and its pixels, from classic and enhanced CT alike."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset

from ldct_ext.errors import InputError
from ldct_ext.scans.dicom import tags
from ldct_ext.scans.dicom.pixels import PixelData, frame_count, locate_pixels
from ldct_ext.scans.stack import check_spacing
from ldct_ext.scans.values import to_hounsfield, to_stored

POSITION = ("PlanePositionSequence", "ImagePositionPatient")
ORIENTATION = ("PlaneOrientationSequence", "ImageOrientationPatient")
SPACING = ("PixelMeasuresSequence", "PixelSpacing")
AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
# Tags that tell apart phases, energies and reconstructions which share a series.
ACQUISITION_TAGS = (
    ("FrameContentSequence", "FrameAcquisitionNumber"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("FrameContentSequence", "StackID"),
    ("FrameContentSequence", "AcquisitionNumber"),
    ("FrameContentSequence", "TemporalPositionIdentifier"),
    ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
    ("CTXRayDetailsSequence", "KVP"),
    ("CTReconstructionSequence", "ConvolutionKernel"),
)


@dataclass(frozen=True, slots=True)
class Frame:
    pixels: PixelData
    index: int | None  # within a multi-frame file
    uid: str  # empty if the file has none
    source_uid: str  # of the image that this one was derived from
    number: int
    spacing: tuple[float, float]
    orientation: tuple[float, ...]
    origin: tuple[float, ...]
    thickness: float | None
    slope: float
    intercept: float
    acquisition: tuple[str, ...]

    @property
    def path(self) -> Path:
        return self.pixels.path

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape

    def stored(self) -> np.ndarray:
        return self.pixels.decode(self.index)

    def hu(self) -> np.ndarray:
        return to_hounsfield(self.stored(), self.slope, self.intercept)

    def encode(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """The processed slice in this frame's stored values. No pixel stops or starts being declared padding."""
        stored = to_stored(after, self.slope, self.intercept, self.pixels.dtype, self.pixels.bits)
        if self.pixels.padding:
            lowest, highest = self.pixels.padding
            original = to_stored(before, self.slope, self.intercept, self.pixels.dtype)
            was_padding, is_padding = ((values >= lowest) & (values <= highest) for values in (original, stored))
            np.copyto(stored, original, where=was_padding | is_padding)
        return stored


def frame_indices(header: Dataset, path: Path) -> list[int | None]:
    count, described = frame_count(header, path), len(tags.items(header, "PerFrameFunctionalGroupsSequence"))
    if described and count != described:
        raise InputError(f"{path}: has {count} frames, but gives the position of {described}")
    return list(range(count)) if described or count > 1 else [None]


def read_frames(header: Dataset, path: Path) -> list[Frame]:
    pixels = locate_pixels(header, path)
    return [_read_frame(header, pixels, index) for index in frame_indices(header, path)]


def _read_frame(header: Dataset, pixels: PixelData, index: int | None) -> Frame:
    def numbers(group: str, keyword: str) -> tuple[float, ...]:
        return tags.numbers(tags.holder(header, index, group, keyword), keyword)

    def required(group: str, keyword: str, count: int) -> tuple[float, ...]:
        found = numbers(group, keyword)
        if len(found) != count:
            raise InputError(f"{pixels.path}: {keyword} is missing or invalid")
        return found

    between_rows, between_columns = required(*SPACING, 2)
    (slope,) = required("PixelValueTransformationSequence", "RescaleSlope", 1)
    (intercept,) = required("PixelValueTransformationSequence", "RescaleIntercept", 1)
    if min(between_rows, between_columns) <= 0 or slope == 0:
        raise InputError(f"{pixels.path}: PixelSpacing or RescaleSlope is zero")
    check_spacing((between_rows, between_columns), pixels.path)
    if index is None or "PerFrameFunctionalGroupsSequence" in header:
        orientation, origin = required(*ORIENTATION, 6), required(*POSITION, 3)
    else:
        orientation, origin = _place_in_volume(header, index)
    sources = tags.items(header, "SourceImageSequence")
    return Frame(
        pixels=pixels,
        index=index,
        uid=tags.instance_uid(header),
        source_uid=tags.text(sources[0], "ReferencedSOPInstanceUID") if sources else "",
        number=int(tags.number(header, "InstanceNumber")),
        spacing=(between_rows, between_columns),
        orientation=orientation,
        origin=origin,
        thickness=max((*numbers("PixelMeasuresSequence", "SliceThickness"), 0.0)) or None,
        slope=slope,
        intercept=intercept,
        acquisition=tuple(tags.text(tags.holder(header, index, *tag), tag[1]) for tag in ACQUISITION_TAGS),
    )


def _place_in_volume(header: Dataset, index: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Cone-beam scanners put a volume in one classic image. Without a step, no frame is another's neighbour."""
    orientation, first = tags.numbers(header, ORIENTATION[1]), tags.numbers(header, POSITION[1])
    if len(orientation) != 6 or len(first) != 3:
        orientation, first = AXIAL, (0.0, 0.0, 0.0)
    step = tags.number(header, "SpacingBetweenSlices") * np.cross(orientation[:3], orientation[3:])
    return orientation, tuple((first + index * step).tolist())
