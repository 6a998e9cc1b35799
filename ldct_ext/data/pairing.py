"""Match slices by position, never by file name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from ldct_ext.errors import InputError
from ldct_ext.physics.texture import measure_texture
from ldct_ext.scans.catalogue import Scan
from ldct_ext.scans.dicom.series import grouped
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import check_hounsfield, in_range

TOLERANCE_MM = 0.1
MISALIGNED_SHARE = 0.03
CLEARLY_NOISIER = 1.25  # as at two thirds of the dose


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
    routine: bool = False  # whether a name or a datalist says that `full` is routine dose
    ambiguous: bool = False  # whether `patient` is a guess between two readings of the path


def pair(
    patient: str,
    low: Sequence[Scan],
    full: Sequence[Scan],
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
                _check_order(partner, stack, source.path, scan.path)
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


def _same_anatomy(a: np.ndarray, b: np.ndarray) -> bool:
    a, b = (ndimage.gaussian_filter(in_range(image), 2) for image in (a, b))
    body = (a > -500) | (b > -500)
    return bool(np.sum(np.abs(a - b)[body] > 100) <= MISALIGNED_SHARE * body.sum())


def check_anatomy(low: Stack, full: Stack, names: str) -> None:
    """Headers can agree while the patient has moved, so compare a slice's coarse anatomy too."""
    images = [stack.read(len(stack) // 4) for stack in (low, full)]
    for image in images:
        check_hounsfield(image, names)
    if not _same_anatomy(*images):
        raise InputError(f"{names} are misaligned: they show different anatomy at the same position")


def part_of(stack: Stack, start: int, stop: int) -> Stack:
    origins, joined = stack.origins[start:stop], stack.joined[start : stop - 1]
    return replace(stack, read=lambda index: stack.read(start + index), origins=origins, joined=joined)


def noise_of(stack: Stack, samples: int = 3) -> float:
    """The median noise, in HU, of a few evenly spread slices. It is 0 where none can be measured."""
    indices = {int((n + 0.5) * len(stack) / samples) for n in range(samples)}
    textures = [measure_texture(stack.read(index)) for index in indices]
    return float(np.median([texture.deviation for texture in textures if texture] or [0]))


def _check_order(low: Stack, full: Stack, low_path: Path, full_path: Path) -> None:
    low_noise, full_noise = noise_of(low, samples=1), noise_of(full, samples=1)
    if full_noise > CLEARLY_NOISIER * low_noise > 0:
        raise InputError(
            f"{full_path} is noisier ({full_noise:.0f} HU) than its low-dose partner {low_path} ({low_noise:.0f} HU); "
            "are the two swapped?"
        )


def check_unpaired(cases: Sequence[Case]) -> None:
    """Refuse two doses of one scan that no name pairs up. Another kernel or thickness explains other noise."""

    def slices_and_settings(case: Case) -> tuple:
        ends = case.full.origins[[0, -1]].round().ravel()
        return case.patient, case.kernel, case.full.thickness, case.full.shape, len(case.full), *ends

    # A lone slice that is not DICOM has no true position.
    unpaired = [case for case in cases if not (case.low or case.routine) and (case.full.uid or len(case.full) > 1)]
    for group in grouped(unpaired, slices_and_settings):
        if len(group) < 2:
            continue
        noises = [noise_of(case.full) for case in group]
        quiet, noisy = group[np.argmin(noises)], group[np.argmax(noises)]
        if max(noises) > CLEARLY_NOISIER * min(noises) and _same_anatomy(quiet.full.read(0), noisy.full.read(0)):
            raise InputError(
                f"{noisy.path} ({max(noises):.0f} HU of noise) and {quiet.path} ({min(noises):.0f} HU) show the same "
                "slices; if they are a pair, name them 'low' and 'full', or else list them in a datalist with "
                '"dose": 1'
            )
