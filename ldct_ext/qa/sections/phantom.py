"""The report on a real phantom."""

from collections.abc import Iterator, Mapping
from operator import itemgetter

import numpy as np

from ldct_ext.qa import tolerances
from ldct_ext.qa.inserts import LARGEST_MM, SMALLEST_MM
from ldct_ext.qa.phantom import REGION, PhantomResult, RodResult
from ldct_ext.qa.sections.cells import PAIRS_NOTE, arrow, lines, noise_cells, triptych, window_words
from ldct_ext.qa.tolerances import WIDEST_TTF50_MARGIN
from ldct_ext.reports.document import Chart, Pictures, Section, Table
from ldct_ext.reports.pictures import ringed, windowed


def phantom_section(result: PhantomResult, facts: Mapping[str, str]) -> Section:
    rods = {f"rod {number} ({rod.ct_number_hu.input:z.0f} HU)": rod for number, rod in enumerate(result.rods, 1)}
    ct_numbers = {"the uniform part": result.ct_number_hu} | {name: rod.ct_number_hu for name, rod in rods.items()}
    shifts = {name: hu.output - hu.input for name, hu in ct_numbers.items()}
    checks = tolerances.noise_checks({"the uniform part": result.noise})
    checks.append(tolerances.shift_check(shifts, tolerances.MOST_ROD_SHIFT_HU))
    if judged := {name: rod.ttf50_kept.value for name, rod in rods.items() if _judged(rod)}:
        checks.append(tolerances.sharpness_check(judged))

    conclusions = [
        f"Denoising takes the noise from {result.noise.input.hu:.1f} to {result.noise.output.hu:.1f} HU, and moves no "
        f"CT number by more than {max(map(abs, shifts.values())):.1f} HU.",
        f"Rods found: {len(rods)}, of which {len(judged)} stand far enough out of the noise for their TTF to be judged."
        if rods
        else f"No rods were found (circles of {SMALLEST_MM:g} to {LARGEST_MM:g} mm), so sharpness was not tested.",
    ]
    parts: list[Table | Pictures | Chart] = [_uniform_part(result), *_pictures(result)]
    if rods:
        parts[1:1] = _rod_tables(result.rods)
        parts.append(Chart("Task transfer functions", "TTF", {name: lines(rod.ttf) for name, rod in rods.items()}))
    parts.append(Chart("Noise power spectrum", "HU² mm²", {"": lines(each.spectrum for each in result.noise)}))
    return Section("Your phantom", facts, conclusions, checks, parts)


def _uniform_part(result: PhantomResult) -> Table:
    cells = {"Slices": "{} to {}".format(*result.uniform_slices), "CT number (HU)": arrow(result.ct_number_hu, "z.1f")}
    note = f"{PAIRS_NOTE} From {result.regions} regions of {REGION} pixels a side, each less a quadratic trend."
    return Table("The uniform part", [cells | noise_cells(result.noise)], note)


def _judged(rod: RodResult) -> bool:
    return rod.ttf50_kept.high - rod.ttf50_kept.value <= WIDEST_TTF50_MARGIN


def _rod_tables(rods: list[RodResult]) -> list[Table]:
    ct_numbers, sharpness = [], []
    for number, rod in enumerate(rods, 1):
        hu = rod.ct_number_hu
        place = {
            "Rod": str(number),
            "Slices": "{} to {}".format(*rod.slices),
            "Diameter (mm)": f"{rod.diameter_mm:.1f}",
        }
        ct_numbers.append(place | {"CT number (HU)": arrow(hu, "z.1f"), "Shift (HU)": f"{hu.output - hu.input:+z.1f}"})
        sharpness.append(
            {
                "Rod": str(number),
                "Contrast (HU)": f"{rod.contrast_hu:+.0f}",
                "Not denoised": f"{rod.ttf50.input:.2f}",
                "Denoised": f"{rod.ttf50.output:.2f}",
                "Kept": f"{rod.ttf50_kept:.0%}",
                "Judged": "yes" if _judged(rod) else "too noisy",
            }
        )
    note = (
        "TTF50 is the frequency at which a rod's edge is down to a half, up to the Nyquist frequency. Higher is "
        f"sharper. A rod is judged if the share kept is known to {100 * WIDEST_TTF50_MARGIN:g} points either way. For "
        "the others, scan more slices or at a higher dose."
    )
    return [
        Table("Rods: CT numbers", ct_numbers, "From the middle 60% of each rod's diameter.", labels=2),
        Table("Rods: TTF50 (/mm), with 95% intervals", sharpness, note),
    ]


def _pictures(result: PhantomResult) -> Iterator[Pictures]:
    level = round(result.ct_number_hu.input, -1)
    window = (level - 200, level + 200)
    for number, whole in result.examples.items():
        rows, columns = (np.flatnonzero((whole.input > -500).any(axis)) for axis in (1, 0))
        box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        images = triptych(whole.map(itemgetter(box)), window, "As scanned")
        rings = {
            str(n): (rod.circle.row - rows[0], rod.circle.column - columns[0], 1.3 * rod.circle.radius)
            for n, rod in enumerate(result.rods, 1)
            if rod.slices[0] <= number <= rod.slices[1]
        }
        key = {"Rods found": ringed(windowed(whole.input[box], window), rings.values(), rings)} if rings else {}
        yield Pictures(f"Slice {number}, {window_words(window)}", key | images)
