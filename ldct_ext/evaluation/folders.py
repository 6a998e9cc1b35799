"""Evaluate the output folders of any methods."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from ldct_ext.data.layouts import find_cases, place
from ldct_ext.data.pairing import Case
from ldct_ext.data.splits import patient_names
from ldct_ext.errors import InputError
from ldct_ext.evaluation.comparison import INPUT, REFERENCE, Comparison
from ldct_ext.evaluation.matching import match
from ldct_ext.evaluation.protocols import parse_protocols
from ldct_ext.evaluation.report import FILES, write_report
from ldct_ext.reports.pages import check_destination
from ldct_ext.scans.catalogue import find_scans


def of_patients(cases: list[Case], patients: str | Sequence[str] | None) -> list[Case]:
    if patients is None:
        return cases
    names, known = set(patient_names(patients)), {case.patient for case in cases}
    if not names or names - known:
        raise InputError(f"there is no patient {min(names - known, default='to evaluate')} in the data")
    return [case for case in cases if case.patient in names]


def _paired_trees(reference: Path, low: Path) -> list[Case]:
    references, inputs = (place(find_scans(root.absolute()), root.absolute()) for root in (reference, low))
    cases = [case for item in references if item.role != "low" for case in item.cases()]
    if not cases:
        raise InputError(f"{reference}: holds only low-dose scans")
    matched = match(cases, [item.scan for item in inputs if item.role != "full"], low)
    return [replace(case, low=stack, path=scan.path) for case, (stack, scan) in zip(cases, matched, strict=True)]


def evaluate_folders(
    methods: Sequence[str],
    reference: Path,
    target: Path,
    low: Path | None = None,
    protocol: str = "redcnn",
    patients: str | None = None,
    dose: float | None = None,
    times: Sequence[str] | None = None,
    overwrite: bool = False,
) -> str:
    """Write the report on `methods`, each PATH or NAME=PATH, and return its summary."""
    if low and dose is not None:
        raise InputError("--dose chooses among the pairs in --reference, so it cannot go with --input")
    check_destination(target, FILES, overwrite)
    folders: dict[str, Path] = {}
    for method in methods:
        name, path = (
            (Path(method).resolve().name, method)
            if Path(method).exists() or "=" not in method
            else method.split("=", 1)
        )
        if name in (*folders, INPUT, REFERENCE):
            raise InputError(f"{method}: the name '{name}' is taken; give another, as NAME=PATH")
        folders[name] = Path(path)
    comparison = Comparison(parse_protocols(protocol))
    for entry in times or []:
        name, _, seconds = entry.rpartition("=")
        if name not in folders or not seconds.replace(".", "", 1).isdecimal():
            raise InputError(f"--time {entry}: give one of the methods' names and its seconds a slice, as NAME=0.5")
        comparison.seconds[name] = float(seconds)

    cases = of_patients(_paired_trees(reference, low) if low else find_cases(reference, dose), patients)
    if not all(case.low for case in cases):
        raise InputError(f"{reference}: holds no low-dose scans to compare with; give them with --input")
    comparison.check(cases)
    outputs = {name: match(cases, find_scans(folder), folder) for name, folder in folders.items()}
    with tqdm(total=sum(len(case.full) for case in cases), unit="slice", disable=None) as progress:
        for number, case in enumerate(cases):
            for _ in comparison.add(case, {name: stacks[number][0] for name, stacks in outputs.items()}):
                progress.update()
    notes = [
        f"{name}: {stacks[0][1].series.derivation}"
        for name, stacks in outputs.items()
        if stacks[0][1].series and stacks[0][1].series.derivation
    ]
    return write_report(comparison, target, notes)
