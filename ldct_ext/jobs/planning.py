"""Decide what to process under an input path, and where each result goes."""

import hashlib
from pathlib import Path

from ldct_ext.errors import InputError
from ldct_ext.jobs.job import Job, SeriesJob, VolumeJob
from ldct_ext.scans.dicom.discovery import Inventory, find_series
from ldct_ext.scans.dicom.series import Series, grouped
from ldct_ext.scans.volumes import ACCEPTED, is_volume


def plan(source: Path, target: Path, command: str) -> tuple[list[Job], Inventory]:
    """The jobs, and what was left out. Scans that `command` itself made are among the latter."""
    if is_volume(source):
        return [VolumeJob(source, target)], Inventory()
    inventory = find_series(source)
    if target.is_file() or is_volume(target):
        raise InputError(f"{target}: the output for DICOM or a folder must be a folder")
    jobs = _series_jobs(inventory, source, target, command) + _volume_jobs(inventory, source, target)
    if not jobs and not inventory.failures:
        reasons = "; ".join(sorted(set(inventory.skipped.values()))) or "it is empty"
        advice = f"; {ACCEPTED}" if "not DICOM" in inventory.skipped.values() else ""
        raise InputError(f"{source}: no CT slices to process: {reasons}{advice}")
    return jobs, inventory


def _series_jobs(inventory: Inventory, source: Path, target: Path, command: str) -> list[Job]:
    def place(series: Series, identity: object) -> Path:
        folder = target / series.folder.relative_to(source) if source.is_dir() else target
        # The name is a number and a hash, so that no header text reaches a path.
        return folder / f"series-{abs(series.number)}-{hashlib.sha256(str(identity).encode()).hexdigest()[:10]}"

    def usual_place(series: Series) -> Path:
        return place(series, series.uid if source.is_dir() else series.frames[0].uid or source.name)

    wanted = []
    for series in inventory.series:
        if series.derivation.startswith(command):
            inventory.skipped |= {frame.path: f"already the result of {command}" for frame in series.frames}
        else:
            wanted.append(series)
    jobs: list[Job] = []
    for namesakes in grouped(wanted, usual_place):
        for series in namesakes:
            result = usual_place(series) if len(namesakes) == 1 else place(series, series.identity)
            jobs.append(SeriesJob(series.folder, result, series))
    return jobs


def _volume_jobs(inventory: Inventory, source: Path, target: Path) -> list[Job]:
    volumes = {path: path.resolve() for path in inventory.skipped if is_volume(path)}
    if source.resolve() in target.resolve().parents:
        volumes = {path: real for path, real in volumes.items() if target.resolve() not in real.parents}
    inputs = set(volumes.values())
    jobs: list[Job] = []
    for path in volumes:
        del inventory.skipped[path]
        result = target / path.relative_to(source)
        if result.resolve() in inputs:
            inventory.failures.append(f"{result}: is an input, which is never replaced; choose another output folder")
        else:
            jobs.append(VolumeJob(path, result))
    return jobs
