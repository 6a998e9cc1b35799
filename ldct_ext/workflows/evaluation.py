"""Evaluate a bundle on pairs of scans, as `python -m monai.bundle run` does with evaluate.json."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from ignite.metrics import Metric
from monai.data import MetaTensor
from monai.engines import Evaluator, IterationEvents
from monai.utils import CommonKeys, is_scalar

from ldct_ext.bundle import find_bundle
from ldct_ext.data.layouts import find_cases
from ldct_ext.data.pairing import Case, part_of
from ldct_ext.data.splits import trained_on
from ldct_ext.errors import InputError
from ldct_ext.evaluation.comparison import INPUT, REFERENCE, Comparison
from ldct_ext.evaluation.folders import of_patients
from ldct_ext.evaluation.protocols import parse_protocols
from ldct_ext.evaluation.report import FILES, write_report
from ldct_ext.evaluation.tables import summarise
from ldct_ext.physics.simulation import DoseSimulator
from ldct_ext.reports.pages import check_destination
from ldct_ext.scans.stack import Stack
from ldct_ext.workflows.mlflow_run import TrackedRun, can_track
from ldct_ext.workflows.settings import running_config

TIMED_SLICES, CACHED_SLICES = 16, 24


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


def unseen_cases(cases: list[Case], bundle: Path, chosen: bool = False) -> tuple[list[Case], str]:
    """The cases of patients that the bundle did not train on, and a note that says so. `chosen` patients all stay."""
    saved_split = bundle / "split.json"
    if not saved_split.exists():
        return cases, "The bundle has no split.json, so whether it trained on these patients cannot be told."
    seen = trained_on(cases, saved_split)
    count = f"{len(seen)} of the {len({case.patient for case in cases})} patients"
    if not seen:
        return cases, "The bundle trained on none of these patients, by the names in its split.json."
    if chosen:
        return cases, f"The bundle trained on {count} that were asked for, so these figures flatter it."
    unseen = [case for case in cases if case.patient not in seen]
    if not unseen:
        raise InputError(
            f"{saved_split}: the bundle trained on every one of these patients; "
            "give other scans or, to score them all the same, name them with --patients"
        )
    return unseen, f"Left out {count}, because the bundle trained on them."


class CaseEvaluator(Evaluator):
    """An engine that denoises and scores one slice in each iteration.

    Its output is a `SupervisedEvaluator`'s: "image", "label" and "pred", in HU. The other arguments are `Evaluator`'s.
    """

    def __init__(
        self,
        cases: list[Case],
        denoiser: Any,
        protocol: str | list[str],
        key_val_metric: dict[str, Metric] | None = None,
        additional_metrics: dict[str, Metric] | None = None,
        **settings: Any,
    ) -> None:
        metrics = (key_val_metric or {}) | (additional_metrics or {})  # MONAI drops the rest if there is no key metric
        super().__init__(denoiser.device, [], key_val_metric=metrics or None, **settings)
        self.cases, self.denoiser, self.protocols = cases, denoiser, parse_protocols(protocol)
        self.name = denoiser.name + (" raw" if denoiser.raw else "")

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self.comparison = Comparison(self.protocols)
        self.comparison.check(self.cases)
        self.data_loader, self.state.epoch_length = self._batches(), sum(len(case.full) for case in self.cases)
        super().run(global_epoch)
        assert self.cases[0].low
        self.comparison.seconds[self.name] = _seconds_a_slice(self.denoiser, self.cases[0].low)

    def _batches(self) -> Iterator[dict[str, torch.Tensor]]:
        """The denoiser needs each slice's neighbours, so it streams the stack and the engine takes what comes out."""
        names = {CommonKeys.IMAGE: INPUT, CommonKeys.LABEL: REFERENCE, CommonKeys.PRED: self.name}
        for case in self.cases:
            assert case.low
            low = replace(case.low, read=lru_cache(CACHED_SLICES)(case.low.read))  # it is denoised, then scored
            for images in self.comparison.add(replace(case, low=low), {self.name: self.denoiser.stream(low)}):
                yield {key: MetaTensor(images[name][None, None].copy()) for key, name in names.items()}

    def _iteration(self, engine: Any, batchdata: dict[str, torch.Tensor]) -> dict:
        engine.state.output = dict(batchdata)
        engine.fire_event(IterationEvents.FORWARD_COMPLETED)
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def added_metrics(self) -> dict[str, float]:
        """The single numbers among the results of the config's own metrics."""
        return {name: float(value) for name, value in self.state.metrics.items() if is_scalar(value)}


def _seconds_a_slice(denoiser: Any, stack: Stack) -> float:
    """Timed on its own, from memory: during the evaluation, denoising overlaps reading and scoring."""
    stack = part_of(stack, 0, TIMED_SLICES)
    slices = list(stack)
    started = time.perf_counter()
    count = sum(1 for _ in denoiser.stream(replace(stack, read=slices.__getitem__)))
    return (time.perf_counter() - started) / count


def evaluate() -> None:
    """What `python -m monai.bundle run` enters, and the only function here that looks at the running config."""
    with running_config("evaluate.json") as running:
        config, component = running.settings, running.build
        folder, tracked = Path(str(component("output_dir"))), can_track(config["mlflow"])
        check_destination(folder, FILES, config["overwrite"])
        evaluator, bundle = component("validate#evaluator"), find_bundle(str(component("bundle_root")))
        evaluator.cases, overlap = unseen_cases(evaluator.cases, bundle, chosen=config["patients"] is not None)
        print(overlap)
        evaluator.run()
        _report(evaluator, folder, overlap)
        if tracked:
            _track(evaluator, folder, config)


def _report(evaluator: CaseEvaluator, folder: Path, overlap: str) -> None:
    notes = [f"{evaluator.name}: {evaluator.denoiser.description}, on {evaluator.denoiser.device}", overlap]
    if any(case.simulated for case in evaluator.cases):
        notes.append("The low-dose input was simulated from the reference.")
    added = [f"{name}: {value:.6g}" for name, value in evaluator.added_metrics().items()]
    print(*added, write_report(evaluator.comparison, folder, notes + added), sep="\n")


def _track(evaluator: CaseEvaluator, folder: Path, config: Mapping[str, Any]) -> None:
    with TrackedRun(folder, f"{evaluator.name} evaluation", {**config, "model": evaluator.denoiser.description}) as run:
        for row in summarise(evaluator.comparison):
            prefix = f"{row['protocol']}/{INPUT if row['method'] == INPUT else 'output'}"
            run.log_metrics({f"{prefix}/{key}": value for key, value in row.items() if isinstance(value, float)})
        run.log_metrics(evaluator.added_metrics())
        for name in ("summary.csv", "groups.csv", "differences.csv"):  # the others name patients
            run.log_file(folder / name)
