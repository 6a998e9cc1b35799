"""Run a process over a stack while workers read and write, holding only a few slices at a time."""

import multiprocessing
import os
import signal
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, Protocol

import numpy as np

from ldct_ext.scans.stack import Process, Stack
from ldct_ext.scans.values import to_hounsfield

THREADS, MOST_PROCESSES = 2, 6
FEWEST_SLICES = 100  # that pay for starting processes
QUEUED = 3  # reads, and writes, for each worker

Task = Callable[[], Any]
Sink = Callable[[int, np.ndarray, np.ndarray], Task]


class StoredSlice(Protocol):
    @property
    def slope(self) -> float: ...

    @property
    def intercept(self) -> float: ...

    def stored(self) -> np.ndarray: ...


class Workers:
    """Threads, or else processes: parsing and writing DICOM holds the GIL, so threads cannot feed a GPU."""

    def __init__(self, processes: int = 0) -> None:
        self.processes, self.count = processes, processes or THREADS
        self.executor = _processes(processes) if processes else _threads(os.getpid())

    @classmethod
    def for_dicom(cls, slices: int) -> "Workers":
        if slices < FEWEST_SLICES or multiprocessing.current_process().daemon:  # a pool's worker may have no children
            return cls()
        import loky

        spare_cores = loky.cpu_count() // 2
        return cls(min(spare_cores, MOST_PROCESSES) if spare_cores > 1 else 0)

    def submit(self, task: Task) -> Future:
        return self.executor.submit(_in_folder, Path.cwd(), task) if self.processes else self.executor.submit(task)


def stream(stack: Stack, slices: Sequence[StoredSlice], process: Process, sink: Sink, workers: Workers) -> None:
    """Call sink(index, before, after) for each slice in order, and have a worker do the task that it returns.

    A slice is read once, and forgotten when its result comes. So the task may overwrite it.
    """
    queued = QUEUED * workers.count
    reads: dict[int, Future[np.ndarray]] = {}
    originals: dict[int, np.ndarray] = {}
    writes: deque[Future] = deque()
    finished, lock = 0, Lock()

    def read(index: int) -> np.ndarray:
        with lock:
            if index < finished:
                raise RuntimeError(f"slice {index} was asked for again after its result was given")
            for ahead in range(index, min(index + queued, len(slices))):
                if ahead not in reads and ahead not in originals:
                    reads[ahead] = workers.submit(slices[ahead].stored)
            if index not in originals:
                stored = reads.pop(index).result()
                originals[index] = to_hounsfield(stored, slices[index].slope, slices[index].intercept)
            return originals[index]

    try:
        for index, after in zip(range(len(slices)), process(replace(stack, read=read)), strict=True):
            writes.append(workers.submit(sink(index, read(index), after)))
            with lock:
                del originals[index]
                finished = index + 1
            if len(writes) > queued:
                writes[0].result()
                writes.popleft()
        for write in writes:
            write.result()
    finally:
        wait(writes)  # none may outlive the folder that it writes to


@cache
def _threads(process_id: int) -> Executor:
    """One pool in each process: a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(THREADS)


def _processes(count: int) -> Executor:
    """Unlike the standard library's pools, loky neither forks a CUDA process nor reruns the caller's script."""
    import loky

    return loky.get_reusable_executor(count, initializer=_quieten, env={"OPENBLAS_NUM_THREADS": "1"})


def _quieten() -> None:
    warnings.simplefilter("ignore")  # pydicom's warnings quote header values
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle


def _in_folder(folder: Path, task: Task) -> Any:
    os.chdir(folder)  # processes outlive a call, and its caller may have moved since
    return task()
