"""The comparison as one self-contained HTML page, with its CSV files."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from ldct_ext.evaluation.comparison import REFERENCE, Comparison, View
from ldct_ext.evaluation.protocols import BENCHMARK, describe
from ldct_ext.evaluation.tables import by_group, differences, markdown, summarise, write_csv
from ldct_ext.reports.pages import DIFFERENCE, Strip, strip, write_page
from ldct_ext.reports.pictures import SOFT_TISSUE
from ldct_ext.scans.staging import staged

FILES = ("slices.csv", "summary.csv", "patients.csv", "groups.csv", "differences.csv", "report.html")
FORMATS = {"psnr": ".2f", "gain": "+.2f", "ssim": ".4f", "rmse": ".2f", "gmsd": ".4f", "fsim": ".4f", "vif": ".4f"}
ZOOM = 96


def write_report(comparison: Comparison, folder: Path, notes: list[str]) -> str:
    """Write FILES, and return the summary as text."""
    tables = {
        "slices": comparison.rows,
        "summary": summarise(comparison),
        "patients": summarise(comparison, ["patient"]),
        "groups": by_group(comparison),
        "differences": differences(comparison),
    }
    for name, rows in tables.items():
        with staged(folder / f"{name}.csv") as path:
            write_csv(path, rows)
    protocols = {protocol: describe(protocol) for protocol in comparison.protocols}
    write_page(
        folder / "report.html",
        **tables,
        notes=notes,
        protocols=protocols,
        formats=FORMATS,
        examples=[(view, _axial_strips(view)) for view in comparison.examples.values()],
        coronal=comparison.coronal and (comparison.coronal, _coronal_strips(comparison.coronal)),
    )
    summary = markdown(tables["summary"], {"protocol": "", "method": "", "slices": ""} | FORMATS | {"seconds": ".3f"})
    return "\n".join([*protocols.values(), summary, f"Wrote {folder / 'report.html'}"])


def _errors(view: View) -> dict[str, np.ndarray]:
    return {name: image - view.images[REFERENCE] for name, image in view.images.items() if name != REFERENCE}


def _axial_strips(view: View) -> list[Strip]:
    reference = view.images[REFERENCE]
    window = BENCHMARK["head"] if view.case.region in ("head", "brain") else SOFT_TISSUE
    # Zoom where there is most soft tissue, since faint detail is what denoisers lose.
    smooth = ndimage.uniform_filter(reference, 5)
    tissue = ndimage.uniform_filter(((smooth > 20) & (smooth < 250)).astype(float), ZOOM, mode="constant")
    row, column = (max(0, int(n) - ZOOM // 2) for n in np.unravel_index(tissue.argmax(), tissue.shape))
    zooms = {name: image[row : row + ZOOM, column : column + ZOOM] for name, image in view.images.items()}
    strips = [strip("Whole slice", view.images, window), strip("Zoom", zooms, window)]
    if np.mean(ndimage.binary_erosion((smooth > -920) & (smooth < -600), iterations=4)) > 0.03:
        strips.append(strip("Lung window", view.images, BENCHMARK["chest"]))
    return [*strips, strip("Difference from the reference", _errors(view), DIFFERENCE)]


def _coronal_strips(view: View) -> list[Strip]:
    stack = view.case.full
    step = np.median(np.diff(stack.positions)) if any(stack.joined) else 5.0
    repeats = max(1, round(float(step) / stack.spacing[1]))  # whole pixels: interpolation would hide flicker
    tall = View(view.case, view.index, {name: image.repeat(repeats, axis=0) for name, image in view.images.items()})
    return [
        strip("Coronal", tall.images, SOFT_TISSUE),
        strip("Difference from the reference", _errors(tall), DIFFERENCE),
    ]
