"""The solvers, on Gaussian data, whose exact denoiser and exact solution are known."""

import inspect
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ldct_ext.diffusion import ASTInferer
from ldct_ext.diffusion.schedules import ddpm_sigmas, descending_levels
from ldct_ext.diffusion.solvers import SOLVERS

SPREAD = 0.5
X = torch.linspace(-3, 3, 16, dtype=torch.float64).view(1, 1, 4, 4)


def exact(x, sigma):
    return x * SPREAD**2 / (SPREAD**2 + sigma**2)


def solve(name, x, sigmas, noise=None, model=exact):
    return SOLVERS[name](lambda x, i: model(x, sigmas[i]), x, sigmas, noise)


@pytest.mark.parametrize(
    ("name", "order"), {"ddim": 1, "dpmsolver1": 1, "dpmsolver2": 2, "dpmsolver++": 2, "unipc": 3}.items()
)
def test_order_of_convergence(name, order):
    truth = X * np.sqrt((SPREAD**2 + 0.1**2) / (SPREAD**2 + 5**2))
    coarse, fine = ((solve(name, X, np.geomspace(5, 0.1, n + 1).tolist()) - truth).abs().max() for n in (200, 400))
    assert np.log2(float(coarse / fine)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("steps", [1000, 400])
def test_ddpm_reaches_the_datas_variance(steps):
    torch.manual_seed(0)
    sigmas = ddpm_sigmas()[descending_levels(1000, steps)].tolist()
    sample = solve("ddpm", sigmas[0] * torch.randn(20000), sigmas, lambda: torch.randn(20000))
    assert float(sample.std()) == pytest.approx(SPREAD, rel=0.03)


class GaussianModel:
    sigmas, black = ddpm_sigmas(), 0.0

    def __init__(self):
        self.conditions = []

    def __call__(self, images, level):
        self.conditions.append(images[:, 1:])
        return exact(images[:, :1], self.sigmas[level])


def test_inversion_then_sampling_returns_the_input():
    errors = [
        (ASTInferer("ddim", 400, steps, invert=True)(X.float(), GaussianModel()) - X).abs().max() for steps in (40, 400)
    ]
    assert errors[1] < 0.01 * X.max() and errors[1] < errors[0] / 5


@given(st.sampled_from(list(SOLVERS)), st.integers(1, 1000), st.integers(1, 30), st.booleans())
def test_steps_count_network_calls_and_only_the_low_dose_image_is_seen(sampler, start, steps, invert):
    model, steps = GaussianModel(), min(steps, start)
    assert ASTInferer(sampler, start, steps, invert)(X.float(), model).isfinite().all()
    assert len(model.conditions) == steps * (1 + invert)
    assert all(torch.equal(condition, X.float()) for condition in model.conditions)
    assert list(inspect.signature(ASTInferer.__call__).parameters) == ["self", "inputs", "network"]


@given(st.integers(1, 1000), st.integers(1, 1000))
def test_levels_fall_strictly_to_zero(a, b):
    levels = descending_levels(max(a, b), min(a, b))
    assert (levels[0], levels[-1]) == (max(a, b), 0) and all(high > low for high, low in pairwise(levels))


def curved(x, sigma):
    return torch.tanh(x / (1 + sigma**2))


@pytest.mark.parametrize(
    ("name", "scheduler", "options"),
    [
        ("ddpm", "DDPMScheduler", {"clip_sample": False}),
        ("ddim", "DDIMScheduler", {"clip_sample": False}),
        ("dpmsolver1", "DPMSolverMultistepScheduler", {"solver_order": 1}),
        (
            "dpmsolver2",
            "DPMSolverMultistepScheduler",
            {"algorithm_type": "dpmsolver", "final_sigmas_type": "sigma_min"},
        ),
        ("dpmsolver++", "DPMSolverMultistepScheduler", {}),
        ("unipc", "UniPCMultistepScheduler", {}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_agreement_with_diffusers(name, scheduler, options):
    import diffusers

    oracle = getattr(diffusers, scheduler)(timestep_spacing="trailing", **options)
    oracle.set_timesteps(20)
    levels = descending_levels(1000, 20)
    assert levels[:-1] == (oracle.timesteps + 1).tolist()
    if name == "dpmsolver2":  # diffusers cannot take this one to sigma = 0
        levels.pop()
    sigmas = ddpm_sigmas()[levels].tolist()
    x = X.float() * sigmas[0]

    torch.manual_seed(0)
    for timestep, (sigma, following) in zip(oracle.timesteps, pairwise(sigmas), strict=False):
        epsilon = (x - curved(x, sigma)) / sigma
        x = oracle.step(epsilon, timestep, x / (1 + sigma**2) ** 0.5).prev_sample * (1 + following**2) ** 0.5
    torch.manual_seed(0)
    assert torch.allclose(
        solve(name, X.float() * sigmas[0], sigmas, lambda: torch.randn(X.shape), curved), x, atol=2e-3
    )
