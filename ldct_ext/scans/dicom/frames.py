"""One DICOM image plane: its geometry and its pixels, from classic and enhanced CT alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.pixels import as_pixel_options, get_decoder, pixel_array
from pydicom.uid import ImplicitVRLittleEndian

from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.stack import check_matrix

MAX_FRAMES = 20_000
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
    path: Path
    index: int | None  # within a multi-frame file
    uid: str
    source_uid: str  # of the image that this one was derived from
    number: int
    shape: tuple[int, int]
    spacing: tuple[float, float]
    orientation: tuple[float, ...]
    origin: tuple[float, ...]
    thickness: float | None
    slope: float
    intercept: float
    acquisition: tuple[str, ...]

    def stored(self) -> np.ndarray:
        try:
            return _decode(self.path, self.index)
        except Exception as error:  # each decoder raises its own kind
            raise InputError(
                f"{self.path}: its pixels are cut short or cannot be decoded: {one_line(error)}"
            ) from error

    def hu(self) -> np.ndarray:
        return self.stored().astype(np.float32) * np.float32(self.slope) + np.float32(self.intercept)


def read_dataset(path: Path, pixels: bool = False) -> Dataset:
    dataset = pydicom.dcmread(path, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian  # the default, by PS3.5 section 10.1
    return dataset


def _decode(path: Path, index: int | None) -> np.ndarray:
    if index is None:
        return pixel_array(read_dataset(path, pixels=True))
    return _multiframe_reader(path, path.stat().st_mtime_ns)(index)


@lru_cache(2)
def _multiframe_reader(path: Path, modified: int) -> Callable[[int], np.ndarray]:
    """Parses the header once: it grows with the frames, so parsing it for each would take quadratic time."""
    with path.open("rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        syntax = header.file_meta.get("TransferSyntaxUID", ImplicitVRLittleEndian)
        start = file.tell() + (8 if syntax.is_implicit_VR else 12)  # past the Pixel Data element's tag and length
    if syntax.is_deflated:
        whole = read_dataset(path, pixels=True)
        return lambda index: pixel_array(whole, index=index)
    options = as_pixel_options(header, pixel_keyword="PixelData")

    def read(index: int) -> np.ndarray:
        with path.open("rb") as file:
            file.seek(start)
            return get_decoder(syntax).as_array(file, index=index, **options)[0]

    return read


def lookup(header: Dataset, index: int | None, group: str, keyword: str) -> Any:
    """An attribute from the frame's own functional group, the shared one, or the top level."""
    if index is not None:
        own = header.PerFrameFunctionalGroupsSequence[index]
        for groups in (own, *header.get("SharedFunctionalGroupsSequence", [])):
            for item in groups.get(group, []):
                if keyword in item:
                    return item.get(keyword)
    return header.get(keyword)


def frame_indices(header: Dataset, path: Path) -> list[int | None]:
    count = int(header.get("NumberOfFrames") or 1)
    if count > MAX_FRAMES:
        raise InputError(f"{path}: claims {count} frames, past the limit of {MAX_FRAMES}")
    described = len(header.get("PerFrameFunctionalGroupsSequence", []))
    if count == 1 and not described:
        return [None]
    if count != described:
        raise InputError(f"{path}: has {count} frames, but gives the position of {described}")
    return list(range(count))


def read_frame(header: Dataset, path: Path, index: int | None) -> Frame:
    def numbers(group: str, keyword: str, count: int) -> tuple[float, ...]:
        value = lookup(header, index, group, keyword)
        values = np.array([] if value is None else value, dtype=float).ravel()
        if len(values) != count or not np.isfinite(values).all():
            raise InputError(f"{path}: {keyword} is missing or invalid")
        return tuple(values.tolist())

    shape = (int(header.Rows), int(header.Columns))
    check_matrix(shape, path)
    between_rows, between_columns = numbers("PixelMeasuresSequence", "PixelSpacing", 2)
    (slope,) = numbers("PixelValueTransformationSequence", "RescaleSlope", 1)
    (intercept,) = numbers("PixelValueTransformationSequence", "RescaleIntercept", 1)
    if min(between_rows, between_columns) <= 0 or slope == 0:
        raise InputError(f"{path}: PixelSpacing or RescaleSlope is zero")
    sources = header.get("SourceImageSequence") or [Dataset()]
    return Frame(
        path=path,
        index=index,
        uid=str(header.get("SOPInstanceUID") or header.file_meta.MediaStorageSOPInstanceUID),
        source_uid=str(sources[0].get("ReferencedSOPInstanceUID", "")),
        number=int(header.get("InstanceNumber") or 0),
        shape=shape,
        spacing=(between_rows, between_columns),
        orientation=numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6),
        origin=numbers("PlanePositionSequence", "ImagePositionPatient", 3),
        thickness=float(lookup(header, index, "PixelMeasuresSequence", "SliceThickness") or 0) or None,
        slope=slope,
        intercept=intercept,
        acquisition=tuple(str(lookup(header, index, group, keyword)) for group, keyword in ACQUISITION_TAGS),
    )
