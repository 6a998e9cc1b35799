"""Take each series in the spool from incoming to outgoing."""

import errno
import logging
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event

from ldct_ext.apps.node.spool import ATTEMPTS, RESULT, SOURCE, Incoming, Spool
from ldct_ext.errors import InputError, one_line
from ldct_ext.jobs.runner import Batch
from ldct_ext.jobs.summary import Summary

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05
EARLY_START = 0.2  # of the quiet time
MOST_CRASHES = 5
DISK_PAUSE_SECONDS = 30
NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


class _Interrupted(Exception):
    """The node is stopping, or the series has a new image."""


class Denoising:
    """Work starts early in the quiet time, and counts only if no image comes before both have ended."""

    def __init__(self, spool: Spool, make_batch: Callable[[Path, Path], Batch], settle: float, stop: Event) -> None:
        self.spool, self.make_batch, self.settle, self.stop = spool, make_batch, settle, stop

    def run(self) -> None:
        while not self.stop.is_set():
            if not self.step():
                time.sleep(POLL_SECONDS)

    def step(self) -> bool:
        """Work on the next series, if one is due."""
        series = self.spool.quietest()
        if not series or time.monotonic() < series.quiet_since + EARLY_START * self.settle:
            return False
        try:
            with suppress(_Interrupted):
                self._process(series)
        except OSError as error:
            name, cause = series.folder.name, error.strerror
            log.warning("series %s: cannot be written: %s; next try in %d s", name, cause, DISK_PAUSE_SECONDS)
            self.spool.postpone(series, DISK_PAUSE_SECONDS)
        return True

    def _process(self, series: Incoming) -> None:
        started = time.monotonic()
        summary = self._attempt(series)
        seconds = time.monotonic() - started
        while time.monotonic() < series.quiet_since + self.settle:
            self._check(series)
            time.sleep(POLL_SECONDS)
        self._check(series)

        if any(text in failure for failure in summary.failures for text in NO_ROOM):
            raise OSError(errno.ENOSPC, NO_ROOM[0])
        if not summary.failures:
            self.spool.finish(series, f"{_describe(summary)}, denoised in {seconds:.1f} s", failed=False)
            return
        reasons = [one_line(failure).replace(f"{series.folder}/", "") for failure in summary.failures]
        if kept := self.spool.finish(series, "\n".join(reasons), failed=True):
            reason = re.sub(r"(failed with \w+):.*", r"\1", reasons[0])  # an unforeseen error may quote a header
            log.error("series %s: failed, and is kept in %s: %s", series.folder.name, kept, reason)

    def _attempt(self, series: Incoming) -> Summary:
        """A mark stays behind if the process dies, so that one series cannot keep the node crashing."""
        shutil.rmtree(series.folder / RESULT, ignore_errors=True)
        attempts = series.folder / ATTEMPTS
        try:
            with attempts.open("a") as marks:
                marks.write("x")
            if attempts.stat().st_size > MOST_CRASHES:
                raise InputError(f"the node died {MOST_CRASHES} times while it was denoising this series")
            batch = self.make_batch(series.folder / SOURCE, series.folder / RESULT)
            for job in batch.jobs:
                batch.do(job, lambda: self._check(series))
            return batch.summary
        except InputError as error:
            return Summary(failures=[str(error)])
        except OSError:
            raise
        except Exception as error:
            return Summary(failures=[f"failed with {type(error).__name__}: {error}"])
        finally:
            attempts.unlink(missing_ok=True)

    def _check(self, series: Incoming) -> None:
        if self.stop.is_set() or not self.spool.is_current(series):
            raise _Interrupted


def _describe(summary: Summary) -> str:
    parts = [str(written).removeprefix(f"Wrote {written.path}: ") for written in summary.written]
    parts += [f"skipped: {reason}" for reason in sorted(set(summary.skipped.values()))]
    return ", ".join(parts)
