"""NumPy arrays and 16-bit PNGs, which say nothing of their own scale or geometry."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.catalogue import Scan
from ldct_ext.scans.stack import array_stack, check_matrix, check_spacing

SUFFIXES = (".npy", ".png")


def array_files(path: Path) -> list[Path]:
    """`path` if it is such a file, or those in that folder, with 2 before 10."""
    files = [file for file in path.iterdir() if not file.name.startswith(".")] if path.is_dir() else [path]
    return sorted((file for file in files if file.suffix.lower() in SUFFIXES), key=_natural_order)


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", path.name))]


def read_arrays(path: Path, slope: float, intercept: float, spacing: Sequence[float]) -> Scan:
    """One stack, of a slice, a (slices, rows, columns) array, or a folder of slices. Pixels are read when needed."""
    files = array_files(path)
    if not files:
        raise InputError(f"{path}: holds no .npy or .png file")
    readers: list[Callable[[], np.ndarray]] = []
    shape = _shape(files[0])
    check_matrix(shape[1:], files[0])
    check_spacing((spacing[-2], spacing[-1]), path)
    for file in files:
        count, *matrix = _shape(file)
        if count > 1 and len(files) > 1:
            raise InputError(f"{file}: is a volume of {count} slices, so it needs an entry of its own")
        if tuple(matrix) != shape[1:]:
            raise InputError(f"{file}: its size differs from that of {files[0].name}")
        readers += [partial(_slice, file, index) for index in range(count)]

    def read(index: int) -> np.ndarray:
        return readers[index]() * np.float32(slope) + np.float32(intercept)

    hollow = np.broadcast_to(0, (len(readers), *shape[1:]))
    return Scan(path, [replace(array_stack(hollow, spacing), read=read)])


def _shape(file: Path) -> tuple[int, ...]:
    """(slices, rows, columns), from the header alone."""
    try:
        if file.suffix.lower() == ".png":
            with Image.open(file) as image:
                image.verify()
                shape, usable = image.size[::-1], image.mode.startswith("I")
        else:
            array = np.load(file, mmap_mode="r")
            shape, usable = array.shape, array.dtype.kind in "iuf" and array.ndim in (2, 3) and array.size > 0
    except Exception as error:  # NumPy and Pillow each raise their own kinds
        raise InputError(f"{file}: is cut short or cannot be read: {one_line(error)}") from error
    if not usable:
        raise InputError(f"{file}: is neither a 16-bit grey PNG nor a 2D or 3D array of real numbers")
    return (1, *shape)[-3:]


def _slice(file: Path, index: int) -> np.ndarray:
    if file.suffix.lower() == ".png":
        with Image.open(file) as image:
            return np.array(image, np.float32)
    array = np.load(file, mmap_mode="r")
    return np.array(array[index] if array.ndim == 3 else array, np.float32, order="C")
