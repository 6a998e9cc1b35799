"""Processes that parse, decode and write DICOM files. That work holds the GIL, so threads alone cannot feed a GPU."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import loky

T = TypeVar("T")
MOST_HELPERS = 6
FEWEST_SLICES = 100  # that pay for starting them


@dataclass(frozen=True)
class Helpers:
    """Call it from `count` threads. A count of 1 starts no process, and works on the calling thread."""

    count: int = 1

    @classmethod
    def for_slices(cls, slices: int) -> "Helpers":
        if slices < FEWEST_SLICES or multiprocessing.current_process().daemon:  # a pool's worker may have no children
            return cls()
        return cls(min(max(loky.cpu_count() // 2, 1), MOST_HELPERS))

    def __call__(self, work: Callable[..., T], *arguments: Any) -> T:
        if self.count == 1:
            return work(*arguments)
        # Unlike the standard library's pools, loky neither forks a CUDA process nor reruns the caller's script.
        pool = loky.get_reusable_executor(self.count, initializer=_quieten, env={"OPENBLAS_NUM_THREADS": "1"})
        return pool.submit(_in_folder, Path.cwd(), work, *arguments).result()


def _quieten() -> None:
    warnings.simplefilter("ignore")  # pydicom's warnings quote header values
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle


def _in_folder(folder: Path, work: Callable[..., T], *arguments: Any) -> T:
    os.chdir(folder)  # helpers outlive a call, and its caller may have moved since
    return work(*arguments)
