"""Pooling in tiles of about `window` pixels, or globally if that is 0.

A network trained on patches must pool a whole slice in patch-sized tiles, or it meets statistics it never saw.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def tile_counts(features: Tensor, window: int) -> tuple[int, int]:
    counts = [max(1, (length + window // 2) // window) if window > 0 else 1 for length in features.shape[-2:]]
    return counts[0], counts[1]


def tile_means(features: Tensor, window: int) -> Tensor:
    if torch.jit.is_tracing():
        return _gathered(features, window, False)
    return F.adaptive_avg_pool2d(features, tile_counts(features, window))


def tile_peaks(features: Tensor, window: int) -> Tensor:
    if torch.jit.is_tracing():
        return _gathered(features, window, True)
    if torch.compiler.is_compiling():  # ONNX lacks this pooling, and before 2.13 torch.export cannot follow `_gathered`
        for count in list(tile_counts(features, window)):
            length = features.shape[2]
            tiles = [
                features[:, :, n * length // count : ((n + 1) * length + count - 1) // count] for n in range(count)
            ]
            features = torch.stack([tile.amax(2) for tile in tiles], dim=3)
        return features
    return F.adaptive_max_pool2d(features, tile_counts(features, window))


def spread(tiles: Tensor, like: Tensor) -> Tensor:
    if not torch.jit.is_tracing() and tiles.shape[-2] == 1 and tiles.shape[-1] == 1:
        return tiles
    return F.interpolate(tiles, size=like.shape[-2:], mode="bilinear")


def _gathered(features: Tensor, window: int, peak: bool) -> Tensor:
    """Adaptive pooling by indexing, since ONNX has none for images of any size."""
    for _ in range(2):
        length = torch.ones_like(features[0, 0, :, 0], dtype=torch.long).sum()
        count = ((length + window // 2) // window).clamp(min=1) if window > 0 else torch.ones_like(length)
        tiles = torch.arange(count, device=features.device)[:, None]  # type: ignore[call-overload]
        first, last = tiles * length // count, ((tiles + 1) * length + count - 1) // count - 1
        places = first + torch.arange(length // count + 2, device=features.device)  # type: ignore[call-overload]
        pixels = features[:, :, torch.minimum(places, last)]
        weights = ((places <= last) / (last - first + 1))[:, :, None]
        features = (pixels.amax(3) if peak else (pixels * weights).sum(3)).transpose(2, 3)
    return features
