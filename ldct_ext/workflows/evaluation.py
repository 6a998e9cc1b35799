"""What `python -m monai.bundle run evaluation` runs."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from monai.engines import Evaluator

from ldct_ext.data.layouts import find_cases
from ldct_ext.data.pairing import Case
from ldct_ext.denoiser.module import Denoiser
from ldct_ext.errors import InputError
from ldct_ext.evaluation.comparison import INPUT, Comparison
from ldct_ext.evaluation.folders import of_patients
from ldct_ext.evaluation.protocols import parse_protocols
from ldct_ext.evaluation.report import FILES, write_report
from ldct_ext.evaluation.tables import summarise
from ldct_ext.physics.simulation import DoseSimulator
from ldct_ext.reports.pages import check_destination
from ldct_ext.scans.stack import Stack
from ldct_ext.workflows.mlflow_run import TrackedRun, can_track
from ldct_ext.workflows.settings import checked_config, workflow_components

TIMED_SLICES = 16


def evaluation_cases(
    dataset: str, patients: str | Sequence[str] | None = None, dose: float | None = None, simulate: float = 0.25
) -> list[Case]:
    """Pairs: those in the data, a datalist's test section if it has one, or routine scans simulated to a lower dose."""
    if not dataset:
        raise InputError("say where the scans are, with --dataset_dir")
    cases = find_cases(Path(str(dataset)), dose)
    cases = of_patients([case for case in cases if case.section == "test"] or cases, patients)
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
