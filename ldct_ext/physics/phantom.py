"""A body-like phantom, for the demo and for tests."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import ndimage

from ldct_ext.physics.projection import Sinogram, back_project, kernel_amplitude
from ldct_ext.physics.sampling import enlarged
from ldct_ext.physics.simulation import BOWTIE, MODULATION
from ldct_ext.scans.values import AIR_HU, FLOOR_HU

FIELD_MM = 380.0
# Centre x, y and half-axes x, y in millimetres, and HU. Later ellipses cover earlier ones.
ABDOMEN = (
    (0, 0, 165, 120, -100),  # fat
    (0, 0, 150, 105, 50),  # muscle
    (0, -4, 138, 92, -90),
    (-62, -14, 68, 64, 110),  # liver
    (98, 14, 28, 42, 115),  # spleen
    (46, -44, 40, 28, 20),  # stomach, and its gas
    (46, -54, 26, 11, -950),
    (52, 52, 19, 24, 170),  # kidney
    (12, 24, 11, 11, 220),  # aorta
    (0, 62, 22, 20, 700),  # vertebra
    (0, 62, 19, 17, 220),
    (0, 92, 5, 12, 600),
    (-141, 20, 4, 9, 800),  # ribs
    (141, 20, 4, 9, 800),
    (-80, -34, 8, 8, 75),  # liver lesions
    (-50, 6, 5, 5, 70),
    (-94, 6, 3, 3, 60),
    (-44, -34, 4, 4, 180),  # vessels
    (-70, 24, 2, 2, 180),
)


def body_phantom(size: int = 512) -> np.ndarray:
    """A noise-free abdominal slice in HU, FIELD_MM across."""
    y, x = (np.indices((size, size)) + 0.5 - size / 2) * FIELD_MM / size
    hu = np.full((size, size), AIR_HU, dtype=np.float32)
    for centre_x, centre_y, half_x, half_y, value in ABDOMEN:
        hu[np.hypot((x - centre_x) / half_x, (y - centre_y) / half_y) < 1] = value
    return ndimage.gaussian_filter(hu, 0.8)


def noise_fields(
    hu: np.ndarray, spacing_mm: float, whites: Iterable[np.ndarray], cutoff: float = 0.35
) -> Iterator[np.ndarray]:
    """From each slice of white noise, what a scanner would add to the phantom, scaled to 1 HU over the body."""
    sinogram = Sinogram.of(hu, spacing_mm)
    deviation = enlarged(sinogram.sector_deviation(sinogram.ray_variance(BOWTIE, MODULATION)), hu.shape)
    amplitude = kernel_amplitude(hu.shape, cutoff, order=2.5)
    for white in whites:
        noise = back_project(white, amplitude, deviation)
        yield noise / noise[hu > -500].std()


def scanned(hu: np.ndarray, spacing_mm: float, noise_hu: float, seed: int = 0, cutoff: float = 0.35) -> np.ndarray:
    """The phantom as a scanner would give it, with `noise_hu` of noise over the body."""
    white = np.random.default_rng(seed).standard_normal(hu.shape, dtype=np.float32)
    (noise,) = noise_fields(hu, spacing_mm, [white], cutoff)
    return np.maximum(hu + noise_hu * noise, FLOOR_HU)
