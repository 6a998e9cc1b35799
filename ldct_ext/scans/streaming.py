"""Run a process over a stack while other threads read and write, holding only a few slices at a time."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ldct_ext.scans.stack import Process, Stack

AHEAD = 4
Sink = Callable[[int, np.ndarray, np.ndarray], None]


def stream(stack: Stack, process: Process, sink: Sink) -> None:
    """Call sink(index, before, after) for each slice, in order."""
    reads: dict[int, Future[np.ndarray]] = {}
    writes: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:

        def read(index: int) -> np.ndarray:
            for ahead in range(index, min(index + AHEAD, len(stack))):
                if ahead not in reads:
                    reads[ahead] = reader.submit(stack.read, ahead)
            return reads[index].result()

        for index, after in enumerate(process(replace(stack, read=read))):
            writes.append(writer.submit(sink, index, read(index), after))
            reads.pop(index - 1, None)
            if len(writes) > AHEAD:
                writes.popleft().result()
        for write in writes:
            write.result()
