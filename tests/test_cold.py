"""The mathematics of CECDM."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

from ldct_ext.diffusion import ColdInferer, ColdRestorer, CompoundLoss, TwoStageInferer
from ldct_ext.diffusion.cold import RULES, degrade
from ldct_ext.diffusion.losses import Stages
from ldct_ext.diffusion.schedules import cold_alphas
from ldct_ext.networks import CBAM, TAM, SobelBlock, UNet
from ldct_ext.networks.tiles import tile_means
from ldct_ext.workflows.contrast import ContrastHandler

torch.manual_seed(0)
FULL = 50 * torch.randn(4, 1, 32, 32)
INPUTS = FULL + 20 * torch.randn(4, 3, 32, 32)
LOW = INPUTS[:, 1:2]


class Recorder:
    """A restorer that answers with one image, or with a function of x_t."""

    def __init__(self, answer, levels=10):
        self.answer, self.alphas, self.calls = answer, cold_alphas(levels), []

    def __call__(self, images, level, context, spacing):
        self.calls.append((images, level, context))
        return self.answer(images[:, 1:2]) if callable(self.answer) else self.answer


@given(st.integers(1, 200), st.sampled_from(["cosine", "linear"]))
def test_degradation_keeps_the_mean_and_both_ends(levels, kind):
    alphas, low = cold_alphas(levels, kind), LOW - LOW.mean() + FULL.mean()
    assert torch.all(alphas.diff() <= 0) and alphas[1] <= 0.999
    assert torch.equal(degrade(FULL, low, alphas[0]), FULL) and torch.equal(degrade(FULL, low, alphas[-1]), low)
    assert all(abs(degrade(FULL, low, alpha).mean() - FULL.mean()) < 1e-4 for alpha in alphas)


def test_schedules():
    assert cold_alphas(3).tolist() == pytest.approx([1, 0.999, 0.49384, 0], abs=1e-4)
    assert cold_alphas(3, "linear").tolist() == pytest.approx([1, 0.999, 0.4995, 0])


def test_degradation():
    assert degrade(torch.tensor(40.0), torch.tensor(60.0), torch.tensor(0.75)) == 45


@pytest.mark.parametrize(
    ("rule", "path"), [("plain", [100, 87.5, 57.8125, 28.90625]), ("improved", [100, 87.5, 58.333333, 29.166667])]
)
def test_equations_9_and_10_by_hand(rule, path):
    """With y = 100, a = (0.75, 0.25, 0) and R(x) = x / 2: p = 50, x = 87.5, p = 43.75, and then the rules part.

    Plain: 0.75 p + 0.25 y = 57.8125. Improved: y is taken to be (87.5 - 0.25 p) / 0.75 = 102.083, which gives 58.333.
    """
    restorer, low = Recorder(lambda x: x / 2), torch.full((1, 3, 1, 1), 100.0)
    restorer.alphas = torch.tensor([1, 0.75, 0.25, 0])
    output = ColdInferer(sampler=rule)(low, restorer, raw=True)
    assert [*(float(images[0, 1]) for images, *_ in restorer.calls), float(output)] == pytest.approx(path)


def test_sampling_feeds_tam_the_last_estimate_and_keeps_the_neighbours():
    restorer = Recorder(lambda x: x / 2)
    ColdInferer(3)(INPUTS, restorer)
    assert [int(level) for _, level, _ in restorer.calls] == [10, 7, 4]
    for (before, *_), (images, _, context) in pairwise(restorer.calls):
        assert torch.equal(context, torch.cat([before[:, 1:2] / 2, LOW], dim=1))
        assert torch.equal(images[:, ::2], INPUTS[:, ::2])


def test_the_second_output_gives_contrast_back_once():
    restorer = Recorder(lambda x: torch.cat([x / 2, x / 2 + LOW], dim=1))
    assert torch.allclose(ColdInferer(3)(INPUTS, restorer), ColdInferer(3)(INPUTS, restorer, raw=True) + LOW, atol=1e-3)


@pytest.mark.parametrize(("refine_detail", "mean"), [(False, 7), (True, 0)])
def test_later_steps_may_be_held_to_the_fine_detail(refine_detail, mean):
    chequer = (torch.arange(32)[:, None] + torch.arange(32)) % 2 * 2 - 1.0
    restorer = Recorder(lambda x: (FULL + (7 + chequer) * (len(restorer.calls) > 1)).repeat(1, 2, 1, 1))
    change = (ColdInferer(3, refine_detail=refine_detail)(INPUTS, restorer) - FULL)[..., 2:-2, 2:-2]
    assert torch.allclose(change, mean + chequer[2:-2, 2:-2], atol=0.05)


def test_the_contrast_term_may_take_fewer_steps_than_sampling():
    inferer, restorer = ColdInferer(3), Recorder(lambda x: x / 2)
    ContrastHandler(inferer, restorer, 1, steps=1).loss(INPUTS, FULL, torch.ones(4, 3))
    assert len(restorer.calls) == 1 and inferer.steps == 3


@pytest.mark.parametrize(("steps", "effect"), [(1, 1), (2, 0), (3, 0)])
def test_the_gradient_knows_that_later_steps_replace_the_first_estimate(steps, effect):
    """Or the contrast loss would push that estimate without end."""
    shift = torch.zeros((), requires_grad=True)
    restorer = Recorder(lambda x: FULL.repeat(1, 2, 1, 1) + shift * (len(restorer.calls) == 1))
    ColdInferer(steps)(INPUTS, restorer).mean().backward()
    assert shift.grad == pytest.approx(effect, abs=1e-4)


@given(st.sampled_from(RULES), st.integers(1, 50), st.integers(1, 50))
def test_a_perfect_restorer_follows_the_degradation_back_to_x0(rule, a, b):
    restorer = Recorder(FULL, levels=max(a, b))
    assert torch.allclose(ColdInferer(min(a, b), rule)(INPUTS, restorer), FULL, atol=1e-3)
    assert len(restorer.calls) == min(a, b) and restorer.calls[0][2] is None
    for images, level, _ in restorer.calls:
        assert torch.allclose(images[:, 1:2], degrade(FULL, LOW, restorer.alphas[level]), atol=1e-2)


def test_the_two_stages_of_training():
    """With x0 = 40, y = 60 and R(x) = x / 2. The target reaches neither the second stage nor TAM."""
    torch.manual_seed(0)
    restorer, full = Recorder(lambda x: x / 2), torch.full((500, 1, 1, 1), 40.0)
    stages = TwoStageInferer(restorer.alphas)(torch.full((500, 3, 1, 1), 60.0), restorer, full)
    (first, t, no_context), (second, following, context) = restorer.calls
    assert set(t.tolist()) == set(range(1, 11)) and torch.equal(following[t > 1], t[t > 1] - 1) and no_context is None
    x_t = 60 - 20 * restorer.alphas[t]
    x_following = 60 + (x_t / 2 - 60) * restorer.alphas[following]
    seen = [first[:, 1], second[:, 1], *context.unbind(1), *stages.estimates]
    wanted = [x_t, x_following, x_t / 2, torch.tensor(60.0), x_t / 2, torch.where(t == 1, x_t, x_following) / 2]
    assert all(torch.allclose(a.flatten(), b) for a, b in zip(seen, wanted, strict=True))


@pytest.fixture(params=[False, True], ids=["strided", "full resolution"])
def trained(request):
    torch.manual_seed(0)
    network = ColdRestorer(UNet(4, (8, 16), full_resolution=request.param, sobel_groups=2, cbam=True, tam=True))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        TwoStageInferer(network.alphas)(INPUTS, network, FULL).loss(CompoundLoss(), FULL).backward()
        optimizer.step()
    return network


def test_every_part_receives_gradient(trained):
    assert [name for name, weight in trained.named_parameters() if not weight.grad.any()] == []


def test_sobel_block_applies_its_kernels_to_every_channel():
    block, images = SobelBlock(5), torch.randn(2, 5, 9, 8, generator=torch.Generator().manual_seed(0))
    wanted = torch.nn.functional.conv2d(images, block.kernels(), block.bias, padding=1)
    assert torch.allclose(block.maps(list(images.split([1, 3, 1], dim=1))), wanted, atol=1e-5)


def test_sobel_block():
    block, image = SobelBlock(1).requires_grad_(False), FULL[0, 0].numpy()
    block.bias.fill_(2)
    diagonals = ([[-2, -1, 0], [-1, 0, 1], [0, 1, 2]], [[0, -1, -2], [1, 0, -1], [2, 1, 0]])
    edges = [ndimage.sobel(image, axis, mode="constant") for axis in (0, 1)]
    edges += [ndimage.correlate(image, np.array(kernel), mode="constant") for kernel in diagonals]
    assert np.allclose(block(FULL)[0], [image, *(0.1 * np.array(edges) + 2)], atol=1e-3)
    assert [name for name, _ in block.named_parameters()] == ["scale", "bias"]  # the kernels keep their shape


def test_cbam():
    torch.manual_seed(0)
    block, features = CBAM(8).requires_grad_(False), torch.randn(8, 9, 9).numpy()
    w_1, b_1, w_2, b_2, kernel, bias = (weight.squeeze().numpy() for weight in block.parameters())

    def mlp(descriptor):
        hidden = w_1 @ descriptor + b_1
        return w_2 @ (hidden * special.expit(hidden)) + b_2

    gated = features * special.expit(mlp(features.mean((1, 2))) + mlp(features.max((1, 2))))[:, None, None]
    maps = zip((gated.mean(0), gated.max(0)), kernel, strict=True)
    wanted = gated * special.expit(sum(ndimage.correlate(*pair, mode="constant") for pair in maps) + bias)
    assert np.allclose(block(torch.from_numpy(features)[None])[0], wanted, atol=1e-5)


def test_tam_scales_and_shifts_the_time_embedding():
    block = TAM(1).requires_grad_(False)
    block.factors.weight.zero_()
    block.factors.bias.copy_(torch.tensor([0.5, 3]))  # gamma is learnt as its excess over 1
    assert block(torch.tensor(2.0), INPUTS[:1, :2]) == 1.5 * 2 + 3


def test_tam_acts_only_on_what_it_is_fed(trained):
    level = torch.tensor([7])
    off, fed, fed_another = (trained(INPUTS, level, context) for context in (None, INPUTS[:, :2], INPUTS[:, 1:]))
    assert not torch.equal(off, fed) and not torch.equal(fed, fed_another)


def test_x_t_stands_in_for_a_missing_neighbour(trained):
    missing = torch.full_like(FULL, torch.nan)
    assert torch.equal(trained(torch.cat([missing, FULL, missing], dim=1)), trained(FULL.repeat(1, 3, 1, 1)))


def test_compound_loss_is_the_papers():
    stages = Stages([FULL + 40.96, FULL - 8.192], 4096)
    wanted = 1.5 * (0.01**2 + 0.002**2) + 0.05 * (0.002**2 + 1e-6) ** 0.5
    assert float(stages.loss(CompoundLoss(), FULL)) == pytest.approx(wanted, rel=1e-4)


def test_a_training_patch_is_one_pooling_tile():
    features = torch.zeros(1, 1, 80, 512)
    assert tile_means(features, 80).shape[2:] == (1, 6) and tile_means(features, 0).shape[2:] == (1, 1)
