"""NRRD and MetaImage files."""

import shlex
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ldct_ext.errors import InputError
from ldct_ext.scans.volumes import NRRD, format_of
from ldct_ext.scans.volumes.text_headers import read_text_header
from ldct_ext.scans.volumes.volume import RAS_TO_LPS, Volume, placeholder

DESCRIPTION = "DerivationDescription"
MM_PER_UNIT = dict.fromkeys(("m", "meter", "metre"), 1000.0) | dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0)
MM_PER_UNIT |= dict.fromkeys(("um", "\u00b5m", "\u03bcm", "micron", "micrometer", "micrometre"), 0.001) | {"nm": 1e-6}


def open_with_itk(path: Path) -> Volume:
    try:
        import itk
    except ImportError:
        raise InputError(f"{path}: NRRD and MetaImage need the itk extra: pip install '.[itk]'") from None

    reader = (itk.NrrdImageIO if format_of(path) == NRRD else itk.MetaImageIO).New()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    if reader.GetNumberOfDimensions() != 3 or reader.GetNumberOfComponents() != 1:
        raise InputError(f"{path}: is not a 3D volume with one value a voxel")
    header = read_text_header(path)
    units = header.fields.get("spaceunits") or header.fields.get("units", "")
    images = []  # the voxels are a view of its memory

    def read_voxels() -> np.ndarray:
        header.verify_checksums()
        images.append(itk.imread(str(path), imageio=reader))
        return itk.array_view_from_image(images[-1]).T

    def write(_: np.ndarray, target: Path, description: str) -> None:
        images[-1][DESCRIPTION] = description
        try:
            itk.imwrite(images[-1], str(target), compression=True)
            written = read_text_header(target)
            written.verify_checksums()
            if not written.is_compressed or open_with_itk(target).description != description:
                raise EOFError
        except (RuntimeError, EOFError, ValueError, zlib.error) as error:
            raise OSError("it was cut short; is the disk full?") from error
        if units:
            _add_field(target, f"space units: {units}")

    tags = reader.GetMetaDataDictionary()
    return Volume(
        stored=placeholder(tuple(map(reader.GetDimensions, range(3))), np.dtype(float), path),
        affine=RAS_TO_LPS @ _affine(reader, units),
        slope=1.0,
        intercept=0.0,
        description=tags[DESCRIPTION] if tags.HasKey(DESCRIPTION) else "",
        files=[path, *header.data_files],
        read_voxels=read_voxels,
        write=write,
    )


def _affine(reader: Any, units: str) -> np.ndarray:
    affine = np.eye(4)
    for axis in range(3):
        affine[:3, axis] = np.array(reader.GetDirection(axis)) * reader.GetSpacing(axis)
        affine[axis, 3] = reader.GetOrigin(axis)
    for axis, unit in enumerate(shlex.split(units)[:3]):
        affine[axis] *= MM_PER_UNIT.get(unit.lower().removesuffix("s"), 1.0)
    return affine


def _add_field(path: Path, field: str) -> None:
    """Put a line in a NRRD header, after the one that names its space."""
    without = path.rename(path.with_name(".without-field"))
    with without.open("rb") as old, path.open("wb") as new:
        for line in old:
            new.write(line)
            if line.startswith((b"space:", b"space dimension:")):
                break
        new.write(field.encode(errors="surrogateescape") + b"\n")
        shutil.copyfileobj(old, new)
    without.unlink()
