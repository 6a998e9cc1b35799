"""The feature similarity index (Zhang et al., 2011), on Kovesi's phase congruency."""

from functools import lru_cache

import numpy as np
from scipy import fft, ndimage

SCALES = ORIENTATIONS = 4
TINY = 1e-12


def similarity(a: np.ndarray, b: np.ndarray, constant: float) -> np.ndarray:
    return (2 * a * b + constant) / (a**2 + b**2 + constant)


def pooled(image: np.ndarray, factor: int) -> np.ndarray:
    rows, columns = (size // factor for size in image.shape)
    return image[: rows * factor, : columns * factor].reshape(rows, factor, columns, factor).mean((1, 3))


def gradient_magnitude(image: np.ndarray, smoothing: tuple[int, int, int]) -> np.ndarray:
    kernel = np.outer(smoothing, (1, 0, -1)) / sum(smoothing)
    return np.hypot(*(ndimage.correlate(image, each, mode="constant") for each in (kernel, kernel.T)))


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
    return bank, np.prod(shape) * (summed**2).sum((1, 2)) / (bank[:, 0] ** 2).sum((1, 2))


def phase_congruency(image: np.ndarray) -> np.ndarray:
    bank, noise_gains = _log_gabor_bank(image.shape)
    energy, amplitude = np.zeros((2, *image.shape))
    spectrum = fft.fft2(image)
    for filters, noise_gain in zip(bank, noise_gains, strict=True):
        responses = fft.ifft2(spectrum * filters)
        total, sizes = responses.sum(0), np.abs(responses)
        aligned = responses * (total.conj() / (np.abs(total) + TINY))
        # Noise energy follows a Rayleigh distribution, whose scale the finest responses' median gives.
        rayleigh = np.sqrt(np.median(sizes[0] ** 2) / np.log(2) * noise_gain)
        threshold = rayleigh * (np.sqrt(np.pi / 2) + 2 * np.sqrt(2 - np.pi / 2)) / 1.7
        energy += ((aligned.real - np.abs(aligned.imag)).sum(0) - threshold).clip(min=0)
        amplitude += sizes.sum(0)
    return (energy + TINY) / (amplitude + TINY)


def fsim(image: np.ndarray, reference: np.ndarray) -> float:
    pair = [pooled(255 * each, max(1, round(min(image.shape) / 256))) for each in (image, reference)]
    phase_a, phase_b = map(phase_congruency, pair)
    edges_a, edges_b = (gradient_magnitude(each, smoothing=(3, 10, 3)) for each in pair)
    local = similarity(phase_a, phase_b, 0.85) * similarity(edges_a, edges_b, 160)
    return float(np.average(local, weights=np.maximum(phase_a, phase_b)))
