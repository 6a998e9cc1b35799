"""Evaluate the output folders of any methods, or a bundle."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from monai.engines import Evaluator
from tqdm import tqdm

from ldct_ext.data.layouts import find_cases, place, region_of
from ldct_ext.data.pairing import Case, pair
from ldct_ext.data.simulation import DoseSimulator
from ldct_ext.data.splits import patient_names
from ldct_ext.denoiser import Denoiser
from ldct_ext.errors import InputError
from ldct_ext.quality.comparison import INPUT, REFERENCE, Comparison
from ldct_ext.quality.matching import match
from ldct_ext.quality.pages import check_destination
from ldct_ext.quality.protocols import parse_protocols
from ldct_ext.quality.report import FILES, write_report
from ldct_ext.quality.tables import summarise
from ldct_ext.scans.catalogue import find_scans
from ldct_ext.scans.stack import Stack
from ldct_ext.settings import checked_config, workflow_components
from ldct_ext.tracking import TrackedRun, can_track

TIMED_SLICES = 16


def _of_patients(cases: list[Case], patients: str | Sequence[str] | None) -> list[Case]:
    if patients is None:
        return cases
    names, known = set(patient_names(patients)), {case.patient for case in cases}
    if not names or names - known:
        raise InputError(f"there is no patient {min(names - known, default='to evaluate')} in the data")
    return [case for case in cases if case.patient in names]


def _paired_trees(reference: Path, low: Path) -> list[Case]:
    references, inputs = (place(find_scans(root.absolute()), root.absolute()) for root in (reference, low))
    cases = [
        case
        for item in references
        if item.role != "low"
        for case in pair(item.patient, [], [item.scan], region=region_of(item))
    ]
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

    cases = _of_patients(_paired_trees(reference, low) if low else find_cases(reference, dose), patients)
    if not all(case.low for case in cases):
        raise InputError(f"{reference}: holds no low-dose scans to compare with; give them with --input")
    comparison.check(cases)
    outputs = {name: match(cases, find_scans(folder), folder) for name, folder in folders.items()}
    for number, case in enumerate(tqdm(cases, unit="stack", disable=None)):
        comparison.add(case, {name: stacks[number][0] for name, stacks in outputs.items()})
    notes = [
        f"{name}: {stacks[0][1].series.derivation}"
        for name, stacks in outputs.items()
        if stacks[0][1].series and stacks[0][1].series.derivation
    ]
    return write_report(comparison, target, notes)


def evaluation_cases(
    dataset: str, patients: str | Sequence[str] | None = None, dose: float | None = None, simulate: float = 0.25
) -> list[Case]:
    """Pairs: those in the data, a datalist's test section if it has one, or routine scans simulated to a lower dose."""
    if not dataset:
        raise InputError("say where the scans are, with --dataset_dir")
    cases = find_cases(Path(str(dataset)), dose)
    cases = _of_patients([case for case in cases if case.section == "test"] or cases, patients)
    simulator = DoseSimulator(simulate)
    return [c if c.low else replace(c, low=simulator.lowered(c.full), dose=simulate, simulated=True) for c in cases]


class CaseEvaluator(Evaluator):
    """An engine whose iteration denoises and scores one stack."""

    def __init__(
        self, cases: list[Case], denoiser: Denoiser, protocol: str | list[str], handlers: list | None = None
    ) -> None:
        super().__init__(denoiser.device, cases, val_handlers=handlers, decollate=False)
        self.cases, self.denoiser, self.comparison = cases, denoiser, Comparison(parse_protocols(protocol))
        self.name = denoiser.name + ("" if denoiser.guard else " raw")
        self.comparison.check(cases)

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        self.comparison.add(batchdata, {self.name: self.denoiser(batchdata.low)})
        if not self.comparison.seconds:
            self.comparison.seconds[self.name] = _seconds_a_slice(self.denoiser, batchdata.low)


def _seconds_a_slice(denoiser: Denoiser, stack: Stack) -> float:
    """Timed on its own, from memory: during the evaluation, denoising overlaps reading and scoring."""
    slices = list(islice(stack, TIMED_SLICES))
    started = time.perf_counter()
    count = sum(1 for _ in denoiser(replace(stack, read=slices.__getitem__, origins=stack.origins[: len(slices)])))
    return (time.perf_counter() - started) / count


def evaluate() -> None:
    """What `python -m monai.bundle run evaluation` runs."""
    with workflow_components() as component:
        config = checked_config("evaluate.json")
        folder = Path(str(component("output_dir")))
        check_destination(folder, FILES, config["overwrite"])
        evaluator = component("validate#evaluator")
        evaluator.run()
        notes = [f"{evaluator.name}: {evaluator.denoiser}, on {evaluator.denoiser.device}"]
        if any(case.simulated for case in evaluator.cases):
            notes.append("The low-dose input was simulated from the reference.")
        print(write_report(evaluator.comparison, folder, notes))
        if can_track(config["mlflow"]):
            with TrackedRun(folder, f"{evaluator.name} evaluation", config | {"model": str(evaluator.denoiser)}) as run:
                for row in summarise(evaluator.comparison):
                    prefix = f"{row['protocol']}/{INPUT if row['method'] == INPUT else 'output'}"
                    run.log_metrics(
                        {f"{prefix}/{key}": value for key, value in row.items() if isinstance(value, float)}
                    )
                for name in ("summary.csv", "groups.csv", "differences.csv"):  # the others name patients
                    run.log_file(folder / name)
