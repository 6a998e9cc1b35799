"""The conditioned DDPM: AST-n sampling, and the forward process that trains it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from ldct_ext.diffusion.losses import Estimate
from ldct_ext.diffusion.schedules import descending_levels
from ldct_ext.diffusion.solvers import SOLVERS, Denoise, Noise, ddim
from ldct_ext.errors import InputError


def noise_source(images: Tensor, seed: int) -> Noise:
    """One generator for each slice, seeded by its pixels, so that batching and order change nothing."""
    seeds = [hash((seed, total)) for total in images.int().sum((1, 2, 3)).tolist()]
    generators = [torch.Generator(images.device).manual_seed(seed) for seed in seeds]
    return lambda: torch.stack([torch.randn(images.shape[1:], generator=g, device=images.device) for g in generators])


@dataclass
class ASTInferer(Inferer):
    """Samples in `steps` network calls from level `start`. It is given the low-dose image and nothing else.

    The starting latent is the low-dose image plus noise (eq. 5), pure noise at the top level, or, with `invert`,
    the DDIM inversion of the low-dose image (eq. 4), which doubles the calls.
    """

    sampler: str = "ddim"
    start: int = 150
    steps: int = 1
    invert: bool = False
    seed: int = 0
    neighbours = False

    def check(self, network: Any) -> list[int]:
        """The levels to visit, if the settings are possible."""
        top = len(network.sigmas) - 1
        if self.sampler not in SOLVERS:
            raise InputError(f"unknown sampler {self.sampler!r}: choose from {', '.join(SOLVERS)}")
        if not isinstance(self.start, int) or not 1 <= self.start <= top:
            raise InputError(f"the model has no level {self.start}: choose a start from 1 to {top}")
        return descending_levels(self.start, self.steps)

    def __call__(self, inputs: Tensor, network: Any) -> Tensor:  # type: ignore[override]
        levels = self.check(network)
        noise = noise_source(inputs, self.seed)

        def along(levels: list[int]) -> tuple[Denoise, list[float]]:
            table = torch.tensor(levels, device=inputs.device)
            sigmas = network.sigmas[table].tolist()
            return lambda x, i: network(torch.cat([x, inputs], dim=1), table[i : i + 1]), sigmas

        if self.invert:
            # No model knows level 0, so the image is taken as a sample at level 1.
            denoise, sigmas = along([1, *levels[-2::-1]])
            x = ddim(denoise, inputs, sigmas, noise)
        else:
            centre = network.black if self.start == len(network.sigmas) - 1 else inputs
            x = centre + network.sigmas[self.start] * noise()
        denoise, sigmas = along(levels)
        return SOLVERS[self.sampler](denoise, x, sigmas, noise)

    def __str__(self) -> str:
        return f"sampler={self.sampler} start={self.start} steps={self.steps} invert={self.invert} seed={self.seed}"


@dataclass
class NoisingInferer(Inferer):
    """Training: noises the full-dose image to a random level (eq. 2) and asks the model for it back.

    A `skew` of 1 draws levels uniformly; more draws low ones more often. In units of sigma, the error in the image
    is the error in the noise (eq. 3).
    """

    sigmas: Tensor
    skew: float = 1.0

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], full: Tensor) -> Estimate:  # type: ignore[override]
        level = (torch.rand(len(inputs), device=inputs.device) ** self.skew * (len(self.sigmas) - 1)).long() + 1
        sigma = self.sigmas[level].view(-1, 1, 1, 1)
        return Estimate(network(torch.cat([full + sigma * torch.randn_like(full), inputs], dim=1), level), sigma)
