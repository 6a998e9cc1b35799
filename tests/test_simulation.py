import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import ct_series, hu_in, images_in
from torch.nn import functional as F

import ldct_ext
from ldct_ext.data.datasets import PatchDataset
from ldct_ext.data.layouts import find_cases
from ldct_ext.denoiser.pipeline import read_side_by_side
from ldct_ext.physics.phantom import scanned
from ldct_ext.physics.projection import SECTORS, Sinogram, back_project, kernel_amplitude, principal_mixes
from ldct_ext.physics.sampling import enlarged, pooled
from ldct_ext.physics.simulation import DoseSimulator
from ldct_ext.scans.stack import array_stack
from ldct_ext.transforms import RandLowDosed

Y, X = np.indices((256, 256)) - 127.5
WATER = np.where(np.hypot(Y, X) < 110, 0, -1000).astype(np.float32)
CENTRE = np.s_[..., 64:192, 64:192]


def mean_frequency(noise):
    power, f = np.abs(np.fft.fft2(noise)) ** 2, np.fft.fftfreq(len(noise))
    return np.average(np.hypot(f[:, None], f), weights=power)


@pytest.mark.parametrize("dose", [0.5, 0.1])
@pytest.mark.parametrize("cutoff", [0.3, 0.7], ids=["soft", "sharp"])
def test_added_noise_has_the_scans_own_size_and_texture(dose, cutoff):
    scan = scanned(WATER, 1, 12, cutoff=cutoff)
    (lowered,) = DoseSimulator(dose).lowered(array_stack(scan[None], (1, 1)))
    own, added = scan[CENTRE], (lowered - scan)[CENTRE]
    assert added.std() == pytest.approx(np.sqrt(1 / dose - 1) * own.std(), rel=0.1)
    assert mean_frequency(added) == pytest.approx(mean_frequency(own), rel=0.1)
    assert abs(added.mean()) < 0.02 * added.std()


def test_line_integrals_are_waters():
    assert Sinogram.of(WATER, 1).line_integrals.max(1) == pytest.approx(0.019 * 220, rel=0.03)


def test_streaks_run_along_the_longest_path():
    wide = np.where(np.hypot(Y / 50, X / 120) < 1, 0, -1000).astype(np.float32)
    noise = (scanned(wide, 1.5, 20) - wide)[108:148, 108:148]
    assert np.diff(noise, axis=0).std() > 1.5 * np.diff(noise, axis=1).std()


def test_equal_rays_back_project_to_the_kernels_own_spectrum():
    white, kernel = np.random.default_rng(0).normal(size=(33, 40)), kernel_amplitude((33, 40), 0.4, 3)
    wanted = np.fft.irfft2(np.fft.rfft2(white) * kernel, white.shape)
    assert np.allclose(back_project(white, kernel, np.ones(SECTORS)), wanted, atol=1e-5)


@given(*[st.integers(1, 40)] * 4)
def test_resampling_agrees_with_pytorch(rows, columns, height, width):
    image = np.random.default_rng(0).standard_normal((1, rows, columns), dtype=np.float32)
    size, tensor = (height, width), torch.from_numpy(image)
    assert np.allclose(pooled(image[0], size), F.adaptive_avg_pool2d(tensor, size)[0], atol=1e-5)
    assert np.allclose(enlarged(image, size), F.interpolate(tensor[None], size, mode="bilinear")[0], atol=1e-4)


@pytest.mark.parametrize(("step", "shared"), [(2, 1 / 3), (3, 0)])
def test_overlapping_slices_share_noise(tmp_path, ldct, step, shared):
    source = ct_series(tmp_path / "in", positions=[0, step], slices=[scanned(WATER, 1, 12, seed) for seed in (0, 1)])
    ldct("simulate", source, tmp_path / "out", "--dose", 0.25)
    added = (hu_in(tmp_path / "out") - hu_in(source))[CENTRE].reshape(2, -1)
    assert np.corrcoef(added)[0, 1] == pytest.approx(shared, abs=0.06)
    assert "dose=0.25" in images_in(tmp_path / "out")[0].DerivationDescription


@pytest.mark.parametrize("dose", [0, 25, float("nan")])
def test_an_impossible_dose_is_refused(tmp_path, dose):
    with pytest.raises(ldct_ext.InputError, match="at most 1"):
        ldct_ext.simulate(tmp_path, tmp_path, dose)


def test_training_targets_keep_a_share_of_the_noise_and_neighbours_share_it(tmp_path):
    cases = find_cases(ct_series(tmp_path, slices=[WATER] * 3))
    lowering = RandLowDosed()
    patches = PatchDataset(cases, lowering, region=24, reach=1)
    correlations = []
    for sample in (patches[n] for n in range(120)):
        if sample["image"].min() > -500:  # in water, with both neighbours
            assert np.allclose(sample["label"][0], sample["image"][1] * lowering.label_share, atol=0.1)  # rounding
            correlations.append(np.corrcoef(sample["image"][0].ravel(), sample["image"][1].ravel())[0, 1])
    assert 0.1 < np.mean(correlations) < 0.5


def test_a_few_mixes_of_sectors_give_the_noise_of_all():
    sinogram = Sinogram.of(np.where(np.hypot(Y / 50, X / 120) < 1, 0, -1000).astype(np.float32), 1.5)
    deviation = sinogram.sector_deviation(sinogram.ray_variance(0.2, 0.3), block=1)
    white = np.random.default_rng(0).normal(size=(256, 256))
    kernel, (mixes, maps) = kernel_amplitude((256, 256), 0.4, 3), principal_mixes(deviation)
    exact = back_project(white, kernel, deviation)
    assert len(mixes) < len(deviation) and (back_project(white, kernel, maps, mixes) - exact).std() < 0.08 * exact.std()


@given(st.integers(1, 150), st.integers(1, 150))
def test_any_matrix_size_is_simulated(rows, columns):
    scan = np.random.default_rng(0).normal(0, 10, (1, rows, columns)).astype(np.float32)
    (lowered,) = DoseSimulator(0.5).lowered(array_stack(scan, (1, 1)))
    wanted = 0 if min(rows, columns) < 16 else 10
    assert lowered.dtype == np.float32 and (lowered - scan).std() == pytest.approx(wanted, rel=0.3)


def test_slices_made_side_by_side_are_those_made_in_turn():
    scan = np.stack([scanned(WATER, 1, noise_hu) for noise_hu in (5, 30, 10, 20, 15)])
    lowered = DoseSimulator(0.25).lowered(array_stack(scan, (1, 1, 1)))
    assert np.array_equal(list(read_side_by_side(lowered)), list(lowered))
