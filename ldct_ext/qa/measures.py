"""Image-quality estimators in the manner of AAPM TG-233. Frequencies are in cycles a millimetre."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special, stats

CHANNELS = 6


class Curve(NamedTuple):
    frequency: np.ndarray
    value: np.ndarray

    def mean_frequency(self) -> float:
        return float(self.frequency @ self.value / max(self.value.sum(), 1e-12))

    def falls_to(self, level: float) -> float | None:
        """The first frequency at which the curve is down to `level`."""
        below = int(np.argmax(self.value < level))
        pair = [below, below - 1]
        return float(np.interp(level, self.value[pair], self.frequency[pair])) if below else None


def distances(shape: tuple[int, ...], centre: tuple[float, float], spacing: float | tuple[float, float]) -> np.ndarray:
    """Millimetres from a point that is given in pixels."""
    steps = np.broadcast_to(spacing, 2)
    return np.hypot((np.arange(shape[0])[:, None] - centre[0]) * steps[0], (np.arange(shape[1]) - centre[1]) * steps[1])


def detrended(regions: np.ndarray) -> np.ndarray:
    """Square regions less their best quadratic surface."""
    y, x = np.indices(regions.shape[1:]).reshape(2, -1) / regions.shape[1]
    basis, _ = np.linalg.qr(np.column_stack([np.ones_like(x), x, y, x * x, x * y, y * y]))
    flat = regions.reshape(len(regions), -1)
    return (flat - flat @ basis @ basis.T).reshape(regions.shape)


def noise_hu(regions: np.ndarray) -> float:
    """The median standard deviation of regions of tissue, which passes over the few that hold a vessel."""
    return float(np.median(detrended(regions).std((1, 2))))


def noise_power_spectrum(noise: np.ndarray, spacing_mm: float) -> Curve:
    """The radial mean, in HU^2 mm^2, over square regions that hold noise alone."""
    size = noise.shape[-1]
    power = (np.abs(np.fft.fft2(noise)) ** 2).mean(0) * (spacing_mm / size) ** 2
    cycles = np.fft.fftfreq(size, 1 / size)
    ring = np.hypot(cycles[:, None], cycles).round().astype(int).ravel()
    rings = (np.bincount(ring, power.ravel()) / np.bincount(ring))[: size // 2 + 1]
    return Curve(np.arange(len(rings)) / (size * spacing_mm), rings)


def task_transfer_function(image: np.ndarray, radii: np.ndarray, rod_mm: float, spacing_mm: float) -> Curve:
    """From the circular edge of a rod of radius `rod_mm`, where `radii` is each pixel's distance from its axis."""
    reach, step = 0.7 * rod_mm, spacing_mm / 4
    near = np.abs(radii - rod_mm) < reach
    bins = (radii[near] / step).astype(int)
    counts = np.bincount(bins)
    places, values = (np.bincount(bins, each[near])[counts > 0] / counts[counts > 0] for each in (radii, image))
    line = np.diff(values) * np.cos(
        np.pi / 2 * ((places[1:] - rod_mm) / reach) ** 4
    )  # the taper spares the edge itself
    frequency = np.linspace(0, 0.5 / spacing_mm, 65)
    response = np.abs(np.exp(-2j * np.pi * np.outer(frequency, (places[1:] + places[:-1]) / 2)) @ line)
    return Curve(frequency, response / response[0])


def detectability(present: np.ndarray, absent: np.ndarray, width_pixels: float) -> dict[str, float | list[float]]:
    """d' and AUC of a Hotelling observer on Laguerre-Gauss channels, with bootstrap 95% intervals.

    The regions are centred on the signal. Each half of them is scored by the template learnt on the other half.
    """
    size = present.shape[-1]
    u = 2 * np.pi * (distances((size, size), (size // 2, size // 2), 1).ravel() / width_pixels) ** 2
    channels = np.stack([np.exp(-u / 2) * special.eval_laguerre(order, u) for order in range(CHANNELS)], axis=1)
    classes = [regions.reshape(len(regions), -1) @ channels for regions in (present, absent)]
    scores: list[list[float]] = [[], []]
    for half in (0, 1):
        a, b = (responses[half::2] for responses in classes)
        template = np.linalg.lstsq(np.cov(a.T) + np.cov(b.T), a.mean(0) - b.mean(0))[0]
        for collected, responses in zip(scores, classes, strict=True):
            collected.extend((responses[1 - half :: 2] - b.mean(0)) @ template / (b @ template).std())

    def d_prime(a: np.ndarray, b: np.ndarray, axis: int = -1) -> np.ndarray:
        return (a.mean(axis) - b.mean(axis)) / np.sqrt((a.var(axis, ddof=1) + b.var(axis, ddof=1)) / 2)

    def auc(a: np.ndarray, b: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.mannwhitneyu(a, b, axis=axis).statistic / (a.shape[axis] * b.shape[axis])

    result: dict[str, float | list[float]] = {}
    samples = [np.array(each) for each in scores]
    for figure in (d_prime, auc):
        resampled = stats.bootstrap(samples, figure, n_resamples=400, method="percentile", rng=np.random.default_rng(0))
        result[figure.__name__] = float(figure(samples[0], samples[1]))
        result[f"{figure.__name__}_ci95"] = [float(end) for end in resampled.confidence_interval]
    return result


def spot_contrast(images: np.ndarray, diameter_pixels: float) -> np.ndarray:
    """At each pixel of uniform, zero-mean slices, the mean over a disc."""
    reach = int(diameter_pixels // 2)
    disc = distances((2 * reach + 1,) * 2, (reach, reach), 1) <= diameter_pixels / 2
    return ndimage.correlate(images, disc[None] / disc.sum())


def spots(contrast: np.ndarray, threshold_hu: float, diameter_pixels: float) -> np.ndarray:
    """The centres of bright and dark spots."""
    size, width = np.abs(contrast), 2 * int(diameter_pixels // 2) + 1
    return (size >= threshold_hu) & (size == ndimage.maximum_filter(size, (1, width, width)))
