"""A DICOM series, and its division into true stacks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from os.path import commonpath
from pathlib import Path

import numpy as np

from ldct_ext.scans.dicom.frames import Frame
from ldct_ext.scans.stack import Stack, touching

SAME_POSITION_MM = 0.01


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


@dataclass
class Series:
    uid: str
    identity: tuple[str, ...]  # its patient, study and series, as the header has them
    number: int
    patient_id: str
    body_part: str
    kernel: str
    exposure: float  # mAs, or mA where that is all that the header gives; 0 if unknown
    description: str
    derivation: str
    frames: list[Frame] = field(default_factory=list)
    copy: int = 0  # from 1, where several folders each hold the series

    @property
    def folder(self) -> Path:
        return Path(commonpath({frame.path.parent for frame in self.frames}))

    @cached_property
    def stacks(self) -> list[tuple[Stack, list[Frame]]]:
        planes = grouped(self.frames, lambda f: (f.shape, *np.round([*f.spacing, *f.orientation], 3)))
        return [stack for plane in planes for stack in _stacks_of_plane(plane)]


def _stacks_of_plane(frames: list[Frame]) -> list[tuple[Stack, list[Frame]]]:
    normal = np.cross(frames[0].orientation[:3], frames[0].orientation[3:])

    def position(frame: Frame) -> float:
        return float(normal @ frame.origin)

    def repeats(frames: list[Frame]) -> bool:
        return any(position(b) - position(a) < SAME_POSITION_MM for a, b in pairwise(frames))

    def stack(frames: list[Frame], certain: bool) -> tuple[Stack, list[Frame]]:
        first, origins = frames[0], np.array([frame.origin for frame in frames])
        joined = touching(origins, normal, first.thickness) if certain else [False] * (len(frames) - 1)
        geometry = (first.shape, first.spacing, origins, normal, joined, first.thickness)
        return Stack(lambda i: frames[i].hu(), *geometry, first.uid, first.source_uid), frames

    frames = sorted(frames, key=lambda frame: (position(frame), frame.number, frame.index))
    acquisitions = grouped(frames, lambda frame: frame.acquisition)
    # A step-and-shoot scan numbers each rotation, so acquisitions are separate only where they overlap.
    overlap = any(position(b[0]) - position(a[-1]) < SAME_POSITION_MM for a, b in pairwise(acquisitions))
    stacks = []
    for acquisition in acquisitions if overlap else [frames]:
        # Where no tag says which pass a repeated position belongs to, no slice is trusted as a neighbour.
        visits: Counter[float] = Counter()
        passes = defaultdict(list)
        for frame in acquisition:
            place = round(position(frame), 2)
            visits[place] += 1
            passes[visits[place]].append(frame)
        certain = not repeats(acquisition)
        stacks += [stack(one_pass, certain) for one_pass in passes.values()]
    return stacks
