"""Random regions for training and whole slices for validation, in memory that does not grow with the data."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from monai.data import set_track_meta
from monai.transforms import Compose, Randomizable
from monai.utils import convert_to_tensor
from scipy import ndimage
from torch import Tensor, distributed
from torch.utils.data import DataLoader, Dataset

from ldct_ext.data.pairing import Case
from ldct_ext.physics.simulation import DoseSimulator
from ldct_ext.physics.texture import measure_texture
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import check_hounsfield, in_range

CACHE_SLICES = 800
SOFT_TISSUE_SHARE = 0.7  # of the regions are centred in it
Sample = dict[str, Any]
Teacher = Callable[[Stack, int], np.ndarray]


@dataclass(frozen=True)
class Slice:
    full: np.ndarray
    low: np.ndarray | None
    own_noise: float = 0.0


def _noise_of(hu: np.ndarray) -> float:
    texture = measure_texture(hu)
    return texture.deviation if texture else 0.0


def fits_cache(cases: Sequence[Case]) -> bool:
    return sum(len(case.full) for case in cases) <= CACHE_SLICES


def _locate(cases: Sequence[Case], number: int) -> tuple[int, int]:
    for case_number, case in enumerate(cases):
        if number < len(case.full):
            return case_number, number
        number -= len(case.full)
    raise IndexError(number)


def _window(slices: Sequence[np.ndarray | None]) -> Tensor:
    missing = np.full_like(slices[len(slices) // 2], np.nan)
    return torch.from_numpy(np.stack([missing if hu is None else hu for hu in slices]))


def _spacing(stack: Stack) -> Tensor:
    return torch.tensor([stack.step, *stack.spacing], dtype=torch.float32)


class PatchDataset(Dataset):
    """Item i is a random sample that depends on the seed and i alone, so a resumed run sees what it would have seen.

    A patient is drawn by the square root of their number of slices, since a long scan's slices are much alike.

    Args:
        transform: cuts the patch and lowers its dose.
        region: the most pixels a side that the transform is given, around a random point of the body.
        reach: the neighbours on each side of the slice in "image".
        teacher: removes most of the routine-dose scans' own noise first.
        quiet_hu: slices with less noise are left as they are, since a young teacher would take their fine anatomy.
        preload: read data that fit the cache at once, so that the loader's workers share them.
    """

    def __init__(
        self,
        data: Sequence[Case],
        transform: Callable[[Sample], Any],
        region: int,
        reach: int = 0,
        seed: int = 0,
        teacher: Teacher | None = None,
        quiet_hu: float = 9,
        preload: bool = False,
    ) -> None:
        self.data, self.transform, self.region, self.reach = data, transform, region, reach
        self.seed, self.teacher, self.quiet_hu = seed, teacher, quiet_hu
        lengths = np.array([len(case.full) for case in data])
        patient_of = np.unique([case.patient for case in data], return_inverse=True)[1]
        weights = lengths / np.sqrt(np.bincount(patient_of, lengths)[patient_of])
        self.chances = weights / weights.sum()
        self.load = lru_cache(CACHE_SLICES)(self._load)
        self.decode = lru_cache(32)(lambda case_number, index: data[case_number].full.read(index))
        self.patches_per_slice = 1 if fits_cache(data) else 4  # spreads the cost of decoding
        if preload and fits_cache(data):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda number: self.load(*_locate(data, number)), range(lengths.sum())))

    def _load(self, case_number: int, index: int) -> Slice:
        case = self.data[case_number]
        full = in_range(self.decode(case_number, index))
        if case.low:
            return Slice(full, in_range(case.low.read(index)))
        if self.teacher and _noise_of(full) >= self.quiet_hu:
            cleaned = in_range(self.teacher(replace(case.full, read=partial(self.decode, case_number)), index))
            # Lung and bone have texture of their own, which a teacher cannot tell from noise.
            trust = np.interp(ndimage.uniform_filter(cleaned, 5), (-500, -200, 220, 400), (0.5, 1, 1, 0.5))
            full = full + trust.astype(np.float32) * (cleaned - full)
        return Slice(full, None, _noise_of(full))

    def __getitem__(self, item: int) -> Sample:
        rng = np.random.default_rng([self.seed, item // self.patches_per_slice])
        case_number = int(rng.choice(len(self.data), p=self.chances))
        stack = self.data[case_number].full
        index = int(rng.integers(len(stack)))
        centre = self.load(case_number, index)

        rng = np.random.default_rng([self.seed, item, 1])
        region = self._random_region(centre.full, rng)

        def image(n: int) -> np.ndarray:
            loaded = self.load(case_number, n)
            return (loaded.full if loaded.low is None else loaded.low)[region]

        indices = stack.window(index, self.reach)[:: rng.choice([1, -1])]
        sample = {
            "image": _window([None if n is None else image(n) for n in indices]),
            "label": _window([centre.full[region]]),
            "spacing": _spacing(stack),
            "paired": centre.low is not None,
            "own_noise": centre.own_noise,
        }
        state = np.random.RandomState(rng.bit_generator)  # shared, since seeding each step takes a fifth of the time
        for step in self.transform.transforms if type(self.transform) is Compose else [self.transform]:
            if isinstance(step, Randomizable):
                step.set_random_state(state=state)
        sample = self.transform(sample)
        if isinstance(sample, list):  # MONAI's sampling crops give several
            sample = sample[0]
        return {key: convert_to_tensor(sample[key], torch.float32) for key in ("image", "label", "spacing")}

    def _random_region(self, hu: np.ndarray, rng: np.random.Generator) -> tuple[slice, ...]:
        points = rng.integers(hu.shape, size=(64, 2))
        values = hu[*points.T]
        wanted = (values > -30) & (values < 250) if rng.random() < SOFT_TISSUE_SHARE else values > -950
        corner = (points[wanted.argmax()] - self.region // 2).clip(max=np.array(hu.shape) - self.region).clip(min=0)
        return tuple(slice(start, start + self.region) for start in corner.tolist())


def step_loader(
    dataset: Dataset, batch_size: int, first: int, last: int, workers: int | None = None, device: Any = "cpu"
) -> DataLoader:
    """This rank's batches for steps `first` to `last`."""
    ranks, rank = (distributed.get_world_size(), distributed.get_rank()) if distributed.is_initialized() else (1, 0)
    on_gpu = torch.device(device).type == "cuda"
    if workers is None:
        spare_cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 2
        wanted = min(16, max(spare_cores, 1)) if on_gpu else 1  # one keeps up with a CPU
        workers = wanted if sys.platform == "linux" else 0  # forking is not safe elsewhere
    starts = range((first * ranks + rank) * batch_size, last * ranks * batch_size, ranks * batch_size)
    return DataLoader(
        dataset,
        batch_sampler=[range(start, start + batch_size) for start in starts],  # type: ignore[misc]
        num_workers=workers,
        pin_memory=on_gpu,
        worker_init_fn=lambda _: set_track_meta(False),  # samples have no affine, and tracking one takes half the time
        multiprocessing_context="fork" if workers else None,  # open volumes and closures cannot be pickled
    )


class SliceDataset(Dataset):
    """`count` evenly spread whole slices. A scan without a partner is simulated to quarter dose."""

    def __init__(
        self, data: Sequence[Case], count: int = 8, reach: int = 0, transform: Callable[[Sample], Sample] | None = None
    ) -> None:
        total = sum(len(case.full) for case in data)
        count = min(count, total)
        self.data, self.reach, self.transform = data, reach, transform
        self.chosen = [_locate(data, int((n + 0.5) * total / count)) for n in range(count)]
        self.load = lru_cache(32)(self._load)

    def __len__(self) -> int:
        return len(self.chosen)

    def _load(self, case_number: int, index: int) -> Sample:
        case = self.data[case_number]
        full = case.full.read(index)
        check_hounsfield(full, "a validation slice")
        low = case.low or DoseSimulator(0.25).lowered(case.full)
        image = _window([None if n is None else in_range(low.read(n)) for n in low.window(index, self.reach)])
        return {"image": image, "label": _window([in_range(full)]), "spacing": _spacing(low)}

    def __getitem__(self, item: int) -> Sample:
        sample = self.load(*self.chosen[item])
        return self.transform(dict(sample)) if self.transform else sample
