"""CECDM's three additions to a U-Net."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def tile_counts(features: Tensor, window: int) -> tuple[int, int]:
    """How many pooling tiles of about `window` pixels cover a map. A window of 0 pools globally.

    A network trained on patches must pool a whole slice in patch-sized tiles, or it meets statistics it never saw.
    """
    counts = [max(1, (size + window // 2) // window) if window else 1 for size in features.shape[-2:]]
    return counts[0], counts[1]


def spread(tiles: Tensor, like: Tensor) -> Tensor:
    if tiles.shape[-2] == 1 and tiles.shape[-1] == 1:
        return tiles
    return F.interpolate(tiles, size=like.shape[-2:], mode="bilinear")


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
        return torch.cat([images, F.conv2d(images, self.kernels(), self.bias, padding=1)], dim=1)


class CBAM(nn.Module):
    """Channel attention, then spatial attention (Woo et al., 2018)."""

    def __init__(self, channels: int, window: int = 0) -> None:
        super().__init__()
        self.window = window
        hidden = max(channels // 8, 4)
        self.channel = nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.SiLU(), nn.Conv2d(hidden, channels, 1))
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, features: Tensor) -> Tensor:
        tiles = tile_counts(features, self.window)
        mean, peak = F.adaptive_avg_pool2d(features, tiles), F.adaptive_max_pool2d(features, tiles)
        features = features * spread(torch.sigmoid(self.channel(mean) + self.channel(peak)), features)
        summary = torch.cat([features.mean(1, keepdim=True), features.amax(1, keepdim=True)], dim=1)
        return features * torch.sigmoid(self.spatial(summary))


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
        pooled = F.adaptive_avg_pool2d(self.encode(context), tile_counts(context, self.window))
        gamma, beta = self.factors(pooled).chunk(2, dim=1)
        return (1 + gamma) * embedding + beta
