"""Train the baselines and both bundles for as long each, and give the CECDM paper's tables. Run it again to resume."""

import argparse
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from experiment import Training, add_training_options, budget, remembered, run, trained, weights_of, write_table

from ldct_ext.bundle import load_denoiser
from ldct_ext.data.pairing import Case, part_of
from ldct_ext.denoiser.module import Denoiser
from ldct_ext.errors import InputError
from ldct_ext.evaluation.comparison import INPUT, Comparison, Row
from ldct_ext.evaluation.protocols import PROTOCOLS, describe
from ldct_ext.evaluation.report import FORMATS
from ldct_ext.evaluation.tables import summarise
from ldct_ext.qa.lesions import LESIONS, drawn, layouts
from ldct_ext.qa.measures import distances
from ldct_ext.qa.source import holding, pixel_mm, spread_evenly
from ldct_ext.qa.tissue import Anatomy, cut_out, fitting, region_size
from ldct_ext.scans.dicom.series import grouped
from ldct_ext.scans.stack import Process, array_stack
from ldct_ext.workflows.budget import spent
from ldct_ext.workflows.evaluation import evaluation_cases, unseen_cases
from ldct_ext.workflows.mlflow_run import TrackedRun, can_track

# Each method's title, bundle and overlays.
METHODS = {
    "redcnn": ("RED-CNN", "ldct_ddpm", ["redcnn"]),
    "qae": ("QAE", "ldct_ddpm", ["qae"]),
    "edcnn": ("EDCNN", "ldct_ddpm", ["edcnn"]),
    "ctformer": ("CTformer", "ldct_ddpm", ["ctformer"]),
    "corediff": ("CoreDiff-style", "cecdm", ["corediff"]),
    "ldct_ddpm": ("ldct_ddpm", "ldct_ddpm", []),
    "cecdm": ("cecdm", "cecdm", []),
}
SPHERES = {f"kept_{lesion.diameter_mm:g}mm": lesion for lesion in LESIONS["soft tissue"][:3]}
LESION_CASES, LESION_SLICES, SITES_APART_MM = 8, 7, 20
COLUMNS = {"method": ""} | FORMATS | dict.fromkeys(SPHERES, ".2f") | {"parameters": ",", "ms": ".2f", "steps": ","}


