"""Answer "can I lower the dose?" from the tests on a patient's scan."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from ldct_ext.qa.scan import DoseResult, TissueResult
from ldct_ext.qa.tolerances import LEAST_CONTRAST_KEPT, LEAST_DETECTABILITY

NOISE_MATCHES_WITHIN = 1.1


@dataclass(frozen=True)
class Advice:
    """The doses are the lowest tested down to which every one, denoised, matches the scan as it is."""

    noise_matches_at: float
    detectability_matches_at: float
    strengths: dict[float, float]  # by dose; empty if the denoiser ran at a strength of 0


def advise(tissues: list[TissueResult], strength: float) -> Advice:
    """Noise is judged in the first tissue, and lesions in all."""
    by_dose = list(zip(*(tissue.doses for tissue in tissues), strict=True))
    full_hu = tissues[0].doses[0].noise.input.hu

    def lowest(matches: Callable[[tuple[DoseResult, ...]], bool]) -> float:
        return min((results[0].dose for results in takewhile(matches, by_dose[1:])), default=1.0)

    return Advice(
        noise_matches_at=lowest(lambda results: _as_quiet(results[0], full_hu)),
        detectability_matches_at=lowest(lambda results: all(map(detectable, results))),
        strengths={results[0].dose: _strength(results, full_hu, strength) for results in by_dose if strength},
    )


def _as_quiet(result: DoseResult, full_hu: float) -> bool:
    """The allowance is for noise, not for the regions' anatomy. The rise of the variance tells the two apart."""
    noise_variance = (result.noise.input.hu**2 - full_hu**2) / (1 / result.dose - 1)
    return result.noise.output.hu**2 <= full_hu**2 + (NOISE_MATCHES_WITHIN**2 - 1) * noise_variance


def noise_limited(result: DoseResult) -> float:
    """Detectability against full dose if only noise hid the lesions, when d' goes as the root of the dose.

    The measured figure is often higher, since anatomy hides lesions as much at any dose. It also leans on the
    simulated noise being right at the lesions' scale, which this one hardly does.
    """
    return result.dose**0.5 * result.gain.value


def detectable(result: DoseResult) -> bool:
    """As at full dose: surely so over all the lesions, also if only noise hid them, and no kind is surely worse."""
    worst_kind = min(lesion.against_full_dose.high for lesion in result.lesions)
    return min(result.against_full_dose.output.low, noise_limited(result), worst_kind) >= LEAST_DETECTABILITY


def _strength(results: tuple[DoseResult, ...], full_hu: float, tested: float) -> float:
    """The greatest that keeps enough of every lesion's contrast. Below full dose, no more than gives its noise."""
    lost = max(1 - lesion.contrast_kept.value for result in results for lesion in result.lesions) / tested
    noise = results[0].noise_by_strength
    safe = max(strength for strength in noise if 1 - strength * lost >= LEAST_CONTRAST_KEPT)
    enough = [strength for strength, hu in noise.items() if hu <= full_hu and results[0].dose < 1]
    return min([safe, *enough])
