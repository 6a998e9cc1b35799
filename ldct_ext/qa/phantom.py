"""Measure a scan of a real phantom, with and without denoising: its rods, and the noise of its uniform part."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from ldct_ext.errors import InputError
from ldct_ext.qa import measures
from ldct_ext.qa.inserts import Circle, Edge, Insert, find_edges, find_inserts, fit_edge
from ldct_ext.qa.measures import Curve, Noise, Pair
from ldct_ext.qa.observer import Estimate, jackknife
from ldct_ext.qa.source import CONTEXT_SLICES, Source, excerpt, pixel_mm, spread_evenly
from ldct_ext.qa.tissue import Anatomy, cut_out, fitting
from ldct_ext.scans.stack import Process, Stack

SURVEYED_PIXELS, MEASURED_PIXELS = 80 * 512**2, 12 * 512**2  # the second for each rod, and for the uniform part
MOST_RODS, REGION, FEWEST_REGIONS, SECTORS = 32, 32, 4, 12
BODY_WITHIN_HU, UNIFORM_WITHIN_HU = 60.0, 25.0


@dataclass(frozen=True)
class RodResult:
    diameter_mm: float
    slices: tuple[int, int]  # the first and the last, counted from 1
    contrast_hu: float
    ct_number_hu: Pair[float]
    ttf: Pair[Curve]
    ttf50: Pair[Estimate]
    ttf50_kept: Estimate
    circle: Circle = field(repr=False)


@dataclass(frozen=True)
class PhantomResult:
    rods: list[RodResult]
    uniform_slices: tuple[int, int]
    regions: int
    noise: Pair[Noise]
    ct_number_hu: Pair[float]  # of the uniform part
    examples: dict[int, Pair[np.ndarray]] = field(repr=False)  # by slice number: one for each set of rods, or else one


@dataclass(frozen=True)
class Section:
    """What a survey sees in a slice that is mostly of one material."""

    edges: list[Edge]
    sites: np.ndarray  # of uniform regions
    unevenness_hu: float


def phantom_tests(process: Process, source: Source) -> PhantomResult:
    stack = source.stack
    surveyed = spread_evenly(len(stack), max(SURVEYED_PIXELS // prod(stack.shape), 20))
    sections = {index: section for index in surveyed if (section := _survey(stack.read(index), pixel_mm(stack)))}
    if not sections:
        raise InputError(f"{source.scan.path}: is not a phantom: no slice has rods in an even body, or a uniform part")
    most = max(MEASURED_PIXELS // prod(stack.shape), 3)
    uniform = _uniform_slices(sections, most)
    if not uniform:
        raise InputError(f"{source.scan.path}: has too few uniform regions of {REGION} pixels a side to measure noise")
    inserts = find_inserts({index: sections[index].edges if index in sections else [] for index in surveyed})
    inserts = sorted(inserts, key=lambda insert: -len(insert.sightings))[:MOST_RODS]
    rod_slices = [_middle(insert.whole_in(), most) for insert in inserts]

    images = _with_output(process, stack, set(uniform).union(*rod_slices))
    regions = Pair(
        *(np.concatenate([cut_out(images[n][side], sections[n].sites, REGION) for n in uniform]) for side in (0, 1))
    )
    noise = regions.map(lambda each: Noise.of(each, pixel_mm(stack)))
    rods = [
        _rod(insert, {index: images[index] for index in indices}, pixel_mm(stack))
        for insert, indices in zip(inserts, rod_slices, strict=True)
    ]
    shown: list[int] = []
    for indices in rod_slices or [uniform]:
        if not set(shown) & set(indices):
            shown.append(indices[len(indices) // 2])
    return PhantomResult(
        rods=sorted(rods, key=lambda rod: rod.ct_number_hu.input),
        uniform_slices=(uniform[0] + 1, uniform[-1] + 1),
        regions=len(regions.input),
        noise=noise,
        ct_number_hu=regions.map(lambda each: float(each.mean())),
        examples={index + 1: images[index] for index in sorted(shown)},
    )


def _survey(hu: np.ndarray, pixel_mm: float) -> Section | None:
    coarse = Anatomy.of(hu, pixel_mm)
    interior = coarse.interior(coarse.body, 10)
    if not interior.any():
        return None
    body = interior & (np.abs(coarse.smooth - np.median(coarse.smooth[interior])) < BODY_WITHIN_HU)
    # A phantom is mostly of one material or, if its housing is of another, at least mostly even.
    even = np.median(coarse.variation(6)[interior]) < UNIFORM_WITHIN_HU / 2 and not coarse.tissues["brain"].any()
    if body.sum() < 0.8 * interior.sum() and not even:
        return None
    side_mm = REGION * pixel_mm
    variation = coarse.variation(side_mm + 4)
    noisiest = 2 * np.quantile(coarse.variation(16)[body], 0.1) if body.any() else 0
    uniform = body & (variation < max(UNIFORM_WITHIN_HU, noisiest))
    sites = fitting(coarse.sites(uniform, side_mm), hu.shape, REGION)
    edges = find_edges(hu, [Anatomy.of(hu, pixel_mm, blur_mm=1.2), coarse], pixel_mm)
    return Section(edges, sites, float(variation[uniform].mean()) if len(sites) else np.inf)


def _uniform_slices(sections: dict[int, Section], most: int) -> list[int]:
    """The evenest slices of those that are wide enough. They hold rods only if every slice does."""
    widest = max(len(section.sites) for section in sections.values())
    wide = [n for n, section in sections.items() if len(section.sites) >= max(widest / 2, 1)]
    unevenness = {n: sections[n].unevenness_hu for n in [n for n in wide if not sections[n].edges] or wide}
    evenest = [n for n, hu in unevenness.items() if hu <= 1.2 * min(unevenness.values())]
    chosen = _middle(evenest, most)
    return chosen if sum(len(sections[n].sites) for n in chosen) >= FEWEST_REGIONS else []


def _middle(indices: list[int], most: int) -> list[int]:
    first = max(len(indices) - most, 0) // 2
    return indices[first : first + most]


def _with_output(process: Process, stack: Stack, indices: set[int]) -> dict[int, Pair[np.ndarray]]:
    """Each slice is denoised beside its own neighbours."""
    around = {index + offset for index in indices for offset in range(-CONTEXT_SLICES, CONTEXT_SLICES + 1)}
    needed = sorted(around & set(range(len(stack))))
    outputs = zip(needed, process(excerpt(stack, needed)), strict=True)
    return {index: Pair(stack.read(index), output) for index, output in outputs if index in indices}


def _rod(insert: Insert, images: dict[int, Pair[np.ndarray]], pixel_mm: float) -> RodResult:
    indices = np.array(list(images))
    fitted = np.array([fit_edge(pair.input, insert.circle).circle for pair in images.values()])
    # A phantom is never quite aligned with the scanner, so the rod's axis is a line through the fitted centres.
    axis = np.polynomial.polynomial.polyfit(indices, fitted[:, :2], int(len(indices) > 2))
    centres: np.ndarray = np.polynomial.polynomial.polyval(indices, axis).T
    radius = float(np.median(fitted[:, 2]))
    values, offsets = [], []
    for pair, centre in zip(images.values(), centres, strict=True):
        square, _ = Circle(centre[0], centre[1], radius).square(pair.input.shape, 1.7)
        values.append([image[square].ravel() for image in pair])
        rows, columns = np.mgrid[square].reshape(2, -1)
        offsets.append(pixel_mm * (rows - centre[0] + 1j * (columns - centre[1])))
    hu, offset, radius_mm = Pair(*np.concatenate(values, axis=1)), np.concatenate(offsets), radius * pixel_mm
    radii, sectors = np.abs(offset), np.floor(np.angle(offset) / (2 * np.pi) * SECTORS) % SECTORS
    curves = [
        [measures.task_transfer_function(each[used], radii[used], radius_mm, pixel_mm) for each in hu]
        for used in jackknife(sectors).astype(bool)
    ]
    ttf50 = Pair(*np.array([[curve.falls_to(0.5) for curve in pair] for pair in curves]).T)
    return RodResult(
        diameter_mm=2 * radius_mm,
        slices=(int(indices[0]) + 1, int(indices[-1]) + 1),
        contrast_hu=insert.contrast_hu,
        ct_number_hu=hu.map(lambda each: float(each[radii < 0.6 * radius_mm].mean())),
        ttf=Pair(*curves[0]),
        ttf50=ttf50.map(lambda each: Estimate.of(each, SECTORS)),
        ttf50_kept=Estimate.of(ttf50.output / ttf50.input, SECTORS),
        circle=insert.circle,
    )
