"""Adapters that make a backbone estimate the full-dose image, HU in and HU out.

Scaling and schedule are buffers, so a checkpoint always runs with the ones that it was trained with.

A backbone with two output channels gives two estimates: the one of least error, which samplers use, and one that keeps
lesion contrast. Called with a level, an adapter gives all that it has. Called without one, it is a plain image-to-image
module: it takes a slice or a window, and gives the last estimate in one step, or with `raw` the first.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ldct_ext.diffusion.schedules import cold_alphas, ddpm_sigmas
from ldct_ext.diffusion.windows import centre_slice, detail, in_noise_units, log_geometry, neighbour_differences
from ldct_ext.errors import InputError
from ldct_ext.networks.sizes import cropped, pad_to_multiple

LOWEST_HU, RANGE_HU = -1024.0, 4096.0  # what the papers map to [0, 1]
SCALES_HU = (400.0, 50.0, 30.0)  # of anatomy, detail and residual
CHANNEL_ORDERS = {"last": [0, 1], "first": [1, 0], "none": [0]}


def views_of(windows: Tensor, count: int, scales: Tensor, relative: bool) -> tuple[list[Tensor], Tensor]:
    """Up to `count` channels that show a window to a backbone, and the HU that its output is in units of.

    They are the anatomy, its detail, two more if `relative` to the local noise, and two for each neighbour a side.
    One channel is the sum of the first two.
    """
    hu, reach = centre_slice(windows), reach_within(count, relative)
    if relative:
        channels, unit = in_noise_units(windows, reach)
    else:
        channels, unit = [detail(hu) / scales[1]], scales[2]
        if reach > 0:
            channels.append(neighbour_differences(windows, reach) / (2 * scales[1]))
    channels.insert(0, hu / scales[0])
    return [channels[0] + channels[1]] if count < 2 else channels[:count], unit


def reach_within(count: int, relative: bool) -> int:
    return max(count - (4 if relative else 2), 0) // 2


class Adapter(nn.Module):
    """Calls any backbone as it expects: our `UNet`, MONAI's `DiffusionModelUNet`, or a module of one argument."""

    def __init__(self, backbone: nn.Module, multiple: int = 32) -> None:
        super().__init__()
        self.backbone, self.multiple, self.reach = backbone, multiple, 0
        convolutions = (part for part in backbone.modules() if isinstance(part, nn.Conv2d))
        self.in_channels: int = getattr(backbone, "in_channels", None) or next(convolutions).in_channels

    def run_backbone(
        self, channels: list[Tensor], time: Tensor, context: Tensor | None = None, geometry: Tensor | None = None
    ) -> Tensor:
        if hasattr(self.backbone, "stage_widths"):  # TorchScript can tell modules apart only by their attributes
            if torch.jit.is_tracing():  # only then, since this passes by any hook or subclass on `forward`
                return self.backbone.on_parts(channels, time, context, geometry)  # type: ignore[operator]
            return self.backbone(torch.cat(channels, dim=1), time, context, geometry)
        else:
            padded = pad_to_multiple(torch.cat(channels, dim=1), self.multiple)
            if hasattr(self.backbone, "time_embed"):
                result = self.backbone(padded, 1000 * time.flatten().expand(padded.shape[0]))
            else:
                result = self.backbone(padded)
            return cropped(result, channels[0]).float()


class Regressor(Adapter):
    """Scales a slice for a one-channel backbone, and adds the backbone's output to it."""

    scales: Tensor

    def __init__(self, backbone: nn.Module, multiple: int = 32) -> None:
        super().__init__(backbone, multiple)
        self.register_buffer("scales", torch.tensor(SCALES_HU))
        self.gain = nn.Parameter(torch.tensor(0.1))  # an untrained backbone must not start by adding noise

    def forward(self, low: Tensor) -> Tensor:
        sharpened = low / self.scales[0] + detail(low) / self.scales[1]
        return low + self.gain * self.scales[2] * self.run_backbone([sharpened], low.new_zeros(1))


class GaussianAdapter(Adapter):
    """D(x, t, c), for the channels (x, c), where c may be a window."""

    sigmas: Tensor
    black: Tensor  # the HU that the model's scale maps to zero

    def __init__(self, backbone: nn.Module, sigmas: Tensor, zero_hu: float, multiple: int = 32) -> None:
        super().__init__(backbone, multiple)
        self.register_buffer("sigmas", sigmas)
        self.register_buffer("black", torch.tensor(float(zero_hu)))
        self.schedule: list[float] = sigmas.tolist()  # on the host, so that a solver never waits for a device
        self.register_load_state_dict_post_hook(_follow_checkpoint)

    def forward(
        self, images: Tensor, level: Tensor | None = None, spacing: Tensor | None = None, raw: bool = False
    ) -> Tensor:
        has_latent = images.shape[1] % 2 == 0
        windows = images[:, 1:] if has_latent else images
        x = images[:, :1] if has_latent else centre_slice(images)
        if level is not None:
            return self.estimates(x, windows, level, spacing)
        estimates = self.estimates(x, windows, torch.tensor([len(self.schedule) - 1], device=x.device), spacing)
        return estimates[:, :1] if raw else estimates[:, -1:]

    def estimates(self, x: Tensor, windows: Tensor, level: Tensor, spacing: Tensor | None) -> Tensor:
        raise NotImplementedError


