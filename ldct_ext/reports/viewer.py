"""Pack two stacks for viewer.js: exact CT numbers, for as many slices as a page of limited size can hold."""

import base64
import zlib
from math import ceil
from typing import Any

import numpy as np

from ldct_ext.scans.stack import Stack

AXIAL_BYTES, CORONAL_BYTES = 24_000_000, 4_500_000
MOST_PIXELS_A_SIDE = 1024
MOST_CORONAL_PLANES, MOST_CORONAL_ROWS = 48, 600
MOST_BYTES_A_PIXEL = 5.5  # two 16-bit values that do not compress, in base 64
View = dict[str, Any]


def packed(pair: np.ndarray) -> str:
    """After, then before less after: as steps down and across, which are small, with low and high bytes apart."""
    before, after = pair
    zero = np.int16(0)
    steps = np.diff([np.diff(after, axis=0, prepend=zero), before - after], prepend=zero)
    small_first = ((steps << 1) ^ (steps >> 15)).astype("<i2").ravel()  # 0, -1, 1, -2, ... become 0, 1, 2, 3, ...
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    data = deflate.compress(small_first.view(np.uint8).reshape(-1, 2).T.tobytes()) + deflate.flush()
    return base64.b64encode(data).decode()


def views(before: Stack, after: Stack, first_number: int, box: tuple[slice, slice]) -> dict[str, View]:
    """The axial view of `box` and, of several slices, the coronal one. Slices are numbered from `first_number`."""
    spans = [range(size)[part] for size, part in zip(before.shape, box, strict=True)]
    stride = ceil(max(map(len, spans)) / MOST_PIXELS_A_SIDE)
    height, width = (len(span[::stride]) for span in spans)
    row_mm, column_mm = (stride * spacing for spacing in before.spacing)

    def read(index: int) -> np.ndarray:
        pair = np.array([stack.read(index)[box][::stride, ::stride] for stack in (before, after)])
        return np.nan_to_num(pair).round().clip(-(2**15), 2**15 - 1).astype(np.int16)

    size, step = len(packed(read(len(before) // 2))) * len(before), 0
    while not step or size > AXIAL_BYTES:
        step = max(step + 1, ceil(max(step, 1) * size / AXIAL_BYTES))
        slices = {index: packed(read(index)) for index in range(0, len(before), step)}
        size = sum(map(len, slices.values()))
    last_number = first_number + len(before) - 1
    axial = {
        "width": width,
        "rows": list(range(height)),
        "pixelMm": [column_mm, row_mm],
        "step": step,
        "stride": stride,
        "labels": [f"Slice {first_number + n} of {last_number}, at {before.positions[n]:.1f} mm" for n in slices],
        "planes": list(slices.values()),
    }
    if len(before) < 2 or not np.ptp(before.positions):
        return {"axial": axial}

    indices = list(range(0, len(before), ceil(len(before) / MOST_CORONAL_ROWS)))
    count = min(MOST_CORONAL_PLANES, int(CORONAL_BYTES / (MOST_BYTES_A_PIXEL * len(indices) * width)))
    rows = np.unique(np.linspace(0.1 * height, 0.9 * height, count).astype(int))
    planes = np.array([read(index)[:, rows] for index in indices]).transpose(2, 1, 0, 3)
    slice_of_row, coronal_row_mm = _coronal_rows(before.positions[indices] * np.sign(before.normal[2] or 1))
    coronal = {
        "width": width,
        "rows": slice_of_row,
        "pixelMm": [column_mm, coronal_row_mm],
        "labels": [f"Through row {spans[0][row * stride] + 1} of {before.shape[0]}" for row in rows],
        "planes": [packed(plane) for plane in planes],
    }
    return {"axial": axial, "coronal" if before.is_axial else "across slices": coronal}


def _coronal_rows(heights_mm: np.ndarray) -> tuple[list[int], float]:
    """For evenly spaced rows from the head down, the nearest slice, or -1 in a gap; and the rows' spacing."""
    step = float(np.median(np.abs(np.diff(heights_mm))))
    count = min(round(np.ptp(heights_mm) / step), 2 * MOST_CORONAL_ROWS) + 1
    levels, row_mm = np.linspace(heights_mm.max(), heights_mm.min(), count, retstep=True)
    distance = np.abs(levels[:, None] - heights_mm)
    return np.where(distance.min(1) < 0.9 * step, distance.argmin(1), -1).tolist(), -float(row_mm)
