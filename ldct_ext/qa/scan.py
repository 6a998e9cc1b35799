"""Lower the dose of a patient's scan, insert lesions, and measure each dose with and without denoising."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ldct_ext.errors import InputError
from ldct_ext.physics.simulation import DoseSimulator
from ldct_ext.qa import measures
from ldct_ext.qa.blocks import Block, choose_blocks
from ldct_ext.qa.inserts import Circle
from ldct_ext.qa.lesions import LESIONS, SEEN_MM, Layout, Lesion, drawn, layouts
from ldct_ext.qa.measures import Noise, Pair
from ldct_ext.qa.observer import Estimate, channel_responses, d_prime, jackknife, resampled_mean
from ldct_ext.qa.source import Source, holding, pixel_mm
from ldct_ext.qa.tissue import Anatomy, cut_out, fitting, flattest_sites, region_size
from ldct_ext.scans.stack import Process

ENOUGH_LESIONS, FEWEST_GROUPS = 80, 5
SMALL_REGION_MM, FLATTEST_REGIONS = 10.0, 40
QUIETEST_HU = 0.5
STRENGTHS = np.arange(21) / 20


@dataclass(frozen=True)
class LesionResult:
    lesion: Lesion
    count: int
    contrast_kept: Estimate
    d_prime: Pair[Estimate]
    against_full_dose: Estimate  # the output's d', over that of the scan as it is


@dataclass(frozen=True)
class DoseResult:
    dose: float
    noise: Pair[Noise]
    shift_hu: float
    lesions: list[LesionResult]
    # Geometric means over the kinds of lesion: d' over that of the scan as it is, and the output's over the input's.
    against_full_dose: Pair[Estimate]
    gain: Estimate
    noise_by_strength: dict[float, float]
    example: Pair[np.ndarray] = field(repr=False)


@dataclass(frozen=True)
class TissueResult:
    tissue: str
    slices: tuple[int, int]  # the first and the last, counted from 1
    doses: list[DoseResult]  # from the scan's own downwards
    example_sites: list[Circle] = field(repr=False)


def scan_tests(process: Process, source: Source, doses: Sequence[float], strength: float = 1.0) -> list[TissueResult]:
    """`doses` fall from 1. `strength` is that at which `process` runs."""
    blocks = choose_blocks(source.stack, len(doses), process)
    experiments = [Experiment(process, block, strength) for block in blocks]
    results = [experiment.run(doses) for experiment in experiments if experiment.twins]
    if not results:
        raise InputError(f"{source.scan.path}: has too little even soft tissue, lung or brain to insert lesions into")
    return results


class Experiment:
    """The same lesions at the same sites of one block, at every dose."""

    def __init__(self, process: Process, block: Block, strength: float) -> None:
        self.process, self.block, self.strength = process, block, strength
        self.routine = block.cropped(block.slab)
        self.stack = holding(block.slab, self.routine)
        self.size = region_size(pixel_mm(self.stack), SEEN_MM)
        self.layouts = self._layouts()
        placed = [each for layout in self.layouts for each in layout]
        sites = {kind: np.array([n for n, lesion in placed if lesion == kind], int) for kind in LESIONS[block.tissue]}
        enough = min(map(self._groups, sites.values())) >= FEWEST_GROUPS
        self.twins = sites if enough else {}  # for each kind, the sites of its lesions
        self.weights = jackknife(block.groups)

    def run(self, doses: Sequence[float]) -> TissueResult:
        block = self.block
        if measures.noise_hu(self._even_regions(self.routine)) < QUIETEST_HU:
            raise InputError(f"the scan's {block.tissue} holds no noise, so there is no dose to lower")
        shown = Counter(block.sites[site, 0] for site, _ in self.layouts[0]).most_common(1)[0][0]
        full_dose: dict[Lesion, np.ndarray] = {}
        results = [self._at(dose, full_dose, shown) for dose in doses]
        marks = [
            Circle(block.sites[site, 1], block.sites[site, 2], (lesion.diameter_mm / 2 + 3) / pixel_mm(self.stack))
            for site, lesion in self.layouts[0]
            if block.sites[site, 0] == shown
        ]
        return TissueResult(block.tissue, (block.indices[0] + 1, block.indices.stop), results, marks)

    def _layouts(self) -> list[Layout]:
        kinds, chosen = LESIONS[self.block.tissue], []
        for layout in layouts(self.stack, self.block.sites, kinds):
            chosen.append(layout)
            if len(chosen) == self.block.passes or sum(map(len, chosen)) >= ENOUGH_LESIONS * len(kinds):
                break
        return chosen

    def _groups(self, sites: np.ndarray) -> int:
        return len(np.unique(self.block.groups[sites]))

    def _regions(self, hu: np.ndarray, sites: Sequence[int] | slice = slice(None)) -> np.ndarray:
        return cut_out(hu, self.block.sites[sites], self.size)

    @cached_property
    def noise_places(self) -> tuple[np.ndarray, int]:
        """The sites and size of regions for noise. Vessels swamp it in the lung, so they lie in the tissue beside."""
        if self.block.tissue != "lung":
            return self.block.sites, region_size(pixel_mm(self.stack))
        indices = np.unique(self.block.sites[:, 0])
        anatomies = {index: Anatomy.of(self.routine[index], pixel_mm(self.stack), blur_mm=1.5) for index in indices}
        size = region_size(pixel_mm(self.stack), SMALL_REGION_MM)
        sites = fitting(flattest_sites(anatomies, SMALL_REGION_MM), self.stack.shape, size)[:FLATTEST_REGIONS]
        return (sites if len(sites) else self.block.sites), size

    def _even_regions(self, hu: np.ndarray) -> np.ndarray:
        return cut_out(hu, *self.noise_places)

    def _with_output(self, hu: np.ndarray) -> Pair[np.ndarray]:
        return Pair(hu, np.array(list(self.process(holding(self.stack, hu)))))

    def _at(self, dose: float, full_dose: dict[Lesion, np.ndarray], shown: int) -> DoseResult:
        """The first call leaves its input's d' in `full_dose`."""
        hu = self.routine if dose == 1 else self.block.cropped(DoseSimulator(dose).lowered(self.block.slab))
        plain = self._with_output(hu)
        absent, even = plain.map(self._regions), plain.map(self._even_regions)
        present: dict[Lesion, list[Pair[np.ndarray]]] = {lesion: [] for lesion in self.twins}
        examples = []
        for layout in self.layouts:
            marked = self._with_output(hu + drawn(self.stack, self.block.sites, layout))
            examples.append(marked.map(lambda volume: volume[shown].copy()))
            for site, lesion in layout:
                present[lesion].append(Pair(*(self._regions(volume, [site])[0] for volume in marked)))

        lesions, ratios = [], []
        for lesion, twins in self.twins.items():
            regions, groups = Pair(*np.array(present[lesion]).swapaxes(0, 1)), self._groups(twins)
            d_primes = Pair(*(self._d_prime(lesion, *images) for images in zip(absent, regions, strict=True)))
            reference = full_dose.setdefault(lesion, d_primes.input)
            ratios.append(np.array(d_primes) / reference)
            kept = resampled_mean(self._contrast_kept(lesion, absent, regions), self.weights[:, twins])
            estimates = [Estimate.of(each, groups) for each in (kept, *d_primes, ratios[-1][1])]
            lesions.append(LesionResult(lesion, len(twins), estimates[0], Pair(*estimates[1:3]), estimates[3]))

        overall = Pair(*np.prod(ratios, axis=0) ** (1 / len(ratios)))
        groups = self._groups(np.concatenate(list(self.twins.values())))
        return DoseResult(
            dose=dose,
            noise=even.map(lambda regions: Noise.of(regions, pixel_mm(self.stack))),
            shift_hu=float(absent.output.mean() - absent.input.mean()),
            lesions=lesions,
            against_full_dose=overall.map(lambda ratio: Estimate.of(ratio, groups)),
            gain=Estimate.of(overall.output / overall.input, groups),
            noise_by_strength=self._noise_by_strength(even),
            example=examples[0],
        )

    def _d_prime(self, lesion: Lesion, absent: np.ndarray, present: np.ndarray) -> np.ndarray:
        without, with_lesion = (
            channel_responses(r, lesion.diameter_mm, pixel_mm(self.stack)) for r in (absent, present)
        )
        return d_prime(without, with_lesion, self.twins[lesion], self.weights)

    def _contrast_kept(self, lesion: Lesion, absent: Pair[np.ndarray], present: Pair[np.ndarray]) -> np.ndarray:
        """For each lesion: the change that it makes to the output within its outline, over that to the input."""
        radii = measures.distances((self.size,) * 2, (self.size // 2,) * 2, self.stack.spacing)
        before, after = (
            (marked - plain[self.twins[lesion]])[:, radii < lesion.diameter_mm / 2].mean(1)
            for plain, marked in zip(absent, present, strict=True)
        )
        return after / before

    def _noise_by_strength(self, regions: Pair[np.ndarray]) -> dict[float, float]:
        """The output is linear in the strength, so no other strength needs a run of its own."""
        if not self.strength:
            return {}
        change = (regions.output - regions.input) / self.strength
        return {float(each): measures.noise_hu(regions.input + each * change) for each in STRENGTHS}
