"""Full-reference image metrics, for 2D images on [0, 1].

Several methods are scored against one reference, so the costly metrics do the reference's share of the work once.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
from scipy import linalg, ndimage

from ldct_ext.evaluation.fsim import fsim_against, gradient_magnitude, pooled, similarity

METRICS = ("psnr", "ssim", "rmse", "gmsd", "fsim", "vif")
TISSUES_HU = {"lung": (-900, -600), "fat": (-150, -50), "soft": (0, 150), "bone": (300, 1500)}
SMALLEST_SIDE = 41  # what VIF's four scales need
HIGHEST_PSNR = 100.0  # so that one identical slice does not make a mean infinite
BAND_ROWS = 16
Metric = Callable[[np.ndarray], float]


def scorer(reference: np.ndarray) -> Callable[[np.ndarray], dict[str, float]]:
    """Gives all METRICS of an image against `reference`."""
    metrics: dict[str, Metric] = {
        "psnr": lambda image: psnr(image, reference),
        "ssim": ssim_against(reference),
        "rmse": lambda image: rmse(image, reference),
        "gmsd": gmsd_against(reference),
        "fsim": fsim_against(reference),
        "vif": vif_against(reference),
    }
    return lambda image: {name: metrics[name](image) for name in METRICS}


def rmse(image: np.ndarray, reference: np.ndarray) -> float:
    return float(np.sqrt(np.mean((image - reference) ** 2)))


def psnr(image: np.ndarray, reference: np.ndarray) -> float:
    return float(-20 * np.log10(max(rmse(image, reference), 10 ** (-HIGHEST_PSNR / 20))))


def ssim_against(reference: np.ndarray) -> Metric:
    """Wang et al. (2004), with their 11x11 Gaussian window."""
    local_mean = partial(_local_mean, radius=5, deviation=1.5)
    mean_y = local_mean(reference)
    variance_y = local_mean(reference**2) - mean_y**2

    def ssim(image: np.ndarray) -> float:
        mean_x = local_mean(image)
        variance_x, covariance = local_mean(image**2) - mean_x**2, local_mean(image * reference) - mean_x * mean_y
        structure = (2 * covariance + 0.03**2) / (variance_x + variance_y + 0.03**2)
        return float(np.mean(similarity(mean_x, mean_y, 0.01**2) * structure))

    return ssim


def gmsd_against(reference: np.ndarray) -> Metric:
    """Gradient magnitude similarity deviation (Xue et al., 2014). Lower is better."""

    def edges(image: np.ndarray) -> np.ndarray:
        return gradient_magnitude(pooled(np.pad(image, [(0, size % 2) for size in image.shape]), 2), 1, 1)

    reference_edges = edges(reference)
    return lambda image: float(similarity(edges(image), reference_edges, 170 / 255**2).std())


@cache
def _gaussian_band(radius: int, deviation: float) -> np.ndarray:
    """The matrix that smooths BAND_ROWS rows, from those and `radius` more on each side."""
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2)
    return linalg.convolution_matrix(weights / weights.sum(), BAND_ROWS + 2 * radius, "valid")


def _local_mean(image: np.ndarray, radius: int, deviation: float | None = None) -> np.ndarray:
    """Wherever a Gaussian window fits, by default VIF's. Small matrix products are far faster than SciPy's filter."""
    band = _gaussian_band(radius, deviation or (2 * radius + 1) / 5)
    for _ in range(2):
        smooth = np.empty((len(image) - 2 * radius, image.shape[1]))
        for top in range(0, len(smooth), BAND_ROWS):
            rows = smooth[top : top + BAND_ROWS]
            np.matmul(band[: len(rows), : len(rows) + 2 * radius], image[top : top + len(band.T)], out=rows)
        image = smooth.T
    return image


def _vif_scales(image: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """At each scale: the window's radius, the image on 0 to 255, and its local mean and variance."""
    image = image * 255
    for radius in (8, 4, 2, 1):
        if radius < 8:
            image = np.ascontiguousarray(_local_mean(image, radius)[::2, ::2])
        mean = _local_mean(image, radius)
        yield radius, image, mean, _local_mean(image**2, radius) - mean**2


def vif_against(reference: np.ndarray) -> Metric:
    """Visual information fidelity in the pixel domain, over four scales (Sheikh and Bovik, 2006)."""
    visual_noise, tiny = 2.0, 1e-8
    scales = [(y, mean, variance * (variance >= tiny)) for _, y, mean, variance in _vif_scales(reference)]
    available = tiny + sum(np.log10(1 + variance / visual_noise).sum() for *_, variance in scales)

    def vif(image: np.ndarray) -> float:
        conveyed = tiny
        for (radius, x, mean_x, variance_x), (y, mean_y, variance_y) in zip(_vif_scales(image), scales, strict=True):
            covariance = _local_mean(x * y, radius) - mean_x * mean_y
            gain = (covariance / (variance_y + tiny)).clip(min=0)
            distortion = (variance_x - gain * covariance).clip(min=tiny)
            conveyed += np.log10(1 + gain**2 * variance_y / (distortion + visual_noise)).sum()
        return float(conveyed / available)

    return vif


def tissue_masks(reference_hu: np.ndarray) -> dict[str, np.ndarray]:
    """The interior of each tissue. Tissues are found on a smoothed image, so that noise does not choose the pixels."""
    smooth = ndimage.uniform_filter(reference_hu, 9)
    return {name: _interior((smooth > low) & (smooth < high)) for name, (low, high) in TISSUES_HU.items()}


def _interior(mask: np.ndarray) -> np.ndarray:
    """The pixels whose 5x5 surroundings are all in the mask."""
    padded = np.pad(mask, 2, mode="edge")
    down = np.all([padded[shift : shift + mask.shape[0]] for shift in range(5)], axis=0)
    return np.all([down[:, shift : shift + mask.shape[1]] for shift in range(5)], axis=0)
