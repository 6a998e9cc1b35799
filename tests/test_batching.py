import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ldct_ext.denoiser.batching import across_cores, in_batches


@pytest.mark.parametrize("run", [across_cores, in_batches])
@given(count=st.integers(0, 20), size=st.integers(1, 8))
def test_every_item_comes_back_in_order_from_batches_of_one_shape(run, count, size):
    shapes, threads = set(), torch.get_num_threads()

    def work(batch):
        shapes.add(len(batch))
        return [-item for item in batch]

    assert list(run(work, iter(np.arange(count)), 1, size)) == list(-np.arange(count))
    assert len(shapes) <= 1 and torch.get_num_threads() == threads
