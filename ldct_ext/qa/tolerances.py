"""What a denoiser must do to pass. Each test takes results by the name of their case, and judges the worst."""

from collections.abc import Callable, Mapping

from ldct_ext.qa.measures import Noise, Pair
from ldct_ext.qa.observer import Estimate
from ldct_ext.reports.document import Check

LEAST_NOISE_REMOVED = 0.15
MOST_FREQUENCY_CHANGE = 0.3
LEAST_CONTRAST_KEPT = 0.7
LEAST_DETECTABILITY = 0.9
LEAST_TTF50_KEPT = 0.8
WIDEST_TTF50_MARGIN = 0.15  # of the share kept, for a rod to be judged
MOST_TISSUE_SHIFT_HU, MOST_ROD_SHIFT_HU = 2.0, 4.0
MOST_NEW_SPOTS_PER_DM2 = 0.5


def noise_removed(noise: Pair[Noise]) -> float:
    return 1 - noise.output.hu / noise.input.hu if noise.input.hu else 0.0


def _at_least(test: str, least: float, results: Mapping[str, float]) -> Check:
    return _check(test, f"at least {least:.0%}", results, "{:z.1%}", lambda value: value - least)


def _check(test: str, tolerance: str, results: Mapping[str, float], form: str, room: Callable[[float], float]) -> Check:
    """`room` is how far a result lies inside the tolerance."""
    case = min(results, key=lambda case: room(results[case]))
    return Check(test, tolerance, f"{form.format(results[case])}, {case}", bool(room(results[case]) >= 0))


def noise_checks(noise: Mapping[str, Pair[Noise]]) -> list[Check]:
    most = MOST_FREQUENCY_CHANGE
    changes = {case: pair.output.mean_frequency / (pair.input.mean_frequency or 1) - 1 for case, pair in noise.items()}
    return [
        _at_least("Noise removed", LEAST_NOISE_REMOVED, {case: noise_removed(pair) for case, pair in noise.items()}),
        _check("Noise texture (mean frequency)", f"within {most:.0%}", changes, "{:+z.1%}", lambda by: most - abs(by)),
    ]


def shift_check(shifts_hu: Mapping[str, float], most_hu: float) -> Check:
    return _check(
        "Shift of CT numbers", f"within {most_hu:g} HU", shifts_hu, "{:+z.1f} HU", lambda by: most_hu - abs(by)
    )


def contrast_check(kept: Mapping[str, float]) -> Check:
    return _at_least("Lesion contrast kept", LEAST_CONTRAST_KEPT, kept)


def detectability_check(gains: Mapping[str, Estimate]) -> Check:
    lowest = {case: gain.low for case, gain in gains.items()}
    return _at_least("Detectability kept (lower 95% limit)", LEAST_DETECTABILITY, lowest)


def sharpness_check(kept: Mapping[str, float]) -> Check:
    return _at_least("Sharpness kept (TTF50)", LEAST_TTF50_KEPT, kept)


def spots_check(new_spots: Mapping[str, float]) -> Check:
    most = MOST_NEW_SPOTS_PER_DM2
    return _check("New spots in 100 cm2", f"at most {most:g}", new_spots, "{:.1f}", lambda value: most - value)
