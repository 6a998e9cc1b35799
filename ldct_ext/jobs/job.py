"""One source scan, to be written whole to one place."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ldct_ext.errors import InputError
from ldct_ext.jobs.noise import NoiseMeter
from ldct_ext.jobs.streaming import Task, Workers, stream
from ldct_ext.jobs.summary import Written
from ldct_ext.scans.dicom.frames import Frame
from ldct_ext.scans.dicom.series import Series
from ldct_ext.scans.dicom.writer import FILE_NAME, SeriesWriter, description_of, is_output, output_files
from ldct_ext.scans.provenance import PROGRAM, Derivation, fingerprint
from ldct_ext.scans.stack import Process, Stack
from ldct_ext.scans.staging import staged
from ldct_ext.scans.values import check_hounsfield, extremes
from ldct_ext.scans.volumes import data_file_for, format_of, open_volume, read_volume

Tick = Callable[[], object]


@dataclass(frozen=True)
class Job(ABC):
    source: Path
    target: Path

    def run(self, process: Process, derivation: Derivation, overwrite: bool, tick: Tick) -> Written:
        self.check(derivation)
        as_it_was = replace(derivation, unchanged=True)
        if self.target.exists():
            if not overwrite and (earlier := self.earlier_derivation([derivation, as_it_was])):
                return Written(self.target, self.source, unchanged=earlier.unchanged)
            self.check_replaceable()
            if not overwrite:
                raise InputError(
                    f"{self.target}: exists, and is not the whole of this scan done with these settings; "
                    "add --overwrite to replace it"
                )
        with staged(self.target) as path:
            written = self.write(path, process, derivation, tick)
            # Only the last slice shows that a scan cannot be improved. That is rare, so it is simply written again.
            if written.unchanged:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                written = self.write(path, iter, as_it_was, lambda: None)
        return written

    def report(self, stacks: list[Stack], meter: NoiseMeter, derivation: Derivation) -> Written:
        lengths, axial = [len(stack) for stack in stacks], all(stack.is_axial for stack in stacks)
        unchanged = derivation.dose is None and meter.is_futile()
        before, after = meter.noise()
        return Written(self.target, self.source, lengths, axial, before, after, unchanged)

    @abstractmethod
    def check(self, derivation: Derivation) -> None:
        """Refuse a job that must not be done, with or without --overwrite."""

    @abstractmethod
    def earlier_derivation(self, candidates: list[Derivation]) -> Derivation | None:
        """The one that made the existing target, if that is whole and was made from the source as it is now."""

    @abstractmethod
    def check_replaceable(self) -> None:
        """Refuse to replace what this program did not write."""

    @abstractmethod
    def write(self, path: Path, process: Process, derivation: Derivation, tick: Tick) -> Written:
        """Write the processed scan to `path`."""


def _not_ours(path: Path) -> InputError:
    return InputError(f"{path}: is not this program's output, so it is never replaced; move it, or write elsewhere")


@dataclass(frozen=True)
class SeriesJob(Job):
    series: Series

    def check(self, derivation: Derivation) -> None:
        if self.source.resolve().is_relative_to(self.target.resolve()):
            raise InputError(f"{self.target}: holds the input, which is never replaced")

    def earlier_derivation(self, candidates: list[Derivation]) -> Derivation | None:
        outputs = output_files(self.series, self.target)
        if {path for path in self.target.iterdir() if FILE_NAME.fullmatch(path.name)} != set(outputs.values()):
            return None
        for source, output in outputs.items():
            description, made_from = description_of(output), fingerprint(source)
            candidates = [candidate for candidate in candidates if candidate.describe(made_from) == description]
            if not candidates:
                return None
        return candidates[0]

    def check_replaceable(self) -> None:
        for path in self.target.iterdir():
            if not is_output(path):
                raise _not_ours(path)

    def write(self, path: Path, process: Process, derivation: Derivation, tick: Tick) -> Written:
        count = len(self.series.frames)
        writer, workers, meter = (
            SeriesWriter(path, self.series, derivation),
            Workers.for_dicom(count),
            NoiseMeter(count),
        )
        ranges = []

        def sink(frames: list[Frame], index: int, before: np.ndarray, after: np.ndarray) -> Task:
            ranges.append(extremes(before))
            meter.add(before, after)
            tick()
            return writer.prepare(frames[index], before, after)

        for stack, frames in self.series.stacks:
            stream(stack, frames, process, partial(sink, frames), workers)
        check_hounsfield(np.array(ranges), self.series.frames[0].path)
        writer.finish()
        return self.report([stack for stack, _ in self.series.stacks], meter, derivation)


@dataclass(frozen=True)
class VolumeJob(Job):
    def check(self, derivation: Derivation) -> None:
        if format_of(self.target) != format_of(self.source) or self.target.is_dir():
            raise InputError(
                f"{self.target}: the output must be a file ending in {' or '.join(format_of(self.source))}"
            )
        volume, data_file = open_volume(self.source), data_file_for(self.target)
        for output in (self.target, data_file):
            if output and output.exists() and any(map(output.samefile, filter(Path.exists, volume.files))):
                raise InputError(f"{output}: is the input, which is never replaced")
        if volume.description.startswith(derivation.command):
            raise InputError(f"{self.source}: is already the result of {derivation.command}")
        if data_file and data_file.exists() and data_file not in self._files_of_target():
            raise _not_ours(data_file)

    def _files_of_target(self) -> list[Path]:
        try:
            return open_volume(self.target).files
        except InputError:
            return []

    def earlier_derivation(self, candidates: list[Derivation]) -> Derivation | None:
        try:
            description = read_volume(self.target).description
        except InputError:
            return None
        made_from = fingerprint(*open_volume(self.source).files)
        return next((candidate for candidate in candidates if candidate.describe(made_from) == description), None)

    def check_replaceable(self) -> None:
        # A file with no header to read is no one's scan: it is an output cut short, or a placeholder.
        if self._files_of_target() and not open_volume(self.target).description.startswith(PROGRAM):
            raise _not_ours(self.target)

    def write(self, path: Path, process: Process, derivation: Derivation, tick: Tick) -> Written:
        volume = read_volume(self.source)
        stacks, meter = [], NoiseMeter(sum(map(len, volume.axial())))

        def sink(slices: list, index: int, before: np.ndarray, after: np.ndarray) -> Task:
            meter.add(before, after)
            tick()
            return partial(slices[index].overwrite, before, after)

        for voxels in volume.axial():
            stack, slices = volume.stack(voxels), volume.slices(voxels)
            stream(stack, slices, process, partial(sink, slices), Workers())
            stacks.append(stack)
        volume.save(path, derivation.describe(fingerprint(*volume.files)))
        return self.report(stacks, meter, derivation)
