"""A volume of any format, seen as axial slices."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
from nibabel import orientations

from ldct_ext.errors import InputError
from ldct_ext.scans.stack import Stack, check_matrix, check_spacing, touching
from ldct_ext.scans.values import check_hounsfield, extremes, to_hounsfield, to_stored

MAX_VOXELS = 2**32
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def placeholder(shape: tuple[int, ...], dtype: np.dtype, path: Path) -> np.ndarray:
    """Stands for voxels that have not been read, and takes no memory."""
    if prod(shape) > MAX_VOXELS:
        raise InputError(f"{path}: claims {prod(shape):,} voxels, past the limit of {MAX_VOXELS:,}")
    if dtype.kind not in "iuf":
        raise InputError(f"{path}: holds colour or complex values, not Hounsfield units")
    return np.broadcast_to(np.zeros((), dtype), shape)


@dataclass(frozen=True)
class VolumeSlice:
    voxels: np.ndarray  # a view into the volume
    slope: float
    intercept: float

    def stored(self) -> np.ndarray:
        return self.voxels.copy()

    def overwrite(self, before: np.ndarray, after: np.ndarray) -> None:
        np.copyto(self.voxels, to_stored(after, self.slope, self.intercept, self.voxels.dtype), where=after != before)


@dataclass
class Volume:
    stored: np.ndarray  # in the file's own axis order, with any time axis last
    affine: np.ndarray  # from voxel indices to RAS millimetres
    slope: float
    intercept: float
    description: str
    files: list[Path]  # the header, and any data files that it names
    read_voxels: Callable[[], np.ndarray]
    write: Callable[[np.ndarray, Path, str], None]  # voxels and a description, under the file's own header

    def axial(self) -> list[np.ndarray]:
        """For each time point, a view of `stored` as (slices, rows, columns), laid out as an axial DICOM series."""
        spatial = self.stored.reshape(*(*self.stored.shape, 1)[:3], -1, order="F")
        return list(orientations.apply_orientation(spatial, self._to_lps).T)

    def stack(self, slices: np.ndarray) -> Stack:
        """`slices` is one of the `axial` views."""
        affine = RAS_TO_LPS @ self.affine @ orientations.inv_ornt_aff(self._to_lps, (*self.stored.shape, 1)[:3])
        along_row, along_column, step, origin = affine[:3].T
        normal = np.cross(along_row, along_column)
        normal /= np.linalg.norm(normal)
        origins = origin + np.outer(np.arange(len(slices)), step)
        return Stack(
            read=lambda index: self.hu(slices[index]),
            shape=slices.shape[1:],
            spacing=(float(np.linalg.norm(along_column)), float(np.linalg.norm(along_row))),
            origins=origins,
            normal=normal,
            joined=touching(origins, normal),
        )

    def slices(self, voxels: np.ndarray) -> list[VolumeSlice]:
        return [VolumeSlice(view, self.slope, self.intercept) for view in voxels]

    def hu(self, stored: np.ndarray) -> np.ndarray:
        return to_hounsfield(stored, self.slope, self.intercept)

    def check_header(self, name: object) -> None:
        across = np.argsort(self._to_lps[:, 0])[1::-1]  # the file's axes between rows, and between columns
        check_matrix(np.array((*self.stored.shape, 1))[across].tolist(), name)
        check_spacing(np.linalg.norm(self.affine[:3, across], axis=0).tolist(), name)

    def check_values(self, name: object) -> None:
        check_hounsfield(np.array([extremes(self.hu(stored)) for slices in self.axial() for stored in slices]), name)

    def save(self, target: Path, description: str) -> None:
        # Given a suffix in capitals, the libraries choose another name or format.
        stem, dot, suffix = target.name.rpartition(".")
        if suffix.lower() == "gz":
            stem, suffix = stem[: -len(".nii")], "nii.gz"
        written = target.with_name(stem + dot + suffix.lower())
        self.write(self.stored, written, description)
        written.rename(target)

    @property
    def _to_lps(self) -> np.ndarray:
        return orientations.ornt_transform(orientations.io_orientation(self.affine), orientations.axcodes2ornt("LPS"))
