"""Full-reference image metrics, for 2D images on [0, 1]. Each takes the image, then the reference."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from ldct_ext.evaluation.fsim import fsim, gradient_magnitude, pooled, similarity

TISSUES_HU = {"lung": (-900, -600), "fat": (-150, -50), "soft": (0, 150), "bone": (300, 1500)}
SMALLEST_SIDE = 41  # what VIF's four scales need


def rmse(image: np.ndarray, reference: np.ndarray) -> float:
    return float(np.sqrt(np.mean((image - reference) ** 2)))


def psnr(image: np.ndarray, reference: np.ndarray) -> float:
    """Capped at 100 dB, so that one identical slice does not make a mean infinite."""
    return float(-20 * np.log10(max(rmse(image, reference), 1e-5)))


def _local_mean(image: np.ndarray, sigma: float, radius: int) -> np.ndarray:
    return ndimage.gaussian_filter(image, sigma, radius=radius)[radius:-radius, radius:-radius]


def _moments(x: np.ndarray, y: np.ndarray, sigma: float, radius: int) -> tuple[np.ndarray, ...]:
    """Local means, variances and covariance, wherever the Gaussian window fits."""
    mean_x, mean_y, xx, yy, xy = (_local_mean(term, sigma, radius) for term in (x, y, x * x, y * y, x * y))
    return mean_x, mean_y, xx - mean_x**2, yy - mean_y**2, xy - mean_x * mean_y


def ssim(image: np.ndarray, reference: np.ndarray) -> float:
    """Wang et al. (2004), with their 11x11 Gaussian window."""
    mean_x, mean_y, variance_x, variance_y, covariance = _moments(image, reference, 1.5, 5)
    structure = (2 * covariance + 0.03**2) / (variance_x + variance_y + 0.03**2)
    return float(np.mean(similarity(mean_x, mean_y, 0.01**2) * structure))


def gmsd(image: np.ndarray, reference: np.ndarray) -> float:
    """Gradient magnitude similarity deviation (Xue et al., 2014). Lower is better."""
    even = [(0, size % 2) for size in image.shape]
    a, b = (gradient_magnitude(pooled(np.pad(x, even), 2), smoothing=(1, 1, 1)) for x in (image, reference))
    return float(similarity(a, b, 170 / 255**2).std())


def vif(image: np.ndarray, reference: np.ndarray) -> float:
    """Visual information fidelity in the pixel domain, over four scales (Sheikh and Bovik, 2006)."""
    x, y, visual_noise, tiny = image * 255, reference * 255, 2.0, 1e-8
    kept = available = tiny
    for radius in (8, 4, 2, 1):
        sigma = (2 * radius + 1) / 5
        if radius < 8:
            x, y = (_local_mean(each, sigma, radius)[::2, ::2] for each in (x, y))
        _, _, variance_x, variance_y, covariance = _moments(x, y, sigma, radius)
        variance_y = np.where(variance_y < tiny, 0, variance_y)
        gain = (covariance / (variance_y + tiny)).clip(min=0)
        distortion = (variance_x - gain * covariance).clip(min=tiny)
        kept += np.log10(1 + gain**2 * variance_y / (distortion + visual_noise)).sum()
        available += np.log10(1 + variance_y / visual_noise).sum()
    return float(kept / available)


METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "psnr": psnr,
    "ssim": ssim,
    "rmse": rmse,
    "gmsd": gmsd,
    "fsim": fsim,
    "vif": vif,
}


def tissue_masks(reference_hu: np.ndarray) -> dict[str, np.ndarray]:
    """The interior of each tissue. Tissues are found on a smoothed image, so that noise does not choose the pixels."""
    smooth = ndimage.uniform_filter(reference_hu, 9)
    return {
        name: ndimage.minimum_filter((smooth > low) & (smooth < high), 5) for name, (low, high) in TISSUES_HU.items()
    }
