"""Take each series in the spool from outgoing to the archive."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from ldct_ext.apps.node.archive import Archive, SendError
from ldct_ext.apps.node.spool import REPORT, RESULT, Spool

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 300


@dataclass(frozen=True)
class _Retry:
    pause: float = 0
    due: float = 0  # on the monotonic clock


class Forwarding:
    """Each series has pauses of its own, so that one which the archive refuses holds up no other."""

    def __init__(self, spool: Spool, archive: Archive, stop: Event) -> None:
        self.spool, self.archive, self.stop = spool, archive, stop
        self.retries: dict[Path, _Retry] = {}

    def run(self) -> None:
        while not self.stop.is_set():
            self.step()
            time.sleep(POLL_SECONDS)

    def step(self) -> None:
        """Try each series that is due."""
        self.retries = {folder: self.retries.get(folder, _Retry()) for folder in self.spool.unsent()}
        for folder, retry in self.retries.items():
            if retry.due <= time.monotonic() and not self.stop.is_set():
                self._forward(folder)

    def _forward(self, folder: Path) -> None:
        name, started = folder.name.rpartition("-")[0], time.monotonic()
        try:
            report = (folder / REPORT).read_text().strip()
            # An accepted file is deleted at once, so a retry or a restart sends only the rest.
            self.archive.send(sorted(folder.glob(f"{RESULT}/**/*.dcm")), accepted=Path.unlink)
            self.spool.forget(folder)
        except Exception as error:
            pause = min(max(2 * self.retries[folder].pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
            self.retries[folder] = _Retry(pause, time.monotonic() + pause)
            cause = error if isinstance(error, SendError | OSError) else type(error).__name__
            if not self.stop.is_set():
                log.warning("series %s: not sent to %s: %s; next try in %d s", name, self.archive.address, cause, pause)
        else:
            seconds = time.monotonic() - started
            log.info("series %s: %s, sent to %s in %.1f s", name, report, self.archive.address, seconds)
