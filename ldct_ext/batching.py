"""Keep a device busy without letting a slice's result depend on the slices around it.

Convolution libraries choose their algorithm by the batch's shape, and algorithms round differently.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch

Work = Callable[[list[np.ndarray]], list[np.ndarray]]
GPU_PIXELS, CPU_PIXELS = 16 * 512**2, 6 * 512**2  # in flight at once, by default


def in_batches(work: Work, items: Iterator[np.ndarray], pixels: int, size: int | None) -> Iterator[np.ndarray]:
    """For a GPU: batches of one shape, the last filled up with repeats."""
    size = size or min(max(GPU_PIXELS // pixels, 1), 64)
    while batch := list(islice(items, size)):
        yield from work(batch + batch[-1:] * (size - len(batch)))[: len(batch)]


def across_cores(work: Work, items: Iterator[np.ndarray], pixels: int, size: int | None) -> Iterator[np.ndarray]:
    """For a CPU: a batch is slices side by side on separate threads, which beats splitting each among them."""
    cores = torch.get_num_threads()
    workers = min(cores, max(CPU_PIXELS // pixels, 1))
    running: deque[Future[list[np.ndarray]]] = deque()
    try:
        with ThreadPoolExecutor(
            size or workers, initializer=torch.set_num_threads, initargs=(cores // workers,)
        ) as pool:
            for item in items:
                running.append(pool.submit(work, [item]))
                if len(running) > (size or workers):
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
    finally:
        torch.set_num_threads(cores)  # the workers' setting would be every new thread's
