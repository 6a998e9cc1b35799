"""Per-slice detectability by a channelised Hotelling observer, with jackknife intervals.

Every lesion is seen twice in the same noise, with and without it. So a few dozen lesions fix the signal, while the
noise comes from all the regions that have none. Figures are arrays over resamples: first from all the regions, then
with each group of regions left out in turn. A ratio of two such arrays keeps the noise that both share.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ldct_ext.qa.measures import distances

CHANNELS = 5
SURROUND_MM = 6.0  # seen around a lesion; with less, a mere blur would seem to help, by bringing more into view


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, resampled: np.ndarray, groups: int) -> "Estimate":
        """`groups` is how many of the groups bear on the figure."""
        value, left_out = resampled[0], resampled[1:]
        margin = special.stdtrit(groups - 1, 0.975) * np.sqrt((len(left_out) - 1) * left_out.var())
        return cls(float(value), float(value - margin), float(value + margin))

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def jackknife(groups: np.ndarray) -> np.ndarray:
    """Weights, (resamples, regions). Regions that may share noise or anatomy must be in one group."""
    return np.vstack([np.ones(len(groups)), groups != np.unique(groups)[:, None]])


def resampled_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (weights / weights.sum(1, keepdims=True)) @ values


def channel_responses(regions: np.ndarray, diameter_mm: float, pixel_mm: float) -> np.ndarray:
    """Of Laguerre-Gauss channels for a lesion of this size, which are blind to the tissue's own level and slope."""
    size = regions.shape[-1]
    radii = distances((size, size), (size // 2, size // 2), pixel_mm).ravel()
    inside = radii < min(size / 2 * pixel_mm, diameter_mm / 2 + SURROUND_MM)
    u = 2 * np.pi * (radii[inside] / (1.3 * diameter_mm + 2 * pixel_mm)) ** 2
    shapes = [np.ones_like(u), *(np.exp(-u / 2) * special.eval_laguerre(order, u) for order in range(CHANNELS))]
    channels = np.linalg.qr(np.column_stack(shapes))[0][:, 1:]
    return regions.reshape(len(regions), -1)[:, inside] @ channels


def d_prime(absent: np.ndarray, present: np.ndarray, twins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """From channel responses. `twins` indexes, for each lesion, the same region without it.

    A denoiser that keeps some lesions and erases others pays for it, through the spread of the lesions' scores.
    """
    signal = resampled_mean(present - absent[twins], weights[:, twins])
    covariance = _covariance(absent, weights)
    template = np.einsum("rij,rj->ri", np.linalg.pinv(covariance, hermitian=True), signal)
    everywhere, with_lesion, without = (
        np.einsum("ri,rij,rj->r", template, each, template) + 1e-12
        for each in (covariance, _covariance(present, weights[:, twins]), _covariance(absent[twins], weights[:, twins]))
    )
    return np.sum(template * signal, axis=1) / np.sqrt(everywhere * (1 + with_lesion / without) / 2)


def _covariance(responses: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centred = responses - responses.mean(0)
    mean = resampled_mean(centred, weights)
    products = resampled_mean(np.einsum("ni,nj->nij", centred, centred).reshape(len(centred), -1), weights)
    return products.reshape(-1, CHANNELS, CHANNELS) - np.einsum("ri,rj->rij", mean, mean)
