"""Measure a slice's own noise in its flattest tissue."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, signal

from ldct_ext.scans.values import CEILING_HU, FLOOR_HU

PATCH, BLOCK = 16, 4
FEWEST_PATCHES = 48


@dataclass(frozen=True)
class Texture:
    power: np.ndarray  # mean noise power at radii of 0, 1, 2, ... cycles a patch
    deviation: float  # HU
    centres: np.ndarray  # (row, column) of the patches measured

    def amplitude(self, radius: np.ndarray) -> np.ndarray:
        return np.sqrt(np.interp(radius * PATCH, np.arange(len(self.power)), self.power))


def measure_texture(hu: np.ndarray) -> Texture | None:
    """None if the slice is too small, or has no region that is free of padding and clipping."""
    if min(hu.shape) < PATCH:
        return None
    # Anatomy shows most at the coarsest scales, and choosing by those alone leaves the rest of the spectrum unbiased.
    blocks = hu[: hu.shape[0] // BLOCK * BLOCK, : hu.shape[1] // BLOCK * BLOCK]
    blocks = blocks.reshape(-1, BLOCK, hu.shape[1] // BLOCK, BLOCK)
    span = PATCH // BLOCK
    clipped = ((blocks <= FLOOR_HU) | (blocks >= CEILING_HU)).any((1, 3))
    usable = ~sliding_window_view(clipped, (span, span)).any((2, 3))
    coarse = sliding_window_view(ndimage.gaussian_filter(blocks.mean((1, 3)), 0.5), (span, span))
    means, structure = coarse.mean((2, 3)), coarse.std((2, 3))
    soft_tissue = usable & (means > -150) & (means < 250)
    chosen = soft_tissue if soft_tissue.sum() >= FEWEST_PATCHES else usable
    if not chosen.any():
        return None
    flattest = np.argwhere(chosen)[np.argsort(structure[chosen])[: max(FEWEST_PATCHES, chosen.sum() // 8)]] * BLOCK
    patches = sliding_window_view(hu, (PATCH, PATCH))[*flattest.T]

    taper = signal.windows.tukey(PATCH + 2, 0.5)[1:-1]
    window = np.outer(taper, taper)
    power = np.abs(fft.fft2((patches - patches.mean((1, 2), keepdims=True)) * window)) ** 2 / np.sum(window**2)
    cycles = np.fft.fftfreq(PATCH, 1 / PATCH)
    ring = np.hypot(cycles[:, None], cycles).round().astype(int)
    rings = np.bincount(ring.ravel(), power.mean(0).ravel()) / np.bincount(ring.ravel())
    rings[:2] = 0, rings[2] / 2  # the choice of patches biases these, so they follow CT's ramp
    return Texture(rings, float(np.sqrt(rings[ring].mean())), flattest + PATCH // 2)
