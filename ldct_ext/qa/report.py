"""`ldct qa`: run the physicist's tests on a bundle, and write them up."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ldct_ext import __version__
from ldct_ext.bundle import NAMES
from ldct_ext.bundle.recordings import quickest_denoiser
from ldct_ext.errors import InputError, one_line
from ldct_ext.qa.advice import advise
from ldct_ext.qa.phantom import phantom_tests
from ldct_ext.qa.scan import scan_tests
from ldct_ext.qa.sections.phantom import phantom_section
from ldct_ext.qa.sections.scan import scan_section
from ldct_ext.qa.sections.simulated import simulated_section
from ldct_ext.qa.simulated import simulated_tests
from ldct_ext.qa.source import longest_source
from ldct_ext.reports.pages import check_destination, write_page
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.staging import staged

MOST_DOSES, LOWEST_DOSE = 6, 0.01


def qa(
    target: Path,
    bundle: str | Path = NAMES[0],
    scan: Path | None = None,
    doses: Sequence[float] | None = None,
    phantom: Path | None = None,
    slices: int | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> str:
    """Write qa.json and qa.html in `target`, and return a summary."""
    check_destination(target, ("qa.json", "qa.html"), overwrite)
    if slices is None:
        slices = 16 if scan or phantom else 48
    if not 2 <= slices <= 1000:
        raise InputError(f"the tests take from 2 to 1000 slices, not {slices}")
    if doses and not scan:
        raise InputError("--doses needs --scan, the routine-dose scan whose dose is to be lowered")
    doses = _falling_from_full(doses or [])
    scan_source, phantom_source = (longest_source(path) if path else None for path in (scan, phantom))
    denoiser = quickest_denoiser(bundle, **settings)

    about = {"Date": str(date.today()), "Bundle": denoiser.name, "Version": f"ldct {__version__}"}
    results: dict[str, Any] = {"ldct": __version__, "date": about["Date"]}
    sections = {}
    with tqdm(unit="slice", disable=None, leave=False) as progress:

        def process(stack: Stack) -> Iterator[np.ndarray]:
            for image in denoiser.stream(stack):
                progress.update()
                yield image

        if scan_source:
            tissues, facts = scan_tests(process, scan_source, doses, denoiser.strength), scan_source.facts()
            advice = advise(tissues, denoiser.strength)
            results["scan"] = {"series": facts, "advice": advice, "tissues": tissues}
            sections["scan"] = scan_section(tissues, advice, facts)
        if phantom_source:
            measured, facts = phantom_tests(process, phantom_source), phantom_source.facts()
            results["phantom"] = {"series": facts} | _plain(measured)
            sections["phantom"] = phantom_section(measured, facts)
        simulated = simulated_tests(process, slices)
        results["simulated"] = {"slices": slices, "doses": simulated}
        sections["simulated"] = simulated_section(simulated, slices)

    for name, section in sections.items():
        results[name] |= {"conclusions": section.conclusions, "tests": section.checks}
    results["passed"] = all(check.passed for section in sections.values() for check in section.checks)
    results["model"] = denoiser.description
    write_page(target / "qa.html", about=about, sections=list(sections.values()), settings=denoiser.description)
    with staged(target / "qa.json") as path:
        path.write_text(json.dumps(_plain(results), indent=1))

    sources = [source for source in (scan_source, phantom_source) if source and source.among > 1]
    used = [one_line(f"Used series {source.facts()['Series']}, in {source.scan.path}") for source in sources]
    last = [*used, f"Settings: {denoiser.description}", one_line(f"Wrote {target / 'qa.html'}")]
    return "\n\n".join([*map(str, sections.values()), "\n".join(last)])


def _falling_from_full(doses: Sequence[float]) -> list[float]:
    for dose in doses:
        if not LOWEST_DOSE <= dose <= 1:
            raise InputError(f"a dose is a share of the scan's own, from {LOWEST_DOSE} to 1, not {dose:g}")
    falling = sorted({1.0, *doses}, reverse=True)
    if len(falling) > MOST_DOSES:
        raise InputError(f"at most {MOST_DOSES} doses can be tested at once, the scan's own among them")
    return falling


def _plain(value: Any) -> Any:
    """Results as JSON holds them. Fields that are kept out of a repr are for pictures, and are left out here too."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
