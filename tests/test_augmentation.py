"""The training noise, the inserted lesions and the contrast loss."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import SimpleInferer

from ldct_ext.networks.tiles import _gathered, tile_means, tile_peaks
from ldct_ext.physics.lesions import ellipsoids
from ldct_ext.transforms import RandDropNeighboursd, RandLesiond, RandLowDosed, RandReconstructiond, RandThinSlicesd
from ldct_ext.workflows.contrast import ContrastHandler

seeds = st.integers(0, 2**31)


def sample(paired=False, pixel_mm=0.7):
    image = torch.full((7, 96, 96), 50.0)
    image[0] = torch.nan
    spacing = torch.tensor([2, pixel_mm, pixel_mm])
    return {"image": image, "label": image[3:4].clone(), "spacing": spacing, "paired": paired, "own_noise": 0.0}


@given(seeds)
def test_the_noise_has_the_size_asked_for_and_the_label_its_share(seed):
    result = RandLowDosed((20, 20), (20, 20), 0.25).set_random_state(seed)(sample() | {"cutoff": 0.5})
    noise = result["image"] - 50
    assert noise[0].isnan().all() and noise[1:].std() == pytest.approx(20, rel=0.03)
    assert torch.allclose(result["label"][0] - 50, noise[3] / 4, atol=0.13)  # the image is rounded, as a scan is


@pytest.mark.parametrize(("noise_hu", "share"), [(4, 0.1), (10, 0.25), (40, 0.25)])
def test_the_label_of_a_quiet_scan_holds_less_of_the_noise(noise_hu, share):
    result = RandLowDosed((noise_hu,) * 2, (noise_hu,) * 2, 0.25, quiet_hu=10)(sample() | {"cutoff": 0.5})
    assert (result["label"] - 50).std() / (result["image"][3] - 50).std() == pytest.approx(share, rel=0.02)


@pytest.mark.parametrize(("over_own", "contrast"), [(1, 1), (2, 0.5), (4, 0.25)])
def test_a_scans_own_noise_is_brought_under_the_added_noise_with_its_anatomy(over_own, contrast):
    noisy = sample() | {"cutoff": 0.5, "own_noise": 10.0}
    noisy["label"][0, :48] += 100
    label = RandLowDosed((10, 10), (10, 10), 0, over_own=over_own)(noisy)["label"]
    assert label.max() - label.min() == pytest.approx(100 * contrast)


def test_the_noise_is_drawn_in_cycles_a_millimetre():
    def mean_frequency(pixel_mm):
        cut = RandReconstructiond(96, (pixel_mm, pixel_mm), 1, (0.3, 0.3), (0.3, 0.3))
        noise = RandLowDosed().set_random_state(0)(cut(sample()))["image"][3] - 50
        power, axis = np.abs(np.fft.fft2(noise - noise.mean())) ** 2, np.fft.fftfreq(96, pixel_mm)
        return np.average(np.hypot(axis[:, None], axis), weights=power)

    assert mean_frequency(0.25) == pytest.approx(mean_frequency(0.9), rel=0.15)


@given(seeds)
def test_a_real_pair_gets_no_noise_and_the_same_lesion_in_both_doses(seed):
    result = sample(paired=True)
    for transform in (
        RandReconstructiond(64),
        RandThinSlicesd(1, 1),
        RandDropNeighboursd(),
        RandLesiond(1),
        RandLowDosed(),
    ):
        result = transform.set_random_state(seed)(result)
    assert result["label"].std() > 0 and torch.equal(result["image"][3], result["label"][0])


@given(seeds)
def test_made_neighbours_keep_the_centre_and_drift_from_it_with_distance(seed):
    ramp = torch.arange(96.0).expand(1, 96, 96)
    lone = torch.full((7, 96, 96), torch.nan).index_copy(0, torch.tensor([3]), ramp)
    result = RandThinSlicesd(0, 1, (1, 1), (0.5, 0.5)).set_random_state(seed)(sample() | {"image": lone, "label": ramp})
    moved_mm = 0.7 * (result["image"] - ramp).square().mean((1, 2)).sqrt()
    assert result["spacing"][0] == 1 and torch.equal(result["label"], ramp)
    assert moved_mm[3] < 1e-3 and 0.15 < moved_mm[4] < 0.7 and (moved_mm[3:].diff() > 0).all()


@given(seeds, st.booleans())
def test_a_lesion_spans_the_slices_that_its_size_implies(seed, flat):
    arguments = torch.tensor([[8.0]]), torch.tensor([[flat]]), torch.tensor([[1, 0.7, 0.7]]), (15, 40, 40)
    peaks = ellipsoids(*arguments, torch.Generator().manual_seed(seed))[0, 0].amax((1, 2))
    assert 0.95 < peaks[7] <= 1 and (peaks > 0.01).sum() in ([1] if flat else range(6, 13))


class Scaled(torch.nn.Module):
    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, windows):
        return self.share * windows


@pytest.mark.parametrize(
    ("kept", "level", "power", "lost"),
    [(1, 0, 2, 0), (0.6, 0, 2, 0.16), (0.6, -800, 2, 3 * 0.16), (1, 0, 1, 0), (0.76, 0, 1, 0.16), (1.24, 0, 1, 0.16)],
)
def test_the_contrast_loss_is_a_power_of_the_share_lost(kept, level, power, lost):
    def loss(weight):
        torch.manual_seed(0)
        label, spacing = torch.full((8, 1, 48, 48), float(level)), torch.ones(8, 3)
        handler = ContrastHandler(SimpleInferer(), Scaled(kept), weight, count=1, power=power)
        return float(handler.loss(label + 20 * torch.randn_like(label), label, spacing))

    assert loss(1) - loss(0) == pytest.approx(lost, abs=1e-3)


def test_the_target_keeps_less_grain_of_noise_that_is_all_fine():
    handler = ContrastHandler(SimpleInferer(), Scaled(1), 1, (0.2, 0.4), (0, 0.3), coarse_share=0.15)
    like, frequencies = torch.zeros(1, 1, 1, 100), torch.fft.rfftfreq(100)

    def grain(coarse_power):
        spectrum = torch.zeros(1, 1, 1, 51)
        spectrum[..., 5], spectrum[..., 40] = coarse_power**0.5, (1 - coarse_power) ** 0.5
        return handler.grain(100 * spectrum, like, torch.ones(1, 3)).flatten().numpy()

    assert grain(0.5) == pytest.approx(np.interp(frequencies, (0.2, 0.4), (0, 0.3)), abs=1e-5)
    assert grain(0.15 / 4) == pytest.approx(grain(0.5) / 4, abs=1e-4)


@pytest.mark.parametrize(("noise_hu", "share"), [(3, 0.1), (12, 0.4), (50, 0.4)])
def test_the_target_keeps_less_grain_of_a_quiet_scan(noise_hu, share):
    handler = ContrastHandler(SimpleInferer(), Scaled(1), 1, (0,), (0.4,), quiet_hu=12)
    noise = noise_hu * torch.randn(1, 1, 96, 64, generator=torch.Generator().manual_seed(0))
    assert handler.grain(torch.fft.rfft2(noise), noise, torch.ones(1, 3)).numpy() == pytest.approx(share, rel=0.03)


@pytest.mark.parametrize(("step", "times"), [(5, 1), (2, 2), (1, 4), (0.1, 7)])
def test_a_lesion_in_one_slice_is_as_plain_as_a_sphere_pressed_into_it(step, times):
    def lesions(power):
        torch.manual_seed(0)
        windows = 20 * torch.randn(1, 7, 32, 32)
        handler = ContrastHandler(SimpleInferer(), Scaled(1), 1, diameter_mm=(6, 6), flat_share=1, flat_power=power)
        return handler.lesions(windows, torch.fft.rfft2(windows[:, 3:4]), torch.tensor([[step, 1.0, 1.0]]))

    assert torch.allclose(lesions(1), times * lesions(0), atol=1e-3)


@pytest.mark.parametrize(("step", "neighbours", "times"), [(5, 3, 1), (1, 3, 1 / 2), (1, 1, 3**-0.5), (1, 0, 1)])
def test_a_sphere_is_fainter_by_the_slices_that_show_it(step, neighbours, times):
    def lesions(power):
        torch.manual_seed(0)
        windows = 20 * torch.randn(1, 7, 32, 32)
        windows[:, (torch.arange(7) - 3).abs() > neighbours] = torch.nan
        handler = ContrastHandler(SimpleInferer(), Scaled(1), 1, diameter_mm=(6, 6), flat_share=0, sphere_power=power)
        return handler.lesions(windows, torch.fft.rfft2(windows[:, 3:4]), torch.tensor([[step, 1.0, 1.0]]))

    assert torch.allclose(lesions(0.5), times * lesions(0), atol=1e-3)


@pytest.mark.parametrize(("noise_hu", "changed"), [(1, True), (200, False)])
def test_only_a_quiet_scans_lesions_are_raised_to_the_faintest_contrast(noise_hu, changed):
    def peaks(faintest_hu):
        torch.manual_seed(0)
        windows = noise_hu * torch.randn(1, 1, 32, 32)
        handler = ContrastHandler(SimpleInferer(), Scaled(1), 1, diameter_mm=(8, 8), faintest_hu=faintest_hu)
        return handler.lesions(windows, torch.fft.rfft2(windows), torch.ones(1, 3)).abs().amax((2, 3, 4))

    assert peaks(7).min() > 6.5 and torch.equal(peaks(7), peaks(0)) != changed


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 30))
def test_exported_pooling_is_pytorchs(rows, columns, window):
    features = torch.randn(2, 3, rows, columns, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(_gathered(features, window, False), tile_means(features, window), atol=1e-5)
    assert torch.equal(_gathered(features, window, True), peaks := tile_peaks(features, window))
    with patch("torch.compiler.is_compiling", lambda: True):
        assert torch.equal(tile_peaks(features, window), peaks)
