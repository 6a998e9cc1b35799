"""Resampling as sparse matrices, which are built once and are several times quicker than SciPy's interpolation."""

from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array


def centres(count: int) -> np.ndarray:
    """Of `count` equal parts of the span from -1 to 1."""
    return (np.arange(count) + 0.5) * 2 / count - 1


def linear_taps(places: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The samples below and above each place, and their weights. One outside `length` has none."""
    below = np.floor(places)
    samples, weights = np.int32([below, below + 1]), np.float32([below + 1 - places, places - below])
    return samples.clip(0, length - 1), weights * ((samples >= 0) & (samples < length))


def weighted_sums(samples: np.ndarray, weights: np.ndarray, length: int) -> csr_array:
    """The matrix whose row n adds up `weights[n]` of the `samples[n]` of a vector."""
    starts = np.arange(len(samples) + 1, dtype=np.int32) * samples[0].size
    matrix = csr_array((weights.ravel(), samples.ravel(), starts), (len(samples), length), np.float32)
    matrix.eliminate_zeros()
    return matrix


def pooled(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The mean of the pixels that each larger one touches."""
    return (_pooling(image.shape[1], shape[1]) @ (_pooling(len(image), shape[0]) @ image).T).T


def enlarged(maps: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Each of the maps, by bilinear interpolation."""
    rows, columns = map(_stretching, maps.shape[1:], shape)
    return [rows @ (columns @ each.T).T for each in maps]


@lru_cache(4)
def _pooling(length: int, count: int) -> csr_array:
    pixels, parts = np.arange(length), np.arange(count)[:, None]
    touches = ((pixels + 1) * count > parts * length) & (pixels * count < (parts + 1) * length)
    return csr_array(touches / touches.sum(1, keepdims=True), dtype=np.float32)


@lru_cache(4)
def _stretching(count: int, length: int) -> csr_array:
    samples, weights = linear_taps((((centres(length) + 1) * count - 1) / 2).clip(0, count - 1), count)
    return weighted_sums(samples.T, weights.T, count)
