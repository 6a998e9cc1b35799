"""Find the CT series in a folder tree, by content."""

import filecmp
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import Dataset

from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.dicom import tags
from ldct_ext.scans.dicom.damage import Damage, DamagedFile, lost_slices
from ldct_ext.scans.dicom.files import HEAD, is_dicom, is_stub, read_dataset
from ldct_ext.scans.dicom.frames import read_frames
from ldct_ext.scans.dicom.screening import CT_CLASSES, reason_to_skip
from ldct_ext.scans.dicom.series import Series, grouped

DICOM_SUFFIXES = {".dcm", ".ima", ".dicom"}
# Files that differ in any of these are not one series, whatever their series UID says.
IDENTITY = (
    *("PatientID", "PatientName", "PatientBirthDate", "StudyInstanceUID", "StudyDate", "FrameOfReferenceUID"),
    *("SeriesInstanceUID", "SeriesNumber", "SeriesDescription"),
)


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


def files_under(root: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """Every file in order, following links once. Hidden entries are unfinished output or a system's litter."""
    if not root.exists():
        raise InputError(f"{root}: no such file or folder")
    if root.is_file():
        yield root
        return
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=on_error):
        real = Path(folder).resolve()
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file() or path.is_symlink())


def find_series(root: Path) -> Inventory:
    search = _Search()
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote header values
        for path in files_under(root, search.note_unreadable_folder):
            search.examine(path)
    return search.inventory()


@dataclass
class _Search:
    series: dict[tuple[str, ...], Series] = field(default_factory=dict)
    skipped: dict[Path, str] = field(default_factory=dict)
    damaged: list[DamagedFile] = field(default_factory=list)
    stubs: list[Path] = field(default_factory=list)

    def note_unreadable_folder(self, error: OSError) -> None:
        self.damaged.append(DamagedFile(Path(error.filename), str(error.strerror), is_folder=True))

    def examine(self, path: Path) -> None:
        series_uid = ""
        try:
            with path.open("rb") as file:
                head = file.read(HEAD)
            if not is_dicom(head):
                self._set_aside(path, head)
                return
            header = read_dataset(path)
            sop_class = tags.class_of(header)
            if "Rows" in header:
                series_uid = tags.text(header, "SeriesInstanceUID")
            elif not sop_class.is_valid or sop_class in CT_CLASSES or len(header) < 2:
                raise InputError(f"{path}: the file is cut short inside its header")
            self._add(header, path)
        except Exception as error:  # a damaged header can fail anywhere in the parser
            self.damaged.append(DamagedFile(path, _cause(error).removeprefix(f"{path}: "), series_uid))

    def _set_aside(self, path: Path, head: bytes) -> None:
        if path.suffix.lower() in DICOM_SUFFIXES:
            raise InputError(f"{path}: the file is cut short, or is not DICOM")
        self.skipped[path] = "not DICOM"
        if is_stub(head):
            self.stubs.append(path)

    def _add(self, header: Dataset, path: Path) -> None:
        identity = tuple(tags.text(header, keyword) for keyword in IDENTITY)
        if reason := reason_to_skip(header, path):
            self.skipped[path] = reason
            return
        frames = read_frames(header, path)
        if identity not in self.series:
            self.series[identity] = _series(header, frames[0].index, identity)
        self.series[identity].frames += frames

    def inventory(self) -> Inventory:
        found = [copy for series in self.series.values() for copy in _copies(series, self.skipped)]
        for path in lost_slices(self.stubs, found):
            del self.skipped[path]
            self.damaged.append(DamagedFile(path, "the file is empty or cut short"))
        damage = Damage(self.damaged, found)
        inventory = Inventory([], self.skipped, damage.failures())
        for series in found:
            if damage.may_affect(series):
                inventory.skipped |= {frame.path: "its series may lack a damaged file" for frame in series.frames}
            else:
                inventory.series.append(series)
        return inventory


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError | EOFError):
        return f"cannot be read: {one_line(error)}"
    return f"cannot be read: its header is damaged ({type(error).__name__})"


def _series(header: Dataset, index: int | None, identity: tuple[str, ...]) -> Series:
    kernels = tags.terms(
        tags.holder(header, index, "CTReconstructionSequence", "ConvolutionKernel"), "ConvolutionKernel"
    )
    return Series(
        uid=tags.text(header, "SeriesInstanceUID"),
        identity=identity,
        number=int(tags.number(header, "SeriesNumber")),
        patient_id=str(tags.value(header, "PatientID") or ""),
        body_part=tags.text(header, "BodyPartExamined").lower(),
        kernel=kernels[0] if kernels else "",
        exposure=tags.number(header, "Exposure") or tags.number(header, "XRayTubeCurrent"),
        description=str(tags.value(header, "SeriesDescription") or ""),
        derivation=tags.text(header, "DerivationDescription"),
    )


def _copies(series: Series, skipped: dict[Path, str]) -> list[Series]:
    """Folders that repeat an image hold separate copies of the series; within a folder, an exact repeat is dropped."""
    frames = []
    repeated = not series.uid
    for first, *others in grouped(
        series.frames, lambda frame: (frame.uid or (frame.origin, frame.number), frame.index)
    ):
        frames.append(first)
        for other in others:
            beside = other.path.parent == first.path.parent
            repeated |= not beside
            if beside and filecmp.cmp(first.path, other.path, shallow=False):
                skipped[other.path] = "a copy of another file"
            else:
                frames.append(other)
    groups = grouped(frames, lambda frame: repeated and frame.path.parent)
    return [replace(series, frames=group, copy=n if len(groups) > 1 else 0) for n, group in enumerate(groups, 1)]
