"""Pad images to a size that a network takes, and crop its result.

A trace keeps both tests as branches, so that ONNX Runtime copies no image that already has the size.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


@torch.jit.script_if_tracing
def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    rows, columns = (images.shape[2] + multiple - 1) // multiple, (images.shape[3] + multiple - 1) // multiple
    below, right = rows * multiple - images.shape[2], columns * multiple - images.shape[3]
    if below + right > 0:
        images = F.pad(images, [0, right, 0, below], mode="replicate")
    return images


@torch.jit.script_if_tracing
def cropped(images: Tensor, like: Tensor) -> Tensor:
    if images.shape[2] + images.shape[3] > like.shape[2] + like.shape[3]:
        images = images[:, :, : like.shape[2], : like.shape[3]]
    return images
