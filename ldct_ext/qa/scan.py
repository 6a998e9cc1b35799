"""Tests on a user's own scans: lesions inserted into a patient, and the noise and CT numbers of a phantom."""

from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from scipy import ndimage

from ldct_ext.denoiser.module import Denoiser
from ldct_ext.errors import InputError
from ldct_ext.qa import measures
from ldct_ext.qa.simulated import REGION, Figures, noise_figures, regions
from ldct_ext.scans.catalogue import find_scans
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import check_hounsfield, measured

LESIONS = list(product((3, 4, 6, 10), (-40, -20, 20, 40)))  # mm and HU
MOST_SLICES, SEPARATION_MM = 24, 22.0
Example = dict[str, np.ndarray]


def _sampled(path: Path) -> tuple[Stack, list[int]]:
    """The longest stack under `path`, and evenly spread slices of it, the middle one first."""
    stack = max((stack for scan in find_scans(path) for stack in scan.stacks), key=len)
    count = min(MOST_SLICES, len(stack))
    indices = sorted(
        (int((n + 0.5) * len(stack) / count) for n in range(count)), key=lambda n: abs(n - len(stack) // 2)
    )
    middle = stack.read(indices[0])
    check_hounsfield(middle, path)
    return stack, indices


def _evenness(hu: np.ndarray, spacing_mm: float, blur_mm: float, across_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """The smoothed slice, and how far it varies around each pixel."""
    smooth, size = ndimage.gaussian_filter(hu, blur_mm / spacing_mm), max(3, round(across_mm / spacing_mm))
    spread = ndimage.maximum_filter(smooth, size, mode="constant", cval=np.inf) - ndimage.minimum_filter(smooth, size)
    return smooth, np.where(measured(hu), spread, np.inf)


def _apart(free: np.ndarray, pixels: float) -> list[tuple[int, int]]:
    candidates, sites = np.random.default_rng(0).permutation(np.argwhere(free)), []
    while len(candidates):
        sites.append((int(candidates[0, 0]), int(candidates[0, 1])))
        candidates = candidates[np.abs(candidates - candidates[0]).max(1) >= pixels]
    return sites


def lesion_tests(denoiser: Denoiser, path: Path) -> tuple[list[Figures], Example]:
    """The share of contrast that each kind of lesion keeps. Each is in one slice only, which is the hardest case."""
    stack, indices = _sampled(path)
    spacing, kept, placed, examples = float(np.mean(stack.spacing)), defaultdict(list), 0, []
    for index in indices:
        plain = stack.neighbourhood(index, stack.read)
        smooth, spread = _evenness(plain[1], spacing, 2.5, 14)
        marked, masks = plain.copy(), []
        for site in _apart((spread < 35) & (smooth > 10) & (smooth < 250), SEPARATION_MM / spacing):
            diameter, contrast = lesion = LESIONS[(placed := placed + 1) % len(LESIONS)]
            inside = measures.distances(stack.shape, site, stack.spacing) < diameter / 2
            marked[1] += ndimage.gaussian_filter(inside * np.float32(contrast), 0.8)
            masks.append((lesion, inside))
        without, with_lesions = denoiser.denoise_slices([plain, marked], stack.spacing)
        for lesion, inside in masks:
            kept[lesion].append((with_lesions - without)[inside].mean() / (marked[1] - plain[1])[inside].mean())
        examples.append((len(masks), {"input": marked[1], "output": with_lesions}))
    if not kept:
        raise InputError(f"{path}: has no even soft tissue to insert lesions into")
    figures = [
        {
            "diameter_mm": mm,
            "contrast_hu": hu,
            "count": len(shares),
            "kept": float(np.mean(shares)),
            "least": float(min(shares)),
        }
        for (mm, hu), shares in sorted(kept.items())
    ]
    return figures, max(examples, key=lambda example: example[0])[1]


def phantom_tests(denoiser: Denoiser, path: Path) -> tuple[Figures, Example]:
    """Noise in the uniform part of each slice, and the CT number of each uniform material."""
    stack, indices = _sampled(path)
    spacing = float(np.mean(stack.spacing))
    noise: dict[str, list[np.ndarray]] = defaultdict(list)
    materials, examples = [], []
    for index in indices:
        neighbourhood = stack.neighbourhood(index, stack.read)
        images = {"input": neighbourhood[1], "output": denoiser.denoise_slices([neighbourhood], stack.spacing)[0]}
        examples.append(images)
        smooth, spread = _evenness(images["input"], spacing, 1.5, 4)
        labels, count = ndimage.label(spread < 30)
        for inside in (labels == label for label in range(1, count + 1)):
            if inside.sum() * spacing**2 >= 30:
                materials.append([*(image[inside].mean() for image in images.values()), inside.sum()])
        uniform = ndimage.minimum_filter((spread < 30) & (np.abs(smooth) < 200), REGION + 1, mode="constant")
        for name, image in images.items():
            noise[name].extend(regions([image], _apart(uniform, REGION)))
    if not noise["input"]:
        raise InputError(f"{path}: has no uniform region of {REGION} pixels a side in which to measure noise")

    table = np.array(sorted(materials))
    alike = np.split(table, np.flatnonzero(np.diff(table[:, 0]) > 15) + 1)  # one material, seen in several slices
    figures: Figures = {"regions": len(noise["input"])}
    for column, (name, samples) in enumerate(noise.items()):
        figures[name] = noise_figures(measures.detrended(np.array(samples)), spacing)
        figures[name]["ct_number_hu"] = [float(np.average(rows[:, column], weights=rows[:, 2])) for rows in alike]
    return figures, examples[0]
