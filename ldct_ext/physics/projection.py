"""CT noise, made in the projection domain.

Each ray gets the variance that its line integral implies, and the noise alone is filtered and back-projected. By the
Fourier slice theorem, a sector of neighbouring views back-projects to one wedge of the image's spectrum. So the
back-projection is one inverse FFT a sector, weighted at each pixel by the rays that cross it: streaks run along the
densest paths as in a real scan.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np
from scipy import fft
from scipy.sparse import csr_array

from ldct_ext.physics.sampling import centres, linear_taps, pooled, weighted_sums
from ldct_ext.scans.values import AIR_HU

VIEWS, SECTORS, DETECTORS = 60, 20, 128
WATER_PER_MM = 0.019
NEGLIGIBLE_POWER = 0.005  # as a share of the noise variance
ANGLES = (np.arange(VIEWS) - (VIEWS // SECTORS - 1) / 2) * np.pi / VIEWS  # sector k is centred on k pi / SECTORS
EACH_SECTOR = np.eye(SECTORS, dtype=np.float32)


@dataclass(frozen=True)
class Sinogram:
    line_integrals: np.ndarray  # (VIEWS, DETECTORS), over a field as wide as the slice's diagonal
    shape: tuple[int, int]

    @classmethod
    def of(cls, hu: np.ndarray, spacing_mm: float) -> "Sinogram":
        rows, columns = hu.shape
        field = float(np.hypot(rows, columns))
        scale = DETECTORS / int(field)
        coarse = pooled(hu.clip(AIR_HU, 3000), (ceil(rows * scale), ceil(columns * scale)))
        sums = _rays(hu.shape, coarse.shape) @ (WATER_PER_MM * (1 - coarse / AIR_HU)).ravel()
        return cls(sums.reshape(VIEWS, DETECTORS) * (field * spacing_mm / DETECTORS), (rows, columns))

    def ray_variance(self, bowtie: float, modulation: float) -> np.ndarray:
        """exp(line integral), evened out across the detector by a bowtie and across views by tube-current modulation.

        Each runs from 0, for none, to 1, for complete.
        """
        integrals = self.line_integrals.clip(max=12)  # scanners filter photon-starved rays
        thickest = integrals.max(1, keepdims=True)
        return np.exp((1 - bowtie) * (integrals - thickest) + (1 - modulation) * (thickest - thickest.mean()))

    def sector_deviation(self, variance: np.ndarray, block: int = 4) -> np.ndarray:
        """For each sector, and each square of `block` pixels a side, the standard deviation of the rays through it."""
        y, x = (centres(ceil(length / block)) * length / np.hypot(*self.shape) for length in self.shape)
        crossing = [
            np.interp(np.cos(angle) * x + np.sin(angle) * y[:, None], centres(DETECTORS), view)
            for angle, view in zip(ANGLES, variance, strict=True)
        ]
        return np.sqrt(np.reshape(crossing, (SECTORS, -1, len(y), len(x))).mean(1), dtype=np.float32)


@lru_cache(2)
def _rays(shape: tuple[int, int], grid: tuple[int, int]) -> csr_array:
    """Sums samples along each ray, from a slice that was pooled to `grid`."""
    along = centres(DETECTORS)
    across, cos, sin = along[:, None], np.cos(ANGLES)[:, None, None], np.sin(ANGLES)[:, None, None]
    (rows, by_row), (columns, by_column) = (
        linear_taps(((places * np.hypot(*shape) / length + 1) * count - 1) / 2, count)
        for places, length, count in zip(
            (across * sin + along * cos, across * cos - along * sin), shape, grid, strict=True
        )
    )
    pixels, weights = rows[:, None] * grid[1] + columns, by_row[:, None] * by_column
    pixels, weights = (np.moveaxis(each.reshape(4, -1, DETECTORS), 0, -1) for each in (pixels, weights))
    return weighted_sums(pixels, weights, grid[0] * grid[1])


@lru_cache(4)
def frequencies(shape: tuple[int, ...]) -> tuple[np.ndarray, csr_array]:
    """The radius of each rfft2 bin in cycles a pixel, and the matrix of its share in each sector."""
    vertical, horizontal = np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])
    sectors, shares = linear_taps(np.arctan2(vertical, horizontal).ravel() * SECTORS / np.pi + SECTORS, 2 * SECTORS)
    return np.hypot(vertical, horizontal), weighted_sums(sectors.T % SECTORS, shares.T, SECTORS)


def back_project(
    white: np.ndarray, amplitude: np.ndarray, deviation: Iterable[np.ndarray], mixes: np.ndarray = EACH_SECTOR
) -> np.ndarray:
    """Turn a slice of white noise into CT noise with the spectrum `amplitude` squared.

    `deviation` has a map for each of the `mixes` of sectors.
    """
    _, wedges = frequencies(white.shape)
    spectrum, noise = fft.rfft2(white) * amplitude.astype(np.float32), np.zeros_like(white)
    for mix, weights in zip(mixes, deviation, strict=True):
        noise += weights * fft.irfft2(spectrum * (wedges @ mix).reshape(spectrum.shape), white.shape, overwrite_x=True)
    return noise


def principal_mixes(deviation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The few mixes of sectors that hold nearly all of the noise, and their maps. Each costs one FFT."""
    maps = deviation.astype(np.float64)
    powers, directions = np.linalg.eigh(np.einsum("ayx,byx->ab", maps, maps))  # the weakest first
    strong = powers.cumsum() > NEGLIGIBLE_POWER * powers.sum()
    mixes, make_up = directions.T[strong].astype(np.float32), float(powers.sum() / powers[strong].sum()) ** 0.5
    return mixes, make_up * np.einsum("ms,syx->myx", mixes, deviation)


def kernel_amplitude(shape: tuple[int, ...], cutoff: float, order: float) -> np.ndarray:
    """The image-domain amplitude that the filter |f| exp(-(f / cutoff)^order) leaves."""
    f, _ = frequencies(shape)
    return np.sqrt(f) * np.exp(-((f / cutoff) ** order))
