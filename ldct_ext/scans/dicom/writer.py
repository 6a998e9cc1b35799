"""Write processed slices as a new DICOM series, and recognise one that was written earlier."""

import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pydicom

from ldct_ext.errors import InputError
from ldct_ext.scans.dicom import tags
from ldct_ext.scans.dicom.derived import DerivedSeries
from ldct_ext.scans.dicom.files import read_dataset
from ldct_ext.scans.dicom.frames import Frame
from ldct_ext.scans.dicom.series import Series
from ldct_ext.scans.provenance import PROGRAM, Derivation, fingerprint

FILE_NAME = re.compile(r"\d{5,}\.dcm")


def output_files(series: Series, folder: Path) -> dict[Path, Path]:
    """One for each source file, numbered in the order of the slices."""
    sources = dict.fromkeys(frame.path for _, frames in series.stacks for frame in frames)
    return {source: folder / f"{number:05d}.dcm" for number, source in enumerate(sources, 1)}


class SeriesWriter:
    """The frames of a multi-frame image wait on disk until `finish`."""

    def __init__(self, folder: Path, series: Series, derivation: Derivation) -> None:
        self.derived = DerivedSeries(derivation, repr((series.identity, series.copy)))
        self.targets = output_files(series, folder)
        self.multiframe_contents: dict[Path, list[str]] = defaultdict(list)
        folder.mkdir()

    def prepare(self, frame: Frame, before: np.ndarray, after: np.ndarray) -> Callable[[], None]:
        """The work of writing one frame, which any thread or process may do, in any order."""
        data, target = frame.encode(before, after).tobytes(), self.targets[frame.path]
        content = repr((frame.number, frame.origin, frame.acquisition, zlib.crc32(before.data)))
        if frame.index is None:
            return partial(_write_image, self.derived, frame.path, content, data, target)
        self.multiframe_contents[frame.path].append(content)
        _spool(target).touch()
        return partial(_write_at, _spool(target), frame.index * len(data), data)

    def finish(self) -> None:
        for source, contents in self.multiframe_contents.items():
            target = self.targets[source]
            with _spool(target).open("rb") as pixels:
                _write_image(self.derived, source, "".join(contents), pixels, target)
            _spool(target).unlink()


def _spool(target: Path) -> Path:
    return target.with_suffix(".pixels")


def _write_at(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def _write_image(derived: DerivedSeries, source: Path, content: str, pixels: bytes | IO[bytes], target: Path) -> None:
    try:
        image = read_dataset(source)
        derived.derive(image, fingerprint(source), content)
        image.add_new("PixelData", "OW" if tags.number(image, "BitsAllocated") > 8 else "OB", pixels)
        pydicom.dcmwrite(target, image, enforce_file_format=True)
    except OSError:
        raise
    except Exception as error:  # whose message may quote the header
        raise InputError(f"{source}: its header is too damaged to be copied ({type(error).__name__})") from error


def description_of(path: Path) -> str | None:
    """How an earlier output was derived. None if it is missing or not whole."""
    try:
        with warnings.catch_warnings(action="ignore"):
            header = read_dataset(path)
    except Exception:  # a damaged header can fail anywhere in the parser
        return None
    return tags.text(header, "DerivationDescription") if header.pixel_element else None


def is_output(path: Path) -> bool:
    """Whether this program wrote the file. Of one that is cut short, only the name can tell."""
    if not FILE_NAME.fullmatch(path.name) or not path.is_file():
        return False
    description = description_of(path)
    return description is None or description.startswith(PROGRAM)
