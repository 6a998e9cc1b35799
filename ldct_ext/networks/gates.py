"""Layers that multiply one signal by another.

Convolutions and ReLUs learn such products poorly. Without them a small network settles on one filter for every kind of
noise, and keeps a lesion only by keeping all noise of its size. Each gate starts the same everywhere.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def doubled(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2.0, mode="bilinear")


def _zero_convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    convolution = nn.Conv2d(in_channels, out_channels, 1)
    for parameter in convolution.parameters():
        nn.init.zeros_(parameter)
    return convolution


class SkipGate(nn.Module):
    """Scales a skip connection by 0 to 2, as the features at half its resolution say."""

    def __init__(self, coarser_channels: int, channels: int) -> None:
        super().__init__()
        self.logits = _zero_convolution(coarser_channels, channels)

    def forward(self, skip: Tensor, coarser: Tensor) -> Tensor:
        return skip + skip * doubled(self.logits(coarser).tanh())


class GiveBack(nn.Module):
    """Makes the second of two residuals from the first: less a share of it, as grain, and with a gated correction."""

    def __init__(self, coarser_channels: int) -> None:
        super().__init__()
        self.logits = _zero_convolution(coarser_channels, 2)

    def forward(self, residuals: Tensor, coarser: Tensor) -> Tensor:
        lesion, grain = doubled(self.logits(coarser)).chunk(2, dim=1)
        first, second = residuals.chunk(2, dim=1)
        return torch.cat([first, first * (2 - grain).sigmoid() + (second - first) * (2 * lesion.sigmoid())], dim=1)
