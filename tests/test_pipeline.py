"""Streaming a stack through a denoiser."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ldct_ext.denoiser.pipeline import in_batches, windows
from ldct_ext.scans.stack import array_stack


@given(count=st.integers(0, 20), size=st.integers(1, 8), ahead=st.integers(1, 3))
def test_every_item_comes_back_in_order_from_batches_of_one_shape(count, size, ahead):
    sizes = set()

    def work(batch):
        sizes.add(len(batch))
        return [-item for item in batch]

    with ThreadPoolExecutor(ahead) as pool:
        assert list(in_batches(work, iter(range(count)), size, pool, ahead)) == [-n for n in range(count)]
    assert sizes <= {size}


@given(st.lists(st.booleans(), max_size=12), st.integers(0, 3))
def test_a_window_never_crosses_a_gap_or_reads_further_than_it_needs(joined, reach):
    stack = replace(array_stack(np.zeros((len(joined) + 1, 1, 1)), (1, 1, 1)), joined=joined)
    run_of, taken = np.cumsum([0, *np.logical_not(joined)]), []
    for index, window in enumerate(windows(stack, (taken.append(n) or n for n in range(len(stack))), reach)):
        wanted = range(index - reach, index + reach + 1)
        assert window == [n if 0 <= n < len(stack) and run_of[n] == run_of[index] else None for n in wanted]
        assert len(taken) <= index + reach + 1
    assert taken == list(range(len(stack)))
