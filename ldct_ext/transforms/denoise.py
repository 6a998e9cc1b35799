"""The denoiser on arrays, and as a MONAI transform."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.data.utils import affine_to_spacing
from monai.transforms import MapTransform, Transform
from numpy.typing import ArrayLike
from torch import Tensor

from ldct_ext.bundle import NAMES, load_denoiser
from ldct_ext.denoiser.module import Denoiser
from ldct_ext.errors import InputError
from ldct_ext.scans.volumes.volume import Volume


def denoise_array(
    hu: ArrayLike, spacing: float | Sequence[float] | None = None, bundle: str | Path = NAMES[0], **settings: Any
) -> np.ndarray:
    """Denoise a slice (rows, columns) or axial slices (slices, rows, columns) in HU, and return float32.

    Args:
        spacing: millimetres along each axis. Without a slice spacing, the slices are taken to be unrelated. A
            `MetaTensor` with an affine needs none: the affine gives its plane and spacing.
    """
    if has_geometry(hu):
        own = affine_to_spacing(hu.affine, hu.affine.shape[-1] - 1).numpy()
        if spacing is not None and not np.isclose(np.reshape(spacing, (-1, 1)), own, rtol=0.01).any(1).all():
            raise InputError(f"the spacing {spacing} is not that of the image's affine, {own.round(3)}; leave it out")
        return by_affine(load_denoiser(bundle, **settings), hu).as_tensor().cpu().numpy()
    if spacing is None:
        raise InputError("give the spacing in millimetres, since the array has no affine")
    slices = hu.detach() if isinstance(hu, Tensor) else torch.from_numpy(np.array(hu, dtype=np.float32))
    return load_denoiser(bundle, **settings)(slices, spacing).cpu().numpy()


def has_geometry(image: Any) -> TypeGuard[MetaTensor]:
    """MONAI gives the identity to an image that it knows nothing about, so that counts only if it came from a file."""
    if not isinstance(image, MetaTensor):
        return False
    return "original_affine" in image.meta or not np.array_equal(image.affine, np.eye(len(image.affine)))


def by_affine(denoiser: Denoiser, image: MetaTensor) -> MetaTensor:
    """Denoise each channel in the plane nearest to axial, as a volume file would be."""
    affine = image.affine.cpu().numpy()
    spatial_dims = 2 if image.ndim == 2 or len(affine) == 3 else 3
    if image.ndim == 3 and len(image) == 1 and image.meta.get("original_channel_dim") is not None:
        spatial_dims = 2 if len(image.meta.get("spatial_shape", ())) == 2 else spatial_dims
    if affine.ndim != 2 or image.ndim not in (spatial_dims, spatial_dims + 1):
        raise InputError(f"the image must be one slice or volume, with any channels first, not {tuple(image.shape)}")
    if spatial_dims == 2:
        between_columns, between_rows = np.linalg.norm(affine[:-1, :2], axis=0)
        slices = denoiser(image.as_tensor().mT, (between_rows, between_columns)).mT
        return MetaTensor(slices).copy_meta_from(image)

    values = image.as_tensor().detach().to("cpu", torch.float32, copy=True)
    for channel in values if values.ndim == 4 else [values]:
        volume = Volume(channel.numpy(), affine, 1.0, 0.0, "", [], channel.numpy, lambda *_: None)
        (slices,) = volume.axial()
        stack = volume.stack(slices)
        slices[:] = denoiser(torch.from_numpy(slices.copy()), (stack.step, *stack.spacing)).numpy()
    return MetaTensor(values.to(image.device)).copy_meta_from(image)


class Denoise(Transform):
    """Denoises a CT image in HU, as `LoadImage` gives it. Put it before any scaling or resampling.

    Args:
        settings: those of `load_denoiser`.
    """

    def __init__(self, bundle: str | Path = NAMES[0], **settings: Any) -> None:
        self.denoiser = load_denoiser(bundle, **settings)

    def __call__(self, data: Any) -> MetaTensor:
        if not has_geometry(data):
            raise InputError("Denoise needs a MetaTensor with an affine, for the plane and spacing; see load_denoiser")
        return by_affine(self.denoiser, data)


class Denoised(MapTransform):
    """The dictionary form of `Denoise`."""

    def __init__(
        self,
        keys: KeysCollection = "image",
        bundle: str | Path = NAMES[0],
        allow_missing_keys: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.denoise = Denoise(bundle, **settings)

    def __call__(self, data: Mapping) -> dict:
        return dict(data) | {key: self.denoise(data[key]) for key in self.key_iterator(data)}
