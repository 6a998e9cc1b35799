"""Adapters that make a backbone estimate the full-dose image.

Scaling and schedule are buffers, so a checkpoint always runs with the ones that it was trained with.
Called without a level, each gives its one-step estimate from the top of its schedule.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ldct_ext.diffusion.schedules import cold_alphas, ddpm_sigmas
from ldct_ext.errors import InputError
from ldct_ext.networks.unet import pad_to_multiple

LOWEST_HU, RANGE_HU = -1024.0, 4096.0  # what the papers map to [0, 1]
CHANNEL_ORDERS = {"last": [0, 1], "first": [1, 0], "none": [0]}


def detail(images: Tensor) -> Tensor:
    """The image less its 5x5 mean. Shifted sums are several times faster on a CPU than one-channel pooling."""
    x = F.pad(images, [2, 2, 2, 2], mode="replicate")
    x = x[:, :, :-4] + x[:, :, 1:-3] + x[:, :, 2:-2] + x[:, :, 3:-1] + x[:, :, 4:]
    x = x[:, :, :, :-4] + x[:, :, :, 1:-3] + x[:, :, :, 2:-2] + x[:, :, :, 3:-1] + x[:, :, :, 4:]
    return images - x / 25


class ResidualDenoiser(nn.Module):
    """D(x, t, c) = c + s F(c, (x - c) s / (sigma^2 + s^2), t), for channels (x, c).

    Unconditioned, it is the same about x alone, with the output scaled as in Karras et al. (2022).
    """

    sigmas: Tensor
    scales: Tensor
    black: Tensor

    def __init__(self, backbone: nn.Module, conditioned: bool = True) -> None:
        super().__init__()
        self.backbone, self.conditioned = backbone, conditioned
        self.register_buffer("sigmas", ddpm_sigmas() * RANGE_HU)
        self.register_buffer("scales", torch.tensor([400.0, 50.0, 30.0]))  # HU of anatomy, detail and residual
        self.register_buffer("black", torch.tensor(LOWEST_HU))

    def forward(self, images: Tensor, level: Tensor | None = None) -> Tensor:
        if level is None:
            level = torch.tensor([len(self.sigmas) - 1], device=images.device)
        x, low = images[:, :1], images[:, 1:]
        anatomy, fine, s = self.scales[0], self.scales[1], self.scales[2]
        sigma = self.sigmas[level].view(-1, 1, 1, 1)
        time = torch.rsqrt(1 + (sigma / s) ** 2)  # falls to 0 where x no longer says anything about the residual
        if self.conditioned:
            features = torch.cat([low / anatomy, detail(low) / fine, (x - low) * (s / (sigma**2 + s**2))], dim=1)
            return low + s * self.backbone(features, time)
        spread = torch.hypot(sigma, anatomy)
        features = torch.cat([x / spread, detail(x) / torch.hypot(sigma, fine)], dim=1)
        return x * (anatomy / spread) ** 2 + sigma * anatomy / spread * self.backbone(features, sigma / spread)


class NoisePredictor(nn.Module):
    """The AST-n paper's recipe, for channels (x, c): MONAI's DiffusionModelUNet predicts the noise in x_t.

    Args:
        hu_range, value_range: the HU that were mapped to these values in training.
        condition: "last" or "first", the low-dose image's place among the network's channels, or "none".
    """

    sigmas: Tensor
    black: Tensor
    unit: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        hu_range: tuple[float, float] = (LOWEST_HU, LOWEST_HU + RANGE_HU),
        value_range: tuple[float, float] = (0, 1),
        condition: str = "last",
        levels: int = 1000,
        beta_start: float = 1e-4,
        beta_end: float = 0.02,
        schedule: str = "linear_beta",
    ) -> None:
        super().__init__()
        self.backbone = backbone
        if condition not in CHANNEL_ORDERS:
            raise InputError(f"unknown condition {condition!r}: choose from {', '.join(CHANNEL_ORDERS)}")
        self.channels = CHANNEL_ORDERS[condition]
        self.multiple = 2 ** (len(backbone.get_submodule("down_blocks")) - 1)  # type: ignore[arg-type]
        unit = (hu_range[1] - hu_range[0]) / (value_range[1] - value_range[0])
        self.register_buffer("unit", torch.tensor(unit))
        self.register_buffer("black", torch.tensor(hu_range[0] - value_range[0] * unit))
        self.register_buffer("sigmas", ddpm_sigmas(levels, beta_start, beta_end, schedule) * unit)

    def forward(self, images: Tensor, level: Tensor | None = None) -> Tensor:
        if level is None:
            level = torch.tensor([len(self.sigmas) - 1], device=images.device)
        sigma = self.sigmas[level].view(-1, 1, 1, 1)
        scaled = (images - self.black) / self.unit
        x_t = scaled[:, :1] * torch.rsqrt(1 + (sigma / self.unit) ** 2)
        features = pad_to_multiple(torch.cat([x_t, scaled[:, 1:]], dim=1)[:, self.channels], self.multiple)
        noise = self.backbone(features, (level - 1).expand(len(images)))  # MONAI counts timesteps from 0
        return images[:, :1] - sigma * noise[:, :, : images.shape[-2], : images.shape[-1]].float()


class ColdRestorer(nn.Module):
    """R(x_t, t), for channels (y[z-1], x_t, y[z+1]). A neighbour that is NaN is missing, and x_t stands in for it."""

    alphas: Tensor
    scales: Tensor

    def __init__(self, backbone: nn.Module, levels: int = 10, schedule: str = "cosine") -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("alphas", cold_alphas(levels, schedule))
        self.register_buffer("scales", torch.tensor([400.0, 50.0, 30.0]))  # HU of anatomy, detail and residual

    def forward(self, images: Tensor, level: Tensor | None = None, context: Tensor | None = None) -> Tensor:
        """`context` is TAM's input: the previous estimate and the low-dose slice."""
        if level is None:
            level = torch.tensor([len(self.alphas) - 1], device=images.device)
        x, neighbours = images[:, 1:2], images[:, ::2]
        anatomy, fine, s = self.scales[0], self.scales[1], self.scales[2]
        features = torch.cat([x / anatomy, detail(x) / fine, (neighbours - x).nan_to_num(0.0) / (2 * fine)], dim=1)
        if context is not None:
            context = torch.cat([context[:, :1] / anatomy, (context[:, 1:] - context[:, :1]) / fine], dim=1)
        noise_share = 1 - self.alphas[level].view(-1, 1, 1, 1)
        return x + s * noise_share.sqrt() * self.backbone(features, noise_share, context)
