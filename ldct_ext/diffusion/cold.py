"""Cold diffusion between the full-dose and the low-dose image: sampling, and two-stage training."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from ldct_ext.diffusion.losses import Estimate
from ldct_ext.diffusion.schedules import descending_levels
from ldct_ext.errors import InputError

RULES = ("improved", "plain")


def degrade(clean: Tensor, low: Tensor, alpha: Tensor) -> Tensor:
    """D(x0, y, t) = a_t x0 + (1 - a_t) y. The weights sum to 1, so no CT number shifts."""
    return low.lerp(clean, alpha.view(-1, 1, 1, 1))


def between_neighbours(x: Tensor, inputs: Tensor) -> Tensor:
    return torch.cat([inputs[:, :1], x, inputs[:, 2:]], dim=1)


@dataclass
class ColdInferer(Inferer):
    """Restores and re-degrades, from x_T = y, by the plain rule (eq. 9) or the improved one (eq. 10).

    Inputs are (y[z-1], y, y[z+1]). Without `steps`, it visits every level that was trained.
    """

    steps: int | None = None
    sampler: str = "improved"
    neighbours = True

    def check(self, network: Any) -> list[int]:
        """The levels to visit, if the settings are possible."""
        if self.sampler not in RULES:
            raise InputError(f"unknown sampler {self.sampler!r} for cold diffusion: choose from {', '.join(RULES)}")
        top = len(network.alphas) - 1
        return descending_levels(top, top if self.steps is None else self.steps)

    def __call__(self, inputs: Tensor, network: Any) -> Tensor:  # type: ignore[override]
        levels = torch.tensor(self.check(network), device=inputs.device)[:, None]
        x = low = inputs[:, 1:2]
        context = None
        for level, following in pairwise(levels):
            clean = network(between_neighbours(x, inputs), level, context)
            alpha = network.alphas[level]
            implied_low = clean + (x - clean) / (1 - alpha) if self.sampler == "improved" else low
            x = degrade(clean, implied_low, network.alphas[following])
            context = torch.cat([clean, low], dim=1)
        return x

    def __str__(self) -> str:
        return f"sampler={self.sampler} steps={self.steps or 'all'}"


@dataclass
class TwoStageInferer(Inferer):
    """Training: restores x_t with TAM off, re-degrades that estimate, and restores it again with TAM on.

    Args:
        top_share: the extra share of patches that start at t = T, where every sampling run starts.
        skip: re-degrade to any lower level, as sampling in fewer steps does, rather than to t - 1.
        unit_hu: the scale of the loss; without one, each patch's own noise.
    """

    alphas: Tensor
    top_share: float = 0.0
    skip: bool = False
    unit_hu: float | None = None

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], full: Tensor) -> Estimate:  # type: ignore[override]
        top, low = len(self.alphas) - 1, inputs[:, 1:2]
        anywhere, at_top, jump = torch.rand(3, len(inputs), device=inputs.device)
        level = torch.where(at_top < self.top_share, top, (anywhere * top).long() + 1)
        first = network(between_neighbours(degrade(full, low, self.alphas[level]), inputs), level)

        following = (level - 1 - (jump * (level - 1)).long() * self.skip).clamp(min=1)
        x = degrade(first, low, self.alphas[following])
        second = network(between_neighbours(x, inputs), following, torch.cat([first, low], dim=1))
        second = torch.where(level.view(-1, 1, 1, 1) == 1, first, second)
        unit = self.unit_hu or (low - full).square().mean((1, 2, 3), keepdim=True).add(4).sqrt()
        return Estimate(torch.cat([first, second], dim=1), unit)
