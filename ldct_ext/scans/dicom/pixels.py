"""Where a DICOM file's pixels are and how they are stored, so that decoding them needs no second look at its header."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder

from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.dicom import tags
from ldct_ext.scans.dicom.files import opened
from ldct_ext.scans.stack import check_matrix

MAX_FRAMES = 20_000
PLUGINS = dict.fromkeys(uid.JPEGLSTransferSyntaxes, "pyjpegls")  # twice as fast as pydicom's first choice


@dataclass(frozen=True, slots=True)
class PixelData:
    path: Path
    file_size: int
    offset: int
    vr: str | None
    syntax: uid.UID
    shape: tuple[int, int]
    frames: int
    dtype: np.dtype
    bits: int
    padding: tuple[int, int] | None  # the lowest and highest stored values that the header declares as such

    def decode(self, index: int | None) -> np.ndarray:
        try:
            if self.path.stat().st_size != self.file_size:
                raise ValueError("the file has changed since its header was read")
            with opened(self.path) as file:
                file.seek(self.offset)
                stored = get_decoder(self.syntax).as_array(file, index=index, **self._decoder_options())[0]
        except Exception as error:  # each decoder raises its own kind
            raise InputError(
                f"{self.path}: its pixels are cut short or cannot be decoded: {one_line(error)}"
            ) from error
        if stored.shape != self.shape:
            raise InputError(f"{self.path}: its pixel data holds {len(stored)} frames, but its header describes one")
        return stored

    def _decoder_options(self) -> dict[str, Any]:
        return {
            "decoding_plugin": PLUGINS.get(self.syntax, ""),
            "pixel_keyword": "PixelData",
            "pixel_vr": self.vr,
            "rows": self.shape[0],
            "columns": self.shape[1],
            "number_of_frames": self.frames,
            "samples_per_pixel": 1,
            "photometric_interpretation": "MONOCHROME2",
            "bits_allocated": 8 * self.dtype.itemsize,
            "bits_stored": self.bits,
            "pixel_representation": int(self.dtype.kind == "i"),
        }


def frame_count(header: Dataset, path: Path) -> int:
    count = max(int(tags.number(header, "NumberOfFrames")), 1)
    if count > MAX_FRAMES:
        raise InputError(f"{path}: claims {count} frames, past the limit of {MAX_FRAMES}")
    return count


def locate_pixels(header: Dataset, path: Path) -> PixelData:
    """Refuses pixel data that is not as long as the header says."""

    def required(keyword: str, allowed: range | tuple[int, ...] = range(2**16)) -> int:
        found = tags.numbers(header, keyword)
        if not found or int(found[0]) not in allowed:
            raise InputError(f"{path}: {keyword} is missing or invalid")
        return int(found[0])

    shape, frames = (required("Rows"), required("Columns")), frame_count(header, path)
    check_matrix(shape, path)
    allocated = required("BitsAllocated", (8, 16, 32))
    dtype = np.dtype(f"<{'ui'[required('PixelRepresentation', (0, 1))]}{allocated // 8}")
    bits = required("BitsStored", range(1, allocated + 1))

    element, syntax = header.pixel_element, header.file_meta.TransferSyntaxUID
    if element is None:
        raise InputError(f"{path}: its pixels are cut short or missing")
    frame_bytes = shape[0] * shape[1] * dtype.itemsize
    if syntax in uid.UncompressedTransferSyntaxes and element.length // frame_bytes != frames:
        raise InputError(
            f"{path}: its pixel data is {element.length} bytes long, but its header describes {frames * frame_bytes}"
        )
    size, padding = path.stat().st_size, _declared_padding(header, dtype)
    return PixelData(path, size, element.value_tell, element.VR, syntax, shape, frames, dtype, bits, padding)


def _declared_padding(header: Dataset, dtype: np.dtype) -> tuple[int, int] | None:
    first = tags.numbers(header, "PixelPaddingValue")
    if not first:
        return None
    # Vendors write a signed padding value as unsigned, so it is read as the pixels are.
    limits = np.array([*first, *tags.numbers(header, "PixelPaddingRangeLimit")]).astype(np.int64).astype(dtype)
    return int(limits.min()), int(limits.max())
