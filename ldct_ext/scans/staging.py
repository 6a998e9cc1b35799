"""Write so that a file or folder appears whole or not at all."""

import glob
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden path to write to, and move it to `target` on success. What a killed run left there is cleared."""
    prefix = f".{target.name}.partial-"
    target.parent.mkdir(parents=True, exist_ok=True)
    leftovers = list(target.parent.glob(glob.escape(prefix) + "*"))
    workspace = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    try:
        for leftover in leftovers:
            # Moved first: if its run is still alive, that run fails instead of publishing a part.
            shutil.rmtree(leftover.rename(workspace / ".stale"))
        yield workspace / target.name
        # A detached header (.mhd, .nhdr) moves last, after the data file that it names.
        for written in sorted(workspace.iterdir(), key=lambda path: path.name == target.name):
            if written.is_dir() and target.is_dir():
                target.rename(workspace / ".replaced")
            written.replace(target.with_name(written.name))
    finally:
        shutil.rmtree(workspace, ignore_errors=True)
