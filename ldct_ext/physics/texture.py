"""Measure a slice's own noise in its flattest tissue."""

from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ldct_ext.scans.values import CEILING_HU, FLOOR_HU

PATCH, BLOCK = 16, 4
FEWEST_PATCHES = 48
BLUR = np.exp(-2.0 * np.arange(-2, 3) ** 2)  # a Gaussian of half a block
# A Tukey window, flat over its middle half.
TAPER = np.sin(np.pi / 2 * np.minimum(np.r_[1 : PATCH // 2 + 1, PATCH // 2 : 0 : -1] * 4 / (PATCH + 1), 1)) ** 2


@dataclass(frozen=True)
class Texture:
    power: np.ndarray  # mean noise power at radii of 0, 1, 2, ... cycles a patch
    deviation: float  # HU
    centres: np.ndarray  # (row, column) of the patches measured

    def amplitude(self, radius: np.ndarray) -> np.ndarray:
        return np.sqrt(np.interp(radius * PATCH, np.arange(len(self.power)), self.power))


def _window_sums(image: np.ndarray, weights: np.ndarray, step: int = 1) -> np.ndarray:
    """The sum under a square window with these weights along each side, at every `step`-th place where it fits."""
    for _ in range(2):
        places = len(image) - len(weights) + 1
        image = reduce(iadd, (weight * image[n : n + places : step] for n, weight in enumerate(weights))).T
    return image


def measure_texture(hu: np.ndarray) -> Texture | None:
    """None if the slice is too small, or has no region that is free of padding and clipping."""
    if min(hu.shape) < PATCH:
        return None
    # Anatomy shows most at the coarsest scales, and choosing by those alone leaves the rest of the spectrum unbiased.
    block, patch = np.ones(BLOCK, np.float32), np.ones(PATCH // BLOCK)
    clipped = _window_sums((hu <= FLOOR_HU) | (hu >= CEILING_HU), block, BLOCK)
    usable = _window_sums(clipped, patch) == 0
    blocks = _window_sums(hu, block / BLOCK, BLOCK)
    coarse = _window_sums(np.pad(blocks, len(BLUR) // 2, "symmetric"), BLUR / BLUR.sum())
    means = _window_sums(coarse, patch / len(patch))
    structure = _window_sums(coarse**2, patch / len(patch)) - means**2
    soft_tissue = usable & (means > -150) & (means < 250)
    chosen = soft_tissue if soft_tissue.sum() >= FEWEST_PATCHES else usable
    if not chosen.any():
        return None
    flattest = np.argwhere(chosen)[np.argsort(structure[chosen])[: max(FEWEST_PATCHES, chosen.sum() // 8)]] * BLOCK
    patches = sliding_window_view(hu, (PATCH, PATCH))[*flattest.T]

    window = np.outer(TAPER, TAPER)
    power = np.abs(np.fft.fft2((patches - patches.mean((1, 2), keepdims=True)) * window)) ** 2 / np.sum(window**2)
    cycles = np.fft.fftfreq(PATCH, 1 / PATCH)
    ring = np.hypot(cycles[:, None], cycles).round().astype(int)
    rings = np.bincount(ring.ravel(), power.mean(0).ravel()) / np.bincount(ring.ravel())
    rings[:2] = 0, rings[2] / 2  # the choice of patches biases these, so they follow CT's ramp
    return Texture(rings, float(np.sqrt(rings[ring].mean())), flattest + PATCH // 2)
