"""Write processed slices as a new DICOM series."""

import tempfile
from collections import Counter
from pathlib import Path
from threading import Lock
from typing import IO

import numpy as np
from pydicom import Dataset

from ldct_ext.jobs.workers import Helpers
from ldct_ext.scans.dicom.derived import Derivation, DerivedSeries
from ldct_ext.scans.dicom.frames import Frame, read_dataset
from ldct_ext.scans.values import to_stored


class SeriesWriter:
    """One file for each source file, numbered in the order of `frames`. Any thread may add any frame.

    The frames of a multi-frame image wait on disk until its last one comes.
    """

    def __init__(self, folder: Path, frames: list[Frame], derivation: Derivation, helpers: Helpers) -> None:
        self.folder, self.series, self.helpers = folder, DerivedSeries(derivation), helpers
        self.remaining = Counter(frame.path for frame in frames)
        self.targets = {path: folder / f"{number:05d}.dcm" for number, path in enumerate(self.remaining, 1)}
        self.unfinished: dict[Path, tuple[Dataset, IO[bytes]]] = {}
        self.lock = Lock()
        folder.mkdir()

    def add(self, frame: Frame, before: np.ndarray, after: np.ndarray) -> None:
        if frame.index is None:
            self.helpers(_write_image, self.series, frame, before, after, self.targets[frame.path])
            return
        with self.lock:
            if frame.path not in self.unfinished:
                self.unfinished[frame.path] = read_dataset(frame.path), tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            header, pixels = self.unfinished[frame.path]
            data = _pixel_bytes(header, frame, before, after)
            pixels.seek(frame.index * len(data))
            pixels.write(data)
            self.remaining[frame.path] -= 1
            if not self.remaining[frame.path]:
                with self.unfinished.pop(frame.path)[1]:
                    pixels.seek(0)
                    _save(self.series.derive(header), pixels, self.targets[frame.path])


def _write_image(series: DerivedSeries, frame: Frame, before: np.ndarray, after: np.ndarray, target: Path) -> None:
    header = read_dataset(frame.path)
    pixels = _pixel_bytes(header, frame, before, after)
    _save(series.derive(header), pixels, target)


def _save(image: Dataset, pixels: bytes | IO[bytes], target: Path) -> None:
    image.add_new("PixelData", "OW" if image.BitsAllocated > 8 else "OB", pixels)
    image.save_as(target, enforce_file_format=True)


def _pixel_bytes(header: Dataset, frame: Frame, before: np.ndarray, after: np.ndarray) -> bytes:
    dtype = np.dtype(f"<{'i' if header.PixelRepresentation else 'u'}{header.BitsAllocated // 8}")
    stored = to_stored(after, frame.slope, frame.intercept, dtype, header.BitsStored)
    if isinstance(first := header.get("PixelPaddingValue"), int):
        # Vendors write a signed padding value as unsigned, so it is read as the pixels are.
        limits = np.array([first, header.get("PixelPaddingRangeLimit", first)]).astype(dtype)
        original = to_stored(before, frame.slope, frame.intercept, dtype)
        padded = [(values >= limits.min()) & (values <= limits.max()) for values in (original, stored)]
        stored = np.where(padded[0] | padded[1], original, stored)  # no pixel stops or starts being padding
    return stored.tobytes()
