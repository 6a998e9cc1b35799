"""Work out which scans are pairs, and whose they are, from data sets as they are downloaded."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ldct_ext.data.datalist import read_datalist
from ldct_ext.data.pairing import Case, pair
from ldct_ext.errors import InputError
from ldct_ext.scans.catalogue import Scan, find_scans
from ldct_ext.scans.dicom.series import grouped

logger = logging.getLogger(__name__)
DOSE_WORD = re.compile(r"(?<![a-z0-9])(?:(full|fd|ndct)|(low|quarter|qd|ldct(?!-and)))(?:\W?_?dose)?(?![a-z])", re.I)
TCIA_SERIES = re.compile(r"(full|low) dose images", re.I)
TCIA_PATIENT = re.compile(r"[CLN]\d{3}")
TCIA_REGIONS = {"C": "chest", "L": "abdomen", "N": "head"}


@dataclass(frozen=True)
class Placed:
    scan: Scan
    patient: str
    role: str | None  # "low", "full", or None where no name says
    partner_key: str = ""


def find_cases(dataset: Path, dose: float | None = None) -> list[Case]:
    """The pairs under `dataset` or, if there are none, its routine-dose scans. `dose` picks from a dose series."""
    dataset = dataset.absolute()
    cases = read_datalist(dataset) if dataset.suffix.lower() == ".json" else _from_tree(dataset)
    if dose is None:
        return cases
    if chosen := [case for case in cases if case.dose and abs(case.dose / dose - 1) < 0.15]:
        return chosen
    found = ", ".join(f"{dose:g}" for dose in sorted({case.dose for case in cases if case.dose})) or "none"
    raise InputError(f"{dataset}: no pair has a dose of {dose} (doses found: {found})")


def _from_tree(root: Path) -> list[Case]:
    placed = place(find_scans(root), root)
    cases, alone = [], []
    for group in grouped((item for item in placed if item.role), lambda item: (item.patient, item.partner_key)):
        low, full = ([item.scan for item in group if item.role == role] for role in ("low", "full"))
        if not full:
            raise InputError(f"{low[0].path}: a low-dose scan without a full-dose partner")
        if low:
            cases += pair(group[0].patient, low, full, region=region_of(group[0]))
        else:
            alone += group
    for group in grouped((item for item in placed if not item.role), lambda item: item.patient):
        ladder = _dose_series(group)
        cases += ladder
        alone += [] if ladder else group
    if cases and alone:
        logger.warning("%d scans have no low-dose partner and are left out", len(alone))
    return cases or [case for item in alone for case in pair(item.patient, [], [item.scan], region=region_of(item))]


def place(scans: list[Scan], root: Path) -> list[Placed]:
    """Name each scan's patient: by the folder above a dose folder, else by PatientID, else by its top folder."""
    ids = {scan.series.patient_id for scan in scans if scan.series}
    one_id_for_all = len(ids) == 1 and ids.pop().lower().startswith("anon")
    placed = []
    for scan in scans:
        inside = scan.path.relative_to(root).parts if scan.path.is_relative_to(root) else ()
        parts = [root.name, *inside]
        if not scan.series:
            parts[-1] = re.sub(r"\.(nii\.gz|\w+)$", "", parts[-1])
        patient_id = scan.series.patient_id if scan.series and not one_id_for_all else ""
        named = [n for n, part in enumerate(parts) if n and DOSE_WORD.search(part)]
        tcia = TCIA_SERIES.search(f"{parts[-1]} {scan.series.description}") if scan.series else None
        if tcia:
            patient = next(filter(TCIA_PATIENT.fullmatch, reversed(scan.path.parts)), patient_id)
            placed.append(Placed(scan, patient, tcia[1].lower()))
        elif named:
            word = list(DOSE_WORD.finditer(parts[named[-1]]))[-1]
            key = [DOSE_WORD.sub("", part) for part in parts[: named[-1] + 1]]
            patient = parts[named[-1] - 1]
            if not scan.series and named[-1] == len(parts) - 1 and len(parts) == 2:  # L067_low.nii
                patient = key[-1].strip("_-. ") or patient
            elif named == [1] and len(parts) > 2:  # low/L067
                patient = parts[2]
            key += [] if scan.series else parts[named[-1] + 1 :]
            placed.append(Placed(scan, patient, "full" if word[1] else "low", "/".join(key)))
        else:
            placed.append(Placed(scan, patient_id or parts[:2][-1], None))
    return placed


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
            cases += pair(group[0].patient, [low], [full], round(each.exposure / reference.exposure, 3), each.body_part)
    return cases


def _words(description: str) -> str:
    return re.sub(r"[^a-z]", "", description.lower())


def _extent(scan: Scan) -> tuple[float, ...]:
    return (len(scan.stacks[0]), *np.round(scan.stacks[0].positions[[0, -1]]))
