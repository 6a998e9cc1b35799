"""Sum up the scores of slices, and write them as CSV."""

import csv
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy import special

from ldct_ext.evaluation.comparison import INPUT, Comparison, Row
from ldct_ext.evaluation.metrics import METRICS, TISSUES_HU
from ldct_ext.scans.dicom.series import grouped

GROUPINGS = ("region", "dose", "kernel")


def summarise(comparison: Comparison, by: Sequence[str] = ()) -> list[Row]:
    """Means over slices, for each protocol, group and method. Bias is a mean over the tissue's pixels."""
    keys = ("protocol", *by)
    table = []
    for group in grouped(comparison.rows, lambda row: tuple(row[key] for key in keys)):
        baseline = np.mean([row["psnr"] for row in group if row["method"] == INPUT])
        for rows in grouped(group, lambda row: row["method"]):
            summary = {key: rows[0][key] for key in (*keys, "method")} | {"slices": len(rows)}
            summary |= {metric: float(np.mean([row[metric] for row in rows])) for metric in METRICS}
            summary["gain"] = summary["psnr"] - float(baseline)
            for tissue in TISSUES_HU:
                pixels = [row[f"pixels_{tissue}"] for row in rows]
                biases = [row[f"bias_{tissue}"] or 0 for row in rows]
                summary[f"bias_{tissue}"] = float(np.average(biases, weights=pixels)) if any(pixels) else None
            table.append(summary | {"seconds": comparison.seconds.get(rows[0]["method"])})
    return table


def by_group(comparison: Comparison) -> list[Row]:
    table = []
    for grouping in GROUPINGS:
        if any(row[grouping] for row in comparison.rows):
            table += [
                {"by": grouping, "group": row.pop(grouping) or "unknown"} | row
                for row in summarise(comparison, [grouping])
            ]
    return table


def interval(values: np.ndarray, clusters: np.ndarray) -> float | None:
    """Half the 95% confidence interval of a mean, when only whole clusters are independent."""
    labels, members = np.unique(clusters, return_inverse=True)
    if len(labels) < 2:
        return None
    totals = np.bincount(members, values - values.mean())
    error = np.sqrt(len(labels) / (len(labels) - 1) * np.sum(totals**2)) / len(values)
    return float(special.stdtrit(len(labels) - 1, 0.975) * error)


def differences(comparison: Comparison) -> list[Row]:
    """Each pair of methods, on the same slices. A patient's slices are alike, so patients are the independent unit."""
    table = []
    for group in grouped(comparison.rows, lambda row: row["protocol"]):
        for first, second in combinations(grouped(group, lambda row: row["method"]), 2):
            patients = np.array([row["patient"] for row in first])
            unit, clusters = ("patients", patients) if len(set(patients)) > 1 else ("slices", np.arange(len(first)))
            row = {
                "protocol": first[0]["protocol"],
                "method": second[0]["method"],
                "minus": first[0]["method"],
                "over": unit,
            }
            for metric in METRICS:
                values = np.array([b[metric] - a[metric] for a, b in zip(first, second, strict=True)])
                row |= {metric: float(values.mean()), f"{metric}_ci95": interval(values, clusters)}
            table.append(row)
    return table


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    def cell(value: object) -> object:
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # or a spreadsheet would run it as a formula
        return f"{value:.6g}" if isinstance(value, float) else value

    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0] if rows else [])
        writer.writerows(map(cell, row.values()) for row in rows)


def markdown(rows: Sequence[Row], formats: dict[str, str]) -> str:
    """The columns named in `formats`, as a table that reads well in a terminal too."""
    cells = [
        list(formats),
        *([("" if row[key] is None else format(row[key], spec)) for key, spec in formats.items()] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)
