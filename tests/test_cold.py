"""The mathematics of CECDM."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ldct_ext.diffusion import ColdInferer, ColdRestorer, CompoundLoss, TwoStageInferer
from ldct_ext.diffusion.cold import RULES, degrade
from ldct_ext.diffusion.losses import Estimate
from ldct_ext.diffusion.schedules import cold_alphas
from ldct_ext.networks import UNet
from ldct_ext.networks.layers import tile_counts

torch.manual_seed(0)
FULL = 50 * torch.randn(4, 1, 32, 32)
INPUTS = FULL + 20 * torch.randn(4, 3, 32, 32)
LOW = INPUTS[:, 1:2]


class Recorder:
    """A restorer that always answers with one image."""

    def __init__(self, answer, levels=10):
        self.answer, self.alphas, self.calls = answer, cold_alphas(levels), []

    def __call__(self, images, level, context=None):
        self.calls.append((images, level, context))
        return self.answer


@given(st.integers(1, 200), st.sampled_from(["cosine", "linear"]))
def test_degradation_keeps_the_mean_and_both_ends(levels, kind):
    alphas, low = cold_alphas(levels, kind), LOW - LOW.mean() + FULL.mean()
    assert torch.all(alphas.diff() <= 0) and alphas[1] <= 0.999
    assert torch.equal(degrade(FULL, low, alphas[0]), FULL) and torch.equal(degrade(FULL, low, alphas[-1]), low)
    assert all(abs(degrade(FULL, low, alpha).mean() - FULL.mean()) < 1e-4 for alpha in alphas)


def test_cosine_schedule():
    assert cold_alphas(3).tolist() == pytest.approx([1, 0.999, 0.49384, 0], abs=1e-4)


@given(st.sampled_from(RULES), st.integers(1, 50), st.integers(1, 50))
def test_a_perfect_restorer_follows_the_degradation_back_to_x0(rule, a, b):
    restorer = Recorder(FULL, levels=max(a, b))
    assert torch.allclose(ColdInferer(min(a, b), rule)(INPUTS, restorer), FULL, atol=1e-3)
    assert len(restorer.calls) == min(a, b) and restorer.calls[0][2] is None
    for images, level, _ in restorer.calls:
        assert torch.allclose(images[:, 1:2], degrade(FULL, LOW, restorer.alphas[level]), atol=1e-2)


def test_the_target_never_reaches_tam():
    restorer = Recorder(torch.ones_like(FULL))
    TwoStageInferer(restorer.alphas)(INPUTS, restorer, FULL)
    (_, _, first_context), (second_input, level, second_context) = restorer.calls
    assert first_context is None and torch.equal(second_context, torch.cat([restorer.answer, LOW], dim=1))
    assert torch.equal(second_input[:, 1:2], degrade(restorer.answer, LOW, restorer.alphas[level]))


@pytest.fixture(params=[False, True], ids=["strided", "full resolution"])
def trained(request):
    torch.manual_seed(0)
    network = ColdRestorer(UNet(4, (8, 16), full_resolution=request.param, sobel_groups=2, cbam=True, tam=True))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        CompoundLoss()(TwoStageInferer(network.alphas)(INPUTS, network, FULL), FULL).backward()
        optimizer.step()
    return network


def test_every_part_receives_gradient(trained):
    assert [name for name, weight in trained.named_parameters() if not weight.grad.any()] == []


def test_sobel_kernels_keep_their_shape(trained):
    block = trained.backbone.edges
    shapes = block.kernels() / block.scale.view(-1, 1, 1, 1)
    assert torch.all(block.scale != 0.1)
    assert torch.allclose(shapes[4, 3], torch.tensor([[-1.0, -2, -1], [0, 0, 0], [1, 2, 1]]))
    assert torch.allclose(shapes[2, 0], torch.tensor([[-2.0, -1, 0], [-1, 0, 1], [0, 1, 2]]))


def test_x_t_stands_in_for_a_missing_neighbour(trained):
    missing = torch.full_like(FULL, torch.nan)
    assert torch.equal(trained(torch.cat([missing, FULL, missing], dim=1)), trained(FULL.repeat(1, 3, 1, 1)))


def test_compound_loss_is_the_papers():
    estimate = Estimate(torch.cat([FULL + 40.96, FULL - 8.192], dim=1), 4096)
    wanted = 1.5 * (0.01**2 + 0.002**2) + 0.05 * (0.002**2 + 1e-6) ** 0.5
    assert float(CompoundLoss()(estimate, FULL)) == pytest.approx(wanted, rel=1e-4)


def test_a_training_patch_is_one_pooling_tile():
    assert tile_counts(torch.empty(80, 512), 80) == (1, 6) and tile_counts(torch.empty(80, 512), 0) == (1, 1)
