"""Tests on a simulated water cylinder, where the truth is known."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil

import numpy as np
import torch
from scipy import ndimage, special

from ldct_ext.physics.phantom import noise_fields
from ldct_ext.qa import measures
from ldct_ext.qa.measures import Curve, Noise, Pair
from ldct_ext.qa.observer import Estimate, channel_responses, d_prime, jackknife
from ldct_ext.qa.tissue import cut_out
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


@dataclass(frozen=True)
class SimulatedResult:
    dose: float
    noise: Pair[Noise]
    ct_number_hu: dict[str, Pair[float]]
    ttf: dict[str, Pair[Curve]]
    ttf50: dict[str, Pair[float]]
    d_prime: Pair[Estimate]
    auc: Pair[float]
    gain: Estimate  # the output's d' over the input's
    spots_per_dm2: Pair[float]
    new_spots_per_dm2: float
    example: Pair[np.ndarray] = field(repr=False)


def _blurred(hu: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(hu.astype(np.float32), 0.8)


def _disc(radii: np.ndarray, radius_mm: float) -> np.ndarray:
    return np.clip(0.5 + (radius_mm - radii) / SPACING_MM, 0, 1)


def _rod_radii() -> dict[str, np.ndarray]:
    turns = ROD_RING_MM / SPACING_MM * np.exp(2j * np.pi * np.arange(len(MATERIALS)) / len(MATERIALS))
    centres = [(MIDDLE + turn.imag, MIDDLE + turn.real) for turn in turns]
    return {name: measures.distances(RADII.shape, c, SPACING_MM) for name, c in zip(MATERIALS, centres, strict=True)}


def regions(slices: Iterable[np.ndarray], sites: Iterable[tuple[int, int]]) -> np.ndarray:
    places = np.array(list(sites))
    return np.concatenate([cut_out(image, places, REGION) for image in slices])


def simulated_tests(process: Process, count: int, doses: Iterable[float] = DOSES) -> list[SimulatedResult]:
    """All doses have the same `count` slices of noise, scaled."""
    water = _blurred(AIR_HU * (1 - _disc(RADII, WATER_MM)))
    # Another generator would start sooner, but would move every user's baseline figures.
    whites = (torch.randn(water.shape, generator=torch.Generator().manual_seed(n)).numpy() for n in range(count))
    noise = np.array(list(noise_fields(water, SPACING_MM, whites)))
    return [
        _measured(process, dose, np.maximum(water + noise * (FULL_DOSE_NOISE_HU / dose**0.5), FLOOR_HU))
        for dose in doses
    ]


def _measured(process: Process, dose: float, noisy: np.ndarray) -> SimulatedResult:
    # The rods and the lesions share the uniform slices' noise, so that a difference shows them alone. That leaves so
    # little noise at the rods' edges that a quarter of the slices is enough, and those are denoised as their own stack.
    rod_count, rod_radii = ceil(len(noisy) / 4), _rod_radii()

    def with_output(hu: np.ndarray) -> Pair[np.ndarray]:
        stacks = [array_stack(part, (SLICE_MM, SPACING_MM, SPACING_MM)) for part in np.split(hu, [rod_count])]
        return Pair(hu, np.array([image for stack in stacks if len(stack) for image in process(stack)]))

    rods = _blurred(np.sum([MATERIALS[name] * _disc(radii, ROD_MM) for name, radii in rod_radii.items()], axis=0))
    discs = [_disc(measures.distances(RADII.shape, site, SPACING_MM), LESION_MM / 2) for site in SITES]
    uniform = with_output(noisy)
    with_rods = with_output(np.maximum(noisy[:rod_count] + rods, FLOOR_HU))
    with_lesions = with_output(noisy + _blurred(LESION_HU * np.sum(discs, axis=0)))

    rod_means = with_rods.map(lambda hu: hu.mean(0))
    edges = [mean - plain[:rod_count].mean(0) for mean, plain in zip(rod_means, uniform, strict=True)]
    ttf = {
        rod: Pair(*(measures.task_transfer_function(image, rod_radii[rod], ROD_MM, SPACING_MM) for image in edges))
        for rod in EDGES
    }
    absent, present = (images.map(lambda hu: regions(hu, SITES)) for images in (uniform, with_lesions))
    d_primes = Pair(*map(_d_prime, absent, present))
    spots, new_spots = _spots_per_dm2(uniform)
    return SimulatedResult(
        dose=dose,
        noise=absent.map(lambda each: Noise.of(each, SPACING_MM)),
        ct_number_hu={
            rod: Pair(*(float(mean[radii < ROD_MM / 2].mean()) for mean in rod_means))
            for rod, radii in rod_radii.items()
        },
        ttf=ttf,
        ttf50={rod: curves.map(lambda curve: curve.falls_to(0.5)) for rod, curves in ttf.items()},
        d_prime=d_primes.map(lambda each: Estimate.of(each, len(SITES))),
        auc=d_primes.map(lambda each: float(special.ndtr(each[0] / np.sqrt(2)))),
        gain=Estimate.of(d_primes.output / d_primes.input, len(SITES)),
        spots_per_dm2=spots,
        new_spots_per_dm2=new_spots,
        example=with_rods.map(lambda hu: hu[0].copy()),
    )


def _d_prime(absent: np.ndarray, present: np.ndarray) -> np.ndarray:
    """A denoiser may mix neighbouring slices, so the regions of one site form a group."""
    without, with_lesion = (channel_responses(each, LESION_MM, SPACING_MM) for each in (absent, present))
    every = np.arange(len(absent))
    return d_prime(without, with_lesion, every, jackknife(every % len(SITES)))


def _spots_per_dm2(uniform: Pair[np.ndarray]) -> tuple[Pair[float], float]:
    """Spots in plain water, and those of the output's that had under half the contrast in the input."""
    inside, pixels = RADII < WATER_MM - 12, SPOT_MM / SPACING_MM
    area_dm2 = len(uniform.input) * inside.sum() * SPACING_MM**2 / 1e4
    contrast = uniform.map(lambda hu: measures.spot_contrast(hu, pixels))
    found = contrast.map(lambda each: measures.spots(each, SPOT_HU, pixels) & inside)
    new = found.output & (np.abs(contrast.input) < SPOT_HU / 2)
    return found.map(lambda each: float(each.sum() / area_dm2)), float(new.sum() / area_dm2)
