"""Training transforms. Each draws from the sample's own generator.

"full" and "low" are lists of one slice, or of three with None for a missing neighbour. "low" is None until simulated.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform
from scipy import fft, ndimage

from ldct_ext.physics.projection import back_project, kernel_amplitude
from ldct_ext.scans.values import FLOOR_HU

Sample = dict[str, Any]


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def blurred_ellipse(rng: np.random.Generator, shape: tuple[int, int], centre: np.ndarray, radius: float) -> np.ndarray:
    y, x = (np.arange(size, dtype=np.float32) - np.float32(middle) for size, middle in zip(shape, centre, strict=True))
    stretch, shear = log_uniform(rng, 0.7, 1.4), rng.uniform(-0.4, 0.4)
    inside = ((x + shear * y[:, None]) * stretch) ** 2 + (y[:, None] / stretch) ** 2 < radius**2
    return ndimage.gaussian_filter(inside.astype(np.float32), rng.uniform(0.5, 1.2))


def each_image(sample: Sample, change: Any) -> Sample:
    """Apply change(image, offset from the centre slice) to both doses."""
    return sample | {
        key: [None if image is None else change(image, n - len(images) // 2) for n, image in enumerate(images)]
        for key in ("full", "low")
        if (images := sample[key])
    }


@dataclass
class RandBodyPatch(Transform):
    """Cuts a square patch, usually centred in soft tissue. A slice smaller than the patch is padded with air."""

    size: int
    soft_tissue_share: float = 0.7

    def __call__(self, sample: Sample) -> Sample:
        rng, centre = sample["rng"], sample["full"][len(sample["full"]) // 2]
        points = rng.integers(centre.shape, size=(64, 2))
        values = centre[*points.T]
        wanted = (values > -30) & (values < 250) if rng.random() < self.soft_tissue_share else values > -950
        corner = (points[wanted.argmax()] - self.size // 2).clip(max=np.array(centre.shape) - self.size).clip(min=0)
        window = tuple(slice(start, start + self.size) for start in corner.tolist())

        def cut(image: np.ndarray, _: int) -> np.ndarray:
            patch = np.full((self.size, self.size), FLOOR_HU, dtype=np.float32)
            patch[: image.shape[0], : image.shape[1]] = image[window]
            return patch

        return each_image(sample, cut) | {"window": window}


@dataclass
class RandDropNeighbours(Transform):
    """Hides both neighbours, or one, so that lone slices and the ends of a stack are trained too."""

    both: float = 0.4
    each: float = 0.1

    def __call__(self, sample: Sample) -> Sample:
        rng = sample["rng"]
        hidden = (rng.random() < self.both) | (rng.random(3) < self.each)
        return each_image(sample, lambda image, offset: None if offset and hidden[offset] else image)


@dataclass
class RandLesion(Transform):
    """Adds an ellipse of either sign, often to the centre slice alone, so that neighbours cannot outvote one."""

    prob: float = 0.5
    diameter_mm: tuple[float, float] = (2, 16)
    contrast_hu: tuple[float, float] = (10, 150)
    bright_share: float = 0.5

    def __call__(self, sample: Sample) -> Sample:
        rng = sample["rng"]
        if rng.random() >= self.prob:
            return sample
        shape = sample["full"][len(sample["full"]) // 2].shape
        radius = log_uniform(rng, *self.diameter_mm) / 2 / sample["spacing"]
        contrast = log_uniform(rng, *self.contrast_hu) * (1 if rng.random() < self.bright_share else -1)
        lesion = contrast * blurred_ellipse(rng, shape, rng.uniform(0, shape), radius)
        in_neighbours = rng.random(3, dtype=np.float32) * (rng.random() < 0.5)
        return each_image(sample, lambda image, offset: image + lesion * (in_neighbours[offset] if offset else 1))


@dataclass
class RandLowDose(Transform):
    """Makes a low-dose patch from a routine one, with a random kernel, bowtie, modulation and size of noise.

    The target keeps enough of the added noise to hold `kept` of the input's. By photon count a full-dose scan holds
    a quarter of a quarter-dose scan's, and real pairs show less. Neighbours share noise, as overlapping slices do.
    A real pair passes through unchanged.
    """

    noise_hu: tuple[float, float] = (3, 120)
    kept: float = 0.19
    most_shared: float = 0.6
    usual_hu: tuple[float, float] = (12, 55)  # what low-dose scans mostly have
    usual_share: float = 0.5

    def __call__(self, sample: Sample) -> Sample:
        if sample["low"]:
            return sample
        rng, routine, own = sample["rng"], sample["full"], sample["own_noise"]
        middle = len(routine) // 2
        shape, present = routine[middle].shape, [n for n, image in enumerate(routine) if image is not None]

        white = rng.standard_normal((len(present), *shape), dtype=np.float32)
        shared = max(0.0, rng.uniform(-0.1, self.most_shared))
        centre = white[present.index(middle)].copy()
        white = shared * centre + (1 - shared**2) ** 0.5 * white
        white[present.index(middle)] = centre

        kernel = kernel_amplitude(
            shape,
            cutoff=log_uniform(rng, 0.21, 0.85),
            order=log_uniform(rng, 1.6, 5),
            boost=rng.uniform(0, 0.8) if rng.random() < 0.25 else 0,
            floor=rng.uniform(0, 0.04),
            interpolated=rng.random() < 0.4,
        )
        rays = sample["sinogram"].ray_variance(bowtie=rng.uniform(0, 0.6), modulation=rng.uniform(0, 0.8))
        deviation = sample["sinogram"].sector_deviation(rays, sample["window"])
        noise = back_project(torch.from_numpy(white), kernel, deviation).numpy()

        least = min(max(self.noise_hu[0], 1.7 * own), self.noise_hu[1])
        added = max(log_uniform(rng, least, self.noise_hu[1]), log_uniform(rng, least, max(least, 25)))
        if rng.random() < self.usual_share:
            added = max(log_uniform(rng, *self.usual_hu), least)
        if sample["quiet"] and rng.random() < 0.5:  # else no input would be as quiet, and keep its fine anatomy
            added = max(own, 1) * log_uniform(rng, 0.5, 1.7)
        noise *= added / noise.std()
        share = max(0.0, self.kept - (1 - self.kept) * (own / added) ** 2)
        floor = FLOOR_HU if rng.random() < 0.7 else -np.inf  # most scanners clip there
        low, full = list(routine), list(routine)
        for n, field in zip(present, noise, strict=True):
            low[n], full[n] = np.maximum(routine[n] + field, floor), np.maximum(routine[n] + share * field, floor)
        return sample | {"low": low, "full": full}


class RandOrientation(Transform):
    """One of the eight flips and turns, with the neighbours either way round."""

    def __call__(self, sample: Sample) -> Sample:
        rows, columns, slices, turn = sample["rng"].integers(2, size=4) * 2 - 1
        sample = each_image(sample, lambda image, _: (image.T if turn < 0 else image)[::rows, ::columns])
        return sample | {key: sample[key][::slices] for key in ("full", "low")}


class ToImageAndLabel(Transform):
    def __call__(self, sample: Sample) -> dict[str, torch.Tensor]:
        label = np.array(sample["full"][len(sample["full"]) // 2], dtype=np.float32, order="C")
        image = np.array(
            [np.full_like(label, np.nan) if low is None else low for low in sample["low"]], dtype=np.float32
        )
        return {"image": torch.from_numpy(image), "label": torch.from_numpy(label[None])}


@dataclass
class ToImageLabelAndLesions(ToImageAndLabel):
    """Also gives "lesions" to add to the image, one a channel: ellipses of either sign, hard to see in its noise.

    Args:
        spacing: the millimetres that a pixel is taken to be.
        signal_to_noise: a lesion's contrast over the noise at its own scale. `plain_share` of them are far plainer.
    """

    spacing: float
    count: int = 4
    diameter_mm: tuple[float, float] = (1.5, 12)
    signal_to_noise: tuple[float, float] = (1.7, 4)
    plain_share: float = 0.15

    def __call__(self, sample: Sample) -> dict[str, torch.Tensor]:
        rng, tensors = sample["rng"], super().__call__(sample)
        noise = (tensors["image"][len(tensors["image"]) // 2] - tensors["label"][0]).numpy()
        spectrum, lesions = fft.rfft2(noise), []
        for _ in range(self.count):
            radius = max(rng.uniform(*self.diameter_mm) / 2 / self.spacing, 1.2)  # so that it covers a pixel
            shape = blurred_ellipse(rng, noise.shape, rng.uniform(0, np.subtract(noise.shape, 1)), radius)
            noise_at_its_scale = fft.irfft2(spectrum * fft.rfft2(shape)).std() / np.square(shape).sum()
            ratio = log_uniform(rng, *self.signal_to_noise) * rng.choice([-1, 1])
            ratio *= rng.uniform(1, 4) if rng.random() < self.plain_share else 1
            lesions.append(ratio * max(noise_at_its_scale, 0.1) * shape)
        return tensors | {"lesions": torch.from_numpy(np.array(lesions, dtype=np.float32))}
