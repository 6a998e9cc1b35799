"""`ldct compare`: one offline page that shows a scan before and after denoising."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import numpy as np

from ldct_ext.data.pairing import check_anatomy, lines_up, mismatch
from ldct_ext.errors import InputError, one_line
from ldct_ext.qa.changes import Changes, measure_changes
from ldct_ext.qa.source import Source, excerpt, sources
from ldct_ext.reports.pages import write_page
from ldct_ext.reports.pictures import WINDOWS, difference_limit
from ldct_ext.reports.viewer import views


def compare(before: Path, after: Path, page: Path, overwrite: bool = False, slices: Sequence[int] | None = None) -> str:
    """Write the page, and return a summary. Of several series, it shows the longest that is in both.

    Args:
        slices: the first and the last slice to show, counted from 1.
    """
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"{page}: the page must be a file whose name ends in .html")
    if page.exists() and not overwrite:
        raise InputError(f"{page}: exists; add --overwrite to replace it")
    original, processed = _matching(before, after)
    first, last = slices or (1, len(original.stack))
    if not 1 <= first <= last <= len(original.stack):
        raise InputError(f"--slices {first} {last} is not a range within the scan's slices, 1 to {len(original.stack)}")
    stacks = [excerpt(source.stack, range(first - 1, last)) for source in (original, processed)]

    changes = measure_changes(*stacks)
    viewer = {
        "views": views(stacks[0], stacks[1], first, changes.box),
        "windows": WINDOWS,
        "window": changes.main_tissue,
        "differenceLimit": difference_limit(changes.removed_hu),
    }
    derivation = processed.tag("DerivationDescription")
    settings = derivation if derivation.startswith("ldct ") else ""  # other programs' text may name the patient
    facts = original.facts()
    write_page(page, "compare.html", viewer=viewer, changes=changes, facts=facts, settings=settings, date=date.today())

    chosen = [one_line(f"Series {facts['Series']}, in {original.scan.path}")] if original.among > 1 else []
    return "\n".join([*chosen, *_summary(changes), one_line(f"Wrote {page}")])


def _matching(before: Path, after: Path) -> tuple[Source, Source]:
    originals, results = sources(before), sources(after)
    refusal = None
    # A result whose header names one of the originals goes first: the folder may hold others' results too.
    known = {original.stack.uid for original in originals} - {""}
    for result in sorted(results, key=lambda result: result.stack.source_uid not in known):
        candidates = [original for original in originals if lines_up(original.stack, result.stack)]
        if not candidates:
            continue
        original = _likest(candidates, result)
        try:
            check_anatomy(original.stack, result.stack, f"{original.scan.path} and {result.scan.path}")
        except InputError as error:
            refusal = refusal or error
        else:
            return original, result
    raise refusal or InputError(f"{after} does not match {before}: {mismatch(results[0].stack, originals[0].stack)}")


def _likest(candidates: list[Source], result: Source) -> Source:
    """Of stacks at the same positions: the one that the result's header names, or else the nearest in its pixels."""
    named = [each for each in candidates if each.stack.uid and each.stack.uid == result.stack.source_uid]
    others = [each for each in candidates if each.scan.path != result.scan.path]
    middle = len(result.stack) // 2
    image = result.stack.read(middle)
    return min(named or others or candidates, key=lambda each: np.abs(each.stack.read(middle) - image).mean())


def _summary(changes: Changes) -> list[str]:
    noise = changes.noise_hu
    shifts = ", ".join(f"{name} {hu.output - hu.input:+z.1f}" for name, hu in changes.ct_numbers.items())
    return [
        f"Noise in {changes.noise_tissue}: {noise.input:.1f} HU before, {noise.output:.1f} HU after"
        if noise
        else "Noise was not measured: the scan has no even tissue",
        f"Shift of CT numbers (HU): {shifts or 'not measured'}",
    ]
