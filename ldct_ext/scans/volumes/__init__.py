"""Volume files: NIfTI through nibabel, NRRD and MetaImage through ITK. Neither is imported until a volume is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ldct_ext.errors import InputError, one_line

if TYPE_CHECKING:
    from ldct_ext.scans.volumes.volume import Volume

NIFTI, NRRD, METAIMAGE = (".nii", ".nii.gz"), (".nrrd", ".nhdr"), (".mha", ".mhd")
DATA_SUFFIXES = {".nhdr": ".raw.gz", ".mhd": ".zraw"}  # of the file that is written beside a detached header
ACCEPTED = (
    "give DICOM files or folders, NIfTI (.nii, .nii.gz), NRRD (.nrrd, .nhdr) or MetaImage (.mha, .mhd), "
    "and unpack a zip or tar archive first"
)


def format_of(path: Path) -> tuple[str, ...]:
    return next((suffixes for suffixes in (NIFTI, NRRD, METAIMAGE) if path.name.lower().endswith(suffixes)), ())


def is_volume(path: Path) -> bool:
    return bool(format_of(path)) and not path.is_dir()


def data_file_for(target: Path) -> Path | None:
    """Where the voxels go, if `target` is a detached header."""
    suffix = DATA_SUFFIXES.get(target.suffix.lower())
    return target.with_suffix(suffix) if suffix else None


def open_volume(path: Path) -> "Volume":
    """Read the header alone."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    from ldct_ext.scans.volumes import itk_formats, nifti

    with _naming(path):
        return nifti.open_nifti(path) if format_of(path) == NIFTI else itk_formats.open_with_itk(path)


def read_volume(path: Path) -> "Volume":
    """Read it whole, unless its header shows that it cannot be used."""
    volume = open_volume(path)
    with _naming(path):
        volume.check_header(path)
        volume.stored = volume.read_voxels()
        volume.check_values(path)
    return volume


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path}: does not fit in this machine's memory") from error
    except Exception as error:  # nibabel, zlib and ITK each raise their own kinds
        raise InputError(f"{path}: is cut short, damaged or cannot be read: {one_line(error)}") from error
