"""The contrast guard, which keeps a denoiser from fading small lesions or shifting CT numbers."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional as F

from ldct_ext.errors import InputError

MARGIN = 12  # pixels, so that the FFT does not wrap one edge onto the other


class ContrastGuard:
    """Gives back a share of what was removed, by spatial frequency.

    All of the coarse part goes back, since that is where a lesion's contrast and a tissue's CT number lie. Some of
    the finer part does too, so that the noise keeps its familiar grain.

    Args:
        frequencies: rising, in cycles a millimetre.
        shares: what is given back at each. It is linear between them, and constant outside.
    """

    def __init__(self, frequencies: Sequence[float], shares: Sequence[float]) -> None:
        if len(frequencies) != len(shares) or np.any(np.diff(frequencies) <= 0):
            raise InputError("the guard needs rising frequencies, and one share for each")
        self.frequencies, self.shares = tuple(frequencies), tuple(shares)

    def __call__(self, low: Tensor, denoised: Tensor, spacing: tuple[float, float]) -> Tensor:
        rows, columns = low.shape[-2:]
        margin = min(MARGIN, rows - 1, columns - 1)
        removed = F.pad(low - denoised, [margin] * 4, mode="reflect")
        size = tuple(next_fast_len(length, real=True) for length in removed.shape[-2:])
        response = _response(self.frequencies, self.shares, size, spacing, low.device)
        given_back = torch.fft.irfft2(torch.fft.rfft2(removed, size) * response, size)
        return denoised + given_back[..., margin : margin + rows, margin : margin + columns]

    def __str__(self) -> str:
        return "guard=" + ",".join(f"{f:g}:{share:g}" for f, share in zip(self.frequencies, self.shares, strict=True))


@lru_cache(4)
def _response(frequencies: tuple, shares: tuple, size: tuple, spacing: tuple, device: torch.device) -> Tensor:
    radius = np.hypot(np.fft.fftfreq(size[0], spacing[0])[:, None], np.fft.rfftfreq(size[1], spacing[1]))
    return torch.tensor(np.interp(radius, frequencies, shares), dtype=torch.float32, device=device)
