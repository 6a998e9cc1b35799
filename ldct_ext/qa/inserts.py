"""Find a phantom's circular inserts, whatever its make."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import ndimage, optimize, special

from ldct_ext.qa.measures import distances
from ldct_ext.qa.tissue import Anatomy

SMALLEST_MM, LARGEST_MM = 7.0, 60.0  # diameters
LEVELS_HU = 12 * 1.45 ** np.arange(13)  # above or below the phantom's body
ROUNDNESS = 0.8  # a shape's share of the circle around it; a square's is 0.64
SECTORS = 16
SOFTEST_EDGE_MM, FAINTEST_HU, LEAST_SIGNIFICANCE = 1.3, 15.0, 7.0


class Circle(NamedTuple):
    """In pixels."""

    row: float
    column: float
    radius: float

    def near(self, other: "Circle") -> bool:
        return float(np.hypot(self.row - other.row, self.column - other.column)) < 0.4 * min(self.radius, other.radius)

    def square(self, shape: tuple[int, ...], radii: float) -> tuple[tuple[slice, slice], np.ndarray]:
        """The part of a slice within so many radii, and the distance in pixels of each of its pixels."""
        centre, reach = np.array([self.row, self.column]), radii * self.radius + 1
        top, left = np.maximum(centre - reach, 0).astype(int)
        bottom, right = np.minimum(centre + reach + 1, shape).astype(int)
        apart = distances((bottom - top, right - left), (self.row - top, self.column - left), 1)
        return np.s_[top:bottom, left:right], apart


class Edge(NamedTuple):
    """A blurred disc, as fitted to an image."""

    circle: Circle
    contrast_hu: float
    blur_pixels: float
    is_round: bool


@dataclass
class Insert:
    """One rod, and the slices in which it was seen."""

    sightings: dict[int, Edge]

    @property
    def contrast_hu(self) -> float:
        return float(np.median([edge.contrast_hu for edge in self.sightings.values()]))

    @property
    def blur_pixels(self) -> float:
        return float(np.median([edge.blur_pixels for edge in self.sightings.values()]))

    @property
    def circle(self) -> Circle:
        return Circle(*np.median([edge.circle for edge in self.sightings.values()], axis=0))

    def whole_in(self) -> list[int]:
        """The slices from its first to its last, less those that its ends fill only in part."""
        contrasts = {index: edge.contrast_hu for index, edge in self.sightings.items()}
        fullest = np.quantile(np.abs(list(contrasts.values())), 0.75)
        whole = [index for index, contrast in contrasts.items() if abs(contrast) >= 0.98 * fullest - 6]
        return list(range(min(whole), max(whole) + 1))


def find_inserts(edges: dict[int, list[Edge]]) -> list[Insert]:
    """Join the circles of each surveyed slice to those of the two before it."""
    inserts: list[Insert] = []
    surveyed = sorted(edges)
    for n, index in enumerate(surveyed):
        recent = [insert for insert in inserts if max(insert.sightings) >= surveyed[max(n - 2, 0)]]
        for edge in edges[index]:
            if same := [insert for insert in recent if _continues(insert, edge)]:
                same[0].sightings[index] = edge
            else:
                inserts.append(Insert({index: edge}))
    return [insert for insert in inserts if _like_the_others(insert, inserts)]


def _like_the_others(insert: Insert, inserts: list[Insert]) -> bool:
    """Noise, or the spot that a faulty detector leaves on the axis, is seen less often than rods, or is softer."""
    if len(insert.sightings) == 1:
        return all(len(other.sightings) <= 2 for other in inserts)
    beside = [other for other in inserts if other.sightings.keys() & insert.sightings.keys()]
    lasting = len(insert.sightings) > np.median([len(other.sightings) for other in beside]) / 2
    return bool(lasting and insert.blur_pixels < 1.5 * np.median([other.blur_pixels for other in inserts]) + 0.5)


def _continues(insert: Insert, edge: Edge) -> bool:
    last = insert.sightings[max(insert.sightings)]
    alike = abs(edge.circle.radius / last.circle.radius - 1) < 0.2 and edge.contrast_hu * last.contrast_hu > 0
    return alike and last.circle.near(edge.circle)


def find_edges(hu: np.ndarray, blurred: list[Anatomy], pixel_mm: float) -> list[Edge]:
    """The circles of one slice: round patches at any blur and level, that prove sharp and stand out of the noise."""
    edges: list[Edge] = []
    tried: list[Circle] = []
    for guess in chain.from_iterable(map(_round_patches, blurred)):
        if any(guess.near(circle) for circle in tried):
            continue
        tried.append(guess)
        edge = fit_edge(hu, guess)
        sized = SMALLEST_MM <= 2 * edge.circle.radius * pixel_mm <= LARGEST_MM
        sharp = edge.blur_pixels < max(SOFTEST_EDGE_MM / pixel_mm, 1.5)
        if sized and sharp and edge.is_round and edge.circle.near(guess) and _stands_out(edge, blurred[0]):
            edges.append(edge)
            tried.append(edge.circle)
    return edges


def _stands_out(edge: Edge, anatomy: Anatomy) -> bool:
    """Whether its contrast is far beyond that which the noise gives to patches of its size."""
    side = min(round(1.8 * edge.circle.radius / anatomy.stride), anatomy.cells(12))
    means = ndimage.uniform_filter(anatomy.smooth, side)
    steps = np.abs(means - np.roll(means, side, axis=0))[anatomy.body]
    noise_hu = np.quantile(steps, 0.1) / (special.ndtri(0.55) * np.sqrt(2))  # most steps may cross a rod's edge
    return abs(edge.contrast_hu) >= max(FAINTEST_HU, LEAST_SIGNIFICANCE * noise_hu)


def _round_patches(anatomy: Anatomy) -> list[Circle]:
    """The roundest first."""
    interior = anatomy.interior(anatomy.body, 6)
    if not interior.any():
        return []
    contrast = np.where(interior, anatomy.smooth - np.median(anatomy.smooth[interior]), 0)
    found = []
    for level in (*LEVELS_HU, *-LEVELS_HU):
        labels, _ = ndimage.label(contrast / level > 1)
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            if not all(SMALLEST_MM <= (side.stop - side.start) * anatomy.grid_mm <= LARGEST_MM for side in box):
                continue
            points = np.argwhere(labels[box] == label) + [side.start for side in box]
            centre, radius = points.mean(0), np.sqrt(len(points) / np.pi)
            roundness = (radius / np.hypot(*(points - centre).T).max()) ** 2
            if roundness > ROUNDNESS:
                found.append((roundness, Circle(*(anatomy.stride * np.array([*centre, radius])))))
    return [circle for _, circle in sorted(found, reverse=True)]


def fit_edge(hu: np.ndarray, guess: Circle) -> Edge:
    square, apart = guess.square(hu.shape, 1.7)
    near = apart < 1.7 * guess.radius
    rows, columns = (each[near] for each in np.mgrid[square])
    values = hu[square][near].astype(float)

    def misfit(parameters: np.ndarray) -> np.ndarray:
        row, column, radius, blur, contrast, level = parameters
        return level + contrast * special.ndtr((radius - np.hypot(rows - row, columns - column)) / blur) - values

    level = np.median(values[apart[near] > guess.radius])
    start = [*guess, 1.0, np.median(values[apart[near] < guess.radius]) - level, level]
    fit = optimize.least_squares(misfit, start, method="lm", max_nfev=140)
    row, column, radius, blur, contrast, _ = fit.x
    is_round = _is_round((rows - row + 1j * (columns - column)) / radius, fit.fun, contrast * radius**2)
    return Edge(Circle(row, column, radius), float(contrast), blur if blur > 0 else np.inf, is_round)


def _is_round(offsets: np.ndarray, misfit_hu: np.ndarray, scale: float) -> bool:
    """Whether the outline is within 4% of the circle all round, noise apart.

    Args:
        offsets: of the pixels from the centre, as complex numbers, in radii.
        scale: the contrast times the square of the radius in pixels.
    """
    rim = np.abs(np.abs(offsets) - 1) < 0.3
    if not rim.any():
        return False
    sectors = (np.angle(offsets[rim]) / (2 * np.pi) * SECTORS % SECTORS).astype(int)
    bulges = np.bincount(sectors, misfit_hu[rim])
    noise = 3 * np.median(np.abs(misfit_hu)) * np.sqrt(rim.sum() / SECTORS)  # twice that of unrelated pixels
    return bool(bulges.std() < 0.04 * abs(scale) * 2 * np.pi / SECTORS + noise)
