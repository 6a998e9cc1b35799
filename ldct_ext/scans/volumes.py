"""Volume files: NIfTI through nibabel, NRRD and MetaImage through ITK. They are processed in the axial plane."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations

from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.stack import Stack, check_matrix, touching
from ldct_ext.scans.values import check_hounsfield, extremes, to_stored

NIFTI_SUFFIXES = (".nii", ".nii.gz")
FORMATS = (NIFTI_SUFFIXES, (".nrrd", ".nhdr"), (".mha", ".mhd"))
MAX_VOXELS = 2**32
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def format_of(path: Path) -> tuple[str, ...]:
    return next((suffixes for suffixes in FORMATS if path.name.lower().endswith(suffixes)), ())


def is_volume(path: Path) -> bool:
    return bool(format_of(path)) and not path.is_dir()


@dataclass
class Volume:
    stored: np.ndarray  # in the file's own axis order, with any time axis last
    affine: np.ndarray  # from voxel indices to RAS millimetres
    slope: float
    intercept: float
    description: str
    save: Callable[[Path, str], None]  # writes `stored`, as it is then, under the file's own header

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

    def hu(self, stored: np.ndarray) -> np.ndarray:
        return np.array(stored, np.float32, order="C") * np.float32(self.slope) + np.float32(self.intercept)

    def store(self, slices: np.ndarray, index: int, before: np.ndarray, after: np.ndarray) -> None:
        changed = after != before
        slices[index][changed] = to_stored(after[changed], self.slope, self.intercept, slices.dtype)

    @property
    def _to_lps(self) -> np.ndarray:
        return orientations.ornt_transform(orientations.io_orientation(self.affine), orientations.axcodes2ornt("LPS"))


def read_volume(path: Path) -> Volume:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    try:
        volume = _read_nifti(path) if format_of(path) == NIFTI_SUFFIXES else _read_itk(path)
        slices = volume.axial()[0]
    except InputError:
        raise
    except Exception as error:  # nibabel, gzip and ITK each raise their own kinds
        raise InputError(f"{path}: is cut short or cannot be read: {one_line(error)}") from error
    if volume.stored.dtype.kind not in "iuf":
        raise InputError(f"{path}: holds colour or complex values, not Hounsfield units")
    check_matrix(slices.shape[1:], path)
    check_hounsfield(np.array([extremes(volume.hu(stored)) for each in volume.axial() for stored in each]), path)
    return volume


def _check_size(shape: tuple[int, ...], path: Path) -> None:
    if prod(shape) > MAX_VOXELS:
        raise InputError(f"{path}: claims {prod(shape):,} voxels, past the limit of {MAX_VOXELS:,}")


def _read_nifti(path: Path) -> Volume:
    image: Any = nibabel.load(path, mmap=False)
    _check_size(image.shape, path)
    stored, slope, intercept = image.dataobj.get_unscaled(), image.dataobj.slope, image.dataobj.inter

    def save(target: Path, description: str) -> None:
        result = type(image)(stored, None, image.header)  # without an affine, the sform and qform stay as they are
        result.header.set_slope_inter(slope, intercept)
        result.header["descrip"] = description.encode()[:79]
        result.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", description.encode()))
        result.to_filename(target)

    comments = [e.content.decode(errors="replace") for e in image.header.extensions if e.get_code() == 6]
    millimetres = MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    affine = np.diag([millimetres] * 3 + [1.0]) @ image.affine
    return Volume(stored, affine, slope, intercept, comments[-1] if comments else "", save)


def _read_itk(path: Path) -> Volume:
    try:
        import itk
    except ImportError:
        raise InputError(f"{path}: NRRD and MetaImage need the itk extra: pip install '.[itk]'") from None

    header = (itk.NrrdImageIO if ".nrrd" in format_of(path) else itk.MetaImageIO).New()
    header.SetFileName(str(path))
    header.ReadImageInformation()
    _check_size(tuple(header.GetDimensions(axis) for axis in range(header.GetNumberOfDimensions())), path)
    if header.GetNumberOfDimensions() != 3 or header.GetNumberOfComponents() != 1:
        raise InputError(f"{path}: is not a 3D volume with one value a voxel")
    image = itk.imread(str(path), imageio=header)
    affine = np.eye(4)
    affine[:3, :3] = itk.array_from_matrix(image.GetDirection()) * np.array(image.GetSpacing())
    affine[:3, 3] = image.GetOrigin()
    tags = image.GetMetaDataDictionary()

    def save(target: Path, description: str) -> None:
        image["DerivationDescription"] = description
        itk.imwrite(image, str(target), compression=True)

    description = tags["DerivationDescription"] if tags.HasKey("DerivationDescription") else ""
    return Volume(itk.array_view_from_image(image).T, RAS_TO_LPS @ affine, 1.0, 0.0, description, save)
