"""The feature similarity index (Zhang et al., 2011), on Kovesi's phase congruency."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy import fft

SCALES = ORIENTATIONS = 4
TINY = 1e-12


def similarity(a: np.ndarray, b: np.ndarray, constant: float) -> np.ndarray:
    return (2 * a * b + constant) / (a**2 + b**2 + constant)


def pooled(image: np.ndarray, factor: int) -> np.ndarray:
    rows, columns = (size // factor * factor for size in image.shape)
    blocks = [image[row:rows:factor, column:columns:factor] for row, column in np.ndindex(factor, factor)]
    return np.mean(blocks, axis=0)


def gradient_magnitude(image: np.ndarray, outer: int, middle: int) -> np.ndarray:
    """By 3x3 differences, smoothed across with the weights (outer, middle, outer)."""
    padded = np.pad(image, 1)
    down, across = padded[2:] - padded[:-2], (padded[:, 2:] - padded[:, :-2]).T
    down, across = (outer * (step[:, 2:] + step[:, :-2]) + middle * step[:, 1:-1] for step in (down, across))
    return np.sqrt(down**2 + across.T**2) / (2 * outer + middle)


@lru_cache(2)
def _log_gabor_bank(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Filters as (orientation, scale, rows, columns), and the noise gain of all scales over that of the finest."""
    u, v = (np.fft.fftfreq(size) * size / (size - size % 2) for size in shape)
    radius, angle = np.hypot(u[:, None], v), np.arctan2(-v, u[:, None])
    low_pass = 1 / (1 + (radius / 0.45) ** 30)
    radius[0, 0], low_pass[0, 0] = 1, 0
    wavelengths = 6 * 2.0 ** np.arange(SCALES)[:, None, None]
    radial = np.exp(-(np.log(radius * wavelengths) ** 2) / (2 * np.log(0.55) ** 2)) * low_pass
    turn = np.angle(np.exp(1j * (angle - np.arange(ORIENTATIONS)[:, None, None] * np.pi / ORIENTATIONS)))
    bank = np.exp(-(turn**2) / (2 * (np.pi / ORIENTATIONS / 1.2) ** 2))[:, None] * radial
    summed = fft.ifft2(bank.sum(1)).real
    return bank.astype(np.float32), np.prod(shape) * (summed**2).sum((1, 2)) / (bank[:, 0] ** 2).sum((1, 2))


def phase_congruency(image: np.ndarray) -> np.ndarray:
    bank, noise_gains = _log_gabor_bank(image.shape)
    energy, amplitude = np.zeros((2, *image.shape), np.float32)
    spectrum = fft.fft2(image).astype(np.complex64)
    for filters, noise_gain in zip(bank, noise_gains, strict=True):
        responses = fft.ifft2(spectrum * filters, overwrite_x=True)
        total, sizes = responses.sum(0), np.abs(responses)
        length = np.abs(total)
        # Each response adds its part along the total, and those parts sum to its length, and loses its part across.
        across = np.abs((responses * total.conj()).imag).sum(0) / (length + TINY)
        # Noise energy follows a Rayleigh distribution, whose scale the finest responses' median gives.
        rayleigh = np.sqrt(np.median(sizes[0] ** 2) / np.log(2) * noise_gain)
        threshold = float(rayleigh * (np.sqrt(np.pi / 2) + 2 * np.sqrt(2 - np.pi / 2)) / 1.7)
        energy += (length - across - threshold).clip(min=0)
        amplitude += sizes.sum(0)
    return (energy + TINY) / (amplitude + TINY)


def _features(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    small = 255 * pooled(image, max(1, round(min(image.shape) / 256)))
    return phase_congruency(small), gradient_magnitude(small, 3, 10)


def fsim_against(reference: np.ndarray) -> Callable[[np.ndarray], float]:
    reference_phase, reference_edges = _features(reference)

    def fsim(image: np.ndarray) -> float:
        phase, edges = _features(image)
        local = similarity(phase, reference_phase, 0.85) * similarity(edges, reference_edges, 160)
        return float(np.average(local, weights=np.maximum(phase, reference_phase)))

    return fsim
