"""Phantoms of any make, under processing whose effect is known."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import abdomen, discs, head, source_of, with_noise
from scipy import ndimage

from ldct_ext.errors import InputError
from ldct_ext.qa.phantom import phantom_tests
from ldct_ext.qa.sections.phantom import phantom_section

CONTRASTS = (-900, -150, -60, 80, 300, 900)
ORGANS = ndimage.gaussian_filter(with_noise(0 * abdomen(), 1200, 1)[0], 3)


def module(body_hu, rod_mm, pixel_mm, turn=0.0, shift_mm=0.0):
    angles = turn + np.arange(6) * np.pi / 3
    rods = [
        (48 * np.cos(angle) + shift_mm, 48 * np.sin(angle), rod_mm / 2, body_hu + contrast)
        for angle, contrast in zip(angles, CONTRASTS, strict=True)
    ]
    return discs((0, 0, 90, body_hu), *rods, size=round(200 / pixel_mm), pixel_mm=pixel_mm, blur_mm=0.6)


def blurring(stack):
    return (ndimage.gaussian_filter(hu, 0.8 / stack.spacing[0]) + 2 for hu in stack)


@settings(max_examples=6)
@given(st.floats(-60, 120), st.floats(10, 28), st.floats(0.5, 0.9), st.floats(0, 1), st.floats(0, 0.4))
def test_rods_are_found_and_measured_in_a_tilted_phantom(body_hu, rod_mm, pixel_mm, turn, drift_mm):
    plain = discs((0, 0, 90, body_hu), size=round(200 / pixel_mm), pixel_mm=pixel_mm)
    slices = [module(body_hu, rod_mm, pixel_mm, turn, n * drift_mm) for n in range(4)]
    hu = np.array([*slices, (slices[-1] + plain) / 2, plain, plain])
    result = phantom_tests(blurring, source_of(hu + with_noise(0 * plain, 8, 7), pixel_mm))

    assert [rod.ct_number_hu.input - body_hu for rod in result.rods] == pytest.approx(CONTRASTS, abs=2)
    assert result.uniform_slices == (6, 7) and result.noise.input.hu == pytest.approx(8, rel=0.03)
    for rod in result.rods[0], result.rods[-1]:
        assert rod.slices == (1, 4) and rod.diameter_mm == pytest.approx(rod_mm, abs=0.2)
        assert [each.value for each in rod.ttf50] == pytest.approx([0.1874 / 0.6, 0.1874 / 1.0], rel=0.05)
    verdicts = {check.test.split()[0]: check.passed for check in phantom_section(result, {}).checks}
    assert not verdicts["Sharpness"]


def test_squares_soft_spots_and_noise_are_not_rods():
    hu = discs((0, 0, 90, 0), size=256, pixel_mm=0.8)
    hu[60:80, 100:120] = 300
    hu[170, 128] = -12000
    hu[150:190, 108:148] = ndimage.gaussian_filter(hu[150:190, 108:148], 5)
    noise = ndimage.gaussian_filter(with_noise(0 * hu, 80, 12), (0, 1.5, 1.5))
    result = phantom_tests(iter, source_of(hu + noise, 0.8))
    assert not result.rods and "No rods were found" in str(phantom_section(result, {}))


@pytest.mark.parametrize("scene", [lambda: abdomen() + ORGANS, head, lambda: np.full_like(abdomen(), -1000)])
def test_what_is_not_a_phantom_is_refused(scene):
    with pytest.raises(InputError, match=f"{Path('scan')}: is not a phantom"):
        phantom_tests(iter, source_of(with_noise(scene(), 10, 2)))
