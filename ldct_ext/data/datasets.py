"""Random patches for training and whole slices for validation, in memory that does not grow with the data."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from ignite import distributed
from torch.utils.data import DataLoader, Dataset

from ldct_ext.bundle import load_denoiser
from ldct_ext.data.pairing import Case
from ldct_ext.physics.projection import Sinogram
from ldct_ext.physics.simulation import DoseSimulator
from ldct_ext.physics.texture import measure_texture
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import check_hounsfield, in_range

QUIET_HU = 9  # a teacher would take more fine anatomy than noise from a scan with less


@dataclass(frozen=True)
class Slice:
    full: np.ndarray
    low: np.ndarray | None
    sinogram: Sinogram | None = None  # the rest are for simulating a lower dose
    own_noise: float = 0.0
    quiet: bool = False


def _noise_of(hu: np.ndarray) -> float:
    texture = measure_texture(hu)
    return texture.deviation if texture else 0.0


def _locate(cases: Sequence[Case], number: int) -> tuple[int, int]:
    for case_number, case in enumerate(cases):
        if number < len(case.full):
            return case_number, number
        number -= len(case.full)
    raise IndexError(number)


class PatchDataset(Dataset):
    """Item i is a random patch that depends on the seed and i alone, so a resumed run sees what it would have seen.

    Every patient is drawn equally often, since a long scan's slices are much alike.

    Args:
        transform: cuts the patch and lowers its dose. It is given whole slices, and the item's generator as "rng".
        neighbours: whether "image" has the slices before and after, too.
        teacher: a bundle that first removes most of the routine-dose scans' own noise, unless they are quiet.
        device: that trains. For a GPU, data that fit the cache are loaded at once, and shared by the loader's workers.
    """

    def __init__(
        self,
        data: Sequence[Case],
        transform: Callable[[dict], dict],
        neighbours: bool = False,
        seed: int = 0,
        cache_slices: int = 640,
        teacher: str | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self.data, self.transform, self.neighbours, self.seed = data, transform, neighbours, seed
        lengths, patients = np.array([len(case.full) for case in data]), [case.patient for case in data]
        patient_of = np.unique(patients, return_inverse=True)[1]
        self.chances = lengths / np.bincount(patient_of, lengths)[patient_of] / len(set(patients))
        self.slice_count = int(lengths.sum())
        at_once = torch.device(device).type == "cuda" and self.slice_count <= cache_slices
        # A forked worker cannot use the GPU.
        self.teacher = load_denoiser(teacher, raw=True, device=str(device) if at_once else "cpu") if teacher else None
        self.load = lru_cache(cache_slices)(self._load)
        self.patches_per_slice = 1 if self.slice_count <= cache_slices else 4  # spreads the cost of decoding
        if at_once:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda number: self.load(*_locate(data, number)), range(self.slice_count)))

    def _load(self, case_number: int, index: int) -> Slice:
        case = self.data[case_number]
        full = in_range(case.full.read(index))
        if case.low:
            return Slice(full, in_range(case.low.read(index)))
        quiet = (own_noise := _noise_of(full)) < QUIET_HU
        if self.teacher and not quiet:
            full = self.teacher.denoise_slices([case.full.neighbourhood(index, case.full.read)], case.full.spacing)[0]
            full = in_range(full)
            own_noise = _noise_of(full)
        return Slice(full, None, Sinogram.of(full, float(np.mean(case.full.spacing))), own_noise, quiet)

    def __getitem__(self, item: int) -> dict[str, torch.Tensor]:
        rng = np.random.default_rng([self.seed, item // self.patches_per_slice])
        case_number = int(rng.choice(len(self.data), p=self.chances))
        stack = self.data[case_number].full
        index = int(rng.integers(len(stack)))
        indices = stack.neighbours(index) if self.neighbours else [index]
        centre = self.load(case_number, index)
        slices = [None if n is None else self.load(case_number, n) for n in indices]
        sample: dict[str, Any] = {
            "rng": np.random.default_rng([self.seed, item, 1]),
            "full": [s and s.full for s in slices],
            "low": [s and s.low for s in slices] if centre.low is not None else None,
            "sinogram": centre.sinogram,
            "own_noise": centre.own_noise,
            "quiet": centre.quiet,
            "spacing": float(np.mean(stack.spacing)),
        }
        return self.transform(sample)


def step_loader(
    dataset: PatchDataset, batch_size: int, first: int, last: int, workers: int | None = None
) -> DataLoader:
    """This rank's batches for steps `first` to `last`."""
    if workers is None:
        gpus = torch.cuda.device_count()
        wanted = min(16, max((os.cpu_count() or 1) // gpus - 2, 1)) if gpus else 1  # one keeps up with a CPU
        workers = wanted if sys.platform == "linux" else 0  # forking is not safe elsewhere
    ranks, rank = distributed.get_world_size(), distributed.get_rank()
    starts = range((first * ranks + rank) * batch_size, last * ranks * batch_size, ranks * batch_size)
    batches = [range(start, start + batch_size) for start in starts]
    context = "fork" if workers else None  # the dataset holds open volumes and closures, which cannot be pickled
    return DataLoader(dataset, batch_sampler=batches, num_workers=workers, multiprocessing_context=context)  # type: ignore[arg-type]


class SliceDataset(Dataset):
    """`count` evenly spread whole slices. A scan without a partner is simulated to quarter dose."""

    def __init__(self, data: Sequence[Case], count: int = 8, neighbours: bool = False) -> None:
        total = sum(len(case.full) for case in data)
        count = min(count, total)
        self.data, self.neighbours = data, neighbours
        self.chosen = [_locate(data, int((n + 0.5) * total / count)) for n in range(count)]

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, item: int) -> dict[str, torch.Tensor]:
        case_number, index = self.chosen[item]
        case = self.data[case_number]
        full = case.full.read(index)
        check_hounsfield(full, "a validation slice")
        low: Stack = case.low or DoseSimulator(0.25).lowered(case.full)
        image = low.neighbourhood(index, lambda n: in_range(low.read(n)))
        return {
            "image": torch.from_numpy(image if self.neighbours else image[1:2]),
            "label": torch.from_numpy(in_range(full)[None]),
        }
