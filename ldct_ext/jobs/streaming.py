"""Run a process over a stack while other threads read and write, holding only a few slices at a time."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ldct_ext.scans.stack import Process, Stack

AHEAD = 4  # slices, for each thread
Sink = Callable[[int, np.ndarray, np.ndarray], None]


def stream(stack: Stack, process: Process, sink: Sink, threads: int = 1) -> None:
    """Call sink(index, before, after) for each slice: in order, unless several `threads` read and write."""
    reads: dict[int, Future[np.ndarray]] = {}
    writes: deque[Future[None]] = deque()
    with ThreadPoolExecutor(threads) as reader, ThreadPoolExecutor(threads) as writer:

        def read(index: int) -> np.ndarray:
            for ahead in range(index, min(index + AHEAD * threads, len(stack))):
                if ahead not in reads:
                    reads[ahead] = reader.submit(stack.read, ahead)
            return reads[index].result()

        for index, after in enumerate(process(replace(stack, read=read))):
            writes.append(writer.submit(sink, index, read(index), after))
            reads.pop(index - 1, None)
            if len(writes) > AHEAD * threads:
                writes.popleft().result()
        for write in writes:
            write.result()
