"""The node's folder. It holds all of the node's state, and each change of state is one rename.

incoming/NAME/source/*.dcm     acknowledged images; result/ appears beside them
outgoing/NAME-TIME/result/     denoised images that the archive has yet to accept, and report.txt
failed/NAME-TIME/source/       a series that could not be denoised, and report.txt
scratch/                       files on their way in or out; emptied at each start
"""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock

from ldct_ext.errors import InputError

SOURCE, RESULT, REPORT, ATTEMPTS = "source", "result", "report.txt", "attempts"
LOCK_FILE = "ldct.lock"


@dataclass(frozen=True)
class Incoming:
    """An incoming series at one moment. Another image makes it out of date."""

    folder: Path
    quiet_since: float  # on the monotonic clock
    result_bytes: int = 0


class Spool:
    """Any thread may call it. One process at a time may hold it."""

    def __init__(self, root: Path, limit: float) -> None:
        self.root, self.limit = root, limit
        self.lock_file = _claim(root)
        self.incoming, self.outgoing, self.failed, self.scratch = folders = [
            root / name for name in ("incoming", "outgoing", "failed", "scratch")
        ]
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in folders:
            folder.mkdir(exist_ok=True)
        _sync(root, root.resolve().parent)
        self.lock = Lock()
        self.series: dict[Path, Incoming] = {}
        self.sizes: dict[Path, int] = {}

    @contextmanager
    def draft(self, data: bytes) -> Iterator[Path]:
        """A file that lasts only if it is given to `add`."""
        with self._workspace() as workspace:
            path = Path(workspace, "image.dcm")
            path.write_bytes(data)
            yield path

    def add(self, draft: Path, series: str, image: str, result_bytes: int) -> None:
        """Put an image safely on disk, in place of any earlier one of its name, or raise OSError."""
        folder = self.incoming / series
        path = folder / SOURCE / f"{image}.dcm"
        _sync(draft)
        with self.lock:
            growth = draft.stat().st_size - (path.stat().st_size if path.exists() else 0)
            if self._used() + growth > self.limit:
                raise OSError(errno.ENOSPC, f"the spool is at its limit of {self.limit / 1e9:g} GB")
            result_bytes = self._state(folder).result_bytes + (0 if path.exists() else result_bytes)
            # If the newest series can always be denoised and sent, so in turn can those before it.
            if shutil.disk_usage(self.root).free < result_bytes:
                raise OSError(errno.ENOSPC, "the disk has no room for the denoised series")
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
            self.sizes[folder] = self.sizes.get(folder, 0) + growth
            self.series[folder] = Incoming(folder, time.monotonic(), result_bytes)
            _sync(path.parent, folder, self.incoming)

    def quietest(self) -> Incoming | None:
        """The series that has waited longest. One left by an earlier run, or moved in by hand, waits from now."""
        with self.lock:
            self.series = {folder: self._state(folder) for folder in self.incoming.iterdir() if folder.is_dir()}
            return min(self.series.values(), key=lambda series: series.quiet_since, default=None)

    def is_current(self, series: Incoming) -> bool:
        return self.series.get(series.folder) is series

    def postpone(self, series: Incoming, seconds: float) -> None:
        with self.lock:
            self.series[series.folder] = replace(self._state(series.folder), quiet_since=time.monotonic() + seconds)

    def finish(self, series: Incoming, report: str, failed: bool) -> Path | None:
        """Move the series to outgoing or failed, and return its new folder; or None, if another image has come."""
        (series.folder / REPORT).write_text(report + "\n")
        _sync(series.folder / REPORT, *series.folder.glob(f"{RESULT}/**/*"), *series.folder.glob(RESULT), series.folder)
        name = f"{series.folder.name}-{time.time_ns()}"
        target = (self.failed if failed else self.outgoing) / name
        with self._workspace() as workspace, self.lock:
            if not self.is_current(series):
                return None
            series.folder.rename(target)
            del self.series[series.folder]
            self.sizes.pop(series.folder, None)
            _sync(target.parent, self.incoming)
            if not failed:
                (target / SOURCE).rename(Path(workspace, SOURCE))
        return target

    def unsent(self) -> list[Path]:
        """The outgoing series, oldest first."""
        with self.lock:
            return sorted(self.outgoing.glob("*/"), key=lambda folder: folder.name.rpartition("-")[2])

    def forget(self, folder: Path) -> None:
        # A rename needs no free space, and a kill then leaves no half of a series in outgoing.
        shutil.rmtree(folder.rename(self.scratch / folder.name))

    def _workspace(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self.scratch)

    def _state(self, folder: Path) -> Incoming:
        return self.series.get(folder) or Incoming(folder, time.monotonic())

    def _used(self) -> int:
        """Each series is measured once, but listed each time, so that deleting one by hand frees its share."""
        folders = [folder for state in (self.incoming, self.outgoing, self.failed) for folder in state.iterdir()]
        self.sizes = {folder: self.sizes[folder] if folder in self.sizes else _size(folder) for folder in folders}
        return sum(self.sizes.values())


def _claim(root: Path) -> int:
    """Make the folder private, and lock it for as long as this process lives."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = {path.name for path in root.iterdir()} - {"lost+found"}
    if names and LOCK_FILE not in names:
        raise InputError(f"{root}: holds other files; the spool must be a new or empty folder")
    root.chmod(0o700)
    descriptor = os.open(root / LOCK_FILE, os.O_CREAT | os.O_WRONLY, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        os.close(descriptor)
        raise InputError(f"{root}: another node is using this spool") from error
    return descriptor


def _sync(*paths: Path) -> None:
    """A file's content survives a power cut once it is synced, and its name once its folder is."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # just sent
                total += Path(parent, name).stat().st_size
    return total
