"""Schedules as tables indexed by level. Level 0 is the clean image."""

import torch
from monai.networks.schedulers import NoiseSchedules
from torch import Tensor

from ldct_ext.errors import InputError


def ddpm_sigmas(levels: int = 1000, first: float = 1e-4, last: float = 0.02, kind: str = "linear_beta") -> Tensor:
    """sigma_t = sqrt((1 - abar_t) / abar_t), under MONAI's names for the beta schedules."""
    kinds = [name for name in NoiseSchedules.names if name.endswith("_beta")]
    if kind not in kinds:
        raise InputError(f"unknown schedule {kind!r}: choose from {', '.join(kinds)}")
    betas = NoiseSchedules[kind](levels, beta_start=first, beta_end=last).double()
    return torch.cat([torch.zeros(1), (1 / (1 - betas).cumprod(0) - 1).sqrt().float()])


def cold_alphas(levels: int = 10, kind: str = "cosine") -> Tensor:
    """a_t, the full-dose image's share of x_t: 1 at level 0, then 0.999 down to 0."""
    progress = torch.linspace(1, 0, levels, dtype=torch.float64).flip(0)
    if kind == "cosine":
        f = torch.cos((torch.cat([torch.zeros(1), progress]) + 0.008) / 1.008 * torch.pi / 2) ** 2
        alphas = (f[1:] / f[0]).clamp(max=0.999)
    elif kind == "linear":
        alphas = 0.999 * (1 - progress)
    else:
        raise InputError(f"unknown schedule {kind!r}: choose from cosine, linear")
    alphas[-1] = 0
    return torch.cat([torch.ones(1), alphas.float()])


def descending_levels(start: int, steps: int) -> list[int]:
    """`steps` evenly spaced levels from `start`, then 0."""
    if not isinstance(steps, int) or not 1 <= steps <= start:
        raise InputError(f"{steps} steps do not fit in {start} levels: choose from 1 to {start} steps")
    return [-(-start * remaining // steps) for remaining in range(steps, -1, -1)]
