"""CT numbers: their range, the pixels that are not measurements, and how files store them."""

import numpy as np

from ldct_ext.errors import InputError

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


def padding(hu: np.ndarray) -> np.ndarray:
    """Pixels outside the field of view, whatever the header says: runs of a fill value from the ends of each row.

    A fill value is that of any flat 3x3 corner. A flat region holds no noise, so leaving it as it is loses nothing.
    """
    corners = (hu[:3, :3], hu[:3, -3:], hu[-3:, :3], hu[-3:, -3:])
    fills = {corner[0, 0] for corner in corners if corner.min() == corner.max()}
    if not fills:
        return np.zeros(hu.shape, dtype=bool)
    image = np.all([hu != fill for fill in fills], axis=0)
    columns = np.arange(hu.shape[1], dtype=np.int16)
    first, last = (end.astype(np.int16)[:, None] for end in _ends(image, axis=1))
    return (columns < first) | (columns > last) | ~image.any(1, keepdims=True)


def _ends(mask: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last true place along each line."""
    return mask.argmax(axis), mask.shape[axis] - 1 - np.flip(mask, axis).argmax(axis)


def measured(hu: np.ndarray) -> np.ndarray:
    """The pixels that may be changed: all but padding, and metal at or past the top of the scale."""
    return (hu > PADDING_HU) & (hu < CEILING_HU) & ~padding(hu)


def keep_unmeasured(original: np.ndarray, processed: np.ndarray) -> np.ndarray:
    """The processed slice, with padding and metal put back, and clipped where the scanner clips."""
    changeable = measured(original)
    clipped = not np.any(changeable & (original < FLOOR_HU))
    return np.where(changeable, processed.clip(FLOOR_HU if clipped else PADDING_HU + 1, CEILING_HU), original)


def in_range(hu: np.ndarray) -> np.ndarray:
    """The slice inside the range that networks know, with its padding turned to air."""
    return _in_range(hu, padding(hu))


def _in_range(hu: np.ndarray, padded: np.ndarray) -> np.ndarray:
    outside = (hu <= PADDING_HU) | (padded & (hu > CEILING_HU))
    return np.where(outside, np.float32(FLOOR_HU), hu.clip(max=CEILING_HU))


def mirrored_into_padding(hu: np.ndarray) -> np.ndarray:
    """The slice in range, with its padding a reflection of the image, so that the field's edge leaves no ring."""
    outside = padding(hu)
    result = _in_range(hu, outside)
    places = np.divmod(np.flatnonzero(outside), hu.shape[1])
    steps = []
    for axis in range(2):
        place, line = places[axis], places[1 - axis]
        first, last = (end[line] for end in _ends(~outside, axis))
        source = np.where(place < first, 2 * first - 1 - place, 2 * last + 1 - place).clip(first, last)
        beyond = (place < first) | (place > last)
        steps.append(np.where(beyond, source - place, max(hu.shape)))
    # Reflect along the column or the row, whichever reaches the image sooner.
    vertical, horizontal = steps
    by_column = np.abs(vertical) < np.abs(horizontal)
    horizontal[by_column | (horizontal == max(hu.shape))] = 0
    result[places] = result[places[0] + vertical * by_column, places[1] + horizontal]
    return result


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
