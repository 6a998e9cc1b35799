"""Score methods slice by slice, and keep a few images to show."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ldct_ext.data.pairing import Case
from ldct_ext.errors import InputError
from ldct_ext.evaluation.metrics import METRICS, SMALLEST_SIDE, tissue_masks
from ldct_ext.evaluation.protocols import to_unit, window_of

INPUT, REFERENCE = "input", "reference"
MOST_EXAMPLES = 3
Row = dict[str, Any]


@dataclass
class View:
    case: Case
    index: int  # of the slice, or of the row for a coronal view
    images: dict[str, np.ndarray]


@dataclass
class Comparison:
    protocols: list[str]
    rows: list[Row] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # a slice, for the methods that were timed
    examples: dict[tuple, View] = field(default_factory=dict)
    coronal: View | None = None

    def check(self, cases: Iterable[Case]) -> None:
        """Refuse now what would fail after minutes of work."""
        for case in cases:
            if min(case.full.shape) < SMALLEST_SIDE:
                raise InputError(f"{case.path}: slices under {SMALLEST_SIDE} pixels a side are too small to score")
            for protocol in self.protocols:
                window_of(protocol, case.region)

    def add(self, case: Case, outputs: Mapping[str, Iterable[np.ndarray]]) -> None:
        """`outputs` has each method's slices, in the order of the case's."""
        assert case.low
        streams = {INPUT: case.low, **outputs, REFERENCE: case.full}
        group = {"patient": case.patient, "region": case.region, "dose": case.dose or "", "kernel": case.kernel}
        middle_row = case.full.shape[0] // 2
        lines: dict[str, list[np.ndarray]] = {name: [] for name in streams}
        with ThreadPoolExecutor() as pool:
            for index, slices in enumerate(zip(*streams.values(), strict=True)):
                images = dict(zip(streams, slices, strict=True))
                place = group | {"position_mm": round(float(case.full.positions[index]), 2)}
                score = partial(self._score, images[REFERENCE], tissue_masks(images[REFERENCE]), case.region)
                for name, rows in zip(streams, pool.map(score, slices[:-1]), strict=False):
                    self.rows += [{"method": name} | place | row for row in rows]
                for name, image in images.items():
                    lines[name].append(image[middle_row].copy())
                if index == len(case.full) // 2 and len(self.examples) < MOST_EXAMPLES:
                    self.examples.setdefault((case.region, case.dose, case.kernel), View(case, index, images))
        if not self.coronal or _depth(case) > _depth(self.coronal.case):
            self.coronal = View(case, middle_row, {name: np.array(rows[::-1]) for name, rows in lines.items()})

    def _score(self, reference: np.ndarray, masks: dict[str, np.ndarray], region: str, image: np.ndarray) -> list[Row]:
        tissues: Row = {}
        for tissue, mask in masks.items():
            tissues[f"bias_{tissue}"] = float((image - reference)[mask].mean()) if mask.any() else None
            tissues[f"pixels_{tissue}"] = int(mask.sum())
        rows = []
        for protocol in self.protocols:
            window = window_of(protocol, region)
            pair = to_unit(image, window), to_unit(reference, window)
            scores = {name: metric(*pair) for name, metric in METRICS.items()}
            scores["rmse"] *= window[1] - window[0]
            rows.append({"protocol": protocol, "window_hu": f"[{window[0]}, {window[1]}]"} | scores | tissues)
        return rows


def _depth(case: Case) -> tuple[int, int]:
    return sum(case.full.joined), len(case.full)
