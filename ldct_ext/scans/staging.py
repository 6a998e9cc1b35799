"""Write so that a file or folder appears whole or not at all."""

import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write to, and move it to `target` on success. What a killed run left there is cleared."""
    with _exiting_on_signals(), _workspace(target.with_name(f".{target.name}.partial")) as workspace:
        yield workspace / target.name
        # A detached header (.mhd, .nhdr) moves last, after the data file that it names.
        for written in sorted(workspace.iterdir(), key=lambda path: path.name == target.name):
            if written.is_dir() and target.is_dir():
                target.rename(workspace / ".replaced")
            written.replace(target.with_name(written.name))


@contextmanager
def _workspace(hidden: Path) -> Iterator[Path]:
    """A new folder inside `hidden`, whose fixed name lets leftovers be found without listing the folder around it."""
    hidden.mkdir(parents=True, exist_ok=True)
    try:
        leftovers = list(hidden.glob("unfinished-*"))
        workspace = Path(tempfile.mkdtemp(prefix="unfinished-", dir=hidden))
        try:
            for leftover in leftovers:
                # Moved first: if its run is still alive, that run fails instead of publishing a part.
                shutil.rmtree(leftover.rename(workspace / ".stale"))
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
    finally:
        with suppress(OSError):
            hidden.rmdir()


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """A signal that would end the process on the spot raises SystemExit, so that unfinished files are removed."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in STOP_SIGNALS if in_main_thread and signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
