"""Take a stack through a denoiser in flat memory, with the device kept busy.

No slice's result may depend on its companions. Convolution libraries choose their algorithm by the batch's shape, and
algorithms round differently, so every batch has one shape.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from ldct_ext.scans.stack import Stack

CPU_PIXELS = 8 * 512**2  # at a time, by default


def usable_cores() -> int:
    """As many as PyTorch would use. torchrun sets the variable, to share a machine among its processes."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(wanted), 1) if wanted.isdecimal() else allowed


def cpu_threads(cores: int, pixels: int) -> int:
    """A CPU takes slices side by side on separate threads, which beats splitting each among them."""
    return min(cores, max(CPU_PIXELS // pixels, 1))


def windows[T](stack: Stack, slices: Iterable[T], reach: int) -> Iterator[list[T | None]]:
    """Each of the stack's `slices` between its neighbours. They are taken in order, once each."""
    upcoming, held = enumerate(slices), dict[int, T]()
    for index in range(len(stack)):
        held.update(islice(upcoming, 1 if index else reach + 1))
        yield [None if n is None else held[n] for n in stack.window(index, reach)]
        held.pop(index - reach, None)


def in_batches[T](
    work: Callable[[list[Any]], Iterable[T]], items: Iterator[Any], size: int, pool: Executor, ahead: int
) -> Iterator[T]:
    """The results in order, while up to `ahead` further batches are worked on."""

    def filled_up(batch: list[Any]) -> list[T]:
        return list(work(batch + batch[-1:] * (size - len(batch))))[: len(batch)]

    running: deque[Future[list[T]]] = deque()
    while batch := list(islice(items, size)):
        running.append(pool.submit(filled_up, batch))
        if len(running) > ahead:
            yield from running.popleft().result()
    while running:
        yield from running.popleft().result()


def read_side_by_side(stack: Stack) -> Iterator[np.ndarray]:
    """In order, the slices of a stack that makes each when it is read."""
    threads = cpu_threads(usable_cores(), prod(stack.shape))
    with ThreadPoolExecutor(threads) as pool:
        yield from in_batches(lambda batch: map(stack.read, batch), iter(range(len(stack))), 1, pool, threads)
