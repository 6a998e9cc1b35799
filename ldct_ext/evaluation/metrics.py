"""Full-reference image metrics, for 2D images on [0, 1].

Several methods are scored against one reference, so the costly metrics do the reference's share of the work once.
"""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import torch
from monai.metrics import PSNRMetric
from monai.metrics.regression import compute_ssim_and_cs
from scipy import linalg, ndimage
from torch.nn import functional as F

from ldct_ext.evaluation.fsim import fsim_against, gradient_magnitude, pooled, similarity

METRICS = ("psnr", "ssim", "rmse", "gmsd", "fsim", "vif")
TISSUES_HU = {"lung": (-900, -600), "fat": (-150, -50), "soft": (0, 150), "bone": (300, 1500)}
SMALLEST_SIDE = 41  # what VIF's four scales need
HIGHEST_PSNR = 100.0  # so that one identical slice does not make a mean infinite
SSIM_WINDOW, SSIM_STRIPS = 11, 16
BAND_ROWS = 16
Metric = Callable[[np.ndarray], float]


def scorer(reference: np.ndarray) -> Callable[[np.ndarray], dict[str, float]]:
    """Gives all METRICS of an image against `reference`."""
    metrics: dict[str, Metric] = {
        "psnr": lambda image: psnr(image, reference),
        "ssim": lambda image: ssim(image, reference),
        "rmse": lambda image: rmse(image, reference),
        "gmsd": gmsd_against(reference),
        "fsim": fsim_against(reference),
        "vif": vif_against(reference),
    }
    return lambda image: {name: metrics[name](image) for name in METRICS}


def rmse(image: np.ndarray, reference: np.ndarray) -> float:
    return float(np.sqrt(np.mean((image - reference) ** 2)))


def psnr(image: np.ndarray, reference: np.ndarray) -> float:
    value = PSNRMetric(max_val=1)(*(torch.from_numpy(each)[None] for each in (image, reference)))
    return min(float(value), HIGHEST_PSNR)  # type: ignore[arg-type]


def ssim(image: np.ndarray, reference: np.ndarray) -> float:
    """Wang et al. (2004), with their 11x11 Gaussian window."""
    rows = len(image) - SSIM_WINDOW + 1
    height = -(-rows // SSIM_STRIPS)

    def strips(whole: np.ndarray) -> torch.Tensor:
        """Overlapping strips as channels, which PyTorch convolves several times faster than one image."""
        padded = F.pad(torch.from_numpy(whole).float(), (0, 0, 0, height * SSIM_STRIPS - rows))
        return padded.unfold(0, height + SSIM_WINDOW - 1, height).mT[None].contiguous(memory_format=torch.channels_last)

    local, _ = compute_ssim_and_cs(strips(image), strips(reference), 2, (SSIM_WINDOW,) * 2, (1.5, 1.5))
    return float(local.sum(-1).flatten()[:rows].mean() / local.shape[-1])


def gmsd_against(reference: np.ndarray) -> Metric:
    """Gradient magnitude similarity deviation (Xue et al., 2014). Lower is better."""

    def edges(image: np.ndarray) -> np.ndarray:
        return gradient_magnitude(pooled(np.pad(image, [(0, size % 2) for size in image.shape]), 2), 1, 1)

    reference_edges = edges(reference)
    return lambda image: float(similarity(edges(image), reference_edges, 170 / 255**2).std())


@cache
def _gaussian_band(radius: int) -> np.ndarray:
    """The matrix that smooths BAND_ROWS rows, from those and `radius` more on each side."""
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) * 5 / (2 * radius + 1)) ** 2)
    return linalg.convolution_matrix(weights / weights.sum(), BAND_ROWS + 2 * radius, "valid")


def _local_mean(image: np.ndarray, radius: int) -> np.ndarray:
    """Wherever VIF's Gaussian window fits. Small matrix products are several times faster than SciPy's filter."""
    band = _gaussian_band(radius)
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
