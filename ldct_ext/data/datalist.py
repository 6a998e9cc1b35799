"""MONAI datalists: `image` is the low-dose scan and `label` the full-dose one; `image` alone is routine dose."""

import json
from pathlib import Path
from typing import Any

from ldct_ext.data.pairing import Case, pair
from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.catalogue import find_scans

SECTIONS = ("training", "validation", "test")
KEYS = ("image", "label", "patient", "dose", "region", "fold")


def read_datalist(path: Path) -> list[Case]:
    try:
        sections = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as a datalist: {one_line(error)}") from error
    if not isinstance(sections, dict) or not any(sections.get(name) for name in SECTIONS):
        raise InputError(f"{path}: a datalist needs a 'training', 'validation' or 'test' list")
    cases = []
    for section in SECTIONS:
        for number, entry in enumerate(sections.get(section, []), 1):
            entry = entry if isinstance(entry, dict) else {"image": entry}
            try:
                cases += _cases(entry, path.parent, section)
            except InputError as error:
                raise InputError(f"{path}: entry {number} of '{section}': {error}") from error
    return cases


def _cases(entry: dict[str, Any], folder: Path, section: str) -> list[Case]:
    if unknown := entry.keys() - set(KEYS):
        raise InputError(f"'{min(unknown)}' is not one of {', '.join(KEYS)}")
    paths = [entry.get("image"), *([entry["label"]] if "label" in entry else [])]
    if not all(path and isinstance(path, str) for path in paths):
        raise InputError("'image', and any 'label', must each be one path")
    dose = entry.get("dose")
    if dose is not None and not (isinstance(dose, int | float) and 0 < dose <= 1):
        raise InputError(f"'dose' is a number above 0 and at most 1, not {dose!r}")
    *low, full = (find_scans(folder / str(path)) for path in paths)
    patient, region = str(entry.get("patient", paths[-1])).strip(), str(entry.get("region") or "").strip().lower()
    return pair(patient, low[0] if low else [], full, dose, region, section)
