"""What a network is shown of a window of slices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ldct_ext.diffusion.windows import in_noise_units, neighbour_differences


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@given(st.integers(0, 3), st.integers(1, 3), st.lists(st.booleans(), min_size=14, max_size=14))
def test_each_neighbour_keeps_its_place_and_a_missing_one_is_zero(given_reach, reach, missing):
    windows = noise(2, 7, 5, 6)
    for (window, place), absent in zip(torch.ones(2, 7).nonzero().tolist(), missing, strict=True):
        if place != 3 and (absent or abs(place - 3) > given_reach):
            windows[window, place] = torch.nan
    places = [3 + offset for offset in range(-reach, reach + 1) if offset]
    expected = (windows[:, places] - windows[:, 3:4]).nan_to_num()
    assert torch.equal(neighbour_differences(windows[:, 3 - given_reach : 4 + given_reach], reach), expected)


@given(st.floats(8, 120))
def test_a_quiet_scan_and_a_noisy_one_look_alike(noise_hu):
    (quiet, _), (noisy, level) = (in_noise_units(40 + hu * noise(1, 3, 64, 64), 1) for hu in (8, noise_hu))
    assert level.mean() / noise_hu == pytest.approx(1.2, abs=0.06)
    for channel in (0, 1, 3):
        assert (noisy[channel] - quiet[channel]).std() < 0.06 * quiet[channel].std()


@pytest.mark.parametrize(("beside_hu", "noise_hu"), [(1000, 20), (-1000, 0)], ids=["bone", "clipped air"])
def test_the_noise_level_of_tissue_is_not_swayed_by_what_lies_beside_it(beside_hu, noise_hu):
    tissue = 40 + 20 * noise(1, 1, 64, 96)
    scan = torch.where(torch.arange(96) < 48, tissue, beside_hu + noise_hu * noise(1, 1, 64, 96))
    ratio = (in_noise_units(scan, 0)[1] / in_noise_units(tissue, 0)[1])[..., :40]
    assert ratio.min() > 0.9 and ratio.max() < 1.6
