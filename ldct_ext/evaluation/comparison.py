"""Score methods slice by slice, and keep a few images to show."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ldct_ext.data.pairing import Case
from ldct_ext.errors import InputError
from ldct_ext.evaluation.metrics import SMALLEST_SIDE, scorer, tissue_masks
from ldct_ext.evaluation.protocols import to_unit, window_of

INPUT, REFERENCE = "input", "reference"
MOST_EXAMPLES = 3
THREADS = min(os.cpu_count() or 1, 8)
Row = dict[str, Any]


@dataclass
class View:
    case: Case
    index: int  # of the slice, or of the row for a coronal view
    images: dict[str, np.ndarray]


@dataclass
class Comparison:
    protocols: list[str]
    seconds: dict[str, float] = field(default_factory=dict)  # a slice, for the methods that were timed
    examples: dict[tuple, View] = field(default_factory=dict)
    coronal: View | None = None
    _scores: list[Future[list[Row]]] = field(default_factory=list)
    _pool: Executor = field(default_factory=lambda: ThreadPoolExecutor(THREADS))

    @property
    def rows(self) -> list[Row]:
        """One for each slice, method and protocol."""
        return [row for scores in self._scores for row in scores.result()]

    def check(self, cases: Iterable[Case]) -> None:
        """Refuse now what would fail after minutes of work."""
        for case in cases:
            if min(case.full.shape) < SMALLEST_SIDE:
                raise InputError(f"{case.path}: slices under {SMALLEST_SIDE} pixels a side are too small to score")
            for protocol in self.protocols:
                window_of(protocol, case.region)

    def add(self, case: Case, outputs: Mapping[str, Iterable[np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
        """Score each method's slices, which are in the order of the case's, and yield each slice's images by name."""
        assert case.low
        streams = {INPUT: case.low, **outputs, REFERENCE: case.full}
        middle_row = case.full.shape[0] // 2
        lines: dict[str, list[np.ndarray]] = {name: [] for name in streams}
        for index, slices in enumerate(zip(*streams.values(), strict=True)):
            images = dict(zip(streams, slices, strict=True))
            self._scores.append(self._pool.submit(self._score, case, index, images))
            if len(self._scores) > THREADS:
                self._scores[-THREADS - 1].result()  # or slices would pile up in memory
            for name, image in images.items():
                lines[name].append(image[middle_row].copy())
            if index == len(case.full) // 2 and len(self.examples) < MOST_EXAMPLES:
                self.examples.setdefault((case.region, case.dose, case.kernel), View(case, index, images))
            if index == len(case.full) - 1 and (not self.coronal or _depth(case) > _depth(self.coronal.case)):
                self.coronal = View(case, middle_row, {name: np.array(rows[::-1]) for name, rows in lines.items()})
            yield images

    def _score(self, case: Case, index: int, images: Mapping[str, np.ndarray]) -> list[Row]:
        place = {"patient": case.patient, "region": case.region, "dose": case.dose or "", "kernel": case.kernel}
        place["position_mm"] = round(float(case.full.positions[index]), 2)
        reference = images[REFERENCE]
        masks = tissue_masks(reference)
        windows = {protocol: window_of(protocol, case.region) for protocol in self.protocols}
        scorers = {protocol: scorer(to_unit(reference, window)) for protocol, window in windows.items()}
        rows = []
        for name, image in images.items():
            if name == REFERENCE:
                continue
            biases = _biases(image - reference, masks)
            for protocol, (low, high) in windows.items():
                scores = scorers[protocol](to_unit(image, (low, high)))
                scores["rmse"] *= high - low
                window = {"protocol": protocol, "window_hu": f"[{low}, {high}]"}
                rows.append({"method": name, **place, **window, **scores, **biases})
        return rows


def _biases(error: np.ndarray, masks: Mapping[str, np.ndarray]) -> Row:
    row: Row = {}
    for tissue, mask in masks.items():
        inside = error[mask]
        row |= {f"bias_{tissue}": float(inside.mean()) if inside.size else None, f"pixels_{tissue}": inside.size}
    return row


def _depth(case: Case) -> tuple[int, int]:
    return sum(case.full.joined), len(case.full)