def contrast_kept(process: Process, cases: list[Case]) -> Row:
    """The mean share of their contrast that faint spheres keep, in the even soft tissue of the low-dose scans."""
    shares = defaultdict(list)
    for case in (cases[n] for n in spread_evenly(len(cases), LESION_CASES)):
        assert case.low
        first = max(len(case.low) - LESION_SLICES, 0) // 2
        low, full = (part_of(stack, first, first + LESION_SLICES) for stack in (case.low, case.full))
        size, anatomies = region_size(pixel_mm(low)), (Anatomy.of(hu, pixel_mm(low)) for hu in full)
        places = [anatomy.sites(anatomy.even["soft tissue"], SITES_APART_MM) for anatomy in anatomies]
        sites = fitting(
            np.concatenate([np.insert(each, 0, n, axis=1) for n, each in enumerate(places)]), low.shape, size
        )
        layout = next(layouts(low, sites, list(SPHERES.values())), [])
        hu, added = np.array(list(low)), drawn(low, sites, layout)
        plain, marked = (np.array(list(process(holding(low, volume)))) for volume in (hu, hu + added))
        change, radii = marked - plain, distances((size, size), (size // 2, size // 2), low.spacing)
        for site, lesion in layout:
            before, after = (cut_out(each, [sites[site]], size)[0] for each in (added, change))
            inside = radii < lesion.diameter_mm / 2
            shares[lesion].append(after[inside].sum() / before[inside].sum())
    return {name: float(np.mean(shares[lesion])) if shares[lesion] else None for name, lesion in SPHERES.items()}


def measure(denoiser: Denoiser, cases: list[Case], protocol: str) -> list[Row]:
    """For each dose, the input's row and the method's."""
    rows = []
    for alike in grouped(cases, lambda case: case.dose):
        comparison = Comparison([protocol])
        comparison.check(alike)
        for case in alike:
            assert case.low
            for _ in comparison.add(case, {"output": denoiser.stream(case.low)}):
                pass
        kept = (dict.fromkeys(SPHERES), contrast_kept(denoiser.stream, alike))
        for summary, lesions in zip(summarise(comparison), kept, strict=True):
            rows.append({"dose": alike[0].dose} | {key: summary[key] for key in ("method", *FORMATS)} | lesions)
    return rows


def milliseconds_a_slice(denoiser: Denoiser, case: Case) -> float:
    """From memory, after a warm-up."""
    assert case.low
    stack = array_stack(case.low.read(0)[None].repeat(64 if denoiser.device.type == "cuda" else 2, 0), case.low.spacing)
    for _ in range(2):
        started = time.perf_counter()
        list(denoiser.stream(stack))
    return 1000 * (time.perf_counter() - started) / len(stack)


def rows_of(title: str, bundle: str | Path, raw: bool, cases: list[Case], options: argparse.Namespace) -> list[Row]:
    denoiser = load_denoiser(bundle, raw=raw, device=dict(options.set).get("device"))
    identity = {"pairs": str(options.pairs.resolve()), "protocol": options.protocol, "dose": options.dose}
    identity |= {"cases": len(cases), "model": denoiser.description}
    path = options.output / "scores" / f"{weights_of(bundle)}{'-raw' * raw}.json"
    rows = remembered(path, identity, partial(measure, denoiser, cases, options.protocol))
    cost = {
        "parameters": sum(weight.numel() for weight in denoiser.parameters()),
        "ms": None if options.untimed else milliseconds_a_slice(denoiser, cases[0]),
        "steps": spent(bundle)["steps"] or None,
    }
    return [row | (dict.fromkeys(cost) if row["method"] == INPUT else cost | {"method": title}) for row in rows]


def track(rows: list[Row], options: argparse.Namespace) -> None:
    settings = {name: getattr(options, name) for name in ("seconds", "jobs", "protocol", "dose")}
    with TrackedRun(options.output, "baselines", settings | dict(options.set)) as tracked:
        for row in rows:
            prefix = f"dose {row['dose']}/" * bool(row["dose"]) + row["method"].replace(",", "")
            numbers = {key: row[key] for key in COLUMNS if isinstance(row[key], int | float)}
            tracked.log_metrics({f"{prefix}/{key}": value for key, value in numbers.items()})
        for name in ("table.csv", "table.md"):
            tracked.log_file(options.output / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("training", type=Path, help="the scans to train on")
    add("pairs", type=Path, help="the pairs to score on; patients that were trained on are left out")
    add("output", type=Path)
    add("--seconds", type=float, default=3600, help="of training, for each method (default: %(default)s)")
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--shipped", action="store_true", help="also score the shipped weights")
    add("--dose", type=float, help="train and score on one dose of a dose series")
    add("--protocol", choices=PROTOCOLS, default="redcnn")
    add("--untimed", action="store_true", help="leave out the time a slice, as the machine is busy")
    add_training_options(parser)
    options = parser.parse_args()
    cases = evaluation_cases(options.pairs, dose=options.dose)

    settings = {"dataset_dir": str(options.training.resolve()), "dose": options.dose} | budget(options.seconds)
    trainings = {
        name: Training(options.output / name, *METHODS[name][1:], settings | dict(options.set))
        for name in options.methods
    }
    finished = set(trained(trainings, options.jobs))  # scoring waits, or it would slow those still training
    if not finished:
        raise InputError("every training failed")
    cases, overlap = unseen_cases(cases, trainings[min(finished)].folder)

    entries: list[tuple[str, str | Path, bool]] = []
    for name in (name for name in options.methods if name in finished):
        title, _, overlays = METHODS[name]
        entries.append((title, trainings[name].folder, False))
        if not overlays:
            entries.append((f"{title}, raw", trainings[name].folder, True))
    if options.shipped:
        entries += [
            (f"{name}, shipped{', raw' * raw}", name, raw) for name in ("ldct_ddpm", "cecdm") for raw in (False, True)
        ]

    heading = (
        f"Protocol {describe(options.protocol)}. {options.seconds:g} s of training each, {options.jobs} at a time."
    )
    columns = ({"dose": ""} if len({case.dose for case in cases}) > 1 else {}) | COLUMNS
    found: dict[tuple, Row] = {}
    complete, table = len(finished) == len(trainings), ""
    for entry in entries:
        try:
            found |= {(row["dose"], row["method"]): row for row in rows_of(*entry, cases, options)}
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            complete = False
        rows = sorted(found.values(), key=lambda row: -(row["dose"] or 0))
        table = write_table(options.output / "table", f"{heading} {overlap}", rows, columns)
    print(table)
    if can_track(True):
        track(rows, options)
    if not complete:
        raise InputError("some methods failed, and are missing from the table")


if __name__ == "__main__":
    run(main)
