"""What every scan format is reduced to: an ordered run of slices in HU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ldct_ext.errors import InputError

MAX_MATRIX = 4096
MIN_PIXEL_MM, MAX_PIXEL_MM = 0.02, 20.0
MAX_NEIGHBOUR_GAP_MM = 5.5
UNRELATED_MM = 2 * MAX_NEIGHBOUR_GAP_MM


@dataclass(frozen=True)
class Stack:
    """Parallel slices of one acquisition, in order along their normal, read one at a time."""

    read: Callable[[int], np.ndarray]
    shape: tuple[int, int]
    spacing: tuple[float, float]  # mm between rows, and between columns
    origins: np.ndarray  # of each slice's first pixel, in patient (LPS) millimetres
    normal: np.ndarray
    joined: Sequence[bool]  # whether slice i touches slice i + 1
    thickness: float | None = None
    uid: str = ""  # of the first DICOM image
    source_uid: str = ""  # of the image that it was derived from

    def __len__(self) -> int:
        return len(self.origins)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.read, range(len(self)))

    @property
    def positions(self) -> np.ndarray:
        return self.origins @ self.normal

    @property
    def is_axial(self) -> bool:
        return bool(np.abs(self.normal).argmax() == 2)

    def overlaps(self) -> np.ndarray:
        """The share of each slice's thickness that the next one covers too."""
        return (1 - np.diff(self.positions) / (self.thickness or 1e-9)).clip(min=0) * np.array(self.joined, dtype=bool)

    @property
    def step(self) -> float:
        """The usual millimetres between slices that touch, or `UNRELATED_MM` if none do."""
        gaps = np.diff(self.positions)[np.array(self.joined[: len(self) - 1], dtype=bool)]
        return float(np.median(gaps)) if len(gaps) else UNRELATED_MM

    def window(self, index: int, reach: int) -> list[int | None]:
        """The index between those of `reach` neighbours on each side, with None where there is none."""
        first = last = index
        while first > max(index - reach, 0) and self.joined[first - 1]:
            first -= 1
        while last < min(index + reach, len(self) - 1) and self.joined[last]:
            last += 1
        return [n if first <= n <= last else None for n in range(index - reach, index + reach + 1)]


Process = Callable[[Stack], Iterator[np.ndarray]]


def touching(origins: np.ndarray, normal: np.ndarray, thickness: float | None = None) -> list[bool]:
    """Which consecutive slices are neighbours: none missing between them, and not sheared by a tilted gantry."""
    steps = np.array([b - a for a, b in pairwise(origins)]).reshape(-1, 3)
    gaps = steps @ normal
    if not len(gaps):
        return []
    shear = np.linalg.norm(steps - np.outer(gaps, normal), axis=1)
    widest = min(MAX_NEIGHBOUR_GAP_MM, 1.5 * np.median(gaps), 1.1 * (thickness or np.inf))
    return list((gaps > 0) & (gaps <= widest) & (shear < 0.25))


def check_matrix(shape: Sequence[int], name: object) -> None:
    if not all(0 < size <= MAX_MATRIX for size in shape):
        raise InputError(f"{name}: slices of {shape[0]}x{shape[1]} are outside the limit of 1 to {MAX_MATRIX} a side")


def check_spacing(spacing: Sequence[float], name: object) -> None:
    """Refuse a pixel size that no CT has. `spacing` is the millimetres between rows and between columns."""
    if not all(MIN_PIXEL_MM <= size <= MAX_PIXEL_MM for size in spacing):
        raise InputError(
            f"{name}: pixels of {spacing[0]:g} x {spacing[1]:g} mm are outside the limit of "
            f"{MIN_PIXEL_MM:g} to {MAX_PIXEL_MM:g} mm; is the spacing in another unit?"
        )


def array_stack(hu: np.ndarray, spacing: Sequence[float]) -> Stack:
    """A (slices, rows, columns) array. With two spacings, its slices are taken to be unrelated."""
    *step, between_rows, between_columns = spacing
    normal = np.array([0.0, 0.0, 1.0])
    origins = np.outer(np.arange(len(hu)), normal) * (step[0] if step else UNRELATED_MM)
    return Stack(
        read=lambda index: np.ascontiguousarray(hu[index], dtype=np.float32),
        shape=hu.shape[1:],
        spacing=(between_rows, between_columns),
        origins=origins,
        normal=normal,
        joined=touching(origins, normal),
    )
