"""Keep a device busy without letting a slice's result depend on the slices around it.

Convolution libraries choose their algorithm by the batch's shape, and algorithms round differently.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache
from itertools import islice

import numpy as np
import torch

Work = Callable[[list[np.ndarray]], list[np.ndarray]]
GPU_PIXELS, CPU_PIXELS = 16 * 512**2, 6 * 512**2  # in a batch, by default
GPU_THREADS = 3


def in_batches(work: Work, items: Iterator[np.ndarray], pixels: int, size: int | None) -> Iterator[np.ndarray]:
    """For a GPU: batches of one shape, a few at once, so that the host works on one while the device does another."""
    return _in_order(work, items, size or min(max(GPU_PIXELS // pixels, 1), 64), _gpu_threads(), GPU_THREADS)


def across_cores(work: Work, items: Iterator[np.ndarray], pixels: int, size: int | None) -> Iterator[np.ndarray]:
    """For a CPU: a batch is slices side by side on separate threads, which beats splitting each among them."""
    cores = torch.get_num_threads()
    workers = min(cores, max(CPU_PIXELS // pixels, 1))
    try:
        with ThreadPoolExecutor(
            size or workers, initializer=torch.set_num_threads, initargs=(cores // workers,)
        ) as pool:
            yield from _in_order(work, items, 1, pool, size or workers)
    finally:
        torch.set_num_threads(cores)  # the workers' setting would be every new thread's


@cache
def _gpu_threads() -> Executor:
    """They are kept, since cuDNN plans each convolution anew in each thread."""
    return ThreadPoolExecutor(GPU_THREADS)


def _in_order(work: Work, items: Iterator[np.ndarray], size: int, pool: Executor, ahead: int) -> Iterator[np.ndarray]:
    def filled_up(batch: list[np.ndarray]) -> list[np.ndarray]:
        return work(batch + batch[-1:] * (size - len(batch)))[: len(batch)]

    running: deque[Future[list[np.ndarray]]] = deque()
    while batch := list(islice(items, size)):
        running.append(pool.submit(filled_up, batch))
        if len(running) > ahead:
            yield from running.popleft().result()
    while running:
        yield from running.popleft().result()
