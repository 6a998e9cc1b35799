"""Processes that parse, decode and write DICOM files. That work holds the GIL, so threads alone cannot feed a GPU."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import loky

T = TypeVar("T")
MOST_HELPERS = 6
FEWEST_SLICES = 100  # that pay for starting them


class Helpers:
    """Call it from `count` threads. A count of 1 starts no process, and works on the calling thread."""

    def __init__(self, count: int = 1) -> None:
        self.count, self.pool = count, None
        # Unlike the standard library's pools, loky neither forks a CUDA process nor reruns the caller's script.
        if count > 1:  # fetched once, here, since loky keeps a separate pool for each thread that asks
            self.pool = loky.get_reusable_executor(count, initializer=_quieten, env={"OPENBLAS_NUM_THREADS": "1"})

    @classmethod
    def for_slices(cls, slices: int) -> "Helpers":
        if slices < FEWEST_SLICES or multiprocessing.current_process().daemon:  # a pool's worker may have no children
            return cls()
        return cls(min(max(loky.cpu_count() // 2, 1), MOST_HELPERS))

    def __call__(self, work: Callable[..., T], *arguments: Any) -> T:
        return self.pool.submit(_in_folder, Path.cwd(), work, *arguments).result() if self.pool else work(*arguments)


def _quieten() -> None:
    warnings.simplefilter("ignore")  # pydicom's warnings quote header values
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle


def _in_folder(folder: Path, work: Callable[..., T], *arguments: Any) -> T:
    os.chdir(folder)  # helpers outlive a call, and its caller may have moved since
    return work(*arguments)
