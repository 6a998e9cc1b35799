"""Work out which scans are pairs, and whose they are, from data sets as they are downloaded."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ldct_ext.data.datalist import read_datalist
from ldct_ext.data.pairing import Case, check_unpaired, pair
from ldct_ext.data.patients import code_in, identify, person_key
from ldct_ext.errors import InputError
from ldct_ext.scans.catalogue import Scan, find_scans
from ldct_ext.scans.dicom.series import grouped

logger = logging.getLogger(__name__)
DOSE_WORD = re.compile(
    r"(?<![a-z0-9])(?:(full|fd|ndct|clean)|(low|quarter|qd|noisy|ldct(?!-and)))(?:\W?_?dose)?(?![a-z])", re.I
)
TCIA_SERIES = re.compile(r"(full|low) dose images", re.I)
TCIA_PATIENT = re.compile(r"[CLN]\d{3}")
TCIA_REGIONS = {"C": "chest", "L": "abdomen", "N": "head"}


@dataclass(frozen=True)
class Placed:
    scan: Scan
    patient: str
    role: str | None  # "low", "full", or None where no name says
    pair_key: str | None
    ambiguous: bool  # whether another reading of the path would give another patient

    def cases(self, low: Sequence[Scan] = (), full: Sequence[Scan] = (), dose: float | None = None) -> list[Case]:
        """The cases of this scan's patient that `low` and `full` make, or that of this scan alone."""
        cases = pair(self.patient, low, full or [self.scan], dose, region_of(self))
        return [replace(case, ambiguous=self.ambiguous, routine=self.role == "full") for case in cases]


@dataclass(frozen=True)
class PathReading:
    names: list[str]  # of the folders and the file that may be the patient's
    role: str | None = None
    pair_key: str | None = None  # the same for both scans of a pair


def find_cases(dataset: Path, dose: float | None = None) -> list[Case]:
    """The pairs under `dataset` or, if there are none, its routine-dose scans. `dose` picks from a dose series."""
    dataset = dataset.absolute()
    cases = read_datalist(dataset) if dataset.suffix.lower() == ".json" else _from_tree(dataset)
    check_unpaired(cases)
    if dose is None:
        return cases
    if chosen := [case for case in cases if case.dose and abs(case.dose / dose - 1) < 0.15]:
        return chosen
    found = ", ".join(f"{dose:g}" for dose in sorted({case.dose for case in cases if case.dose})) or "none"
    raise InputError(f"{dataset}: no pair has a dose of {dose} (doses found: {found})")


def _from_tree(root: Path) -> list[Case]:
    placed = place(find_scans(root), root)
    cases, alone = [], []
    for group in grouped((item for item in placed if item.role), lambda item: (item.patient, item.pair_key)):
        low, full = ([item.scan for item in group if item.role == role] for role in ("low", "full"))
        if not full:
            raise InputError(f"{low[0].path}: a low-dose scan without a full-dose partner")
        if low:
            cases += group[0].cases(low, full)
        else:
            alone += group
    for group in grouped((item for item in placed if not item.role), lambda item: item.patient):
        ladder = _dose_series(group)
        cases += ladder
        alone += [] if ladder else group
    if cases and alone:
        logger.warning("%d scans have no low-dose partner and are left out", len(alone))
    return cases or [case for item in alone for case in item.cases()]


def place(scans: list[Scan], root: Path) -> list[Placed]:
    """Give each scan its patient and, where a name says so, its role in a pair."""
    readings = [_read_path(scan, root) for scan in scans]
    found = identify(scans, [reading.names for reading in readings], [reading.pair_key for reading in readings], root)
    return [
        Placed(scan, patient.name, reading.role, reading.pair_key, patient.ambiguous)
        for scan, patient, reading in zip(scans, found, readings, strict=True)
    ]


def _read_path(scan: Scan, root: Path) -> PathReading:
    parts = list(scan.path.relative_to(root).parts if scan.path.is_relative_to(root) else ())
    if not scan.series:
        parts[-1:] = [re.sub(r"\.(nii\.gz|\w+)$", "", scan.path.name)]
    elif tcia := TCIA_SERIES.search(f"{scan.path.name} {scan.series.description}"):
        return PathReading(
            list(filter(TCIA_PATIENT.fullmatch, scan.path.parts))[-1:] or parts[:-1], tcia[1].lower(), ""
        )
    named = [n for n, part in enumerate(parts) if DOSE_WORD.search(part)]
    if not named or scan.path == root:
        return PathReading(parts)
    role = "full" if list(DOSE_WORD.finditer(parts[named[-1]]))[-1][1] else "low"
    names = [DOSE_WORD.sub("", part).strip("-_. ") for part in parts]
    if not scan.series:
        return PathReading(names, role, "/".join(names))
    # Below a dose folder lie the series' own folders, which differ within a pair, unless it is low/PATIENT.
    above, below = names[: named[-1] + 1], names[named[-1] + 1 :]
    patient_below = list(filter(code_in, below)) if any(map(person_key, above)) else below
    return PathReading(above + patient_below[:1], role, "/".join(above))


def region_of(item: Placed) -> str:
    if TCIA_PATIENT.fullmatch(item.patient):
        return TCIA_REGIONS[item.patient[0]]
    return item.scan.series.body_part if item.scan.series else ""


def _dose_series(group: list[Placed]) -> list[Case]:
    """One subject scanned again and again at falling exposure, as in the Piglet set, paired with the highest."""
    series = [(item.scan, item.scan.series) for item in group if item.scan.series and item.scan.series.exposure]
    cases = []
    for alike in grouped(series, lambda s: (s[1].kernel, _words(s[1].description), *_extent(s[0]))):
        exposures = [series.exposure for _, series in alike]
        if len(set(exposures)) < 3 or max(exposures) < 4 * min(exposures):
            continue
        (full, reference), *lower = sorted(alike, key=lambda s: -s[1].exposure)
        if len(set(exposures)) < len(exposures):
            raise InputError(f"{full.path.parent}: several series have the same dose; list the pairs in a datalist")
        for low, each in lower:
            cases += group[0].cases([low], [full], round(each.exposure / reference.exposure, 3))
    return cases


def _words(description: str) -> str:
    return re.sub(r"[^a-z]", "", description.lower())


def _extent(scan: Scan) -> tuple[float, ...]:
    return (len(scan.stacks[0]), *np.round(scan.stacks[0].positions[[0, -1]]))
