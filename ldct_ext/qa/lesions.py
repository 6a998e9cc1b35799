"""Lesions that suit each tissue, and how they are placed and drawn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage

from ldct_ext.qa.measures import distances
from ldct_ext.qa.source import pixel_mm
from ldct_ext.qa.tissue import region_size
from ldct_ext.scans.stack import Stack

APART_MM, CLEAR_MM = 18.0, 4.0  # between lesions in a slice; and from a lesion's end to the next one's middle
SEEN_MM = 22.0  # the side of a region that holds the largest lesion and its surround
VESSEL_LENGTH_MM = 10.0
SCANNER_BLUR_PIXELS = 0.8
UNRELATED_MM = 1000.0


@dataclass(frozen=True)
class Lesion:
    """A "disc" lies in one slice alone, and a "vessel" runs through the slices."""

    shape: Literal["sphere", "disc", "vessel"]
    diameter_mm: float
    contrast_hu: float

    def __str__(self) -> str:
        shape = "disc in one slice" if self.shape == "disc" else self.shape
        return f"{self.diameter_mm:g} mm, {self.contrast_hu:+g} HU {shape}"

    @property
    def reach_mm(self) -> float:
        """Along the patient, from its middle."""
        return {"sphere": self.diameter_mm / 2, "disc": 0.0, "vessel": VESSEL_LENGTH_MM / 2}[self.shape]

    def section(self, radii_mm: np.ndarray, offset_mm: float, thickness_mm: float) -> np.ndarray:
        """The share of a slice's thickness that it fills, at `offset_mm` from its middle."""
        inside = radii_mm < self.diameter_mm / 2
        if self.shape == "disc":
            return inside * float(offset_mm == 0)
        chord = np.sqrt(np.clip(self.reach_mm**2 - radii_mm**2, 0, None))
        half = chord if self.shape == "sphere" else inside * self.reach_mm
        top, bottom = np.minimum(offset_mm + thickness_mm / 2, half), np.maximum(offset_mm - thickness_mm / 2, -half)
        return (top - bottom).clip(min=0) / thickness_mm


LESIONS = {
    # Hypodense liver metastases, and one that enhances.
    "soft tissue": (
        Lesion("sphere", 4, -40),
        Lesion("sphere", 6, -20),
        Lesion("sphere", 10, -20),
        Lesion("sphere", 4, 40),
        Lesion("disc", 4, -40),
        Lesion("disc", 6, -20),
    ),
    # A solid micronodule, ground-glass nodules and a small vessel.
    "lung": (Lesion("sphere", 3, 600), Lesion("sphere", 6, 150), Lesion("vessel", 2, 150), Lesion("disc", 4, 150)),
    # Early infarcts, and a small bleed.
    "brain": (Lesion("sphere", 6, -10), Lesion("sphere", 10, -6), Lesion("sphere", 3, 30), Lesion("disc", 6, -6)),
}
Layout = list[tuple[int, Lesion]]  # each with the index of its site


def depths_mm(stack: Stack) -> np.ndarray:
    """Each slice's place along the patient, with slices that do not touch set far apart."""
    return np.cumsum([0.0, *np.where(stack.joined, np.diff(stack.positions), UNRELATED_MM)])


def thickness_mm(stack: Stack) -> float:
    """The header's, or else the step between slices, or else a usual one."""
    return stack.thickness or float(np.diff(depths_mm(stack)).min(initial=5.0))


def layouts(stack: Stack, sites: np.ndarray, lesions: Sequence[Lesion]) -> Iterator[Layout]:
    """Sets of lesions that lie clear of each other, until every site, (slice, row, column), has had every kind."""
    rng, thickness = np.random.default_rng(0), thickness_mm(stack)
    depths, places = depths_mm(stack)[sites[:, 0]], sites[:, 1:] * stack.spacing
    clearance = np.array([lesion.reach_mm + thickness / 2 + max(CLEAR_MM, thickness) for lesion in lesions])
    used = np.zeros((len(sites), len(lesions)), dtype=bool)
    while not used.all():
        layout, taken = [], used.copy()
        while not taken.all():
            kind = int(np.where(taken.all(0), np.inf, used.sum(0)).argmin())  # the rarest that still fits
            site = int(rng.choice(np.flatnonzero(~taken[:, kind])))
            layout.append((site, lesions[kind]))
            used[site, kind] = True
            near = np.hypot(*(places - places[site]).T) < APART_MM
            taken[near] |= np.abs(depths[near, None] - depths[site]) < np.maximum(clearance, clearance[kind])
        yield layout


def drawn(stack: Stack, sites: np.ndarray, layout: Layout) -> np.ndarray:
    """The lesions alone in HU, averaged over each slice's thickness and blurred as a scanner would."""
    size, depths, thickness = region_size(pixel_mm(stack)), depths_mm(stack), thickness_mm(stack)
    fine = 3  # samples a pixel each way
    radii = distances((fine * size,) * 2, (fine * (size // 2) + 1,) * 2, pixel_mm(stack) / fine)
    hu = np.zeros((len(stack), *stack.shape), np.float32)
    for site, lesion in layout:
        index, row, column = sites[site]
        square = np.s_[row - size // 2 : row + size // 2, column - size // 2 : column + size // 2]
        for other in np.flatnonzero(np.abs(depths - depths[index]) < lesion.reach_mm + thickness / 2):
            share = lesion.section(radii, depths[other] - depths[index], thickness)
            share = share.reshape(size, fine, size, fine).mean((1, 3))
            hu[other][square] += ndimage.gaussian_filter(share * lesion.contrast_hu, SCANNER_BLUR_PIXELS)
    return hu
