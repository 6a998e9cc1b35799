"""Choose the part of a patient's scan in which each tissue is tested, so that a scan of any size takes a like time."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np
from scipy import ndimage

from ldct_ext.qa.lesions import CLEAR_MM, SEEN_MM, depths_mm
from ldct_ext.qa.source import CONTEXT_SLICES, excerpt, holding, pixel_mm, spread_evenly
from ldct_ext.qa.tissue import Anatomy, cut_out, fitting, main_tissue, region_size
from ldct_ext.scans.stack import Process, Stack

# For all tissues and doses together: how many pixels are denoised, and how many have their dose lowered.
DENOISED_PIXELS, LOWERED_PIXELS = 900 * 256**2, 110 * 512**2
SURVEYED_SLICES, FEWEST_SLICES, MOST_SLICES = 40, 8, 48
FEWEST_PASSES, FEWEST_SITES = 3, 30
SIDE_MM, SIDE_PIXELS = 160, (256, 384)
SITES_APART_MM, SMALLEST_EVEN_MM2 = 9.0, 150.0
GROUP_MM = np.array([10.0, 27.0, 27.0])  # sites within a box of this size share noise or anatomy


@dataclass(frozen=True)
class Block:
    """A square through consecutive slices, and the even sites of one tissue in it."""

    tissue: str
    indices: range
    slab: Stack  # those slices, whole
    square: tuple[slice, slice]
    sites: np.ndarray  # (slice, row, column) in the block
    groups: np.ndarray  # a number for each site
    passes: int  # how many times each dose may be denoised with lesions in it

    def cropped(self, slices: Iterable[np.ndarray]) -> np.ndarray:
        return np.array([hu[self.square] for hu in slices])


def choose_blocks(stack: Stack, doses: int, process: Process) -> list[Block]:
    """Squares leave time for more lesions, but a process that treats them unlike whole slices gets whole slices.

    The first block's tissue is the best one for measuring noise.
    """
    side = int(np.clip(SIDE_MM / pixel_mm(stack), *SIDE_PIXELS))
    blocks = _blocks(stack, doses, (min(side, stack.shape[0]), min(side, stack.shape[1])))
    return blocks if all(_treated_alike(block, process) for block in blocks) else _blocks(stack, doses, stack.shape)


def _treated_alike(block: Block, process: Process) -> bool:
    """Whether as much is removed around the sites of one slice, from the square alone as from the whole."""
    index = int(np.bincount(block.sites[:, 0]).argmax())
    whole = excerpt(block.slab, [index])
    square = block.cropped(whole)
    sites, size = block.sites[block.sites[:, 0] == index, 1:], region_size(pixel_mm(whole))
    outputs = block.cropped(process(whole))[0], next(process(holding(whole, square)))
    from_whole, from_square = (cut_out(square[0] - output, sites, size).std() for output in outputs)
    return bool(np.isclose(from_square, from_whole, rtol=0.03, atol=0.05))


def _blocks(stack: Stack, doses: int, shape: tuple[int, int], scarce: tuple[str, ...] = ()) -> list[Block]:
    """A tissue that proves `scarce` leaves its share of the time to the other."""

    @cache
    def anatomy(index: int) -> Anatomy:
        return Anatomy.of(stack.read(index), pixel_mm(stack))

    surveyed = spread_evenly(len(stack), SURVEYED_SLICES)
    anatomies = [anatomy(index) for index in surveyed]
    wanted = ("brain",) if main_tissue(anatomies) == "brain" else ("soft tissue", "lung")
    areas = {name: [each.area_mm2(each.even[name]) for each in anatomies] for name in wanted}
    tissues = [name for name in wanted if max(areas[name]) >= SMALLEST_EVEN_MM2 and name not in scarce]

    blocks = []
    for tissue in tissues:
        affordable = DENOISED_PIXELS // (len(tissues) * doses * prod(shape))
        lowered = LOWERED_PIXELS // (len(tissues) * max(doses - 1, 1) * prod(stack.shape))
        count = min(len(stack), max(FEWEST_SLICES, min(affordable // 5, lowered, MOST_SLICES)))
        area = np.interp(range(len(stack)), surveyed, areas[tissue])
        first = int(np.convolve(area, np.ones(count), "valid").argmax())
        indices = range(first, first + count)
        slab = holding(excerpt(stack, indices), np.array([stack.read(index) for index in indices]))
        square = _richest_square([anatomy(index) for index in indices], tissue, shape, stack.shape)

        found = []
        for n in _inner(slab):
            each = anatomy(indices[n])
            places = each.sites(each.even[tissue], SITES_APART_MM) - [part.start for part in square]
            found.append(np.insert(places, 0, n, axis=1))
        sites = fitting(np.concatenate(found), shape, region_size(pixel_mm(stack), SEEN_MM))
        if len(sites) < FEWEST_SITES:
            return _blocks(stack, doses, shape, (*scarce, tissue))
        boxes = np.column_stack([depths_mm(slab)[sites[:, 0]], sites[:, 1:] * stack.spacing]) // GROUP_MM
        groups = np.unique(boxes, axis=0, return_inverse=True)[1]
        blocks.append(Block(tissue, indices, slab, square, sites, groups, max(FEWEST_PASSES, affordable // count - 1)))
    return blocks


def _richest_square(
    anatomies: list[Anatomy], tissue: str, shape: tuple[int, int], whole: tuple[int, int]
) -> tuple[slice, slice]:
    stride = anatomies[0].stride
    even = np.sum([each.even[tissue] for each in anatomies], axis=0, dtype=float)
    # The Gaussian breaks ties in favour of a square that has the tissue in its middle.
    inner = [0.85 * side / stride for side in shape]
    held = ndimage.uniform_filter(even, np.ceil(inner).astype(int), mode="constant")
    held += 0.01 * ndimage.gaussian_filter(even, np.divide(inner, 4), mode="constant")
    middle = np.array(np.unravel_index(held.argmax(), held.shape)) * stride
    top, left = np.clip(middle - np.array(shape) // 2, 0, np.subtract(whole, shape))
    return np.s_[top : top + shape[0], left : left + shape[1]]


def _inner(slab: Stack) -> range:
    """The slices that have neighbours on both sides, as most of a scan's do, if enough are left."""
    step = np.diff(depths_mm(slab)).min(initial=np.inf)
    margin = min(CONTEXT_SLICES, round(CLEAR_MM / step), len(slab) // 6)
    return range(margin, len(slab) - margin)
