"""Which series a damaged file may belong to. Those are held back, so that none is written with a hole."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ldct_ext.scans.dicom.series import Series, grouped


@dataclass(frozen=True)
class DamagedFile:
    path: Path
    cause: str
    series_uid: str = ""  # empty if it is too damaged to say
    is_folder: bool = False


def lost_slices(stubs: list[Path], found: list[Series]) -> list[Path]:
    """The files with no content that are named as the slices are. Others are markers, such as LOCKFILE."""

    def style(path: Path) -> tuple[str, bool]:
        return path.suffix.lower() if path.suffix[1:].isalpha() else "", any(map(str.isdigit, path.name))

    styles = {style(frame.path) for series in found for frame in series.frames} if stubs else set()
    return [path for path in stubs if style(path) in styles]


class Damage:
    def __init__(self, files: list[DamagedFile], found: list[Series]) -> None:
        self.files = files
        self.uids = {file.series_uid for file in files} - {""}
        self.uids_by_folder = defaultdict(set)
        for file in files:
            self.uids_by_folder[file.path if file.is_folder else file.path.parent].add(file.series_uid)
        with_slices = {frame.path.parent for series in found for frame in series.frames} if files else set()
        unclaimed = {folder for folder, uids in self.uids_by_folder.items() if "" in uids} - with_slices
        self.above_unclaimed = {above for folder in unclaimed for above in (folder, *folder.parents)}

    def may_affect(self, series: Series) -> bool:
        if not self.files:
            return False
        if series.uid in self.uids and not series.copy:
            return True
        folders = {frame.path.parent for frame in series.frames}
        if any(self.uids_by_folder.get(folder, set()) & {"", series.uid} for folder in folders):
            return True
        # A series that is spread over folders may have had a slice in one more.
        return len(folders) > 1 and series.folder in self.above_unclaimed

    def failures(self) -> list[str]:
        """One line for each cause in each series."""
        lines = []
        for first, *others in grouped(self.files, lambda file: (file.series_uid or file.path, file.cause)):
            more = f" (and in {len(others)} more of its series)" if others else ""
            lines.append(f"{first.path}: {first.cause}{more}")
        return lines
