"""The contrast guards, which keep a denoiser from fading small lesions or shifting CT numbers."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor, nn
from torch.nn import functional as F

from ldct_ext.diffusion.windows import block_means, detail, from_blocks
from ldct_ext.errors import InputError
from ldct_ext.networks import UNet

Pair = tuple[float, float]
Curve = tuple[tuple[float, ...], tuple[float, ...]]  # cycles a millimetre, and the value at each

MARGIN = 12  # pixels, so that the FFT does not wrap one edge onto the other
SPECK_MM = 2.2  # from a speck's centre to the ring that it must stand above
BONE_BLOCK = 4  # pixels
CELL_MM = 1.5  # of the grid that a learnt guard works on, whatever the scan's pixels are
BAND_KNOTS = (0.06, 0.1, 0.16, 0.3)  # the peaks of its bands, then where the last one ends
BANDS: list[Curve] = [(BAND_KNOTS, tuple(row)) for row in np.eye(len(BAND_KNOTS))[:-1].tolist()]
TAPER: Curve = ((0.1, BAND_KNOTS[-1]), (1, 0))


class MeanGuard(nn.Module):
    """Gives back the local mean of what was removed, which holds the CT number of any region wider than a block.

    Args:
        block: the side, in pixels, of the regions whose mean is held.
        specks: a bright speck that stands this many times the noise above all around it is given back whole.
        bone_hu: from here up, and fully at 100 HU more, the mean is held in smaller blocks too. Most bone is
            narrower than a block, so its shift could hide behind an opposite one in the tissue beside it.
    """

    def __init__(self, block: int = 16, specks: float | None = None, bone_hu: float | None = None) -> None:
        super().__init__()
        self.block, self.specks, self.bone_hu = block, specks, bone_hu

    def forward(self, low: Tensor, denoised: Tensor, spacing: Pair | Tensor) -> Tensor:
        if self.specks is not None:  # first, so that the mean is then held
            denoised = _with_specks(low, denoised, self.local_mean((low - denoised).square()), spacing, self.specks)
        held = denoised + self.local_mean(low - denoised)
        if self.bone_hu is None:
            return held
        bone = ((block_means(held, BONE_BLOCK) - self.bone_hu) / 100).clamp(0, 1)
        return held + from_blocks(bone * block_means(low - held, BONE_BLOCK), BONE_BLOCK, held)

    def local_mean(self, images: Tensor) -> Tensor:
        return from_blocks(block_means(images, self.block), self.block, images)

    def __str__(self) -> str:
        return f"guard=mean:{self.block} specks={self.specks} bone_hu={self.bone_hu}"


class ContrastGuard(nn.Module):
    """Gives back a share of what was removed, by spatial frequency.

    The coarse part goes back, since that is where a lesion's contrast and a tissue's CT number lie. Some of the finer
    part does too, so that the noise keeps its familiar grain.

    Args:
        frequencies: rising, in cycles a millimetre.
        shares: what is given back at each. It is linear between them, and constant outside.
        quiet_hu: a slice that would change by this much, in RMS, is changed by half that. From a scan so quiet, much of
            what is removed is fine anatomy.
        specks: a bright speck that stands this many times the noise above all around it is given back whole.
    """

    def __init__(
        self, frequencies: Sequence[float], shares: Sequence[float], quiet_hu: float = 0, specks: float | None = None
    ) -> None:
        super().__init__()
        if len(frequencies) != len(shares) or np.any(np.diff(frequencies) <= 0):
            raise InputError("the guard needs rising frequencies, and one share for each")
        self.curve: Curve = tuple(frequencies), tuple(shares)
        self.quiet_hu, self.specks = quiet_hu, specks

    def forward(self, low: Tensor, denoised: Tensor, spacing: Pair | Tensor) -> Tensor:
        spacing = float(spacing[0]), float(spacing[1])
        if self.specks is not None:  # first, so that the curve then holds the mean
            denoised = _with_specks(low, denoised, _power(low - denoised), spacing, self.specks)
        rows, columns = low.shape[-2:]
        margin = min(MARGIN, rows - 1, columns - 1)
        removed, padded = (F.pad(image, [margin] * 4, mode="reflect") for image in (low - denoised, denoised))
        size = tuple(next_fast_len(length, real=True) for length in removed.shape[-2:])
        given_back = _image(self.give_back(_spectrum(removed, size), padded, size, spacing), size)
        guarded = denoised + given_back[..., margin : margin + rows, margin : margin + columns]
        if not self.quiet_hu:
            return guarded
        power = _power(low - guarded)
        return low.lerp(guarded, power / (power + self.quiet_hu**2))

    def give_back(self, removed: Tensor, denoised: Tensor, size: tuple[int, ...], spacing: Pair) -> Tensor:
        """The spectrum to give back, from that of what was removed and the denoised image."""
        return removed * _response(self.curve, size, spacing, removed.device)

    def __str__(self) -> str:
        curve = ",".join(f"{f:g}:{share:g}" for f, share in zip(*self.curve, strict=True))
        return f"guard={curve} quiet_hu={self.quiet_hu:g} specks={self.specks}"


class LearntGuard(ContrastGuard):
    """Gives back the curve's share everywhere, and up to all of the rest where a network finds it may hold a lesion.

    The network only opens a gate on each band of what was removed, so it cannot add what was not measured. It sees
    no CT number, only contrasts over the local noise, and so treats every tissue and every dose alike.
    """

    def __init__(
        self, frequencies: Sequence[float], shares: Sequence[float], widths: Sequence[int] = (16, 32), **settings: Any
    ) -> None:
        super().__init__(frequencies, shares, **settings)
        self.gates = UNet(len(BANDS) + 2, widths, out_channels=len(BANDS))

    def give_back(self, removed: Tensor, denoised: Tensor, size: tuple[int, ...], spacing: Pair) -> Tensor:
        # Rounded first, so that a spacing stored in float32 gives the same grid.
        wanted = (ceil(round(n * mm / CELL_MM, 3)) or 1 for n, mm in zip(size, spacing, strict=True))
        cells = tuple(min(n, next_fast_len(count, real=True)) for n, count in zip(size, wanted, strict=True))
        cell_mm = size[0] * spacing[0] / cells[0], size[1] * spacing[1] / cells[1]

        def response(curve: Curve) -> Tensor:
            return _response(curve, cells, cell_mm, removed.device)

        coarse = _regridded(removed, cells) * torch.stack([response(band) for band in BANDS])
        bands = _image(coarse, cells)
        denoised = F.pad(denoised, [0, size[1] - denoised.shape[-1], 0, size[0] - denoised.shape[-2]], mode="replicate")
        anatomy = _image(_regridded(_spectrum(denoised, size), cells) * response(TAPER), cells)
        noise = _surroundings(bands.square().sum(1, keepdim=True)).add(0.01).sqrt()
        structure = torch.cat([detail(anatomy), anatomy - _surroundings(anatomy)], dim=1)
        features = torch.cat([2 * bands / noise, 3 * F.softsign(structure / noise / 2)], dim=1)
        logits = self.gates(features, features.new_zeros(1))
        gates = logits.sigmoid()
        if self.training:  # gates would stick in the sigmoid's flat tails, so there they are shaken, which costs loss
            gates = gates + 0.1 * F.softshrink(logits, 3) * torch.randn_like(logits)
        passed = _spectrum((gates * bands).sum(1, keepdim=True), cells) * (1 - response(self.curve))
        return super().give_back(removed, denoised, size, spacing) + _regridded(passed, size)

    def __str__(self) -> str:
        return f"{super().__str__()} learnt"


def _power(images: Tensor) -> Tensor:
    return images.square().mean((2, 3), keepdim=True)


def _with_specks(low: Tensor, denoised: Tensor, noise_power: Tensor, spacing: Pair | Tensor, least: float) -> Tensor:
    share = (_prominence(denoised, spacing) / noise_power.sqrt().clamp(min=1e-3) - least).clamp(0, 1)
    return denoised + (low - denoised) * share


def _prominence(images: Tensor, spacing: Pair | Tensor) -> Tensor:
    """How far each pixel stands above the highest of eight around it. An edge or a line has none."""
    rows, columns = images.shape[-2:]
    steps = (
        (SPECK_MM / (spacing if isinstance(spacing, Tensor) else torch.tensor(spacing))).round().clamp(1, MARGIN).long()
    )
    tops, lefts = ([MARGIN + side * step for side in (-1, 0, 1)] for step in (steps[0], steps[1]))
    padded = F.pad(images, [MARGIN] * 4, mode="replicate")
    left, middle, right = (padded[..., x : x + columns] for x in lefts)
    sides = left.maximum(right)
    row = sides.maximum(middle)
    above, beside, below = (each[:, :, y : y + rows] for each, y in zip((row, sides, row), tops, strict=True))
    return images - above.maximum(beside).maximum(below)


def _spectrum(images: Tensor, size: tuple[int, ...]) -> Tensor:
    return torch.fft.rfft2(images, size, norm="forward")


def _image(spectrum: Tensor, size: tuple[int, ...]) -> Tensor:
    return torch.fft.irfft2(spectrum, size, norm="forward")


def _regridded(spectrum: Tensor, size: tuple[int, ...]) -> Tensor:
    """The spectrum of the same field on another grid: its highest frequencies are cut off, or zeros are added."""
    shared = min(spectrum.shape[-2], size[0])
    spectrum = F.pad(spectrum, [0, size[1] // 2 + 1 - spectrum.shape[-1]])
    rising, falling = spectrum[..., : (shared + 1) // 2, :], spectrum[..., spectrum.shape[-2] - shared // 2 :, :]
    return torch.cat([F.pad(rising, [0, 0, 0, size[0] - shared]), falling], dim=-2)


def _surroundings(images: Tensor) -> Tensor:
    """The mean of about 20 cells each way."""
    blocks = F.avg_pool2d(F.avg_pool2d(images, 4, ceil_mode=True), 5, 1, 2, count_include_pad=False)
    return F.interpolate(blocks, scale_factor=4, mode="bilinear")[..., : images.shape[-2], : images.shape[-1]]


@lru_cache(16)
@torch.inference_mode(False)  # training may meet the cached tensor later
def _response(curve: Curve, size: tuple[int, ...], spacing: Pair, device: torch.device) -> Tensor:
    radius = np.hypot(np.fft.fftfreq(size[0], spacing[0])[:, None], np.fft.rfftfreq(size[1], spacing[1]))
    return torch.tensor(np.interp(radius, *curve), dtype=torch.float32, device=device)
