"""Every scan under a path, DICOM or volume, for work that reads many and writes none."""

import os
import tempfile
from dataclasses import dataclass, replace
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import IO

import numpy as np

from ldct_ext.errors import InputError
from ldct_ext.scans.dicom.discovery import find_series
from ldct_ext.scans.dicom.series import Series
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import to_hounsfield
from ldct_ext.scans.volumes import ACCEPTED, is_volume, read_volume


@dataclass(frozen=True)
class Scan:
    path: Path  # a volume file, or the folder of a series
    stacks: list[Stack]
    series: Series | None = None


def find_scans(root: Path) -> list[Scan]:
    inventory = find_series(root)
    scans = [Scan(series.folder, [stack for stack, _ in series.stacks], series) for series in inventory.whole()]
    scans += [Scan(path, _unpacked(path, _scratch())) for path in inventory.skipped if is_volume(path)]
    if not scans:
        raise InputError(f"{root}: no CT scan found; {ACCEPTED}")
    return scans


@cache
def _scratch() -> IO[bytes]:
    """One nameless file for all volumes, which vanishes with the process, however that ends."""
    return tempfile.TemporaryFile()


def _unpacked(path: Path, scratch: IO[bytes]) -> list[Stack]:
    """Move a volume into `scratch`, so that any slice can be read quickly and memory holds none of it."""
    volume = read_volume(path)
    slope, intercept = volume.slope, volume.intercept

    def read(start: int, dtype: np.dtype, shape: tuple[int, int], index: int) -> np.ndarray:
        stored = np.memmap(scratch, dtype, "r", start + index * prod(shape) * dtype.itemsize, shape)
        return to_hounsfield(stored, slope, intercept)

    stacks = []
    for slices in volume.axial():
        stack = volume.stack(slices)
        stacks.append(replace(stack, read=partial(read, scratch.seek(0, os.SEEK_END), slices.dtype, stack.shape)))
        scratch.writelines(stored.tobytes() for stored in slices)
    scratch.flush()
    return stacks
