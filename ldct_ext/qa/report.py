"""`ldct qa`: run the physicist's tests on a bundle, and write them up."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image
from tqdm import tqdm

from ldct_ext import __version__
from ldct_ext.bundle import NAMES, load_denoiser
from ldct_ext.errors import InputError
from ldct_ext.evaluation.tables import markdown
from ldct_ext.qa import simulated as water
from ldct_ext.qa.scan import Example, lesion_tests, phantom_tests
from ldct_ext.reports.pages import DIFFERENCE, Strip, check_destination, embedded, strip, write_page
from ldct_ext.reports.pictures import SOFT_TISSUE
from ldct_ext.scans.staging import staged

SUMMARY = {"dose": "", "image": "", "noise_hu": ".1f", "mean_frequency": ".3f", "d_prime": ".2f", "auc": ".3f"}
SUMMARY |= {"spots_per_dm2": ".1f", "new_spots_per_dm2": ".1f"}


def qa(
    target: Path,
    bundle: str | Path = NAMES[0],
    scan: Path | None = None,
    phantom: Path | None = None,
    slices: int = 48,
    overwrite: bool = False,
    **settings: Any,
) -> str:
    """Write qa.json and qa.html in `target`, and return a summary."""
    check_destination(target, ("qa.json", "qa.html"), overwrite)
    if not 2 <= slices <= 1000:
        raise InputError(f"the tests take from 2 to 1000 slices, not {slices}")
    denoiser = load_denoiser(bundle, **settings)
    results: dict[str, Any] = {"ldct": __version__, "model": str(denoiser), "slices": slices}
    shown = {}
    if scan:
        results["lesions"], shown["lesions"] = lesion_tests(denoiser, scan)
    if phantom:
        results["phantom"], shown["phantom"] = phantom_tests(denoiser, phantom)
    simulated = results["simulated"] = {}
    for dose in tqdm(water.DOSES, unit="dose", disable=None):
        simulated[f"{dose:.0%}"], shown["simulated"] = water.simulated_tests(denoiser, dose, slices)

    charts = {
        "nps": _chart({f"{dose} dose": _both(pair, "nps") for dose, pair in simulated.items()}, "HU² mm²"),
        "ttf": _chart(
            {
                f"{water.MATERIALS[rod]} HU, {dose} dose": {name: pair[name]["ttf"][rod] for name in pair}
                for dose, pair in simulated.items()
                for rod in water.EDGES
            },
            "TTF",
        ),
        "phantom": phantom and _chart({"Noise power spectrum": _both(results["phantom"], "nps")}, "HU² mm²"),
    }
    with staged(target / "qa.json") as path:
        path.write_text(json.dumps(results, indent=1))
    strips = {name: _strips(example) for name, example in shown.items()}
    write_page(target / "qa.html", **results, charts=charts, strips=strips, setup=water)

    rows = [{"dose": dose, "image": name} | pair[name] for dose, pair in simulated.items() for name in pair]
    lesions = (
        [markdown(results["lesions"], {"diameter_mm": "", "contrast_hu": "+", "count": "", "kept": ".2f"})]
        if scan
        else []
    )
    return "\n\n".join([markdown(rows, SUMMARY), *lesions, f"Wrote {target / 'qa.html'}"])


def _both(figures: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: figures[name][key] for name in ("input", "output")}


def _strips(example: Example) -> list[Strip]:
    removed = {"input less output": example["input"] - example["output"]}
    return [strip("Before and after", example, SOFT_TISSUE), strip("What was removed", removed, DIFFERENCE)]


def _chart(panels: Mapping[str, Mapping[str, Any]], unit: str) -> str:
    columns, rows = min(3, len(panels)), -(-len(panels) // 3)
    figure = Figure((3.6 * columns, 0.4 + 2.3 * rows), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(rows, columns, squeeze=False).flat, panels.items(), strict=True):
        for name, curve in curves.items():
            axes.plot(*curve, label=name, color="grey" if name == "input" else "C0")
        axes.set(title=title, ylim=(0, None))
    axes.legend()
    figure.supxlabel("cycles/mm")
    figure.supylabel(unit)
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=100)
    return embedded(Image.open(buffer))
