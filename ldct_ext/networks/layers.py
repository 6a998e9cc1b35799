"""CECDM's three additions to a U-Net."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ldct_ext.networks.tiles import spread, tile_means, tile_peaks


class SobelBlock(nn.Module):
    """Appends edge maps to its input: fixed Sobel kernels in four directions, each with a learnt scale and bias."""

    directions: Tensor

    def __init__(self, in_channels: int, groups: int = 1) -> None:
        super().__init__()
        vertical = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
        diagonal = torch.tensor([[-2.0, -1, 0], [-1, 0, 1], [0, 1, 2]])
        directions = torch.stack([vertical.T, vertical, diagonal, diagonal.flip(1)])
        self.register_buffer("directions", directions[:, None].repeat(groups, in_channels, 1, 1), persistent=False)
        self.scale = nn.Parameter(torch.full((4 * groups,), 0.1))
        self.bias = nn.Parameter(torch.zeros(4 * groups))

    def kernels(self) -> Tensor:
        return self.scale.view(-1, 1, 1, 1) * self.directions

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([images, self.maps([images])], dim=1)

    def maps(self, parts: list[Tensor]) -> Tensor:
        """Every channel has the same kernels, so they are applied once, to the sum."""
        channels: list[Tensor] = []
        for part in parts:
            channels += part.split(1, dim=1)
        total = channels[0]
        for channel in channels[1:]:
            total = total + channel
        return F.conv2d(total, self.kernels()[:, :1], self.bias, padding=1)


class CBAM(nn.Module):
    """Channel attention, then spatial attention (Woo et al., 2018).

    Args:
        floor: the least that a gate lets through. One that shuts fully never reopens, and all behind it dies.
    """

    def __init__(self, channels: int, window: int = 0, floor: float = 0.0) -> None:
        super().__init__()
        self.window, self.floor = window, float(floor)
        hidden = max(channels // 8, 4)
        self.channel = nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.SiLU(), nn.Conv2d(hidden, channels, 1))
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, features: Tensor) -> Tensor:
        mean, peak = tile_means(features, self.window), tile_peaks(features, self.window)
        features = features * spread(self.gate(self.channel(mean) + self.channel(peak)), features)
        channels = features.transpose(0, 1).flatten(1)  # ONNX Runtime reduces a first axis three times as fast
        summary = torch.cat([channels.mean(0).view_as(features[:, :1]), channels.amax(0).view_as(features[:, :1])], 1)
        return features * self.gate(self.spatial(summary))

    def gate(self, logits: Tensor) -> Tensor:
        return self.floor + (1 - self.floor) * logits.sigmoid()


class TAM(nn.Module):
    """The timestep adjustment module: makes a time embedding e into gamma e + beta, from (estimate, low dose)."""

    def __init__(self, channels: int, window: int = 0, hidden: int = 16) -> None:
        super().__init__()
        self.window = window
        self.encode = nn.Sequential(
            nn.Conv2d(2, hidden, 4, stride=4), nn.ReLU(), nn.Conv2d(hidden, hidden, 3, padding=1), nn.ReLU()
        )
        self.factors = nn.Conv2d(hidden, 2 * channels, 1)

    def forward(self, embedding: Tensor, context: Tensor) -> Tensor:
        pooled = tile_means(self.encode(context), self.window // 4)
        gamma, beta = self.factors(pooled).chunk(2, dim=1)
        return (1 + gamma) * embedding + beta
