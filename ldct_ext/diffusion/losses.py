"""Training losses on a model's estimates of the full-dose image."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Estimate(NamedTuple):
    images: Tensor  # one channel for each stage of the model
    unit: Tensor | float = 1.0  # the HU that count as an error of 1


class LogMSELoss(nn.Module):
    """The log of each patch's mean squared error, so that quiet and noisy patches count alike."""

    def __init__(self, floor_hu: float = 1.0) -> None:
        super().__init__()
        self.floor_hu = floor_hu

    def forward(self, estimate: Estimate, full: Tensor) -> Tensor:
        return ((estimate.images - full).square().mean((2, 3)) + self.floor_hu**2).log().mean()


class CompoundLoss(nn.Module):
    """CECDM's loss: the MSE of every stage, and the Charbonnier loss of the last."""

    def __init__(self, mse: float = 1.5, charbonnier: float = 0.05, epsilon: float = 1e-3) -> None:
        super().__init__()
        self.mse, self.charbonnier, self.epsilon = mse, charbonnier, epsilon

    def forward(self, estimate: Estimate, full: Tensor) -> Tensor:
        squared = ((estimate.images - full) / estimate.unit).square()
        robust = torch.sqrt(squared[:, -1] + self.epsilon**2)
        return self.mse * squared.mean((0, 2, 3)).sum() + self.charbonnier * robust.mean()
