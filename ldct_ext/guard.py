"""The contrast guard, which keeps a denoiser from fading small lesions or shifting CT numbers."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


def blur(images: Tensor, sigmas: tuple[float, float]) -> Tensor:
    """A Gaussian blur with widths in pixels, as shifted sums: exact for any batch, and fast for one channel."""
    for axis, sigma in zip((2, 3), sigmas, strict=True):
        size = images.shape[axis]
        reach = min(round(3 * sigma), size)
        weights = torch.exp(-0.5 * (torch.arange(-reach, reach + 1) / sigma) ** 2)
        padded = F.pad(images, [0, 0, reach, reach] if axis == 2 else [reach, reach, 0, 0], mode="replicate")
        images = torch.zeros_like(images)
        for offset, weight in enumerate((weights / weights.sum()).tolist()):
            images.add_(padded.narrow(axis, offset, size), alpha=weight)
    return images


@dataclass
class ContrastGuard:
    """Gives back `share` of what was removed, then all of the rest that is coarser than `sigma_mm`."""

    share: float = 0.1
    sigma_mm: float = 1.5

    def __call__(self, low: Tensor, denoised: Tensor, spacing: tuple[float, float]) -> Tensor:
        removed = (1 - self.share) * (low - denoised)
        return low - removed + blur(removed, (self.sigma_mm / spacing[0], self.sigma_mm / spacing[1]))

    def __str__(self) -> str:
        return f"guard={self.share:g},{self.sigma_mm:g}mm"
