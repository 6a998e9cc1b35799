"""Match slices by position, never by file name."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from ldct_ext.errors import InputError
from ldct_ext.scans.catalogue import Scan
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import check_hounsfield, in_range

TOLERANCE_MM = 0.1
MISALIGNED_SHARE = 0.03


@dataclass(frozen=True)
class Case:
    """One full-dose stack and, unless the dose is to be simulated, the low-dose stack at the same positions."""

    patient: str
    path: Path  # of the low-dose scan, if there is one
    full: Stack
    low: Stack | None = None
    dose: float | None = None
    region: str = ""
    kernel: str = ""
    section: str | None = None  # of a datalist
    simulated: bool = False


def pair(
    patient: str,
    low: list[Scan],
    full: list[Scan],
    dose: float | None = None,
    region: str = "",
    section: str | None = None,
) -> list[Case]:
    cases = []
    waiting = [(stack, scan) for scan in low for stack in scan.stacks]
    for scan in full:
        for stack in scan.stacks:
            partner, source = None, scan
            if low:
                partner, source = waiting.pop(find_partner(stack, scan, waiting))
                check_anatomy(partner, stack, f"{source.path} and {scan.path}")
            kernel = scan.series.kernel if scan.series else ""
            cases.append(Case(patient, source.path, stack, partner, dose, region, kernel, section))
    if waiting:
        raise InputError(f"{waiting[0][1].path}: has a stack that {full[0].path} lacks")
    return cases


def find_partner(stack: Stack, scan: Scan, candidates: list[tuple[Stack, Scan]]) -> int:
    """The index of the first candidate with the same geometry."""
    if not candidates:
        raise InputError(f"{scan.path}: has a stack without a partner")
    for index, (candidate, _) in enumerate(candidates):
        if lines_up(candidate, stack):
            return index
    raise InputError(f"{candidates[0][1].path} does not line up with {scan.path}: {mismatch(candidates[0][0], stack)}")


def _same_plane(a: Stack, b: Stack) -> bool:
    return np.allclose([*a.spacing, *a.normal], [*b.spacing, *b.normal], atol=1e-3)


def lines_up(a: Stack, b: Stack) -> bool:
    same_size = (a.shape, len(a)) == (b.shape, len(b))
    return same_size and np.abs(a.origins - b.origins).max() <= TOLERANCE_MM and _same_plane(a, b)


def mismatch(stack: Stack, reference: Stack) -> str:
    """Why the two do not line up."""
    if stack.shape != reference.shape:
        return "its slices are {}x{}, not {}x{}".format(*stack.shape, *reference.shape)
    if not _same_plane(stack, reference):
        return "its pixel spacing or orientation differs"
    apart = np.abs(stack.positions[:, None] - reference.positions) > TOLERANCE_MM
    problems = [
        f"{len(positions)} {kind} (at {', '.join(f'{position:g}' for position in positions[:5])} mm)"
        for kind, positions in (
            ("missing", reference.positions[apart.all(0)]),
            ("extra", stack.positions[apart.all(1)]),
        )
        if len(positions)
    ]
    return f"its slices are {' and '.join(problems) or 'shifted in their plane'}"


def check_anatomy(low: Stack, full: Stack, names: str) -> None:
    """Headers can agree while the patient has moved, so compare a slice's coarse anatomy too."""
    images = [stack.read(len(stack) // 4) for stack in (low, full)]
    for image in images:
        check_hounsfield(image, names)
    a, b = (ndimage.gaussian_filter(in_range(image), 2) for image in images)
    body = (a > -500) | (b > -500)
    if np.sum(np.abs(a - b)[body] > 100) > MISALIGNED_SHARE * body.sum():
        raise InputError(f"{names} are misaligned: they show different anatomy at the same position")
