"""Pre- and postprocessing for the pixels that are not measurements. Slices are channels."""

from collections.abc import Mapping

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform
from torch import Tensor

from ldct_ext.scans.values import in_range, keep_unmeasured, padding


class InRanged(MapTransform):
    """Brings HU into the range that networks know, and turns padding to air."""

    def __call__(self, data: Mapping) -> dict:
        return dict(data) | {key: in_range(data[key]) for key in self.key_iterator(data)}


class MirrorPaddingd(MapTransform):
    """The same, with the padding a reflection of the image, for a network that was not trained on a field's edge."""

    def __call__(self, data: Mapping) -> dict:
        return dict(data) | {key: _mirrored(data[key]) for key in self.key_iterator(data)}


class KeepUnmeasuredd(MapTransform):
    """Puts back the padding and metal of `source_key`, and clips where its scanner clips."""

    def __init__(self, keys: KeysCollection = "pred", source_key: str = "image") -> None:
        super().__init__(keys)
        self.source_key = source_key

    def __call__(self, data: Mapping) -> dict:
        return dict(data) | {key: keep_unmeasured(data[self.source_key], data[key]) for key in self.key_iterator(data)}


def _mirrored(hu: Tensor) -> Tensor:
    """Reflects along the column or the row, whichever reaches the image sooner."""
    inside, hu = ~padding(hu), in_range(hu)
    along_row, row_distance = _reflected(hu, inside)
    along_column, column_distance = map(_transposed, _reflected(_transposed(hu), _transposed(inside)))
    return torch.where(column_distance < row_distance, along_column, along_row)


def _transposed(slices: Tensor) -> Tensor:
    return slices.transpose(-2, -1)  # ONNX export lacks `mT`


def _reflected(hu: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
    """Each row reflected about the ends of its image, and how far each pixel's source is."""
    place = torch.arange(hu.shape[-1], device=hu.device)
    first = inside.int().argmax(-1, keepdim=True)
    last = hu.shape[-1] - 1 - inside.int().flip(-1).argmax(-1, keepdim=True)
    beyond = (place < first) | (place > last)
    source = torch.where(place < first, 2 * first - 1 - place, 2 * last + 1 - place).maximum(first).minimum(last)
    source = torch.where(beyond, source, place)
    return hu.gather(-1, source), torch.where(beyond, (source - place).abs(), 2**20)
