"""Each estimator against a case with a known answer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from ldct_ext.qa import measures
from ldct_ext.qa.lesions import APART_MM, LESIONS, Lesion, drawn, layouts
from ldct_ext.qa.observer import Estimate, channel_responses, d_prime, jackknife
from ldct_ext.qa.simulated import MATERIALS, simulated_tests
from ldct_ext.scans.stack import array_stack

WHITE = np.random.default_rng(0).normal(0, 10, (4000, 32, 32))
BLOB = np.exp(-(measures.distances((32, 32), (16, 16), 1) ** 2) / 8)


def test_white_noise_has_a_flat_spectrum_of_its_variance():
    spectrum = measures.noise_power_spectrum(WHITE, 0.5)
    assert spectrum.value == pytest.approx(10**2 * 0.5**2, rel=0.05)
    assert spectrum.mean_frequency() == pytest.approx(0.5, rel=0.01)


def test_detrending_removes_cupping_and_leaves_noise():
    cupping = measures.distances((32, 32), (5, 40), 1) ** 2
    assert measures.noise_hu(WHITE + cupping) == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("sigma_mm", [0.6, 1.5])
def test_a_gaussian_blur_has_a_gaussian_transfer_function(sigma_mm):
    radii = measures.distances((80, 80), (39.3, 40.2), 0.7)
    curve = measures.task_transfer_function(stats.norm.cdf((12 - radii) / sigma_mm), radii, 12, 0.7)
    assert curve.value == pytest.approx(np.exp(-2 * (np.pi * sigma_mm * curve.frequency) ** 2), abs=0.02)
    assert curve.falls_to(0.5) == pytest.approx(0.1874 / sigma_mm, rel=0.02)


def observed(absent, signals, groups):
    responses = [channel_responses(regions, 3, 0.5) for regions in (absent, absent[: len(signals)] + signals)]
    resampled = d_prime(*responses, np.arange(len(signals)), jackknife(groups))
    return Estimate.of(resampled, len(np.unique(groups[: len(signals)])))


def test_the_observer_is_nearly_ideal_in_white_noise_whatever_the_tissue():
    tissue = np.random.default_rng(1).normal(0, 50, (4000, 1, 1)) * (1 + np.arange(32) / 10)
    estimate = observed(WHITE + tissue, np.array([5 * BLOB] * 40), np.arange(4000) % 40)
    assert estimate.value == pytest.approx(np.linalg.norm(5 * BLOB) / 10, rel=0.06)


def test_erasing_some_lesions_costs_detectability_though_their_mean_contrast_is_kept():
    all_or_nothing = np.array([20 * BLOB, 0 * BLOB] * 200)
    steady, erratic = (observed(WHITE, s, np.arange(4000) % 41) for s in (np.array([10 * BLOB] * 400), all_or_nothing))
    assert erratic.high < 0.5 * steady.low


def test_the_intervals_hold_the_truth_19_times_in_20_though_regions_share_noise():
    rng, groups = np.random.default_rng(2), np.arange(180) % 30

    def study(count):
        shared = rng.normal(size=(count // 6, 5))[np.arange(count) % (count // 6)]
        absent = (shared + rng.normal(size=(count, 5))) / np.sqrt(2)
        signals = np.outer(rng.normal(2, 0.4, count // 3), [1, 0, 0, 0, 0])
        return absent, absent[: count // 3] + signals, np.arange(count // 3)

    truth = 2 / np.sqrt(1 + 0.4**2 / 2)
    estimates = [Estimate.of(d_prime(*study(180), jackknife(groups)), 30) for _ in range(300)]
    assert 0.91 <= np.mean([each.low < truth < each.high for each in estimates]) <= 0.99


@given(st.floats(3, 10), st.floats(0.5, 5), st.floats(0.4, 1))
def test_a_drawn_sphere_has_its_volume_and_a_disc_stays_in_its_slice(diameter, step, pixel):
    stack, sites = array_stack(np.zeros((25, 48, 48)), (step, pixel, pixel)), np.array([[12, 24, 24]])
    sphere, disc = (drawn(stack, sites, [(0, Lesion(shape, diameter, -20))]) for shape in ("sphere", "disc"))
    assert sphere.sum() * step * pixel**2 == pytest.approx(-20 * np.pi / 6 * diameter**3, rel=0.04)
    assert ndimage.center_of_mass(sphere) == pytest.approx((12, 24, 24), abs=0.01)
    assert np.flatnonzero(disc.any((1, 2))).tolist() == [12]


@given(st.floats(0.5, 5), st.sampled_from(list(LESIONS)))
def test_no_lesion_reaches_another_or_its_neighbouring_slices(step, tissue):
    stack = array_stack(np.zeros((20, 64, 64)), (step, 1, 1))
    sites = np.argwhere(np.ones((20, 5, 5))) * [1, 9, 9] + [0, 12, 12]
    layout = next(layouts(stack, sites, LESIONS[tissue]))
    everything = drawn(stack, sites, layout)
    for site, lesion in layout:
        index, *centre = sites[site]
        others = (everything - drawn(stack, sites, [(site, lesion)]))[max(index - 1, 0) : index + 2]
        assert np.abs(others[:, measures.distances((64, 64), centre, 1) < APART_MM / 2]).max() < 0.5


def test_spots_of_either_sign_are_counted_once():
    planted = {(10, 10): 30, (40, 20): -30, (25, 50): 15}
    image = sum(hu * (measures.distances((64, 64), site, 1) <= 2.5) for site, hu in planted.items())
    found = measures.spots(measures.spot_contrast(image[None].astype(float), 5), 20, 5)
    assert np.argwhere(found[0]).tolist() == [[10, 10], [40, 20]]


def test_the_simulated_phantom_shows_a_known_blur_and_shift():
    (result,) = simulated_tests(lambda stack: (ndimage.gaussian_filter(hu, 1) + 3 for hu in stack), 12, [0.5])
    for rod, hu in result.ct_number_hu.items():
        assert hu.input == pytest.approx(MATERIALS[rod], abs=2.5) and hu.output == pytest.approx(hu.input + 3, abs=0.7)
    sharp, blurred = result.ttf["soft"]
    assert blurred.value == pytest.approx(sharp.value * np.exp(-2 * (np.pi * 0.75 * sharp.frequency) ** 2), abs=0.03)
    before, after = result.noise
    assert after.hu < 0.7 * before.hu and after.mean_frequency < before.mean_frequency
    assert result.gain.value == pytest.approx(1, abs=0.05)  # no linear filter shows an observer more
