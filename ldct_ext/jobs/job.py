"""One source scan, to be written whole to one place."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ldct_ext.errors import InputError
from ldct_ext.jobs.streaming import stream
from ldct_ext.jobs.workers import Helpers
from ldct_ext.scans.dicom.derived import Derivation
from ldct_ext.scans.dicom.discovery import find_series
from ldct_ext.scans.dicom.frames import Frame
from ldct_ext.scans.dicom.series import Series
from ldct_ext.scans.dicom.writer import SeriesWriter
from ldct_ext.scans.stack import Process
from ldct_ext.scans.staging import staged
from ldct_ext.scans.values import check_hounsfield, extremes
from ldct_ext.scans.volumes import format_of, read_volume

Tick = Callable[[], object]


@dataclass(frozen=True)
class Written:
    path: Path
    stacks: list[int]  # the slices in each; empty if an earlier run had written them
    axial: bool = True


def _refuse_to_overwrite(target: Path) -> None:
    raise InputError(f"{target}: exists, and is not this scan done with these settings; add --overwrite to replace it")


@dataclass(frozen=True)
class SeriesJob:
    series: Series
    target: Path

    @property
    def source(self) -> Path:
        return self.series.folder

    def run(self, process: Process, derivation: Derivation, overwrite: bool, tick: Tick) -> Written:
        if self.source.resolve().is_relative_to(self.target.resolve()):
            raise InputError(f"{self.target}: holds the input, which is never replaced")
        if self.target.exists() and not overwrite:
            if not self._is_done(derivation):
                _refuse_to_overwrite(self.target)
            return Written(self.target, [])

        in_order = [frame for _, frames in self.series.stacks for frame in frames]
        ranges, helpers = [], Helpers.for_slices(len(in_order))
        with staged(self.target) as folder:
            writer = SeriesWriter(folder, in_order, derivation, helpers)

            def read(frames: list[Frame], index: int) -> np.ndarray:
                return helpers(frames[index].hu)

            def write(frames: list[Frame], index: int, before: np.ndarray, after: np.ndarray) -> None:
                ranges.append(extremes(before))
                writer.add(frames[index], before, after)
                tick()

            for stack, frames in self.series.stacks:
                stream(replace(stack, read=partial(read, frames)), process, partial(write, frames), helpers.count)
            check_hounsfield(np.array(ranges), self.series.frames[0].path)
        stacks = [stack for stack, _ in self.series.stacks]
        return Written(self.target, [len(stack) for stack in stacks], all(stack.is_axial for stack in stacks))

    def _is_done(self, derivation: Derivation) -> bool:
        found = [series for series in find_series(self.target).series if series.derivation == str(derivation)]
        sources = sorted(frame.source_uid for series in found for frame in series.frames)
        return sources == sorted(frame.uid for frame in self.series.frames)


@dataclass(frozen=True)
class VolumeJob:
    source: Path
    target: Path

    def run(self, process: Process, derivation: Derivation, overwrite: bool, tick: Tick) -> Written:
        if format_of(self.target) != format_of(self.source):
            raise InputError(
                f"{self.target}: the output must be a file ending in {' or '.join(format_of(self.source))}"
            )
        if self.target.exists() and self.target.samefile(self.source):
            raise InputError(f"{self.target}: is the input, which is never replaced")
        volume = read_volume(self.source)
        if volume.description.startswith(derivation.command):
            raise InputError(f"{self.source}: is already the result of {derivation.command}")
        description = f"{derivation} source={hashlib.sha256(volume.stored.ravel('K').data).hexdigest()[:12]}"
        detached = [
            self.target.with_suffix(suffix)
            for suffix in (".raw.gz", ".zraw")
            if self.target.suffix in (".nhdr", ".mhd")
        ]
        if not overwrite and any(path.exists() for path in (self.target, *detached)):
            if not self._is_done(description):
                _refuse_to_overwrite(self.target)
            return Written(self.target, [])

        def write(slices: np.ndarray, index: int, before: np.ndarray, after: np.ndarray) -> None:
            volume.store(slices, index, before, after)
            tick()

        with staged(self.target) as path:
            # In place: streaming has read each slice before it is overwritten, and keeps it while it is a neighbour.
            for slices in volume.axial():
                stream(volume.stack(slices), process, partial(write, slices))
            volume.save(path, description)
        return Written(self.target, [len(slices) for slices in volume.axial()])

    def _is_done(self, description: str) -> bool:
        try:
            return read_volume(self.target).description == description
        except InputError:
            return False


Job = SeriesJob | VolumeJob
