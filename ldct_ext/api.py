"""The Python calls."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ldct_ext import __version__
from ldct_ext.bundle import NAMES, load_denoiser
from ldct_ext.errors import InputError
from ldct_ext.jobs.runner import Batch
from ldct_ext.jobs.summary import Summary
from ldct_ext.scans.provenance import Derivation
from ldct_ext.scans.stack import array_stack, check_matrix
from ldct_ext.scans.values import check_hounsfield, extremes

if TYPE_CHECKING:
    from ldct_ext.denoiser.module import Denoiser


class BatchError(InputError):
    """Some scans failed. The others were written, and `summary` lists them."""

    def __init__(self, summary: Summary) -> None:
        super().__init__("\n".join(summary.failures))
        self.summary = summary


def checked(summary: Summary) -> Summary:
    if summary.failures:
        raise BatchError(summary)
    return summary


def denoising_batch(
    source: str | Path, target: str | Path, denoiser: "Denoiser", overwrite: bool = False, shared: bool = False
) -> Batch:
    derivation = Derivation(
        "ldct denoise", f"{__version__} {denoiser.description}", "denoised", ("113087", "Smoothing")
    )
    return Batch(Path(source), Path(target), denoiser.stream, derivation, overwrite, shared)


def denoise(
    source: str | Path,
    target: str | Path,
    bundle: str | Path = NAMES[0],
    *,
    overwrite: bool = False,
    progress: bool = False,
    shared: bool = False,
    **settings: Any,
) -> Summary:
    """Denoise a DICOM file, a folder tree or a volume file, as `ldct denoise` does.

    Args:
        shared: under torchrun, share the series out among the processes, which must all make this call.
        settings: strength, raw, device, batch_size, and the sampler's: sampler, start, steps, invert.
    """
    return checked(denoising_batch(source, target, load_denoiser(bundle, **settings), overwrite, shared).run(progress))


def denoise_array(
    hu: ArrayLike, spacing: float | Sequence[float], bundle: str | Path = NAMES[0], **settings: Any
) -> np.ndarray:
    """Denoise a slice (rows, columns) or axial slices (slices, rows, columns) in HU, and return float32.

    Args:
        spacing: millimetres along each axis. Without a slice spacing, the slices are taken to be unrelated.
    """
    hu, millimetres = np.asarray(hu), np.atleast_1d(spacing).astype(float)
    if hu.ndim not in (2, 3) or not hu.size:
        raise InputError(f"the array must be (rows, columns) or (slices, rows, columns), not {hu.shape}")
    if len(millimetres) > hu.ndim or not len(millimetres) or not np.all((millimetres > 0) & np.isfinite(millimetres)):
        raise InputError(f"spacing must be positive millimetres, one for each axis of the array, not {spacing}")
    check_matrix(hu.shape[-2:], "the array")
    check_hounsfield(np.array([extremes(image.astype(float)) for image in hu.reshape(-1, *hu.shape[-2:])]), "the array")
    stack = array_stack(hu.reshape(-1, *hu.shape[-2:]), np.resize(millimetres, max(2, len(millimetres))).tolist())
    slices = load_denoiser(bundle, **settings)(stack)
    return np.fromiter(slices, np.dtype((np.float32, stack.shape)), len(stack)).reshape(hu.shape)


def simulate(
    source: str | Path,
    target: str | Path,
    dose: float,
    *,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = False,
    shared: bool = False,
) -> Summary:
    """Write the scans as they would be at `dose` times their own dose, as `ldct simulate` does."""
    from ldct_ext.physics.simulation import DoseSimulator

    simulator = DoseSimulator(dose, seed)
    code = ("113042", "Pixel by pixel addition")
    derivation = Derivation("ldct simulate", f"{__version__} {simulator}", f"simulated dose {dose:g}", code, dose)
    return checked(Batch(Path(source), Path(target), simulator, derivation, overwrite, shared).run(progress))
