"""Divide a data set by patient."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from ldct_ext.data.layouts import find_cases
from ldct_ext.data.pairing import TOLERANCE_MM, Case, noise_of, part_of
from ldct_ext.data.patients import code_in
from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.dicom.series import grouped
from ldct_ext.scans.values import check_hounsfield

PRESETS = {"cecdm": ["L506"]}
HELD_OUT_SHARE = 0.1
NOISIEST_TARGET_HU = 18  # a slim patient at quarter dose, in a soft kernel and 3 mm slices, has about 20
REMEDY = 'give full-dose partners or, if the scans are routine dose, list them in a datalist with "dose": 1'


class Split:
    """The training and validation cases of a data set. No slice is on both sides, and no patient if one can be spared.

    Args:
        held_out: patients' names, a preset, or a saved split.json. By default a datalist's own sections decide,
            or else a tenth of the patients are held out. Where nobody is, a block of one patient's slices is.
        finetune: leaves out the unpaired scans that may be low dose. As targets, they would teach a trained network
            to leave noise in.
    """

    def __init__(
        self,
        dataset: str,
        held_out: str | Sequence[str] | None = None,
        dose: float | None = None,
        finetune: bool = False,
    ) -> None:
        if not dataset:
            raise InputError("say where the scans are, with --dataset_dir")
        cases = [case for case in find_cases(Path(str(dataset)), dose) if case.section != "test"]
        if unsure := next((case for case in cases if case.ambiguous), None):
            raise InputError(
                f"{unsure.path}: neither a PatientID nor the folders tell whose scan this is; "
                "list the scans in a datalist, each with its 'patient'"
            )
        names = _held_out(cases, held_out, dataset)
        self._patients = {"training": sorted({case.patient for case in cases} - names), "validation": sorted(names)}
        if not self._patients["training"]:
            raise InputError(f"{dataset}: no patient is left to train on")

        measured = [Measured.of(case) for case in cases]
        self._too_noisy = [each for each in measured if finetune and each.may_be_low_dose]
        self._used = [each for each in measured if not (finetune and each.may_be_low_dose)]
        self.training = [each.case for each in self._used if each.case.patient not in names]
        self.validation = [each.case for each in self._used if each.case.patient in names]
        if not self.training:
            raise InputError(
                f"{dataset}: with {_span(each.noise for each in self._too_noisy)} HU of noise, the scans may be low "
                f"dose, and fine-tuning would learn to leave that noise in; {REMEDY}"
            )
        self._by_block = not self.validation
        if self._by_block:
            self.training, self.validation = _hold_out_block(self.training, dataset)

    def patients(self) -> dict[str, list[str]]:
        """The names on each side. One who lends a block of slices to validation counts as trained on."""
        return self._patients

    def summary(self) -> str:
        """What was found, for the log: patients are counted, and never named."""
        lines = [f"Found {_amount([each.case for each in (*self._used, *self._too_noisy)])}"]
        if pairs := [each for each in self._used if each.case.low]:
            lines.append(
                f"Real pairs: {_amount([each.case for each in pairs])}; "
                f"noise {_span(each.low_noise for each in pairs)} HU at low dose "
                f"and {_span(each.noise for each in pairs)} HU at full dose"
            )
        if routine := [each for each in self._used if not each.case.low]:
            lines.append(
                f"Simulated pairs: {_amount([each.case for each in routine])}, taken as routine dose; "
                f"their own noise is {_span(each.noise for each in routine)} HU"
            )
        if self._too_noisy:
            lines.append(
                f"Left out as too noisy to fine-tune on: {_amount([each.case for each in self._too_noisy])}, "
                f"with {_span(each.noise for each in self._too_noisy)} HU of noise; {REMEDY}"
            )
        block = ", as a separate block of a patient who also trains" if self._by_block else ""
        lines.append(f"Training on {_amount(self.training)}; validating on {_amount(self.validation)}{block}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Measured:
    case: Case
    noise: float
    low_noise: float = 0.0

    @classmethod
    def of(cls, case: Case) -> "Measured":
        if case.low:
            return cls(case, noise_of(case.full), noise_of(case.low))
        stack = replace(case.full, read=cache(case.full.read))
        check_hounsfield(stack.read(len(stack) // 2), case.path)  # pairing has checked the pairs
        return cls(case, noise_of(stack))

    @property
    def may_be_low_dose(self) -> bool:
        return not self.case.low and not self.case.routine and self.noise > NOISIEST_TARGET_HU


def _span(values: Iterable[float]) -> str:
    rounded = sorted({round(value) for value in values})
    return f"{rounded[0]} to {rounded[-1]}" if rounded[1:] else str(rounded[0])


def _amount(cases: Sequence[Case]) -> str:
    counts = {"slice": sum(len(case.full) for case in cases), "patient": len({case.patient for case in cases})}
    return " of ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())


def _hold_out_block(cases: list[Case], dataset: str) -> tuple[list[Case], list[Case]]:
    """Validate on the last tenth of one patient's positions, in all their scans. Slices that overlap it are dropped."""
    own = max(grouped(cases, lambda case: case.patient), key=lambda group: sum(len(case.full) for case in group))
    positions = np.sort(np.concatenate([case.full.positions for case in own]))
    start = positions[-max(1, round(HELD_OUT_SHARE * len(positions)))] - TOLERANCE_MM
    clearance = max(max(case.full.thickness or 0 for case in own) - 2 * TOLERANCE_MM, 0)
    training, validation = [case for case in cases if case.patient != own[0].patient], []
    for case in own:
        below, block = np.searchsorted(case.full.positions, [start - clearance, start])
        training += _slices(case, 0, int(below))
        validation += _slices(case, int(block), len(case.full))
    if not training:
        raise InputError(f"{dataset}: has too few slices to keep some apart for validation; add slices or a patient")
    return training, validation


def _slices(case: Case, start: int, stop: int) -> list[Case]:
    low = part_of(case.low, start, stop) if case.low else None
    return [replace(case, full=part_of(case.full, start, stop), low=low)] if start < stop else []


def _held_out(cases: list[Case], held_out: str | Sequence[str] | None, dataset: str) -> set[str]:
    patients = {case.patient for case in cases}
    if held_out is not None:
        names = set(patient_names(held_out))
        if unknown := names - patients:
            raise InputError(f"{dataset}: has no patient {min(unknown)} to hold out")
        return names
    if listed := {case.patient for case in cases if case.section == "validation"}:
        if shared := next((case for case in cases if case.section == "training" and case.patient in listed), None):
            raise InputError(f"{dataset}: the patient of {shared.path} is in both 'training' and 'validation'")
        return listed
    shuffled = sorted(patients, key=lambda patient: hashlib.sha256(patient.encode()).digest())
    return set(shuffled[: max(1, round(HELD_OUT_SHARE * len(patients)))] if len(patients) > 1 else [])


def patient_names(choice: str | int | Sequence[str]) -> list[str]:
    if not isinstance(choice, str | int):
        return [str(name) for name in choice]
    if str(choice).endswith(".json"):
        return _saved_side(Path(str(choice)), "validation")
    return PRESETS.get(str(choice)) or str(choice).split(",")


def trained_on(cases: Sequence[Case], saved_split: Path) -> set[str]:
    """The patients of `cases` that the run which saved this split trained on."""
    names = {code_in(name) or name for name in _saved_side(saved_split, "training")}
    return {case.patient for case in cases if (code_in(case.patient) or case.patient) in names}


def _saved_side(path: Path, side: str) -> list[str]:
    try:
        return [str(name) for name in json.loads(path.read_bytes())[side]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: cannot be read as a saved split: {one_line(error)}") from error
