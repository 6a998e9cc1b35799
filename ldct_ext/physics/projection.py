"""CT noise, made in the projection domain.

Each ray gets the variance that its line integral implies, and the noise alone is filtered and back-projected. By the
Fourier slice theorem, a sector of neighbouring views back-projects to one wedge of the image's spectrum. So the
back-projection is one inverse FFT a sector, weighted at each pixel by the rays that cross it: streaks run along the
densest paths as in a real scan, and any patch can be made without the rest of the slice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ldct_ext.scans.values import AIR_HU

VIEWS, SECTORS, DETECTORS = 60, 20, 128
WATER_PER_MM = 0.019
NEGLIGIBLE_POWER = 0.005  # as a share of the noise variance
ANGLES = (torch.arange(VIEWS) - (VIEWS // SECTORS - 1) / 2) * torch.pi / VIEWS  # sector k is centred on k pi / SECTORS


@dataclass(frozen=True)
class Sinogram:
    line_integrals: Tensor  # (VIEWS, DETECTORS), over a field as wide as the slice's diagonal
    shape: tuple[int, int]

    @classmethod
    def of(cls, hu: np.ndarray, spacing_mm: float) -> "Sinogram":
        rows, columns = hu.shape
        field = float(np.hypot(rows, columns))
        attenuation = torch.from_numpy(WATER_PER_MM * (1 - hu.clip(AIR_HU, 3000) / AIR_HU)).float()
        scale = DETECTORS / int(field)
        coarse = F.adaptive_avg_pool2d(attenuation[None, None], (ceil(rows * scale), ceil(columns * scale)))
        samples = F.grid_sample(coarse, _rays(field / columns, field / rows), align_corners=False)
        return cls(samples.view(VIEWS, DETECTORS, -1).mean(2) * field * spacing_mm, (rows, columns))

    def ray_variance(self, bowtie: float, modulation: float) -> Tensor:
        """exp(line integral), evened out across the detector by a bowtie and across views by tube-current modulation.

        Each runs from 0, for none, to 1, for complete.
        """
        integrals = self.line_integrals.clamp(max=12)  # scanners filter photon-starved rays
        thickest = integrals.amax(1, keepdim=True)
        return torch.exp((1 - bowtie) * (integrals - thickest) + (1 - modulation) * (thickest - thickest.mean()))

    def sector_deviation(self, variance: Tensor, window: tuple[slice, slice] | None = None) -> Tensor:
        """At each pixel of the window, or of the slice, the standard deviation of the rays of each sector."""
        size = [part.stop - part.start for part in window] if window else self.shape
        return enlarged(self.coarse_deviation(variance, 4, window), size)

    def coarse_deviation(self, variance: Tensor, step: int, window: tuple[slice, slice] | None = None) -> Tensor:
        """The same, for each block of `step` pixels a side."""
        window = window or (slice(0, self.shape[0]), slice(0, self.shape[1]))
        size = [part.stop - part.start for part in window]
        y, x = (
            (part.start + (torch.arange(count) + 0.5) * length / count - whole / 2) * 2 / np.hypot(*self.shape)
            for part, length, whole in zip(window, size, self.shape, strict=True)
            for count in [-(-length // step)]
        )
        detector = ANGLES.cos().view(-1, 1, 1) * x + ANGLES.sin().view(-1, 1, 1) * y[:, None]
        grid = torch.stack([detector, torch.zeros_like(detector)], dim=-1)
        crossing = F.grid_sample(variance[:, None, None], grid, padding_mode="border", align_corners=False)
        return crossing.view(SECTORS, -1, len(y), len(x)).mean(1).sqrt()


def enlarged(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps[None], size=list(size), mode="bilinear")[0]


@lru_cache(2)
def _rays(x_scale: float, y_scale: float) -> Tensor:
    steps = (torch.arange(DETECTORS) + 0.5) * 2 / DETECTORS - 1
    across, along = steps[:, None], steps
    cos, sin = ANGLES.cos().view(-1, 1, 1), ANGLES.sin().view(-1, 1, 1)
    x, y = across * cos - along * sin, across * sin + along * cos
    return torch.stack([x * x_scale, y * y_scale], dim=-1).view(1, -1, DETECTORS, 2)


@lru_cache(4)
def frequencies(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The radius of each rfft2 bin in cycles a pixel, and its share in each sector."""
    vertical, horizontal = torch.fft.fftfreq(shape[0])[:, None], torch.fft.rfftfreq(shape[1])
    offset = torch.atan2(vertical, horizontal) * SECTORS / torch.pi - torch.arange(SECTORS).view(-1, 1, 1)
    distance = ((offset + SECTORS / 2) % SECTORS - SECTORS / 2).abs()
    return torch.hypot(vertical, horizontal), (1 - distance).clamp(min=0)


def back_project(white: Tensor, amplitude: Tensor, deviation: Tensor, mixes: Tensor | None = None) -> Tensor:
    """Turn white noise (..., rows, columns) into CT noise with the spectrum `amplitude` squared.

    `deviation` has a map for each sector or, given `mixes` of sectors, for each of those.
    """
    _, wedges = frequencies(tuple(white.shape[-2:]))
    if mixes is not None:
        wedges = torch.tensordot(mixes, wedges, 1)
    spectrum = torch.fft.rfft2(white) * amplitude
    return (torch.fft.irfft2(spectrum.unsqueeze(-3) * wedges, s=white.shape[-2:]) * deviation).sum(-3)


def principal_mixes(deviation: Tensor) -> tuple[Tensor, Tensor]:
    """The few mixes of sectors that hold nearly all of the noise, and their maps. Each costs one FFT."""
    maps = deviation.flatten(1).double()
    powers, directions = torch.linalg.eigh(maps @ maps.T)  # the weakest first
    strong = powers.cumsum(0) > NEGLIGIBLE_POWER * powers.sum()
    mixes, make_up = directions.T[strong].float(), float(powers.sum() / powers[strong].sum()) ** 0.5
    return mixes, make_up * torch.tensordot(mixes, deviation, 1)


def kernel_amplitude(
    shape: tuple[int, ...], cutoff: float, order: float, boost: float = 0, floor: float = 0, interpolated: bool = False
) -> Tensor:
    """The image-domain amplitude that the filter |f| exp(-(f / cutoff)^order) leaves.

    Args:
        boost: sharpens it, as a bone kernel does.
        floor: the power that aliasing folds down to zero frequency.
        interpolated: whether linear interpolation between detectors softens it further.
    """
    f, _ = frequencies(shape)
    amplitude = (f + floor).sqrt() * torch.exp(-((f / cutoff) ** order)) * (1 + boost * (f / 0.3) ** 2)
    return amplitude * torch.sinc(f) ** 2 if interpolated else amplitude
