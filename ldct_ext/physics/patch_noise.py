"""CT noise of any make, for training. Over a patch, the rays' variance is nearly a function of their angle alone."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

MARGIN = 8  # pixels, so that a blur does not wrap one edge onto the other


@lru_cache(8)
def _polar(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The radius, in cycles a pixel, and the angle of each rfft2 bin."""
    vertical, horizontal = torch.fft.fftfreq(rows)[:, None], torch.fft.rfftfreq(columns)
    return torch.hypot(vertical, horizontal), torch.atan2(vertical, horizontal)


def blur_to(slices: Tensor, cutoff: float, lower_cutoff: float) -> Tensor:
    """Slices of the first resolution as a kernel of the second would give them. Both are in cycles a pixel."""
    padded = F.pad(slices, [MARGIN] * 4, mode="replicate")
    radius, _ = _polar(*padded.shape[-2:])
    response = torch.exp(-(radius**2) * (lower_cutoff**-2 - cutoff**-2))
    return torch.fft.irfft2(torch.fft.rfft2(padded) * response, padded.shape[-2:])[:, MARGIN:-MARGIN, MARGIN:-MARGIN]


def random_noise(shape: torch.Size, cutoff: float, rng: np.random.RandomState, generator: torch.Generator) -> Tensor:
    """Noise of unit size in consecutive slices, as the filter |f| exp(-(f / cutoff)^order) leaves it."""
    slices, rows, columns = shape
    radius, angle = _polar(rows, columns)
    relative = radius / cutoff
    order = np.exp(rng.uniform(np.log(1.6), np.log(5)))
    aliased = rng.uniform(0, 0.1) if rng.rand() < 0.8 else rng.uniform(0.1, 0.6)  # iterative methods leave more there
    amplitude = (relative + aliased).sqrt() * torch.exp(-(relative**order))
    if rng.rand() < 0.25:  # a bone kernel's boost
        amplitude *= 1 + rng.uniform(0, 1.5) * relative**2
    if rng.rand() < 0.4:  # interpolation between detectors
        amplitude *= torch.sinc(radius) ** 2
    # The body's long axis, then one narrow bundle of streaks.
    log_variance = 1.3 * rng.rand() ** 2 * torch.cos(2 * angle - rng.uniform(0, 2 * np.pi))
    bundle = torch.exp(rng.uniform(4, 40) * (torch.cos(2 * angle - rng.uniform(0, 2 * np.pi)) - 1))
    amplitude *= torch.exp((log_variance + 2.5 * rng.rand() ** 3 * bundle) / 2)

    white = _correlated(slices, rng) @ torch.randn(slices, rows * columns, generator=generator)
    noise = torch.fft.irfft2(torch.fft.rfft2(white.view(shape)) * amplitude, (rows, columns))
    envelope = (0.25 * rng.rand() * torch.randn(1, 1, 3, 3, generator=generator)).exp()
    noise *= F.interpolate(envelope, (rows, columns), mode="bilinear", align_corners=True)[0]
    return noise / noise.square().mean().sqrt().clamp(min=1e-12)


def _correlated(slices: int, rng: np.random.RandomState) -> Tensor:
    """Mixes independent slices. Real neighbours correlate about 0.27 without overlap, and 0.55 or more with it."""
    next_slice = max(0.0, rng.uniform(-0.15, 0.7)) if rng.rand() < 0.85 else rng.uniform(0.7, 0.97)
    apart = np.abs(np.subtract.outer(np.arange(slices), np.arange(slices)))
    covariance = next_slice ** (apart ** rng.uniform(1.5, 2)) + 1e-6 * np.eye(slices)
    return torch.from_numpy(np.linalg.cholesky(covariance)).float()
