"""The AST-n paper's equations, and the solvers, on Gaussian data, whose exact denoiser and solution are known."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ldct_ext.diffusion import ASTInferer, NoisePredictor, NoisingInferer, ResidualDenoiser
from ldct_ext.diffusion.schedules import ddpm_sigmas, descending_levels
from ldct_ext.diffusion.solvers import SOLVERS

SPREAD = 0.5
ABAR = np.cumprod([1, *(1 - np.linspace(1e-4, 0.02, 1000))])  # equations 1 and 2, by level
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
    schedule, black = ddpm_sigmas().tolist(), 0.0

    def __init__(self):
        self.conditions = []

    def __call__(self, images, level, spacing):
        self.conditions.append(images[:, 1:])
        return exact(images[:, :1], self.schedule[level])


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


class Epsilon(torch.nn.Module):
    """Stands in for the paper's network: it notes the x_t, c and t that it is given, on the paper's own scale."""

    def __init__(self, predict=lambda x_t: 0.3 * x_t + 0.1):
        super().__init__()
        self.in_channels, self.down_blocks = 2, torch.nn.ModuleList([torch.nn.Identity()])
        self.predict, self.calls = predict, []

    def forward(self, images, timesteps):
        self.calls.append((images[:, 0].double().numpy(), images[:, 1].double().numpy(), timesteps.numpy() + 1))
        return self.predict(images[:, :1])


def unit(hu):
    return (hu[:, 0].double().numpy() + 1024) / 4096


def assert_standard_normal(noise):
    assert np.abs(noise.mean((1, 2))).max() < 0.05 and np.abs(noise.std((1, 2)) - 1).max() < 0.04


LOW = torch.linspace(-1000, 2000, 96 * 96).view(1, 1, 96, 96)


def test_equations_1_and_2_the_schedule():
    abar = 1 / (1 + ddpm_sigmas().double().numpy() ** 2)
    assert abar == pytest.approx(ABAR, rel=1e-4) and abar[-1] == pytest.approx(4.036e-5, rel=1e-3)


def test_equations_2_and_3_the_noising_step_and_its_loss():
    torch.manual_seed(0)
    network, full = NoisePredictor(Epsilon()), LOW.mT.expand(64, 1, -1, -1)
    stages = NoisingInferer(network.sigmas, score_noise=True)(LOW.expand_as(full), network, full)
    ((x_t, condition, t),) = network.backbone.calls
    abar = ABAR[t, None, None]
    noise = (x_t - np.sqrt(abar) * unit(full)) / np.sqrt(1 - abar)
    assert_standard_normal(noise)
    assert np.allclose(condition, unit(LOW), atol=1e-6)
    wanted = np.mean((0.3 * x_t + 0.1 - noise) ** 2)
    assert float(stages.loss(torch.nn.MSELoss(), full)) == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(("skew", "median"), [(1, 500), (2, 250)])
def test_training_draws_every_level(skew, median):
    torch.manual_seed(0)
    network, pixels = NoisePredictor(Epsilon()), torch.zeros(200_000, 1, 1, 1)
    NoisingInferer(network.sigmas, skew)(pixels, network, pixels)
    t = network.backbone.calls[0][2]
    assert set(t) == set(range(1, 1001)) and np.median(t) == pytest.approx(median, abs=5)


@pytest.mark.parametrize("start", [10, 150, 1000])
def test_equation_5_the_starting_latent(start):
    network = NoisePredictor(Epsilon())
    ASTInferer("ddim", start, 1)(LOW, network)
    ((x_t, _, t),) = network.backbone.calls
    image = unit(LOW) if start < 1000 else 0
    assert t == start
    assert_standard_normal((x_t - np.sqrt(ABAR[start]) * image) / np.sqrt(1 - ABAR[start]))


def test_the_top_level_starts_from_noise_alone():
    network = NoisePredictor(Epsilon(), levels=10)  # at whose top the image would still show
    ASTInferer("ddim", 10, 1)(LOW, network)
    assert abs(np.corrcoef(network.backbone.calls[0][0].ravel(), LOW.ravel())[0, 1]) < 0.04


def ddim_step(x_t, t, following):
    """Equation 4, with x0 estimated from the network's noise. It goes up or down."""
    x_0 = (x_t - np.sqrt(1 - ABAR[t]) * (0.3 * x_t + 0.1)) / np.sqrt(ABAR[t])
    direction = (x_t - np.sqrt(ABAR[t]) * x_0) / np.sqrt(1 - ABAR[t])
    return np.sqrt(ABAR[following]) * x_0 + np.sqrt(1 - ABAR[following]) * direction


def test_equations_4_and_6_inversion_and_the_way_back():
    network = NoisePredictor(Epsilon())
    output = ASTInferer("ddim", 300, 3, invert=True)(LOW, network)
    x_t = np.sqrt(ABAR[1]) * unit(LOW)
    for (seen, _, t), step in zip(network.backbone.calls, pairwise([1, 100, 200, 300, 200, 100, 0]), strict=True):
        assert t == step[0] and np.allclose(seen, x_t, atol=1e-4)
        x_t = ddim_step(x_t, *step)
    assert np.allclose(unit(output), x_t, atol=1e-4)


def test_equation_6_a_ddpm_step_draws_from_the_posterior():
    network = NoisePredictor(Epsilon())
    ASTInferer("ddpm", 150, 150)(LOW, network)
    assert [int(t[0]) for *_, t in network.backbone.calls] == list(range(150, 0, -1))
    for (x_t, _, (t,)), (following, *_) in pairwise(network.backbone.calls):
        beta = 1 - ABAR[t] / ABAR[t - 1]
        mean = (x_t - beta / np.sqrt(1 - ABAR[t]) * (0.3 * x_t + 0.1)) / np.sqrt(1 - beta)
        assert_standard_normal((following - mean) / np.sqrt(beta * (1 - ABAR[t - 1]) / (1 - ABAR[t])))


@pytest.fixture
def latent_only():
    """Our parameterisation around a backbone that hands back its latent channel, and that plus 1 as a second output."""
    backbone = torch.nn.Conv2d(3, 2, 1).requires_grad_(False)
    backbone.weight.copy_(torch.tensor([0.0, 0, 1]).view(1, 3, 1, 1))
    backbone.bias.copy_(torch.tensor([0.0, 1]))
    return ResidualDenoiser(backbone)


def test_our_parameterisation_weighs_the_latent_as_a_wiener_filter(latent_only):
    estimate = latent_only(torch.cat([LOW + 100, LOW], dim=1), torch.tensor([1]))[:, :1]
    assert torch.allclose(estimate, LOW + 100 * 900 / (900 + 40.962**2), atol=0.01)


def test_the_second_output_gives_contrast_back_at_any_number_of_steps(latent_only):
    for inferer in (ASTInferer(mean_from=150), ASTInferer("unipc", 25, 5, mean_from=150)):
        assert torch.allclose(inferer(LOW, latent_only) - inferer(LOW, latent_only, raw=True), torch.tensor(30.0))


def test_only_one_step_from_high_up_draws_no_noise(latent_only):
    for start, steps, drawn in ((150, 1, False), (149, 1, True), (150, 2, True)):
        first, second = (ASTInferer("ddim", start, steps, False, seed, 150)(LOW, latent_only) for seed in (0, 1))
        assert torch.equal(first, second) != drawn
