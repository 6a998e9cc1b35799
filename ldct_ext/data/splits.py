"""Divide a data set by patient."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from ldct_ext.data.layouts import find_cases
from ldct_ext.data.pairing import Case
from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.values import check_hounsfield

logger = logging.getLogger(__name__)
PRESETS = {"cecdm": ["L506"]}
HELD_OUT_SHARE = 0.1


class Split:
    """The training and validation cases of a data set.

    Args:
        held_out: patients' names, a preset, or a saved split.json. By default a datalist's own sections decide,
            or else a tenth of the patients are held out.
    """

    def __init__(self, dataset: str, held_out: str | Sequence[str] | None = None, dose: float | None = None) -> None:
        if not dataset:
            raise InputError("say where the scans are, with --dataset_dir")
        cases = [case for case in find_cases(Path(str(dataset)), dose) if case.section != "test"]
        names = _held_out(cases, held_out, dataset)
        self.validation = [case for case in cases if case.patient in names]
        self.training = [case for case in cases if case.patient not in names]
        if not self.training:
            raise InputError(f"{dataset}: no patient is left to train on")
        for case in self.training:
            if not case.low:  # pairing has checked the rest
                check_hounsfield(case.full.read(len(case.full) // 2), case.path)
        if not self.validation:
            logger.warning("No patient is held out, so validation uses training slices and will look too good")
            self.validation = self.training

    def patients(self) -> dict[str, list[str]]:
        training = {case.patient for case in self.training}
        return {
            "training": sorted(training),
            "validation": sorted({case.patient for case in self.validation} - training),
        }


def _held_out(cases: list[Case], held_out: str | Sequence[str] | None, dataset: str) -> set[str]:
    patients = {case.patient for case in cases}
    if held_out is not None:
        names = set(patient_names(held_out))
        if unknown := names - patients:
            raise InputError(f"{dataset}: has no patient {min(unknown)} to hold out")
        return names
    if listed := {case.patient for case in cases if case.section == "validation"}:
        if listed & {case.patient for case in cases if case.section == "training"}:
            raise InputError(f"{dataset}: a patient is in both 'training' and 'validation'")
        return listed
    shuffled = sorted(patients, key=lambda patient: hashlib.sha256(patient.encode()).digest())
    return set(shuffled[: max(1, round(HELD_OUT_SHARE * len(patients)))] if len(patients) > 1 else [])


def patient_names(choice: str | int | Sequence[str]) -> list[str]:
    if not isinstance(choice, str | int):
        return [str(name) for name in choice]
    if str(choice).endswith(".json"):
        try:
            return json.loads(Path(str(choice)).read_bytes())["validation"]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{choice}: cannot be read as a saved split: {one_line(error)}") from error
    return PRESETS.get(str(choice)) or str(choice).split(",")
