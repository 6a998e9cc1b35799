"""Solvers for dx/dsigma = (x - D(x)) / sigma, where x = x_t / sqrt(abar_t).

`denoise(x, i)` estimates the clean image at `sigmas[i]`. Every solver is multistep, so it makes one call a step,
and takes a step to sigma = 0 at first order. h is the step in lambda = -log(sigma).
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import expm1, log, sqrt

from torch import Tensor

Denoise = Callable[[Tensor, int], Tensor]
Noise = Callable[[], Tensor]
Solver = Callable[[Denoise, Tensor, Sequence[float], Noise], Tensor]


def ddpm(denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise) -> Tensor:
    """Ancestral sampling from q(x_s | x_t, x_0), for any s < t (Ho et al., 2020)."""
    for i, (sigma, following) in enumerate(pairwise(sigmas)):
        kept = (following / sigma) ** 2
        x = denoise(x, i).lerp(x, kept)
        if following:
            x = x + following * sqrt(1 - kept) * noise()
    return x


def ddim(denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise) -> Tensor:
    """Euler's method (Song et al., 2021), which is also DPM-Solver-1. With rising sigmas it inverts."""
    for i, (sigma, following) in enumerate(pairwise(sigmas)):
        x = denoise(x, i).lerp(x, following / sigma)
    return x


def dpm_solver_2(denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise) -> Tensor:
    """Extrapolates the predicted noise to the middle of the step (Lu et al., 2022)."""
    earlier = None
    for i, (sigma, following) in enumerate(pairwise(sigmas)):
        slope = epsilon = (x - denoise(x, i)) / sigma
        if earlier is not None and following:
            slope = epsilon + (epsilon - earlier) * log(sigma / following) / (2 * log(sigmas[i - 1] / sigma))
        x, earlier = x + (following - sigma) * slope, epsilon
    return x


def dpm_solver_pp(denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise) -> Tensor:
    """DPM-Solver++(2M): extrapolates the predicted image instead (Lu et al., 2022)."""
    earlier = None
    for i, (sigma, following) in enumerate(pairwise(sigmas)):
        target = clean = denoise(x, i)
        if earlier is not None and following:
            target = clean + (clean - earlier) * log(sigma / following) / (2 * log(sigmas[i - 1] / sigma))
        x, earlier = target.lerp(x, following / sigma), clean
    return x


def unipc(denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise) -> Tensor:
    """UniPC-2 with B(h) = expm1(h) (Zhao et al., 2023): DPM-Solver++, with each step corrected by the next call."""
    history: list[Tensor] = []
    start = x
    for i, (sigma, following) in enumerate(pairwise(sigmas)):
        target = clean = denoise(x, i)
        if history:
            h = log(sigmas[i - 1] / sigma)
            change = (clean - history[-1]) / 2
            if len(history) == 2:
                r = -log(sigmas[i - 2] / sigmas[i - 1]) / h
                phi_2 = expm1(-h) / -h - 1
                b_1, b_2 = phi_2 / expm1(-h), 2 * (phi_2 / -h - 0.5) / expm1(-h)
                weight = (b_1 - b_2) / (1 - r)
                change = weight * (history[-2] - history[-1]) / r + (b_1 - weight) * (clean - history[-1])
            x = (history[-1] + change).lerp(start, sigma / sigmas[i - 1])
            if following:
                target = clean + (clean - history[-1]) * log(sigma / following) / (2 * h)
        start, history = x, [*history[-1:], clean]
        x = target.lerp(x, following / sigma)
    return x


SOLVERS: dict[str, Solver] = {
    "ddpm": ddpm,
    "ddim": ddim,
    "dpmsolver1": ddim,
    "dpmsolver2": dpm_solver_2,
    "dpmsolver++": dpm_solver_pp,
    "unipc": unipc,
}
