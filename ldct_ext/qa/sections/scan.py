"""The report on a patient's scan."""

from collections.abc import Iterator, Mapping
from operator import itemgetter

import numpy as np

from ldct_ext.qa import tolerances
from ldct_ext.qa.advice import NOISE_MATCHES_WITHIN, Advice, noise_limited
from ldct_ext.qa.scan import DoseResult, TissueResult
from ldct_ext.qa.sections.cells import PAIRS_NOTE, arrow, lines, noise_cells, triptych, window_words
from ldct_ext.reports.document import Chart, Check, Pictures, Section, Table
from ldct_ext.reports.pictures import WINDOWS, ringed, windowed

PICTURE_PIXELS = 256


def scan_section(tissues: list[TissueResult], advice: Advice, facts: Mapping[str, str]) -> Section:
    tested = "; ".join(
        f"{each.tissue} in slices {each.slices[0]} to {each.slices[1]}, "
        f"with {sum(lesion.count for lesion in each.doses[0].lesions)} lesions"
        for each in tissues
    )
    names = {each.tissue for each in tissues}
    if "brain" not in names:
        tested += "".join(f"; not {name}, of which too little is even" for name in {"soft tissue", "lung"} - names)
    conclusions = _on_doses(tissues, advice) if len(tissues[0].doses) > 1 else _on_the_scan(tissues)
    conclusions.append(_on_strength(advice))
    parts = [part for tissue in tissues for part in _parts(tissue)]
    return Section("Your scan", {**facts, "Tested": tested}, conclusions, _checks(tissues), parts)


def _dose(dose: float) -> str:
    return "full dose" if dose == 1 else f"{100 * dose:g}% dose"


def _at(dose: float) -> str:
    return "as scanned" if dose == 1 else f"at {_dose(dose)}"


def _label(dose: float) -> str:
    return "As scanned" if dose == 1 else f"{100 * dose:g}%, simulated"


def _on_the_scan(tissues: list[TissueResult]) -> list[str]:
    conclusions = []
    for tissue in tissues:
        result = tissue.doses[0]
        kept = [lesion.contrast_kept.value for lesion in result.lesions]
        conclusions.append(
            f"In {tissue.tissue}, denoising removes {tolerances.noise_removed(result.noise):z.0%} of the noise, and "
            f"lesions keep {min(kept):.0%} to {max(kept):.0%} of their contrast. Their per-slice detectability is "
            f"{result.gain:.0%} of what it was."
        )
    return [*conclusions, "To learn whether the dose could be lower, add --doses 1,0.5,0.25."]


def _on_doses(tissues: list[TissueResult], advice: Advice) -> list[str]:
    quiet, detectable = advice.noise_matches_at, advice.detectability_matches_at
    doses = [result.dose for result in tissues[0].doses]

    def at(dose: float) -> dict[str, DoseResult]:
        return {tissue.tissue: tissue.doses[doses.index(dose)] for tissue in tissues}

    def lowest(dose: float) -> str:
        return f"{100 * dose:g}%" if dose < 1 else "full dose itself"

    # The figures quoted are for the lowest dose that is as quiet, and the highest at which lesions are harder to find.
    noise_dose, lesion_dose = min(quiet, doses[1]), next((dose for dose in doses if dose < detectable), detectable)
    noise, full_noise = (at(dose)[tissues[0].tissue].noise for dose in (noise_dose, 1))
    measured = " and ".join(f"{each.against_full_dose.output:.0%} in {name}" for name, each in at(lesion_dose).items())
    comparison = (
        f"These differ: at {_dose(quiet)} the denoised scan looks as quiet as a full-dose one, but faint lesions can "
        "be harder to find in it."
        if quiet < detectable
        else "Noise and detectability are different measures, and one does not vouch for the other."
    )
    supported = max(quiet, detectable)
    return [
        f"With denoising, the lowest tested dose at which noise matches full dose is {lowest(quiet)}. At "
        f"{_dose(noise_dose)} it is {noise.output.hu:.1f} HU, against {full_noise.input.hu:.1f} HU.",
        f"The lowest at which lesion detectability matches is {lowest(detectable)}. At {_dose(lesion_dose)}, per "
        f"slice and against full dose, it is {measured}. If only noise hid the lesions, it would be "
        f"{min(map(noise_limited, at(lesion_dose).values())):.0%}. "
        f"A match needs {tolerances.LEAST_DETECTABILITY:.0%} of each.",
        f"{comparison} Where faint lesions matter, this test "
        + (f"supports {_dose(supported)}." if supported < 1 else "does not support any of the lower doses."),
    ]


def _on_strength(advice: Advice) -> str:
    if not advice.strengths:
        return "No strength can be advised from a run at a strength of 0."
    strengths = ", ".join(f"{strength:g} {_at(dose)}" for dose, strength in advice.strengths.items())
    return (
        f"Advised --strength: {strengths}. That is the most at which every kind of lesion keeps "
        f"{tolerances.LEAST_CONTRAST_KEPT:.0%} of its contrast"
        + (", or less where less gives the noise of full dose." if len(advice.strengths) > 1 else ".")
    )


