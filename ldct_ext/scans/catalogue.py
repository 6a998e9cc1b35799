"""Every scan under a path, DICOM or volume, for work that reads many and writes none."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ldct_ext.errors import InputError
from ldct_ext.scans.discovery import find_series
from ldct_ext.scans.series import Series
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.volumes import is_volume, read_volume


@dataclass(frozen=True)
class Scan:
    path: Path  # a volume file, or the folder of a series
    stacks: list[Stack]
    series: Series | None = None


def find_scans(root: Path) -> list[Scan]:
    inventory = find_series(root)
    scans = [Scan(series.folder, [stack for stack, _ in series.stacks], series) for series in inventory.whole()]
    scans += [Scan(path, _unpacked(path)) for path in inventory.skipped if is_volume(path)]
    if not scans:
        raise InputError(f"{root}: no CT scan found")
    return scans


def _unpacked(path: Path) -> list[Stack]:
    """Move a volume to a temporary file, so that any slice can be read quickly and memory holds none of it."""
    volume = read_volume(path)
    geometry = replace(volume, stored=np.broadcast_to(0, volume.stored.shape))
    stacks = []
    for slices in volume.axial():
        with tempfile.TemporaryFile() as file:
            mapped = np.memmap(file, slices.dtype, "w+", shape=slices.shape)
        mapped[:] = slices
        stacks.append(geometry.stack(mapped))
    return stacks
