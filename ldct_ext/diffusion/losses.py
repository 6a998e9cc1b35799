"""Training losses, each a function of (prediction, target)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]


class Stages(NamedTuple):
    """What a training inferer gives when it has more than one estimate to score, or scores them in other units."""

    estimates: list[Tensor]
    unit: Tensor | float  # the HU that count as an error of 1

    def loss(self, loss: Loss, target: Tensor) -> Tensor:
        """The sum over the stages. A loss may score all but the last differently, with a method `early_stage`."""
        *early, last = (estimate / self.unit for estimate in self.estimates)
        target, early_loss = target / self.unit, getattr(loss, "early_stage", loss)
        return sum((early_loss(estimate, target).mean() for estimate in early), loss(last, target).mean())


class LogMSELoss(nn.Module):
    """The log of each patch's mean squared error, so that quiet and noisy patches count alike."""

    def __init__(self, floor_hu: float = 0.3) -> None:
        super().__init__()
        self.floor_hu = floor_hu

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return ((prediction - target).square().mean((2, 3)) + self.floor_hu**2).log().mean()


class CompoundLoss(nn.Module):
    """CECDM's loss: the MSE of every stage, and the Charbonnier loss of the last.

    Args:
        scale: multiplies it all. Adam ignores that, but on [0, 1] the gradients would otherwise underflow in float16.
    """

    def __init__(self, mse: float = 1.5, charbonnier: float = 0.05, epsilon: float = 1e-3, scale: float = 1.0) -> None:
        super().__init__()
        self.mse, self.charbonnier, self.epsilon = scale * mse, scale * charbonnier, epsilon

    def early_stage(self, prediction: Tensor, target: Tensor) -> Tensor:
        return self.mse * (prediction - target).square().mean()

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        robust = torch.sqrt((prediction - target).square() + self.epsilon**2)
        return self.early_stage(prediction, target) + self.charbonnier * robust.mean()
