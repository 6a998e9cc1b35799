"""Find the CT series in a folder tree, by content."""

import filecmp
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import Dataset

from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.dicom.frames import frame_indices, lookup, read_dataset, read_frame
from ldct_ext.scans.dicom.screening import CT_CLASSES, class_of, reason_to_skip
from ldct_ext.scans.dicom.series import Series, grouped

DICOM_SUFFIXES = {".dcm", ".ima", ".dicom"}


@dataclass
class Inventory:
    series: list[Series] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def whole(self) -> list[Series]:
        """The series, for work that cannot go on without any one of them."""
        if self.failures:
            raise InputError(self.failures[0])
        return self.series


def files_under(root: Path, failures: list[str]) -> Iterator[Path]:
    """Every file in order, following links once. Hidden entries are unfinished output or a system's litter."""
    if not root.exists():
        raise InputError(f"{root}: no such file or folder")
    if root.is_file():
        yield root
        return

    def report(error: OSError) -> None:
        failures.append(f"{error.filename}: {error.strerror}")

    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=report):
        if Path(folder).resolve() in seen:
            subfolders.clear()
            continue
        seen.add(Path(folder).resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file() or path.is_symlink())


def find_series(root: Path) -> Inventory:
    inventory = Inventory()
    by_uid: dict[str, Series] = {}
    damaged: list[tuple[Path, str]] = []
    for path in files_under(root, inventory.failures):
        series_uid = ""
        try:
            if not _is_dicom(path):
                inventory.skipped[path] = "not DICOM"
                continue
            with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values
                header = read_dataset(path)
                if "Rows" in header:
                    series_uid = str(header.get("SeriesInstanceUID", ""))
                elif not class_of(header).is_valid or class_of(header) in CT_CLASSES or len(header) < 2:
                    raise InputError(f"{path}: the file is cut short inside its header")
                if reason := reason_to_skip(header, path):
                    inventory.skipped[path] = reason
                    continue
                frames = [read_frame(header, path, index) for index in frame_indices(header, path)]
                if series_uid not in by_uid:
                    by_uid[series_uid] = _series(header, frames[0].index)
                by_uid[series_uid].frames += frames
        except Exception as error:  # a damaged header can fail anywhere in the parser
            known = isinstance(error, InputError)
            inventory.failures.append(str(error) if known else f"{path}: cannot be read: {_cause(error)}")
            damaged.append((path.parent, series_uid))

    for series in (copy for whole in by_uid.values() for copy in _copies(whole, inventory.skipped)):
        folders = {frame.path.parent for frame in series.frames}
        copied = len(series.frames) < len(by_uid[series.uid].frames)
        # A file too damaged to name its series may belong to any series in its folder.
        if any(
            (uid == series.uid and not copied) or (uid in ("", series.uid) and folder in folders)
            for folder, uid in damaged
        ):
            inventory.skipped |= {frame.path: "its series may lack a damaged file" for frame in series.frames}
        else:
            inventory.series.append(series)
    return inventory


def _cause(error: Exception) -> str:
    return one_line(error) if isinstance(error, OSError) else f"its header is damaged ({type(error).__name__})"


def _is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    without_preamble = start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\x00"
    if start[128:] == b"DICM" or without_preamble:
        return True
    if path.suffix.lower() in DICOM_SUFFIXES:
        raise InputError(f"{path}: the file is cut short, or is not DICOM")
    return False


def _series(header: Dataset, index: int | None) -> Series:
    kernel = lookup(header, index, "CTReconstructionSequence", "ConvolutionKernel") or ""
    return Series(
        uid=str(header.get("SeriesInstanceUID", "")),
        number=int(header.get("SeriesNumber") or 0),
        patient_id=str(header.get("PatientID") or ""),
        body_part=str(header.get("BodyPartExamined") or "").lower(),
        kernel=kernel if isinstance(kernel, str) else kernel[0],
        exposure=float(header.get("Exposure") or header.get("XRayTubeCurrent") or 0),
        description=str(header.get("SeriesDescription") or ""),
        derivation=str(header.get("DerivationDescription") or ""),
    )


def _copies(series: Series, skipped: dict[Path, str]) -> list[Series]:
    """Folders that repeat an image hold separate copies of the series; within a folder, an exact repeat is dropped."""
    frames = []
    repeated = not series.uid
    for first, *others in grouped(series.frames, lambda frame: (frame.uid, frame.index)):
        frames.append(first)
        for other in others:
            beside = other.path.parent == first.path.parent
            repeated |= not beside
            if beside and filecmp.cmp(first.path, other.path, shallow=False):
                skipped[other.path] = "a copy of another file"
            else:
                frames.append(other)
    return [replace(series, frames=group) for group in grouped(frames, lambda frame: repeated and frame.path.parent)]
