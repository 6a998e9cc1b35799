"""Take a stack through a denoiser in flat memory, with the device kept busy.

No slice's result may depend on its companions. Convolution libraries choose their algorithm by the batch's shape, and
algorithms round differently, so every batch has one shape.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice
from typing import Any

from ldct_ext.scans.stack import Stack

CPU_PIXELS = 8 * 512**2  # at a time, by default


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
