"""What a network is shown of a window: a slice, in channels between its neighbours, which are NaN where missing."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ldct_ext.networks.sizes import cropped, pad_to_multiple


def centre_slice(windows: Tensor) -> Tensor:
    middle = windows.shape[1] // 2
    return windows[:, middle : middle + 1]


def with_centre(windows: Tensor, centre: Tensor) -> Tensor:
    middle = windows.shape[1] // 2
    return torch.cat([windows[:, :middle], centre, windows[:, middle + 1 :]], dim=1)


def detail(images: Tensor) -> Tensor:
    """The image less its 5x5 mean."""
    x = F.pad(images, [2, 2, 2, 2], mode="replicate")
    if torch.jit.is_tracing() or not x.is_cpu:
        return images - F.avg_pool2d(x, 5, 1)
    # PyTorch's one-channel pooling is several times slower on a CPU than these sums.
    x = x[:, :, :-4] + x[:, :, 1:-3] + x[:, :, 2:-2] + x[:, :, 3:-1] + x[:, :, 4:]
    x = x[:, :, :, :-4] + x[:, :, :, 1:-3] + x[:, :, :, 2:-2] + x[:, :, :, 3:-1] + x[:, :, :, 4:]
    return images - x / 25


def neighbour_differences(windows: Tensor, reach: int) -> Tensor:
    """Each of `reach` neighbours a side, less the centre slice. That is zero for one that the window lacks."""
    count, slices, rows, columns = windows.shape
    offsets = torch.arange(-reach, reach, device=windows.device)
    offsets = offsets + (offsets >= 0)
    offsets = offsets * (offsets.abs() <= slices // 2)
    present = ~windows[:, :, 0, 0].isnan().index_select(1, slices // 2 + offsets)
    places = torch.arange(count, device=windows.device)[:, None] * slices + slices // 2 + offsets * present
    neighbours = windows.reshape(-1, rows, columns).index_select(0, places.flatten())  # in one pass over the pixels
    return neighbours.view(count, -1, rows, columns) - centre_slice(windows)


def block_means(images: Tensor, block: int) -> Tensor:
    return F.avg_pool2d(pad_to_multiple(images, block), block)


def from_blocks(values: Tensor, block: int, like: Tensor) -> Tensor:
    """A value for each block, smoothly interpolated."""
    return cropped(F.interpolate(values, scale_factor=float(block), mode="bilinear"), like)


def in_noise_units(windows: Tensor, reach: int, block: int = 8) -> tuple[list[Tensor], Tensor]:
    """The centre slice over its local noise, so that a quiet head and a noisy abdomen look alike; and that noise.

    The channels are the fine detail, the coarser detail, the log of the noise, and the neighbours. They are clipped,
    since an edge can be a thousand times the noise.
    """
    hu = centre_slice(windows)
    fine, means = detail(hu), block_means(hu, block)
    roughness = block_means(fine.abs(), block) + 0.3
    # A harmonic mean is ruled by the flattest blocks, so edges hardly count. Nor does air, whose noise may be clipped.
    tissue = ((means + 950) / 100).clamp(1e-3, 1.0)
    level = 1.5 * F.avg_pool2d(tissue, 5, 1, 2) / F.avg_pool2d(tissue / roughness, 5, 1, 2)
    noise = from_blocks(level, block, hu)
    over_two_noises = 0.5 / noise
    channels = [
        (fine / noise).clamp(-24.0, 24.0),
        ((hu - from_blocks(means, block, hu)) * over_two_noises).clamp(-4.0, 4.0),
        from_blocks((level / 15).log(), block, hu),
    ]
    if reach > 0:
        channels.append((neighbour_differences(windows, reach) * over_two_noises).clamp(-4.0, 4.0))
    return channels, noise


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
