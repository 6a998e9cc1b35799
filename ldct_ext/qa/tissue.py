"""Find the tissues of a slice, and the even places in them where noise and lesions can be measured."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from ldct_ext.scans.values import AIR_HU, measured

GRID_MM, BLUR_MM = 1.5, 2.5
REGION_MM = 16.0
SMALLEST_ORGAN_MM2 = 2000
# How far the blurred CT number may vary over a region, in HU.
EVEN_WITHIN = {"brain": 14.0, "soft tissue": 35.0, "lung": 130.0}


@dataclass(frozen=True)
class Anatomy:
    """A slice, blurred until its noise hardly counts, on a grid of every `stride`-th pixel."""

    smooth: np.ndarray
    stride: int
    grid_mm: float

    @classmethod
    def of(cls, hu: np.ndarray, pixel_mm: float, blur_mm: float = BLUR_MM) -> "Anatomy":
        stride = max(1, round(GRID_MM / pixel_mm))
        smooth = np.where(measured(hu) | (hu > 0), hu, np.float32(AIR_HU))
        for _ in range(2):
            smooth = ndimage.gaussian_filter1d(smooth, blur_mm / pixel_mm)[:, ::stride].T
        return cls(smooth, stride, stride * pixel_mm)

    def between(self, low: float, high: float) -> np.ndarray:
        return (self.smooth > low) & (self.smooth < high)

    def cells(self, millimetres: float) -> int:
        return max(3, round(millimetres / self.grid_mm))

    def interior(self, mask: np.ndarray, across_mm: float) -> np.ndarray:
        """Where a square of this size fits inside the mask."""
        return ndimage.minimum_filter(mask, self.cells(across_mm), mode="constant")

    def variation(self, across_mm: float) -> np.ndarray:
        size = self.cells(across_mm)
        highest = ndimage.maximum_filter(self.smooth, size, mode="constant", cval=np.inf)
        return highest - ndimage.minimum_filter(self.smooth, size)

    @cached_property
    def body(self) -> np.ndarray:
        """The largest object, with the air that it encloses."""
        labels, count = ndimage.label(self.smooth > -500)
        largest = np.bincount(labels.ravel())[1:].argmax() + 1 if count else -1
        return ndimage.binary_fill_holes(labels == largest)

    @cached_property
    def tissues(self) -> dict[str, np.ndarray]:
        bone = self.smooth > 200
        enclosed = self.interior(ndimage.binary_fill_holes(bone) & ~bone, 6)
        brain = self._organ(enclosed & self.between(10, 55))
        if brain.sum() < 0.7 * enclosed.sum():  # a pelvis or a rib cage
            brain[:] = False
        return {
            "air": ~self.body & self.between(-1100, -950),
            "lung": self._organ(self.body & self.between(-960, -550)),
            "fat": self.body & self.between(-150, -50),
            "brain": brain,
            "soft tissue": self.between(-15, 250) & ~ndimage.binary_fill_holes(brain),
            "bone": self.between(250, 3000),
        }

    @cached_property
    def even(self) -> dict[str, np.ndarray]:
        """For each tissue that can take lesions, the centres of even regions."""
        variation = self.variation(REGION_MM - 2)
        return {name: self.tissues[name] & (variation < limit) for name, limit in EVEN_WITHIN.items()}

    def area_mm2(self, mask: np.ndarray) -> float:
        return float(mask.sum() * self.grid_mm**2)

    def sites(self, mask: np.ndarray, apart_mm: float) -> np.ndarray:
        """Pixels (row, column) in the mask, packed closely but no nearer to each other than `apart_mm`."""
        candidates, sites = np.argwhere(mask), []
        while len(candidates):
            sites.append(candidates[0])
            candidates = candidates[np.hypot(*(candidates - candidates[0]).T) * self.grid_mm >= apart_mm]
        return np.array(sites, dtype=int).reshape(-1, 2) * self.stride

    def _organ(self, mask: np.ndarray) -> np.ndarray:
        """Nothing, if the mask holds only specks and rims."""
        return mask & (self.area_mm2(self.interior(mask, 8)) > SMALLEST_ORGAN_MM2)


def region_size(pixel_mm: float, side_mm: float = REGION_MM) -> int:
    """The side of a region in pixels, which is even."""
    return max(8, 2 * round(side_mm / pixel_mm / 2))


def fitting(sites: np.ndarray, shape: tuple[int, ...], size: int) -> np.ndarray:
    """The sites whose regions lie wholly in a slice. The last two columns are the row and the column."""
    return sites[((sites[:, -2:] >= size // 2) & (sites[:, -2:] <= np.array(shape[-2:]) - size // 2)).all(1)]


def flattest_sites(anatomies: Mapping[int, Anatomy], side_mm: float) -> np.ndarray:
    """(slice, row, column) in fat or soft tissue, the flattest first."""
    found = []
    for index, anatomy in anatomies.items():
        variation = np.where(anatomy.between(-150, 250), anatomy.variation(side_mm), np.inf)
        flattest = np.isfinite(variation) & (variation == ndimage.minimum_filter(variation, anatomy.cells(side_mm)))
        found += [(variation[*cell], index, *(cell * anatomy.stride)) for cell in np.argwhere(flattest)]
    return np.array([site for _, *site in sorted(found)], dtype=int).reshape(-1, 3)


def cut_out(hu: np.ndarray, sites: Iterable[np.ndarray], size: int) -> np.ndarray:
    """Square regions around each (row, column) of a slice, or each (slice, row, column) of a volume."""
    half = size // 2
    squares = [hu[*index, row - half : row + half, column - half : column + half] for *index, row, column in sites]
    return np.array(squares, dtype=float).reshape(-1, size, size)


def main_tissue(anatomies: list[Anatomy]) -> str:
    """What the scan is most likely read for."""
    area = {name: sum(each.tissues[name].sum() for each in anatomies) for name in EVEN_WITHIN}
    if area["brain"] > 0.5 * area["soft tissue"]:
        return "brain"
    return "lung" if area["lung"] > 0.5 * area["soft tissue"] else "soft tissue"


def box_around(anatomies: list[Anatomy]) -> tuple[slice, slice]:
    """The rows and columns that hold anything denser than lung in any of the slices, with a margin."""
    first = anatomies[0]
    solid = ndimage.maximum_filter(np.any([each.smooth > -500 for each in anatomies], axis=0), first.cells(20))
    rows, columns = ndimage.find_objects((solid | ~solid.any()).astype(int))[0]
    return np.s_[
        rows.start * first.stride : rows.stop * first.stride, columns.start * first.stride : columns.stop * first.stride
    ]
