"""Image-quality estimators in the manner of AAPM TG-233. Frequencies are in cycles a millimetre."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage


class Pair[T](NamedTuple):
    """The same thing without and with denoising."""

    input: T
    output: T

    def map[U](self, function: Callable[[T], U]) -> "Pair[U]":
        return Pair(function(self.input), function(self.output))


class Curve(NamedTuple):
    frequency: np.ndarray
    value: np.ndarray

    def mean_frequency(self) -> float:
        return float(self.frequency @ self.value / max(self.value.sum(), 1e-12))

    def falls_to(self, level: float) -> float:
        """The first frequency at which the curve is down to `level`, or else its last."""
        below = int(np.argmax(self.value < level))
        pair = [below, below - 1]
        return float(np.interp(level, self.value[pair], self.frequency[pair]) if below else self.frequency[-1])


class Noise(NamedTuple):
    hu: float
    mean_frequency: float
    spectrum: Curve

    @classmethod
    def of(cls, regions: np.ndarray, spacing_mm: float) -> "Noise":
        spectrum = noise_power_spectrum(detrended(regions), spacing_mm)
        return cls(noise_hu(regions), spectrum.mean_frequency(), spectrum)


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
    taper = np.cos(np.pi / 2 * ((places[1:] - rod_mm) / reach) ** 4)  # it spares the edge itself
    line = np.diff(values) * taper
    frequency = np.linspace(0, 0.5 / spacing_mm, 65)
    response = np.abs(np.exp(-2j * np.pi * np.outer(frequency, (places[1:] + places[:-1]) / 2)) @ line)
    return Curve(frequency, response / response[0])


def spot_contrast(images: np.ndarray, diameter_pixels: float) -> np.ndarray:
    """At each pixel of uniform, zero-mean slices, the mean over a disc."""
    reach = int(diameter_pixels // 2)
    disc = distances((2 * reach + 1,) * 2, (reach, reach), 1) <= diameter_pixels / 2
    return ndimage.correlate(images, disc[None] / disc.sum())


def spots(contrast: np.ndarray, threshold_hu: float, diameter_pixels: float) -> np.ndarray:
    """The centres of bright and dark spots."""
    size, width = np.abs(contrast), 2 * int(diameter_pixels // 2) + 1
    return (size >= threshold_hu) & (size == ndimage.maximum_filter(size, (1, width, width)))
