"""Each estimator against a case with a known answer."""

import json

import numpy as np
import pytest
from samples import ct_series
from scipy import ndimage, stats

from ldct_ext.physics.phantom import body_phantom, scanned
from ldct_ext.qa import measures
from ldct_ext.qa.simulated import MATERIALS, simulated_tests

WHITE = np.random.default_rng(0).normal(0, 10, (4000, 32, 32))


def test_white_noise_has_a_flat_spectrum_of_its_variance():
    spectrum = measures.noise_power_spectrum(WHITE, 0.5)
    assert spectrum.value == pytest.approx(10**2 * 0.5**2, rel=0.05)
    assert spectrum.mean_frequency() == pytest.approx(0.5, rel=0.01)


def test_detrending_removes_cupping_and_leaves_noise():
    cupping = measures.distances((32, 32), (5, 40), 1) ** 2
    assert measures.detrended(WHITE + cupping).std() == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("sigma_mm", [0.6, 1.5])
def test_a_gaussian_blur_has_a_gaussian_transfer_function(sigma_mm):
    radii = measures.distances((80, 80), (39.3, 40.2), 0.7)
    curve = measures.task_transfer_function(stats.norm.cdf((12 - radii) / sigma_mm), radii, 12, 0.7)
    assert curve.value == pytest.approx(np.exp(-2 * (np.pi * sigma_mm * curve.frequency) ** 2), abs=0.02)
    assert curve.falls_to(0.5) == pytest.approx(0.1874 / sigma_mm, rel=0.02)


@pytest.mark.parametrize("height", [0, 3])
def test_the_observer_is_ideal_in_white_noise(height):
    signal = height * np.exp(-(measures.distances((32, 32), (16, 16), 1) ** 2) / 18)
    ideal = np.linalg.norm(signal) / 10
    result = measures.detectability(WHITE[:2000] + signal, WHITE[2000:], 12)
    low, high = result["d_prime_ci95"]
    assert low - 0.02 < ideal < high + 0.02 and high - low < 0.2
    assert result["auc"] == pytest.approx(stats.norm.cdf(ideal / 2**0.5), abs=0.02)


def test_spots_of_either_sign_are_counted_once():
    planted = {(10, 10): 30, (40, 20): -30, (25, 50): 15}
    image = sum(hu * (measures.distances((64, 64), site, 1) <= 2.5) for site, hu in planted.items())
    found = measures.spots(measures.spot_contrast(image[None].astype(float), 5), 20, 5)
    assert np.argwhere(found[0]).tolist() == [[10, 10], [40, 20]]


def test_the_whole_phantom_test_sees_a_known_blur_and_shift():
    figures, _ = simulated_tests(lambda stack: (ndimage.gaussian_filter(hu, 1) + 3 for hu in stack), 0.5, 6)
    before, after = figures["input"], figures["output"]
    assert before["ct_number_hu"] == pytest.approx(MATERIALS, abs=2)
    assert after["ct_number_hu"] == pytest.approx({rod: hu + 3 for rod, hu in before["ct_number_hu"].items()}, abs=0.3)
    (frequency, sharp), (_, blurred) = np.array(before["ttf"]["soft"]), np.array(after["ttf"]["soft"])
    assert blurred == pytest.approx(sharp * np.exp(-2 * (np.pi * 0.75 * frequency) ** 2), abs=0.03)
    assert after["noise_hu"] < before["noise_hu"] and after["mean_frequency"] < before["mean_frequency"]


def test_the_identity_changes_no_figure(tmp_path, ldct):
    scan = ct_series(tmp_path / "scan", 1, slices=[scanned(body_phantom(256), 1.5, 15)], PixelSpacing=[1.5, 1.5])
    radii = measures.distances((160, 160), (80, 80), 1)
    cylinder = np.select([radii < 12, radii < 75], [300, 0], -1000) + WHITE[:25].reshape(160, 160)
    phantom = ct_series(tmp_path / "phantom", 1, slices=[cylinder])
    ldct("qa", tmp_path / "out", "--strength", 0, "--slices", 2, "--scan", scan, "--phantom", phantom)
    results = json.loads((tmp_path / "out" / "qa.json").read_text())
    assert all(pair["input"] == pair["output"] for pair in (*results["simulated"].values(), results["phantom"]))
    assert {row["kept"] for row in results["lesions"]} == {1}
    assert results["phantom"]["input"]["noise_hu"] == pytest.approx(10, rel=0.05)
    assert results["phantom"]["input"]["ct_number_hu"] == pytest.approx([-1000, 0, 300], abs=4)
    assert "Lesions in your scan" in (tmp_path / "out" / "qa.html").read_text()