def _follow_checkpoint(model: GaussianAdapter, _: Any) -> None:
    model.schedule = model.sigmas.tolist()


class ResidualDenoiser(GaussianAdapter):
    """D(x, t, c) = c + s F(c, (x - c) s / (sigma^2 + s^2), t).

    The backbone is shown the latent, after the first two `views_of` c. If `relative`, s is the local noise of c.
    Unconditioned, it is the same about x alone, in two channels, with the output scaled as in Karras et al. (2022).
    """

    scales: Tensor

    def __init__(self, backbone: nn.Module, conditioned: bool = True, relative: bool = False) -> None:
        super().__init__(backbone, ddpm_sigmas() * RANGE_HU, LOWEST_HU)
        self.conditioned, self.relative = conditioned, relative
        self.reach = reach_within(self.in_channels - 1, relative)
        self.register_buffer("scales", torch.tensor(SCALES_HU))

    def estimates(self, x: Tensor, windows: Tensor, level: Tensor, spacing: Tensor | None) -> Tensor:
        anatomy, fine = self.scales[0], self.scales[1]
        sigma, geometry = self.sigmas[level].view(-1, 1, 1, 1), log_geometry(windows, spacing)
        if not self.conditioned:
            spread = (sigma**2 + anatomy**2).sqrt()
            features = [x / spread, detail(x) / (sigma**2 + fine**2).sqrt()]
            residual = self.run_backbone(features, sigma / spread, None, geometry)
            return x * (anatomy / spread) ** 2 + sigma * anatomy / spread * residual

        low = centre_slice(windows)
        channels, s = views_of(windows, self.in_channels - 1, self.scales, self.relative)
        if self.in_channels > 1:
            channels.insert(2, (x - low) * (s / (sigma**2 + s**2)))
        time = torch.rsqrt(1 + (sigma / self.scales[2]) ** 2)  # falls to 0 where x says nothing about the residual
        return low + s * self.run_backbone(channels, time, None, geometry)


class NoisePredictor(GaussianAdapter):
    """The AST-n paper's recipe: MONAI's DiffusionModelUNet predicts the noise in x_t.

    Args:
        hu_range, value_range: the HU that were mapped to these values in training.
        condition: "last" or "first", the low-dose image's place among the network's channels, or "none".
    """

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
        if condition not in CHANNEL_ORDERS:
            raise InputError(f"unknown condition {condition!r}: choose from {', '.join(CHANNEL_ORDERS)}")
        unit = (hu_range[1] - hu_range[0]) / (value_range[1] - value_range[0])
        sigmas = ddpm_sigmas(levels, beta_start, beta_end, schedule) * unit
        multiple = 2 ** (len(backbone.get_submodule("down_blocks")) - 1)  # type: ignore[arg-type]
        super().__init__(backbone, sigmas, hu_range[0] - value_range[0] * unit, multiple)
        self.channels = CHANNEL_ORDERS[condition]
        self.register_buffer("unit", torch.tensor(unit))

    def estimates(self, x: Tensor, windows: Tensor, level: Tensor, spacing: Tensor | None) -> Tensor:
        sigma = self.sigmas[level].view(-1, 1, 1, 1)
        x_t = (x - self.black) / self.unit * torch.rsqrt(1 + (sigma / self.unit) ** 2)
        images = [x_t, (centre_slice(windows) - self.black) / self.unit]
        features = torch.cat([images[n] for n in self.channels], dim=1)
        timesteps = (level - 1).expand(x.shape[0])  # MONAI counts them from 0
        noise = self.backbone(pad_to_multiple(features, self.multiple), timesteps)
        return x - sigma * cropped(noise, x).float()


class ColdRestorer(Adapter):
    """R(x_t, t), for a window of low-dose slices with x_t at its centre. x_t stands in for a missing neighbour.

    The backbone is shown the `views_of` that window.
    """

    alphas: Tensor
    scales: Tensor

    def __init__(self, backbone: nn.Module, levels: int = 10, schedule: str = "cosine", relative: bool = False) -> None:
        super().__init__(backbone)
        self.relative, self.reach = relative, reach_within(self.in_channels, relative)
        self.register_buffer("alphas", cold_alphas(levels, schedule))
        self.register_buffer("scales", torch.tensor(SCALES_HU))

    def forward(
        self,
        images: Tensor,
        level: Tensor | None = None,
        context: Tensor | None = None,
        spacing: Tensor | None = None,
        raw: bool = False,
    ) -> Tensor:
        """`context` is TAM's input: the previous estimate and the low-dose slice."""
        channels, s = views_of(images, self.in_channels, self.scales, self.relative)
        if context is not None:
            estimate, removed = context[:, :1], context[:, 1:] - context[:, :1]
            context = torch.cat([estimate / self.scales[0], removed / self.scales[1]], dim=1)
        noise_share = 1 - (self.alphas[-1:] if level is None else self.alphas[level]).view(-1, 1, 1, 1)
        residual = self.run_backbone(channels, noise_share, context, log_geometry(images, spacing))
        if level is None:
            residual = residual[:, :1] if raw else residual[:, -1:]
        return centre_slice(images) + s * noise_share.sqrt() * residual
