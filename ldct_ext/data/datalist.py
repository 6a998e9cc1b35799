"""MONAI datalists: `image` is the low-dose scan and `label` the full-dose one; `image` alone is routine dose."""

import json
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ldct_ext.data.arrays import SUFFIXES, array_files, read_arrays
from ldct_ext.data.pairing import Case, pair
from ldct_ext.data.patients import code_in, ids_tell_apart, patient_ids, people
from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.catalogue import Scan, find_scans

SECTIONS = ("training", "validation", "test")
SCALE_KEYS = ("slope", "intercept", "spacing")  # of arrays; at the top of the list, they hold for every entry
KEYS = ("image", "label", "patient", "dose", "region", "fold", *SCALE_KEYS)


@dataclass(frozen=True)
class Entry:
    cases: list[Case]
    scans: list[Scan]
    paths: list[str]  # as they were written
    patient: str  # or "", if it names none


def read_datalist(path: Path) -> list[Case]:
    sections = _read_sections(path)
    scale = {key: sections[key] for key in SCALE_KEYS if key in sections}
    entries = []
    for section in SECTIONS:
        for number, fields in enumerate(sections.get(section, []), 1):
            fields = _without_nulls(fields) if isinstance(fields, dict) else {"image": fields}
            try:
                entries.append(_entry(fields, scale, path.parent, section))
            except InputError as error:
                raise InputError(f"{path}: entry {number} of '{section}': {error}") from error
    cases = []
    for group in _by_person(entries, path.parent):
        names = sorted({entry.patient for entry in group} - {""})
        if names[1:]:
            raise InputError(f"{path}: the patients '{names[0]}' and '{names[1]}' share a scan")
        patient = names[0] if names else _name_of_unnamed(group)
        cases += [replace(case, patient=patient) for entry in group for case in entry.cases]
    return cases


def _name_of_unnamed(group: list[Entry]) -> str:
    """The full-dose scan as it was written or, if the patient has several, the code that joins them."""
    first = group[0].paths[-1]
    several = any(entry.paths[-1] != first for entry in group)
    return (several and code_in(first)) or first.strip()


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _read_sections(path: Path) -> dict[str, Any]:
    try:
        sections = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as a datalist: {one_line(error)}") from error
    sections = _without_nulls(sections) if isinstance(sections, dict) else {}
    for name, value in sections.items():
        if name in SECTIONS and not isinstance(value, list):
            raise InputError(f"{path}: '{name}' must be a list of entries")
        # Other keys may describe the data set, as the Decathlon's do, but no list of scans is passed over.
        if name not in SECTIONS and isinstance(value, list) and any(map(_is_entry, value)):
            raise InputError(f"{path}: the section '{one_line(name)}' is not one of {', '.join(SECTIONS)}")
    if not any(sections.get(name) for name in SECTIONS):
        raise InputError(f"{path}: a datalist needs a 'training', 'validation' or 'test' list")
    return sections


def _is_entry(value: object) -> bool:
    return "image" in value if isinstance(value, dict) else isinstance(value, str)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _entry(fields: dict[str, Any], scale: dict[str, Any], folder: Path, section: str) -> Entry:
    if unknown := fields.keys() - set(KEYS):
        raise InputError(f"'{one_line(min(unknown))}' is not one of {', '.join(KEYS)}")
    paths = [fields.get("image", ""), *([fields["label"]] if "label" in fields else [])]
    if not all(path and isinstance(path, str) for path in paths):
        raise InputError("'image', and any 'label', must each be one path")
    dose = fields.get("dose")
    if dose is not None and not (_is_number(dose) and 0 < dose <= 1):
        raise InputError(f"'dose' is a number above 0 and at most 1, not {dose!r}")
    if dose is not None and dose < 1 and "label" not in fields:
        raise InputError(f"a scan at a dose of {dose} is no target, so it needs a full-dose 'label'")
    *low, full = (_scans(folder / path, scale | fields) for path in paths)
    patient = str(fields.get("patient", "")).strip()
    patient = patient.removesuffix(".0") if isinstance(fields.get("patient"), float) else patient  # as pandas writes 17
    lone_slice = paths[-1].lower().endswith(SUFFIXES) and len(full[0].stacks[0]) == 1
    if lone_slice and not (patient or code_in(paths[-1])):
        raise InputError("a single slice needs its 'patient', or one person's slices could both train and validate")
    region = str(fields.get("region", "")).strip().lower()
    cases = pair(patient, low[0] if low else [], full, dose, region, section)
    return Entry([replace(case, routine=dose == 1) for case in cases], full, paths, patient)


def _scans(path: Path, fields: dict[str, Any]) -> list[Scan]:
    stated = any(key in fields for key in SCALE_KEYS)
    if path.suffix.lower() not in SUFFIXES and not (stated and path.is_dir() and array_files(path)):
        return find_scans(path)
    slope, intercept, spacing = (fields.get(key, "") for key in SCALE_KEYS)
    if not (_is_number(slope) and slope > 0 and _is_number(intercept)):
        raise InputError(f"{path.name} needs a 'slope' above 0 and an 'intercept', for HU = value * slope + intercept")
    if not (isinstance(spacing, list) and len(spacing) in (2, 3) and all(_is_number(mm) and mm > 0 for mm in spacing)):
        raise InputError(f"{path.name} needs a 'spacing' in mm, as [rows, columns] or [slices, rows, columns]")
    return [read_arrays(path, slope, intercept, spacing)]


def _by_person(entries: list[Entry], folder: Path) -> list[list[Entry]]:
    """A shared file always joins two entries. A PatientID or a code such as L067 joins those that name no patient."""
    scans = [scan for entry in entries for scan in entry.scans]
    ids = patient_ids(scans)
    id_of = dict(zip((scan.path for scan in scans), ids, strict=True)) if ids_tell_apart(scans, ids) else {}
    clues: list[set[Hashable]] = []
    for entry in entries:
        names = {entry.patient}
        if not entry.patient:
            names = {*(id_of.get(scan.path, "") for scan in entry.scans), code_in(entry.paths[-1])}
        clues.append({*(names - {""}), *((folder / path).resolve() for path in entry.paths)})
    return [[entries[n] for n in group] for group in people(clues)]
