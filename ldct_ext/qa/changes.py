"""What processing did to a scan's noise and CT numbers, measured without a reference."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ldct_ext.qa import measures
from ldct_ext.qa.measures import Pair
from ldct_ext.qa.source import pixel_mm, spread_evenly
from ldct_ext.qa.tissue import EVEN_WITHIN, REGION_MM, Anatomy, box_around, cut_out, fitting, main_tissue, region_size
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import measured

MOST_SLICES, FEWEST_REGIONS, SMALLEST_MM2_A_SLICE = 32, 4, 60


@dataclass(frozen=True)
class Changes:
    main_tissue: str
    noise_tissue: str | None  # None, like `noise_hu`, if no tissue is even enough
    noise_hu: Pair[float] | None
    ct_numbers: dict[str, Pair[float]]
    removed_hu: float  # the RMS difference over the body
    box: tuple[slice, slice]  # the rows and columns that hold more than air


def measure_changes(before: Stack, after: Stack) -> Changes:
    size = region_size(pixel_mm(before))
    anatomies, removed = [], []
    regions: dict[str, list[np.ndarray]] = defaultdict(list)
    values: dict[str, list[np.ndarray]] = defaultdict(list)
    for index in spread_evenly(len(before), MOST_SLICES):
        pair = np.array([before.read(index), after.read(index)])
        # Tissues are drawn on the mean of the two, so that neither one's noise decides which pixels count.
        anatomy = Anatomy.of(pair.mean(0), pixel_mm(before))
        anatomies.append(anatomy)
        grid = np.s_[..., :: anatomy.stride, :: anatomy.stride]
        usable = measured(pair[0])[grid]
        removed.append((pair[0] - pair[1])[grid][anatomy.body & usable])
        for name, mask in anatomy.tissues.items():
            values[name].append(pair[grid][:, anatomy.interior(mask, 5) & usable])
        for name, mask in anatomy.even.items():
            sites = fitting(anatomy.sites(mask, REGION_MM), before.shape, size)
            regions[name].append(np.array([cut_out(image, sites, size) for image in pair]))

    even = {name: np.concatenate(regions[name], axis=1) for name in EVEN_WITHIN}
    tissue = next((name for name in even if even[name].shape[1] >= FEWEST_REGIONS), None)
    pixels = {name: np.concatenate(each, axis=1) for name, each in values.items()}
    difference = np.concatenate(removed)
    return Changes(
        main_tissue=main_tissue(anatomies),
        noise_tissue=tissue,
        noise_hu=Pair(*map(measures.noise_hu, even[tissue])) if tissue else None,
        ct_numbers={
            name: Pair(*each.mean(1, dtype=float).tolist())
            for name, each in pixels.items()
            if each.shape[1] * anatomy.grid_mm**2 >= SMALLEST_MM2_A_SLICE * len(anatomies)
        },
        removed_hu=float(np.sqrt(np.square(difference).sum() / max(len(difference), 1))),
        box=box_around(anatomies),
    )
