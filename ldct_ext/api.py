"""The Python calls."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ldct_ext import __version__
from ldct_ext.bundle import NAMES
from ldct_ext.bundle.recordings import quickest_denoiser
from ldct_ext.denoiser.pipeline import read_side_by_side
from ldct_ext.denoiser.runtime import RecordedDenoiser
from ldct_ext.errors import InputError
from ldct_ext.jobs.runner import Batch
from ldct_ext.jobs.summary import Summary
from ldct_ext.scans.provenance import Derivation
from ldct_ext.scans.stack import Stack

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
    source: str | Path,
    target: str | Path,
    denoiser: "Denoiser | RecordedDenoiser",
    overwrite: bool = False,
    shared: bool = False,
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
    return checked(
        denoising_batch(source, target, quickest_denoiser(bundle, **settings), overwrite, shared).run(progress)
    )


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

    def lowered(stack: Stack) -> Iterator[np.ndarray]:
        return read_side_by_side(simulator.lowered(stack))

    simulator = DoseSimulator(dose, seed)
    code = ("113042", "Pixel by pixel addition")
    derivation = Derivation("ldct simulate", f"{__version__} {simulator}", f"simulated dose {dose:g}", code, dose)
    return checked(Batch(Path(source), Path(target), lowered, derivation, overwrite, shared).run(progress))
