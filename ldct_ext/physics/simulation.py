"""Lower the dose of a scan, in its own noise texture."""

import zlib
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ldct_ext.errors import InputError
from ldct_ext.physics.projection import Sinogram, back_project, frequencies, principal_mixes
from ldct_ext.physics.sampling import enlarged
from ldct_ext.physics.texture import measure_texture
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import keep_unmeasured

BOWTIE, MODULATION = 0.2, 0.3
BLOCKS_A_SIDE = 64  # the rays' variance hardly changes within one


def noise_like(hu: np.ndarray, spacing_mm: float, white: np.ndarray) -> np.ndarray:
    """Fresh noise of the slice's own size and spectrum, made from white noise."""
    texture = measure_texture(hu)
    if texture is None or not texture.deviation:
        return np.zeros_like(hu)
    sinogram = Sinogram.of(hu, spacing_mm)
    block = max(1, max(hu.shape) // BLOCKS_A_SIDE)
    deviation = sinogram.sector_deviation(sinogram.ray_variance(BOWTIE, MODULATION), block)
    deviation /= np.sqrt(np.square(deviation[:, *(texture.centres.T // block)]).mean())
    mixes, maps = principal_mixes(deviation)
    return back_project(white, texture.amplitude(frequencies(hu.shape)[0]), enlarged(maps, hu.shape), mixes)


@lru_cache(4)  # a slice starts with the field that the one before it ended with
def _white_field(key: tuple[int, ...], shape: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(key).standard_normal(shape, dtype=np.float32)


class DoseSimulator:
    """Adds (1 / dose - 1) times each slice's own noise variance. Slices that overlap share noise as they overlap."""

    def __init__(self, dose: float, seed: int = 0) -> None:
        if not 0 < dose <= 1:
            raise InputError(f"dose is a share of the scan's own dose, above 0 and at most 1, not {dose}")
        self.dose, self.seed = dose, seed

    def __str__(self) -> str:
        return f"dose={self.dose:g} seed={self.seed}"

    def lowered(self, stack: Stack) -> Stack:
        """The stack at the lower dose. Each slice is made when it is read, and always comes out the same."""
        salt = zlib.crc32(stack.read(0).tobytes())
        # Consecutive slices have one white field in common, which correlates them by up to a half.
        overlaps = np.pad(stack.overlaps().clip(max=0.5), 1)

        def read(index: int) -> np.ndarray:
            hu, below, above = stack.read(index), overlaps[index], overlaps[index + 1]
            shares = {(index, 0): below, (index, 1): 1 - below - above, (index + 1, 0): above}
            white = np.zeros(stack.shape, np.float32)
            for key, share in shares.items():
                if share > 0:
                    white += np.float32(np.sqrt(share)) * _white_field((self.seed, salt, *key), stack.shape)
            noise = np.float32(np.sqrt(1 / self.dose - 1)) * noise_like(hu, float(np.mean(stack.spacing)), white)
            return keep_unmeasured(hu, hu + noise)

        return replace(stack, read=read)
