"""Which pixels are measurements."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import SPACING, noisy

import ldct_ext
from ldct_ext.scans.values import padding

RADIUS = np.hypot(*(np.indices((64, 64)) - 31.5))


@given(st.integers(-4000, 9000), st.integers(-4000, 9000), st.integers(10, 38))
def test_a_fill_of_any_value_is_padding_and_the_field_is_not(upper, lower, radius):
    hu = np.random.default_rng(0).normal(0, 20, RADIUS.shape)
    outside = radius < RADIUS
    hu[:32][outside[:32]], hu[32:][outside[32:]] = upper, lower
    assert np.array_equal(padding(hu), outside)


def test_a_crop_of_quiet_tissue_has_no_padding():
    assert not padding(np.random.default_rng(0).normal(40, 2, (64, 64)).round()).any()


def test_the_fills_value_inside_the_field_is_a_measurement():
    hu = np.where(RADIUS > 30, 0, noisy())
    hu[28:36, 28:36] = 0
    assert not padding(hu)[28:36, 28:36].any()


@pytest.mark.parametrize("contrast", [-40, 20, 300])
def test_a_noise_free_insert_in_uniform_tissue_is_kept(contrast):
    hu = np.where(RADIUS < 5, contrast, 0) - 100.0
    assert np.abs(ldct_ext.denoise_array(hu, SPACING) - hu).max() < 2
