"""What a job did to a scan's noise: the standard deviation in the same flat regions, before and after."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ldct_ext.physics.texture import PATCH, measure_texture
from ldct_ext.scans.values import FLOOR_HU, measured

SLICES = 3  # that are measured in a series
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
        if self.seen in self.chosen and (texture := measure_texture(np.where(measured(before), before, FLOOR_HU))):
            rows, columns = (texture.centres - PATCH // 2).T
            regions = [sliding_window_view(hu, (PATCH, PATCH))[rows, columns] for hu in (before, after)]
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
