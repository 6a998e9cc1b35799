"""Tests on a simulated water cylinder, where the truth is known."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import ndimage

from ldct_ext.physics.phantom import scanned
from ldct_ext.qa import measures
from ldct_ext.scans.stack import Process, array_stack
from ldct_ext.scans.values import AIR_HU, FLOOR_HU

SIZE, SPACING_MM, SLICE_MM, WATER_MM = 256, 0.75, 3.0, 92.0
DOSES, FULL_DOSE_NOISE_HU = (0.5, 0.25, 0.1), 12.0
MATERIALS = {
    "air": -1000,
    "lung": -800,
    "fat": -100,
    "water": 0,
    "soft": 25,
    "acrylic": 120,
    "spongy": 340,
    "bone": 950,
}
EDGES = ("soft", "acrylic", "bone")
ROD_MM, ROD_RING_MM = 12.0, 58.0
LESION_MM, LESION_HU = 6.0, -12.0
SPOT_MM, SPOT_HU = 4.0, 20.0
REGION = 32
MIDDLE = (SIZE - 1) / 2
RADII = measures.distances((SIZE, SIZE), (MIDDLE, MIDDLE), SPACING_MM)
SITES = [
    (r, c) for r in range(REGION, SIZE, REGION) for c in range(REGION, SIZE, REGION) if RADII[r, c] < WATER_MM - 18
]
Figures = dict[str, Any]


def _blurred(hu: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(hu.astype(np.float32), 0.8)


def _disc(radii: np.ndarray, radius_mm: float) -> np.ndarray:
    return np.clip(0.5 + (radius_mm - radii) / SPACING_MM, 0, 1)


def _rod_radii() -> dict[str, np.ndarray]:
    turns = ROD_RING_MM / SPACING_MM * np.exp(2j * np.pi * np.arange(len(MATERIALS)) / len(MATERIALS))
    centres = [(MIDDLE + turn.imag, MIDDLE + turn.real) for turn in turns]
    return {name: measures.distances(RADII.shape, c, SPACING_MM) for name, c in zip(MATERIALS, centres, strict=True)}


def regions(slices: Iterable[np.ndarray], sites: Iterable[tuple[int, int]]) -> np.ndarray:
    half, sites = REGION // 2, list(sites)
    return np.array([image[r - half : r + half, c - half : c + half] for image in slices for r, c in sites])


def noise_figures(noise: np.ndarray, spacing_mm: float) -> Figures:
    spectrum = measures.noise_power_spectrum(noise, spacing_mm)
    return {
        "noise_hu": float(noise.std()),
        "mean_frequency": spectrum.mean_frequency(),
        "nps": np.array(spectrum).tolist(),
    }


def simulated_tests(process: Process, dose: float, count: int) -> tuple[Figures, dict[str, np.ndarray]]:
    """The figures for "input" and "output", and a slice of each to show."""
    water, rod_radii = _blurred(AIR_HU * (1 - _disc(RADII, WATER_MM))), _rod_radii()
    rods = _blurred(np.sum([MATERIALS[name] * _disc(radii, ROD_MM) for name, radii in rod_radii.items()], axis=0))
    discs = [_disc(measures.distances(RADII.shape, site, SPACING_MM), LESION_MM / 2) for site in SITES]
    lesions = _blurred(LESION_HU * np.sum(discs, axis=0))
    noisy = np.array([scanned(water, SPACING_MM, FULL_DOSE_NOISE_HU / dose**0.5, seed) for seed in range(2 * count)])
    # The rods share the uniform slices' noise, so that the difference between the two shows their edges alone.
    inputs = [noisy[:count], np.maximum(noisy[:count] + rods, FLOOR_HU), noisy[count:] + lesions]
    outputs = [np.array(list(process(array_stack(hu, (SLICE_MM, SPACING_MM, SPACING_MM))))) for hu in inputs]

    inside, spot_pixels = RADII < WATER_MM - 12, SPOT_MM / SPACING_MM
    area_dm2 = count * inside.sum() * SPACING_MM**2 / 1e4
    input_contrast = measures.spot_contrast(inputs[0], spot_pixels)
    figures = {}
    for name, (uniform, with_rods, with_lesions) in {"input": inputs, "output": outputs}.items():
        absent, edges = regions(uniform, SITES), (with_rods - uniform).mean(0)
        curves = {rod: measures.task_transfer_function(edges, rod_radii[rod], ROD_MM, SPACING_MM) for rod in EDGES}
        found = measures.spots(measures.spot_contrast(uniform, spot_pixels), SPOT_HU, spot_pixels) & inside
        figures[name] = {
            "ct_number_hu": {rod: float(with_rods[:, radii < ROD_MM / 2].mean()) for rod, radii in rod_radii.items()},
            **noise_figures(absent - absent.mean(), SPACING_MM),
            "ttf": {rod: np.array(curve).tolist() for rod, curve in curves.items()},
            "ttf50": {rod: curve.falls_to(0.5) for rod, curve in curves.items()},
            **measures.detectability(regions(with_lesions, SITES), absent, 2 * LESION_MM / SPACING_MM),
            "spots_per_dm2": float(found.sum() / area_dm2),
            "new_spots_per_dm2": float((found & (np.abs(input_contrast) < SPOT_HU / 2)).sum() / area_dm2),
        }
    return figures, {"input": inputs[1][0], "output": outputs[1][0]}
