"""Random lesions for training: ellipsoids as a window of slices shows them."""

import math

import torch
from torch import Tensor


def uniform(like: Tensor, low: float, high: float, generator: torch.Generator | None = None) -> Tensor:
    return torch.empty_like(like).uniform_(low, high, generator=generator)


def log_uniform(like: Tensor, low: float, high: float, generator: torch.Generator | None = None) -> Tensor:
    return uniform(like, math.log(low), math.log(high), generator).exp()


def ellipsoids(
    diameter_mm: Tensor, flat: Tensor, spacing: Tensor, shape: torch.Size, generator: torch.Generator | None = None
) -> Tensor:
    """Lesions of contrast up to 1, anywhere in the centre slice, as (windows, lesions, slices, rows, columns).

    Args:
        diameter_mm: of each lesion, as (windows, lesions).
        flat: which of them lie in the centre slice alone.
        spacing: each window's millimetres between slices, rows and columns.
        shape: a window's.
    """
    radius, flat = diameter_mm[..., None, None, None] / 2, flat[..., None, None, None]
    step, between_rows, between_columns = spacing.T[..., None, None, None, None]
    slices, rows, columns = (torch.arange(length, device=radius.device) for length in shape)

    def drawn(low: float, high: float) -> Tensor:
        return uniform(radius, low, high, generator)

    y = (rows[:, None] - drawn(0, shape[1] - 1)) * between_rows
    x = (columns - drawn(0, shape[2] - 1)) * between_columns
    stretch = log_uniform(radius, 0.7, 1.4, generator)
    distance = torch.hypot((x + drawn(-0.4, 0.4) * y) * stretch, y / stretch)

    half_height = torch.where(flat, step / 2, radius * drawn(0.7, 1.3))
    z = ((slices - shape[0] // 2)[:, None, None] - drawn(-0.5, 0.5) * ~flat) * step
    bottom, top = (z - step / 2).maximum(-half_height), (z + step / 2).minimum(half_height)
    filled = ((top - bottom) / torch.minimum(step, 2 * half_height)).clamp(min=0)
    section = radius * (1 - ((top + bottom) / 2 / half_height) ** 2).clamp(min=0).sqrt()
    edge = drawn(0.3, 0.7) * between_rows.clamp(min=0.5)  # the scanner's blur
    return filled * ((section - distance) / edge).sigmoid()
