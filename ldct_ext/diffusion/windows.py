"""What a network is shown of a window: a slice, in channels between its neighbours, which are NaN where missing."""

import torch
from torch import Tensor
from torch.nn import functional as F


def centre_slice(windows: Tensor) -> Tensor:
    middle = windows.shape[1] // 2
    return windows[:, middle : middle + 1]


def with_centre(windows: Tensor, centre: Tensor) -> Tensor:
    middle = windows.shape[1] // 2
    return torch.cat([windows[:, :middle], centre, windows[:, middle + 1 :]], dim=1)


def detail(images: Tensor) -> Tensor:
    """The image less its 5x5 mean. Shifted sums are several times faster on a CPU than one-channel pooling."""
    x = F.pad(images, [2, 2, 2, 2], mode="replicate")
    x = x[:, :, :-4] + x[:, :, 1:-3] + x[:, :, 2:-2] + x[:, :, 3:-1] + x[:, :, 4:]
    x = x[:, :, :, :-4] + x[:, :, :, 1:-3] + x[:, :, :, 2:-2] + x[:, :, :, 3:-1] + x[:, :, :, 4:]
    return images - x / 25


def neighbour_differences(windows: Tensor, reach: int) -> Tensor:
    """Each of `reach` neighbours a side, less the centre slice. That is zero for one that the window lacks."""
    middle = windows.shape[1] // 2
    differences = torch.cat([windows[:, :middle], windows[:, middle + 1 :]], dim=1) - centre_slice(windows)
    differences = differences.masked_fill(differences[:, :, :1, :1].isnan(), 0.0)
    return F.pad(differences, [0, 0, 0, 0, reach - middle, reach - middle])


def log_geometry(windows: Tensor, spacing: Tensor | None) -> Tensor:
    """The logs of the pixel size and the slice step over their usual values. A lone slice has no step.

    Args:
        spacing: millimetres between slices, rows and columns, for each window or for all.
    """
    if spacing is None:
        return windows.new_zeros(1, 2)
    has_neighbours = (~windows[:, :, 0, 0].isnan()).sum(1) > 1
    step = (spacing[:, 0] / 2.0).clamp(0.2, 3.0).log() * has_neighbours
    pixel = (spacing[:, 1:].mean(1) / 0.7).clamp(0.25, 2.3).log()
    return torch.stack([pixel.expand_as(step), step], dim=1)
