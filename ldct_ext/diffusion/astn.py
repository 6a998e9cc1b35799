"""The conditioned DDPM: AST-n sampling, and the forward process that trains it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from ldct_ext.diffusion.losses import Stages
from ldct_ext.diffusion.schedules import descending_levels
from ldct_ext.diffusion.solvers import SOLVERS, Denoise, Noise, ddim
from ldct_ext.diffusion.windows import centre_slice
from ldct_ext.errors import InputError


def has_values(images: Tensor) -> bool:
    """Whether code may depend on the pixels: not on the meta device, nor while it is recorded for export."""
    return not images.is_meta and not torch.jit.is_tracing()


def noise_source(images: Tensor, seed: int) -> Noise:
    """One CPU generator for each slice, seeded by its pixels, so that batching, order and device change nothing."""
    if not has_values(images):
        return lambda: torch.randn_like(images)
    generators = [torch.Generator().manual_seed(hash((seed, total))) for total in images.int().sum((1, 2, 3)).tolist()]
    return lambda: torch.stack([torch.randn(images.shape[1:], generator=g) for g in generators]).to(images.device)


@dataclass
class ASTInferer(Inferer):
    """Samples in `steps` network calls from level `start`. It is given the low-dose image and nothing else.

    The starting latent is the low-dose image plus noise (eq. 5), pure noise at the top level, or, with `invert`,
    the DDIM inversion of the low-dose image (eq. 4), which doubles the calls.

    Args:
        mean_from: the level from which the latent tells the model nothing. A single step from there or higher draws no
            noise, and gives the conditional mean.
    """

    sampler: str = "ddim"
    start: int = 150
    steps: int = 1
    invert: bool = False
    seed: int = 0
    mean_from: int | None = None

    @property
    def gives_mean(self) -> bool:
        return self.steps == 1 and not self.invert and self.start >= (self.mean_from or math.inf)

    def check(self, network: Any) -> list[int]:
        """The levels to visit, if the settings are possible."""
        if not hasattr(network, "schedule"):
            raise InputError(f"{type(network).__name__} has no noise levels: name it as `backbone`, in regression.json")
        top = len(network.schedule) - 1
        if self.sampler not in SOLVERS:
            raise InputError(f"unknown sampler {self.sampler!r}: choose from {', '.join(SOLVERS)}")
        if not isinstance(self.start, int) or not 1 <= self.start <= top:
            raise InputError(f"the model has no level {self.start}: choose a start from 1 to {top}")
        return descending_levels(self.start, self.steps)

    def latent(self, image: Tensor, sigma: float, noise: Noise) -> Tensor:
        """Equation 5, over the square root of abar."""
        return image + sigma * noise()

    def __call__(self, inputs: Tensor, network: Any, spacing: Tensor | None = None, raw: bool = False) -> Tensor:  # type: ignore[override]
        levels = self.check(network)
        if self.gives_mean:
            return network(inputs, None, spacing, raw)
        low, top = centre_slice(inputs), len(network.schedule) - 1
        noise, estimate_count = noise_source(low, self.seed), 1

        def estimates(x: Tensor, level: int) -> Tensor:
            nonlocal estimate_count
            result = network(torch.cat([x, inputs], dim=1), torch.full((1,), level, device=x.device), spacing)
            estimate_count = result.shape[1]
            return result

        def along(levels: list[int]) -> tuple[Denoise, list[float]]:
            return lambda x, i: estimates(x, levels[i])[:, :1], [network.schedule[level] for level in levels]

        if self.invert:
            # No model knows level 0, so the image is taken as a sample at level 1.
            denoise, sigmas = along([1, *levels[-2::-1]])
            x = ddim(denoise, low, sigmas, noise)
        else:
            x = self.latent(network.black if self.start == top else low, network.schedule[self.start], noise)
        denoise, sigmas = along(levels)
        sample = SOLVERS[self.sampler](denoise, x, sigmas, noise)
        if raw or estimate_count == 1:
            return sample
        least_error, contrast_kept = estimates(low, top).chunk(2, dim=1)
        return sample + (contrast_kept - least_error)

    def __str__(self) -> str:
        return f"sampler={self.sampler} start={self.start} steps={self.steps} invert={self.invert} seed={self.seed}"


@dataclass
class NoisingInferer(Inferer):
    """Training: noises the full-dose image to a random level (eq. 2) and asks the model for it back.

    Args:
        skew: 1 draws levels uniformly; more draws low ones more often.
        score_noise: have the error scored in units of sigma, where it is the error in the noise (eq. 3).
    """

    sigmas: Tensor
    skew: float = 1.0
    score_noise: bool = False

    def __call__(  # type: ignore[override]
        self, inputs: Tensor, network: Callable[..., Tensor], label: Tensor, spacing: Tensor | None = None
    ) -> Tensor | Stages:
        level = (torch.rand(len(inputs), device=inputs.device) ** self.skew * (len(self.sigmas) - 1)).long() + 1
        sigma = self.sigmas[level].view(-1, 1, 1, 1)
        estimate = network(torch.cat([label + sigma * torch.randn_like(label), inputs], dim=1), level, spacing)[:, :1]
        return Stages([estimate], sigma) if self.score_noise else estimate
