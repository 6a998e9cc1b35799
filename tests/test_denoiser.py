"""The shipped weights, through the Python calls."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import SPACING, ct_series, hu_in, noisy, run_config
from scipy import ndimage

import ldct_ext
from ldct_ext.bundle import NAMES, load_denoiser
from ldct_ext.diffusion.solvers import SOLVERS
from ldct_ext.physics.phantom import FIELD_MM, body_phantom, scanned
from ldct_ext.scans.stack import array_stack

MM = FIELD_MM / 512
LIVER = body_phantom(512)[160:288, 110:238]
each_bundle = pytest.mark.parametrize("bundle", NAMES)


def low_dose(clean, count=3, noise=25):
    return np.array([scanned(clean, MM, noise, seed) for seed in range(count)])


@each_bundle
@pytest.mark.parametrize("spacing", [(2, MM, MM), MM], ids=["stack", "lone slices"])
def test_noise_falls_and_ct_numbers_stay(bundle, spacing):
    low = low_dose(LIVER)
    result = ldct_ext.denoise_array(low, spacing, bundle)
    assert np.all((result - LIVER).std((1, 2)) < 0.6 * (low - LIVER).std((1, 2)))
    assert abs((result - low)[:, LIVER > 100].mean()) < 0.5


@each_bundle
@pytest.mark.parametrize(("diameter", "contrast", "floor"), [(4, -40, 0.68), (6, 20, 0.78), (10, -20, 0.88)])
def test_a_lesion_in_one_slice_alone_survives(bundle, diameter, contrast, floor):
    rows, columns = (np.indices((128, 128)) % 32 - 16) * MM
    inside = np.hypot(rows, columns) < diameter / 2
    plain = low_dose(np.full((128, 128), 90, dtype=np.float32))
    plain[:, 0, 0] = -1000
    marked = plain.copy()
    marked[1] += ndimage.gaussian_filter(inside * float(contrast), 0.8)
    with_lesion, without = (ldct_ext.denoise_array(hu, (2, MM, MM), bundle) for hu in (marked, plain))
    assert floor < (with_lesion - without)[1, inside].mean() / (marked - plain)[1, inside].mean() < 1.05


@each_bundle
def test_a_clean_image_is_left_nearly_alone(bundle):
    assert np.sqrt(np.mean((ldct_ext.denoise_array(LIVER, MM, bundle) - LIVER) ** 2)) < 2


@pytest.mark.parametrize("start", [25, 1000])
@pytest.mark.parametrize("sampler", SOLVERS)
def test_every_solver_denoises_in_both_regimes(sampler, start):
    (low,) = low_dose(LIVER, 1)
    result = ldct_ext.denoise_array(low, MM, raw=True, sampler=sampler, start=start, steps=25)
    assert 20 * np.log10((low - LIVER).std() / (result - LIVER).std()) > 3


@pytest.mark.parametrize("settings", [{}, {"sampler": "ddpm", "steps": 3}, {"bundle": "cecdm"}], ids=str)
@pytest.mark.parametrize("size", [64, 200])
def test_the_batch_size_changes_no_pixel(settings, size):
    hu = [noisy(n, size=size) for n in range(5)]
    one, *others = (ldct_ext.denoise_array(hu, (2, 1, 1), batch_size=n, **settings) for n in (1, 2, 5))
    assert all(np.array_equal(one, other) for other in others)


@each_bundle
def test_any_matrix_size(bundle):
    denoiser = load_denoiser(bundle)

    @given(st.integers(1, 70), st.integers(1, 70))
    def check(rows, columns):
        (result,) = denoiser(array_stack(LIVER[None, :rows, :columns], (MM, MM)))
        assert result.shape == (rows, columns) and np.isfinite(result).all()

    check()


def test_strength_runs_from_the_input_to_the_full_effect():
    (low,) = low_dose(LIVER, 1).astype(np.float32)
    none, half, full = (ldct_ext.denoise_array(low, MM, strength=s) for s in (0, 0.5, 1))
    assert np.array_equal(none, low)
    assert np.allclose(half, (none + full) / 2, atol=1e-3) and not np.allclose(none, full, atol=1)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"start": 10, "steps": 11}, "choose from 1 to 10"),
        ({"start": 1001}, "from 1 to 1000"),
        ({"steps": 0}, "choose from 1"),
        ({"sampler": "euler"}, "choose from ddpm"),
        ({"bundle": "cecdm", "steps": 11}, "choose from 1 to 10"),
        ({"bundle": "cecdm", "start": 5}, "no setting 'start'"),
        ({"bundle": "nowhere"}, "give ldct_ddpm, cecdm"),
        ({"strength": float("nan")}, "from 0"),
        ({"stregth": 0.5}, "no setting 'stregth'"),
        ({"device": "gpu"}, "try cpu"),
        ({"spacing": 0}, "positive millimetres"),
    ],
)
def test_impossible_settings_are_refused_with_the_remedy(settings, remedy):
    with pytest.raises(ldct_ext.InputError, match=remedy):
        ldct_ext.denoise_array(noisy(), **{"spacing": 1} | settings)


@each_bundle
def test_the_bundles_own_inference_gives_the_same_pixels(tmp_path, bundle):
    source = ct_series(tmp_path / "in")
    run_config(bundle, "inference", "inference", dataset_dir=source, output_dir=tmp_path / "out")
    wanted = ldct_ext.denoise_array(hu_in(source), (2, SPACING, SPACING), bundle).round()
    assert np.array_equal(hu_in(tmp_path / "out"), wanted)


def test_demo(tmp_path, ldct):
    gain = ldct("demo", tmp_path / "demo.png").split("a gain of ")[1].split()[0]
    assert float(gain) > 3 and (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def contrast_kept(background, diameter, contrast, noise):
    rows, columns = (np.indices((128, 128)) % 32 - 16) * MM
    inside = np.hypot(rows, columns) < diameter / 2
    lesions = ndimage.gaussian_filter(inside * float(contrast), 0.8)
    plain = low_dose(np.zeros((128, 128), np.float32), noise=noise) + background
    plain[:, 0, 0] = -1000
    with_lesions, without = (ldct_ext.denoise_array(hu, MM) for hu in (plain + lesions, plain))
    return (with_lesions - without)[:, inside].mean() / lesions[inside].mean()


@pytest.mark.parametrize(
    ("background", "diameter", "contrast", "noise"),
    [(35, 5, -8, 3), (-850, 3, 800, 45), (-850, 5, 200, 45), (50, 2, 400, 45)],
    ids=["brain", "solid nodule", "ground glass", "calcification"],
)
def test_findings_keep_their_contrast(background, diameter, contrast, noise):
    assert 0.9 < contrast_kept(background, diameter, contrast, noise) < 1.05