def _checks(tissues: list[TissueResult]) -> list[Check]:
    cases = {f"{tissue.tissue} {_at(result.dose)}": result for tissue in tissues for result in tissue.doses}
    noise = {f"{tissues[0].tissue} {_at(result.dose)}": result.noise for result in tissues[0].doses}
    kept = {
        f"{each.lesion} in {case}": each.contrast_kept.value
        for case, result in cases.items()
        for each in result.lesions
    }
    return [
        *tolerances.noise_checks(noise),
        tolerances.contrast_check(kept),
        tolerances.detectability_check({case: result.gain for case, result in cases.items()}),
        tolerances.shift_check(
            {case: result.shift_hu for case, result in cases.items()}, tolerances.MOST_TISSUE_SHIFT_HU
        ),
    ]


def _parts(tissue: TissueResult) -> Iterator[Table | Pictures | Chart]:
    name, doses, full = tissue.tissue.capitalize(), tissue.doses, tissue.doses[0]
    yield Table(
        f"{name}: noise and texture" + (", in the flattest tissue beside it" if tissue.tissue == "lung" else ""),
        [{"Dose": _label(r.dose), **noise_cells(r.noise), "Shift (HU)": f"{r.shift_hu:+z.1f}"} for r in doses],
        f"{PAIRS_NOTE} Fine anatomy in the even regions counts as noise, so a quiet scan's share removed reads low. "
        f"Noise matches full dose when, anatomy apart, it is at most {NOISE_MATCHES_WITHIN:g} times that of the scan "
        "as it is. A lower mean frequency is a coarser grain.",
    )
    yield Table(
        f"{name}: per-slice detectability of all the lesions, with 95% intervals",
        [_detectability_row(result) for result in doses],
        "The first three figures are against the scan as it is. A dose matches when the denoised figure's lower limit "
        f"and the noise-limited figure are at least {tolerances.LEAST_DETECTABILITY:.0%}, and no kind of lesion is "
        "surely below that. Lower doses are the scan plus simulated noise, so they share its own noise; the intervals "
        "allow for that, but not for errors of the simulation, nor for other patients.",
    )
    yield Table(f"{name}: contrast kept, with 95% intervals", _contrast_rows(doses))
    yield from _pictures(tissue)
    yield Table(
        f"{name}: per-slice d' of each lesion, with 95% intervals",
        [
            {
                "Lesion": str(each.lesion) if result is full else "",
                "Dose": _label(result.dose),
                "Not denoised": f"{each.d_prime.input:.2f}",
                "Denoised": f"{each.d_prime.output:.2f}",
                "Denoised, against the scan as it is": f"{each.against_full_dose:.0%}",
            }
            for kind in range(len(full.lesions))
            for result in doses
            for each in [result.lesions[kind]]
        ],
        "A channelised Hotelling observer looks at the lesion's middle slice, and knows its place and size. A d' of 1 "
        "is an AUC of 0.76, 2 is 0.92, and 3 is 0.98. A reader who must search does worse.",
        labels=2,
        printed=False,
    )
    spectra = {
        _label(result.dose): {"as scanned": full.noise.input.spectrum} | lines(each.spectrum for each in result.noise)
        for result in doses
    }
    yield Chart(f"{name}: noise power spectra", "HU² mm²", spectra)


def _pictures(tissue: TissueResult) -> Iterator[Pictures]:
    """Close up, around the lesion that has the most others near it."""
    window, full = WINDOWS[tissue.tissue], tissue.doses[0].example.input
    centres, sides = np.array(tissue.example_sites)[:, :2], np.minimum(full.shape, PICTURE_PIXELS)
    near = (np.abs(centres[:, None] - centres) < sides / 2).all(2)
    top, left = (centres[near[near.sum(1).argmax()]].mean(0) - sides / 2).clip(0, full.shape - sides).astype(int)
    crop = itemgetter(np.s_[top : top + sides[0], left : left + sides[1]])
    rings = [(row - top, column - left, radius) for row, column, radius in tissue.example_sites]
    reference = {"As scanned, lesions ringed": ringed(windowed(crop(full), window), rings)}
    for result in tissue.doses:
        images = reference | triptych(result.example.map(crop), window, _label(result.dose))
        yield Pictures(f"{tissue.tissue.capitalize()} {_at(result.dose)}, {window_words(window)}", images)


def _detectability_row(result: DoseResult) -> dict[str, str]:
    return {
        "Dose": _label(result.dose),
        "Not denoised": f"{result.against_full_dose.input:.0%}" if result.dose < 1 else "100%",
        "Denoised": f"{result.against_full_dose.output:.0%}",
        "Noise-limited": arrow((result.dose**0.5, noise_limited(result)), ".0%"),
        "Denoised over not": f"{result.gain:.0%}",
    }


def _contrast_rows(doses: list[DoseResult]) -> list[dict[str, str]]:
    """The noise removed heads the table, since doing nothing keeps all the contrast."""
    removed = {_label(result.dose): f"{tolerances.noise_removed(result.noise):z.0%}" for result in doses}
    rows = [{"Lesion": "(noise removed)", "Count": ""} | removed]
    for kind, each in enumerate(doses[0].lesions):
        kept = {_label(result.dose): f"{result.lesions[kind].contrast_kept:.0%}" for result in doses}
        rows.append({"Lesion": str(each.lesion), "Count": str(each.count)} | kept)
    return rows
