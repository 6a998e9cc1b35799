"""Cold diffusion between the full-dose and the low-dose image: sampling, and two-stage training."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor

from ldct_ext.diffusion.losses import Stages
from ldct_ext.diffusion.schedules import descending_levels
from ldct_ext.diffusion.windows import centre_slice, detail, with_centre
from ldct_ext.errors import InputError

RULES = ("improved", "plain")


def degrade(clean: Tensor, low: Tensor, alpha: Tensor) -> Tensor:
    """D(x0, y, t) = a_t x0 + (1 - a_t) y. The weights sum to 1, so no CT number shifts."""
    return low.lerp(clean, alpha.view(-1, 1, 1, 1))


@dataclass
class ColdInferer(Inferer):
    """Restores and re-degrades, from x_T = y, by the plain rule (eq. 9) or the improved one (eq. 10).

    Inputs are windows of y. Without `steps`, it visits every level that was trained.

    Args:
        refine_detail: later steps change only the fine detail of the second output, since they fade lesions.
    """

    steps: int | None = None
    sampler: str = "improved"
    refine_detail: bool = False

    def check(self, network: Any) -> list[int]:
        """The levels to visit, if the settings are possible."""
        if not hasattr(network, "alphas"):
            raise InputError(f"{type(network).__name__} has no levels: name it as `backbone`, in regression.json")
        if self.sampler not in RULES:
            raise InputError(f"unknown sampler {self.sampler!r} for cold diffusion: choose from {', '.join(RULES)}")
        top = len(network.alphas) - 1
        return descending_levels(top, top if self.steps is None else self.steps)

    def __call__(self, inputs: Tensor, network: Any, spacing: Tensor | None = None, raw: bool = False) -> Tensor:  # type: ignore[override]
        levels = [torch.full((1,), level, device=inputs.device) for level in self.check(network)]
        x = low = centre_slice(inputs)
        first = network(inputs, levels[0], None, spacing)
        clean = first[:, :1]
        for level, following in pairwise(levels):
            if level is not levels[0]:
                with torch.no_grad():  # the contrast loss trains the first call alone
                    clean = network(with_centre(inputs, x), level, torch.cat([clean, low], dim=1), spacing)[:, :1]
            implied_low = clean + (x - clean) / (1 - network.alphas[level]) if self.sampler == "improved" else low
            x = degrade(clean, implied_low, network.alphas[following])
        # Only the first call sees the lesions' whole contrast, so it alone can say what to give back.
        if raw or first.shape[1] == 1:
            return x
        refinement = x - first[:, :1]
        return first[:, 1:] + (detail(refinement) if self.refine_detail else refinement)

    def __str__(self) -> str:
        return f"sampler={self.sampler} steps={self.steps or 'all'}" + " refine_detail" * self.refine_detail


@dataclass
class TwoStageInferer(Inferer):
    """Training: restores x_t with TAM off, re-degrades that estimate, and restores it again with TAM on.

    Args:
        share_from_top: the extra share of patches that start at t = T, where every sampling run starts.
        skip: re-degrade to any lower level, as sampling in fewer steps does, rather than to t - 1.
        unit_hu: the scale of the loss; without one, each patch's own noise.
    """

    alphas: Tensor
    share_from_top: float = 0.0
    skip: bool = False
    unit_hu: float | None = None

    def __call__(  # type: ignore[override]
        self, inputs: Tensor, network: Callable[..., Tensor], label: Tensor, spacing: Tensor | None = None
    ) -> Stages:
        top, low = len(self.alphas) - 1, centre_slice(inputs)
        anywhere, at_top, jump = torch.rand(3, len(inputs), device=inputs.device)
        level = torch.where(at_top < self.share_from_top, top, (anywhere * top).long() + 1)
        first = network(with_centre(inputs, degrade(label, low, self.alphas[level])), level, None, spacing)[:, :1]

        following = (level - 1 - (jump * (level - 1)).long() * self.skip).clamp(min=1)
        x = degrade(first, low, self.alphas[following])
        second = network(with_centre(inputs, x), following, torch.cat([first, low], dim=1), spacing)[:, :1]
        second = torch.where(level.view(-1, 1, 1, 1) == 1, first, second)
        return Stages(
            [first, second], self.unit_hu or (low - label).square().mean((1, 2, 3), keepdim=True).add(1).sqrt()
        )
