"""What a job did to a scan's noise: the standard deviation in the same flat regions, before and after."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ldct_ext.scans.values import FLOOR_HU, measured

SLICES = 5  # that are measured in a series
BLOCK, REGION, SURROUNDINGS = 8, 16, 32  # pixels a side
FEWEST_REGIONS = 8  # in a slice
SOFT_TISSUE_HU = (-150, 250)
NO_NOISE_HU = 0.5  # rounding alone gives 0.3
SLIGHT_CHANGE_HU, SLIGHT_FALL = 2.0, 0.02


class NoiseMeter:
    """Is shown each of a scan's slices in turn."""

    def __init__(self, slices: int) -> None:
        self.chosen = {(2 * n + 1) * slices // (2 * SLICES) for n in range(SLICES)}
        self.seen = 0
        self.deviations: list[np.ndarray] = []  # for each region, before and after
        self.largest_change = 0.0  # RMS over a slice

    def add(self, before: np.ndarray, after: np.ndarray) -> None:
        if self.largest_change < SLIGHT_CHANGE_HU:
            self.largest_change = max(self.largest_change, float(np.sqrt(np.square(after - before).mean())))
        if self.seen in self.chosen and len(corners := flat_regions(before)):
            regions = [sliding_window_view(hu, (REGION, REGION))[*corners.T] for hu in (before, after)]
            self.deviations.append(np.std(regions, axis=(2, 3)).T)
        self.seen += 1

    def noise(self) -> tuple[float, float] | tuple[None, None]:
        """HU before and after. None if no slice had a region to measure."""
        if not self.deviations:
            return None, None
        before, after = np.median(np.concatenate(self.deviations), axis=0).tolist()
        return before, after

    def is_futile(self) -> bool:
        """Whether the scan was hardly touched, and has no less noise for it."""
        before, after = self.noise()
        if before is None or after is None:
            return self.largest_change < NO_NOISE_HU
        improved = before > NO_NOISE_HU and after < (1 - SLIGHT_FALL) * before
        return not improved and self.largest_change < SLIGHT_CHANGE_HU


def flat_regions(hu: np.ndarray) -> np.ndarray:
    """The first (row, column) of the flattest regions, in soft tissue if there is any.

    They are chosen by the block means around them, which show anatomy and little noise, so the choice hardly biases it.
    """
    if min(hu.shape) < SURROUNDINGS:
        return np.empty((0, 2), dtype=int)
    rows, columns = hu.shape[0] // BLOCK, hu.shape[1] // BLOCK
    valid = np.where(measured(hu) & (hu != FLOOR_HU), hu, np.nan)[: rows * BLOCK, : columns * BLOCK]
    blocks = valid.reshape(rows, BLOCK, -1).mean(1).reshape(rows, columns, BLOCK).mean(2)
    around = sliding_window_view(blocks, (SURROUNDINGS // BLOCK,) * 2).reshape(-1, (SURROUNDINGS // BLOCK) ** 2)
    level, structure = around.mean(1), around.std(1)
    soft_tissue = (level > SOFT_TISSUE_HU[0]) & (level < SOFT_TISSUE_HU[1])
    candidates = np.flatnonzero(soft_tissue if soft_tissue.any() else np.isfinite(level))
    flattest = candidates[np.argsort(structure[candidates])[: max(FEWEST_REGIONS, len(candidates) // 10)]]
    places = np.divmod(flattest, columns - SURROUNDINGS // BLOCK + 1)
    return np.column_stack(places) * BLOCK + (SURROUNDINGS - REGION) // 2
