"""The guards, and the training of a learnt one."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import last_checkpoint, noisy, run_config, train

import ldct_ext
from ldct_ext.bundle import find_bundle, load_denoiser, read_config
from ldct_ext.bundle.writing import copy_bundle
from ldct_ext.guard import ContrastGuard, LearntGuard, MeanGuard

sizes, spacings = st.integers(1, 90), st.floats(0.2, 3)
CURVE = [0.02, 0.06, 0.5], [1, 0.1, 0.1]


def noise(*shape, seed=0):
    return 25 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def stuck(logit):
    guard = LearntGuard(*CURVE).eval().requires_grad_(False)
    guard.gates.head.bias.fill_(logit)
    return guard


@pytest.fixture(scope="module")
def learnt():
    torch.manual_seed(0)
    guard = LearntGuard([0.02, 0.06, 0.16, 0.3, 0.5], [1, 0, 0.05, 0.24, 0], specks=1.5).eval().requires_grad_(False)
    guard.gates.head.weight.normal_(std=0.1)
    return guard


@given(sizes, sizes, spacings, spacings)
def test_shut_gates_leave_the_curve(rows, columns, between_rows, between_columns):
    images = noise(2, 1, rows, columns), noise(2, 1, rows, columns, seed=1), (between_rows, between_columns)
    assert torch.allclose(stuck(-50)(*images), ContrastGuard(*CURVE)(*images), atol=1e-3)


@given(spacings, spacings)
def test_open_gates_give_back_their_bands_whole_on_any_grid(between_rows, between_columns):
    low, spacing = noise(1, 1, 70, 90), (min(between_rows, 1.4), min(between_columns, 1.4))
    coarse = ContrastGuard([0.16, 0.3], [1, 0.1])
    assert torch.allclose(stuck(50)(low, 0 * low, spacing), coarse(low, 0 * low, spacing), atol=1e-2)


@given(spacings)
def test_nothing_removed_means_nothing_added(learnt, spacing):
    low = noise(1, 1, 60, 60)
    assert torch.equal(learnt(low, low, (spacing, spacing)), low)


@given(st.floats(0.3, 4), st.floats(-900, 900))
def test_every_dose_and_tissue_is_treated_alike(learnt, scale, level):
    low = noise(1, 1, 96, 96)
    plain, other = (learnt(s * low + hu, s * low / 4 + hu, (0.8, 0.8)) for s, hu in ((1, 0), (scale, level)))
    assert torch.allclose((other - level) / scale, plain, atol=0.3)


@given(st.floats(0.1, 100))
def test_the_quieter_a_slice_the_less_it_is_changed(change):
    low = noise(1, 1, 8, 8)
    result = ContrastGuard([0.1], [0], quiet_hu=5)(low, low + change, (1, 1))
    assert torch.allclose(result - low, torch.tensor(change**3 / (change**2 + 25)), atol=1e-3)


@given(st.floats(0.4, 1.2))
def test_a_speck_goes_back_whole_and_an_edge_does_not(spacing):
    denoised = torch.zeros(1, 1, 40, 40)
    denoised[..., 30:], denoised[..., 10, 10] = 500, 200
    low = denoised + noise(1, 1, 40, 40)
    wanted = denoised.clone()
    wanted[..., 10, 10] = low[..., 10, 10]
    assert torch.allclose(ContrastGuard([0.1], [0], specks=1.5)(low, denoised, (spacing, spacing)), wanted)


def test_a_denoiser_that_shifts_ct_numbers_is_undone(learnt):
    low = noise(1, 1, 256, 256)
    for guard in (learnt, MeanGuard()):
        assert abs((guard(low, low / 4 + 20, (0.8, 0.8)) - low)[..., 64:-64, 64:-64].mean()) < 0.3


@given(sizes, sizes, st.floats(-50, 50))
def test_the_mean_guard_undoes_a_shift_at_any_size(rows, columns, shift):
    low = noise(2, 1, rows, columns)
    assert torch.allclose(MeanGuard()(low, low + shift, (1, 1)), low, atol=1e-3)


def test_a_narrow_bone_keeps_its_ct_number_though_the_tissue_beside_it_shifts_the_other_way():
    low = torch.zeros(1, 1, 64, 64).index_fill(3, torch.arange(32, 40), 600)
    shifted = low + torch.zeros(64).index_fill(0, torch.arange(32, 40), 10).index_fill(0, torch.arange(40, 48), -10)
    assert (MeanGuard()(low, shifted, (1, 1)) - low)[..., 34:38].mean() == pytest.approx(10)
    assert (MeanGuard(bone_hu=150)(low, shifted, (1, 1)) - low)[..., 34:38].abs().max() < 1e-3
    soft = noise(1, 1, 64, 64) + 60
    assert torch.equal(MeanGuard(bone_hu=150)(soft, soft / 2, (1, 1)), MeanGuard()(soft, soft / 2, (1, 1)))


def test_only_a_learnt_guard_needs_weights(tmp_path):
    copy_bundle("ldct_ddpm", tmp_path / "bundle")
    (tmp_path / "bundle/models/guard.pt").unlink(missing_ok=True)
    path, curve = tmp_path / "bundle/configs/inference.json", {"frequencies": [0.1], "shares": [1]}
    path.write_text(json.dumps(read_config(path) | {"guard": {"_target_": "ldct_ext.guard.LearntGuard", **curve}}))
    with pytest.raises(ldct_ext.InputError, match=r"guard\.pt: no such checkpoint"):
        load_denoiser(tmp_path / "bundle")
    path.write_text(json.dumps(read_config(path) | {"guard": {"_target_": "ldct_ext.guard.ContrastGuard", **curve}}))
    assert np.allclose(ldct_ext.denoise_array(noisy(), 1, tmp_path / "bundle"), noisy(), atol=0.01)


@pytest.mark.parametrize("guarded", ["ldct_ddpm", "cecdm"])
def test_training_a_guard_changes_nothing_else_in_the_bundle(tmp_path, routine, guarded):
    train("ldct_ddpm", routine, tmp_path, "guard", guarded=guarded, **{"guard#widths": [8, 8]})
    assert (tmp_path / "models/model.pt").read_bytes() == (find_bundle(guarded) / "models/model.pt").read_bytes()
    assert load_denoiser(tmp_path).guard.gates.head.weight.abs().sum() > 0
    for raw in (True, False):
        before, after = (ldct_ext.denoise_array(noisy(), 1, bundle, raw=raw) for bundle in (guarded, tmp_path))
        assert np.array_equal(before, after) == raw

    run_config(tmp_path, "training", "train_guard", iterations=3)
    assert last_checkpoint(tmp_path)["iteration"] == 3


def test_a_guard_can_be_trained_for_a_baseline_that_has_none(tmp_path, routine):
    train("ldct_ddpm", routine, tmp_path / "plain", "regression")
    train("ldct_ddpm", routine, tmp_path / "guarded", "guard", guarded=tmp_path / "plain")
    assert "unguarded" in load_denoiser(tmp_path / "plain").description
    assert "learnt" in load_denoiser(tmp_path / "guarded").description
