"""NIfTI files."""

import gzip
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from ldct_ext.scans.compression import CHUNK
from ldct_ext.scans.volumes.volume import Volume, placeholder

MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres and microns, in the low three bits of xyzt_units
COMMENT = 6


def open_nifti(path: Path) -> Volume:
    image: Any = nibabel.load(path, mmap=False)
    proxy = image.dataobj

    def write(stored: np.ndarray, target: Path, description: str) -> None:
        result = type(image)(stored, None, image.header)  # without an affine, the sform and qform stay as they are
        result.header.set_slope_inter(proxy.slope, proxy.inter)
        result.header["descrip"] = description.encode()[:79]
        result.header.extensions.append(nibabel.nifti1.Nifti1Extension(COMMENT, description.encode()))
        result.to_filename(target)

    comments = [e.content.decode(errors="replace") for e in image.header.extensions if e.get_code() == COMMENT]
    millimetres = MM_PER_UNIT.get(int(image.header["xyzt_units"]) & 7, 1.0)
    return Volume(
        stored=placeholder(proxy.shape, proxy.dtype, path),
        affine=np.diag([millimetres] * 3 + [1.0]) @ _affine(image.header),
        slope=proxy.slope,
        intercept=proxy.inter,
        description=comments[-1] if comments else "",
        files=[path],
        read_voxels=lambda: _read_voxels(path, proxy),
        write=write,
    )


def _affine(header: Any) -> np.ndarray:
    """The sform, the qform or the voxel sizes: the first that spans three dimensions."""
    for form in (header.get_sform, header.get_qform):
        affine = form(coded=True)[0]
        if affine is not None and np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3:
            return affine
    return header.get_base_affine()


def _read_voxels(path: Path, proxy: Any) -> np.ndarray:
    """nibabel would hold a gzipped volume twice, and stop short of its checksum."""
    stored = np.empty(proxy.shape, proxy.dtype, order="F")
    data = stored.reshape(-1, order="F").view(np.uint8)
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        file.seek(proxy.offset)
        length = sum(file.readinto(data[start : start + CHUNK].data) for start in range(0, len(data), CHUNK))
        if length < len(data):
            raise EOFError(f"it holds {length:,} of {len(data):,} bytes")
        while file.read(CHUNK):
            pass
    return stored
