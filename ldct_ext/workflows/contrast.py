"""The part of training that teaches a denoiser to keep the contrast of faint lesions."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from monai.engines import IterationEvents
from torch import Tensor, nn

from ldct_ext.denoiser.joints import options_for
from ldct_ext.diffusion.losses import LogMSELoss
from ldct_ext.diffusion.windows import centre_slice
from ldct_ext.physics.lesions import ellipsoids, log_uniform, uniform

LUNG_HU = -500
SLIGHT_LOSS = 0.1  # of a lesion's contrast; under it, the penalty is rounded off to a square
LESION_BAND = (0.12, 0.18), (1.0, 0.0)  # cycles a millimetre, and the share of each that counts


@dataclass
class ContrastHandler:
    """Denoises each patch twice, with and without lesions in the same noise, and adds two terms to a trainer's loss.

    They are the log of the squared error without the lesions, and `weight` times the share of each lesion's contrast
    that was lost, to a `power`.

    Args:
        power: 2 favours one filter for everything, and 1 telling lesions from noise.
        frequencies, shares: the target keeps these shares of the removed noise, by cycles a millimetre, so that the
            result has the grain of a scan. They are linear in between, and constant outside.
        coarse_share: grain is there to match the coarse noise that is kept with the lesions. Noise that has less than
            this share of its power at their scale, as under a sharp kernel, gets less grain in proportion.
        quiet_hu: noise under this gets less grain in proportion, since the fine anatomy that is kept has its own.
        signal_to_noise: a lesion's contrast over one slice's noise at the lesion's own scale.
        faintest_hu: the least contrast. By the ratio alone, a quiet scan would keep its noise for lesions of 2 HU.
        plain_share: of the lesions are up to four times plainer than that.
        small_share: of the diameters are drawn evenly in their logarithm, which favours small ones.
        flat_share: of the lesions lie in one slice alone. No neighbour confirms them, so they are `flat_factor`
            times as plain, and more so by the slices that a sphere would fill, to the power `flat_power`.
        sphere_power: the others are fainter by the slices that they fill, to this power, since neighbours confirm them.
        lung_factor: multiplies the weight in the lungs, where so much of the anatomy is as fine as noise.
        steps: to sample in here, if the inferer has steps. With more than one, the second output must undo the others.
        patch_share: of each batch is treated so. That triples a patch's cost, and most of denoising is learnt without.
    """

    inferer: Callable[..., Tensor]
    network: nn.Module
    weight: float
    frequencies: Sequence[float] = (0.0,)
    shares: Sequence[float] = (0.0,)
    count: int = 4
    diameter_mm: tuple[float, float] = (1.5, 12)
    signal_to_noise: tuple[float, float] = (1.7, 4)
    small_share: float = 0.5
    plain_share: float = 0.15
    flat_share: float = 0.2
    lung_factor: float = 3.0
    flat_factor: float = 2.0
    flat_power: float = 0.0
    coarse_share: float = 0.0
    quiet_hu: float = 0.0
    patch_share: float = 1.0
    power: float = 2.0
    sphere_power: float = 0.0
    steps: int | None = None
    faintest_hu: float = 0.0

    def __post_init__(self) -> None:
        if self.steps and hasattr(self.inferer, "steps"):
            self.inferer = copy(self.inferer)
            self.inferer.steps = self.steps

    def attach(self, trainer: Any) -> None:
        # A second output is trained by this alone, so with no weight it must still learn to denoise.
        if self.weight or getattr(getattr(self.network, "backbone", None), "out_channels", 1) == 2:
            trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self)

    def __call__(self, trainer: Any) -> None:
        output = trainer.state.output
        spacing = trainer.state.batch["spacing"].to(trainer.state.device, non_blocking=True)
        if count := ceil(self.patch_share * len(spacing)):
            loss = self.loss(output["image"][:count], output["label"][:count], spacing[:count])
            output["loss"] = output["loss"] + loss * count / len(spacing)

    def loss(self, windows: Tensor, label: Tensor, spacing: Tensor) -> Tensor:
        noise = torch.fft.rfft2(centre_slice(windows) - label)
        target = label + torch.fft.irfft2(noise * self.grain(noise, label, spacing), label.shape[-2:])
        lesions = self.lesions(windows, noise, spacing)
        options = options_for(self.inferer, self.network, spacing=spacing.repeat(2, 1))
        plain, marked = self.inferer(torch.cat([windows, windows + lesions.sum(1)]), self.network, **options).chunk(2)

        sections = lesions[:, :, windows.shape[1] // 2]
        missing = sections.sum(1, keepdim=True) - (marked - plain)
        lost = (missing * sections).sum((2, 3)) / sections.square().sum((2, 3))
        # A faint lesion that lies on a plain one can seem to lose more than all of itself.
        in_lung = (label * sections).sum((2, 3)) / sections.sum((2, 3)) < LUNG_HU
        weights = self.weight * torch.where(in_lung, self.lung_factor, 1.0)
        penalty = (lost.clamp(-1, 1).square() + SLIGHT_LOSS**2) ** (self.power / 2) - SLIGHT_LOSS**self.power
        return LogMSELoss()(plain, target) + (weights * penalty).mean()

    def grain(self, noise: Tensor, like: Tensor, spacing: Tensor) -> Tensor:
        """The share at each frequency of each patch's spectrum of `noise`."""
        vertical = torch.fft.fftfreq(like.shape[-2], device=like.device)[:, None] / spacing[:, 1].view(-1, 1, 1, 1)
        horizontal = torch.fft.rfftfreq(like.shape[-1], device=like.device) / spacing[:, 2].view(-1, 1, 1, 1)
        radius, power = torch.hypot(vertical, horizontal), noise.abs().square() + 1e-6
        coarse = (power * _curve(radius, *LESION_BAND)).sum((2, 3), True) / power.sum((2, 3), True)
        need = (coarse / self.coarse_share).clamp(max=1) if self.coarse_share else 1
        if self.quiet_hu:
            deviation = (power.mean((2, 3), True) / like[0].numel()).sqrt()
            need = need * (deviation / self.quiet_hu).clamp(max=1)
        return need * _curve(radius, self.frequencies, self.shares)

    def lesions(self, windows: Tensor, noise: Tensor, spacing: Tensor) -> Tensor:
        """As (windows, lesions, slices, rows, columns), in HU. `noise` is the spectrum of each centre slice's."""
        each = windows.new_empty(len(windows), self.count)
        flat = uniform(each, 0, 1) < self.flat_share
        diameter = torch.where(
            uniform(each, 0, 1) < self.small_share,
            log_uniform(each, *self.diameter_mm),
            uniform(each, *self.diameter_mm),
        )
        shapes = ellipsoids(diameter, flat, spacing, windows.shape[1:])
        sections = shapes[:, :, windows.shape[1] // 2]
        matched = torch.fft.irfft2(noise * torch.fft.rfft2(sections), windows.shape[-2:])
        noise_at_its_scale = matched.std((2, 3)) / sections.square().sum((2, 3))

        filled = (2 / 3 * diameter / spacing[:, :1]).clamp(min=1).minimum((~windows[:, :, :1, 0].isnan()).sum(1))
        ratio = log_uniform(each, *self.signal_to_noise)
        ratio = ratio * torch.where(flat, self.flat_factor * filled**self.flat_power, filled**-self.sphere_power)
        ratio = ratio * torch.where(uniform(each, 0, 1) < self.plain_share, uniform(each, 1, 4), 1)
        contrast = (ratio * noise_at_its_scale.clamp(0.1, 500)).clamp(min=self.faintest_hu)
        contrast = contrast * torch.where(uniform(each, 0, 1) < 0.5, -1, 1)
        return shapes * contrast[..., None, None, None]


def _curve(radius: Tensor, frequencies: Sequence[float], shares: Sequence[float]) -> Tensor:
    share = torch.full_like(radius, shares[0])
    for n in range(1, len(shares)):
        progress = (radius - frequencies[n - 1]) / (frequencies[n] - frequencies[n - 1])
        share.add_(progress.clamp_(0, 1), alpha=shares[n] - shares[n - 1])
    return share
