"""CT numbers: their range, the pixels that are not measurements, and how files store them."""

from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from ldct_ext.errors import InputError

Slices = Any  # (..., rows, columns), in NumPy or PyTorch: the exported denoiser holds the same rules

AIR_HU = -1000.0
FLOOR_HU, CEILING_HU = -1024.0, 3071.0  # the range of 12-bit CT
PADDING_HU = -1500.0  # noise in air stays above this, and padding values start here


def extremes(hu: np.ndarray) -> np.ndarray:
    """The lowest value that is not padding, and the highest. They stand for the slice in `check_hounsfield`."""
    highest = hu.max()
    return np.array([hu.min(where=(hu > PADDING_HU) | (hu == -np.inf), initial=highest), highest])


def check_hounsfield(hu: np.ndarray, name: object) -> None:
    """Refuse a scan whose range shows that it was normalised, offset or is not CT."""
    lowest, highest = extremes(hu)
    if not np.isfinite([lowest, highest]).all():
        raise InputError(f"{name}: holds NaN or infinite values")
    if lowest > -20 or highest < FLOOR_HU - 1:
        raise InputError(
            f"{name}: values from {lowest:g} to {highest:g} are not Hounsfield units (air is -1000, fat -100, water 0)"
        )


def padding(hu: Slices) -> Slices:
    """Pixels outside the field of view, whatever the header says: runs of a fill value from the ends of each row.

    A fill value is that of any flat 3x3 corner. A flat region holds no noise, so leaving it as it is loses nothing.
    """
    corners = (hu[..., :3, :3], hu[..., :3, -3:], hu[..., -3:, :3], hu[..., -3:, -3:])
    fill = reduce(or_, ((hu == corner[..., :1, :1]) & _none(corner != corner[..., :1, :1]) for corner in corners))
    image_so_far = (2 * ~fill).cumsum(-1)  # ONNX sums no booleans, and TorchScript drops a factor of 1
    return fill & ((image_so_far == 0) | (image_so_far == image_so_far[..., -1:]))


def _count(mask: Slices) -> Slices:
    """The true pixels of each slice. ONNX Runtime sums floats ten times as fast as integers."""
    return (mask * 0.5).sum((-2, -1))[..., None, None] * 2


def _none(mask: Slices) -> Slices:
    """For each slice, whether no pixel is true."""
    return _count(mask) == 0


def measured(hu: Slices) -> Slices:
    """The pixels that may be changed: all but padding, and metal at or past the top of the scale."""
    return (hu > PADDING_HU) & (hu < CEILING_HU) & ~padding(hu)


def keep_unmeasured(original: Slices, processed: Slices) -> Slices:
    """The processed slice, with padding and metal put back, and clipped where the scanner clips."""
    changeable = measured(original)
    scanner_clips = _none(changeable & (original < FLOOR_HU))
    processed = processed.clip(PADDING_HU + 1, CEILING_HU)
    processed = processed + scanner_clips * (processed.clip(min=FLOOR_HU) - processed)
    return changeable * processed + ~changeable * original


def in_range(hu: Slices) -> Slices:
    """The slice inside the range that networks know, with its padding turned to air."""
    padded = padding(hu)
    # A fill that covers most of the slice is the even background of a noise-free phantom, and no field's edge.
    is_edge = 2 * _count(padded) < hu.shape[-2] * hu.shape[-1]
    outside = (hu <= PADDING_HU) | (padded & ((hu > CEILING_HU) | (is_edge & (hu > AIR_HU))))
    return (hu.clip(PADDING_HU, CEILING_HU) - FLOOR_HU) * ~outside + FLOOR_HU


def to_hounsfield(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    hu = np.array(stored, np.float32, order="C")
    hu *= np.float32(slope)
    hu += np.float32(intercept)
    return hu


def to_stored(hu: np.ndarray, slope: float, intercept: float, dtype: np.dtype, bits: int | None = None) -> np.ndarray:
    """HU as a file stores them: integers are rounded, and held inside their `bits` so that none wraps."""
    values = np.subtract(hu, intercept, dtype=np.float64)
    if slope != 1:
        values /= slope
    if dtype.kind == "f":
        return values.astype(dtype)
    count = 2 ** (bits or 8 * dtype.itemsize)
    lowest = -count // 2 if dtype.kind == "i" else 0
    return np.rint(values, out=values).clip(lowest, lowest + count - 1, out=values).astype(dtype)
