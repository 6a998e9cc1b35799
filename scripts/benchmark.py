"""Time every interface on a small and a large input, and the peers beside them, in one run.

SCAN is a folder with one DICOM series of 512x512 slices. Run it on an idle machine, in the `make test` environment.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
import torch
from peers import time_peers
from precision import half_precision
from pydicom import uid

from ldct_ext.bundle import find_bundle
from ldct_ext.evaluation.comparison import Row
from ldct_ext.evaluation.tables import markdown
from ldct_ext.scans.dicom.discovery import find_series

ROOT = Path(__file__).parents[1]
COLUMNS = {
    "work": "",
    "sizes": "",
    "small s": ".1f",
    "large s": ".1f",
    "ms each further": ".1f",
    "peak MB": "",
    "note": "",
}
LDCT = [sys.executable, "-m", "ldct_ext"]
Command = Sequence[object]
MODULE = """import sys, numpy, torch, ldct_ext
ldct_ext.load_denoiser()(torch.from_numpy(numpy.load(sys.argv[1])), (2, 0.7, 0.7))"""
EXPORTED = """import sys, numpy
from ldct_ext.denoiser.runtime import load_runtime
inputs = {"hu": numpy.load(sys.argv[1]), "spacing": numpy.float32([2, 0.7, 0.7])}
load_runtime().InferenceSession(sys.argv[2]).run(None, inputs)"""
ON_GPU = torch.cuda.is_available()


def run(command: Command) -> tuple[float, float, str]:
    """Seconds, peak megabytes and output. A small launcher starts it, since a child inherits its parent's peak."""
    launcher = "import os, sys; _, s, r = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
    launcher += "print(r.ru_maxrss); sys.exit(bool(s))"
    started = time.perf_counter()
    result = subprocess.run([sys.executable, "-c", launcher, *map(str, command)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - started, int(result.stdout.split()[-1]) / 1024, result.stdout


class Inputs:
    """Series of any length, made by running up and down the user's scan."""

    def __init__(self, scan: Path, folder: Path) -> None:
        self.frames, self.folder = find_series(scan).whole()[0].stacks[0][1], folder

    def series(self, count: int, zoom: int = 1, compressed: bool = False) -> Path:
        folder = self.folder / f"{count}-{zoom}-{compressed}"
        if folder.exists():
            return folder
        folder.mkdir()
        images = [pydicom.dcmread(frame.path) for frame in self.frames[:count]]
        for image in images:
            pixels = np.kron(image.pixel_array, np.ones((zoom, zoom), image.pixel_array.dtype))
            image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            image.set_pixel_data(pixels, "MONOCHROME2", image.BitsStored)
            image["PixelData"].is_undefined_length = False
            image.PixelSpacing = [round(spacing / zoom, 6) for spacing in image.PixelSpacing]
            if compressed:
                image.compress(uid.JPEGLSLossless)
        images += images[::-1]
        for number in range(count):
            image = images[number % len(images)]
            image.SOPInstanceUID, image.ImagePositionPatient[2] = uid.generate_uid(), 2 * number
            image.save_as(folder / f"{number}.dcm", enforce_file_format=True)
        return folder

    def tree(self, count: int) -> Path:
        """Many series of one small slice."""
        image = pydicom.dcmread(next(self.series(1).iterdir()))
        image.set_pixel_data(image.pixel_array[::8, ::8].copy(), "MONOCHROME2", image.BitsStored)
        folder = self.folder / f"tree{count}"
        folder.mkdir()
        for number in range(count):
            image.SOPInstanceUID, image.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
            image.save_as(folder / f"{number}.dcm", enforce_file_format=True)
        return folder

    def array(self, count: int) -> Path:
        path = self.folder / f"{count}.npy"
        np.save(path, [self.frames[number % len(self.frames)].hu() for number in range(count)])
        return path

    def exported(self) -> Path:
        if not (path := self.folder / "denoiser.onnx").exists():
            run([*LDCT, "export", path])
        return path

    def pair(self, count: int) -> Path:
        for dose in ("low", "full"):
            shutil.copytree(self.series(count), self.folder / f"pair{count}" / dose, dirs_exist_ok=True)
        return self.folder / f"pair{count}"


def bundle_run(name: str, config: str, data: Path, output: Path, *options: object) -> Command:
    root = find_bundle("ldct_ddpm")
    paths = [
        "--config_file",
        root / "configs" / config,
        "--bundle_root",
        root,
        "--dataset_dir",
        data,
        "--output_dir",
        output,
    ]
    return [sys.executable, "-m", "monai.bundle", "run", name, *paths, *options]


def in_turns(inputs: Inputs, out: Path, rounds: int = 5) -> list[Row]:
    """The default and RED-CNN by turns, since a shared machine's speed changes from minute to minute."""
    rows: list[Row] = []
    for _ in range(rounds):
        peer, seconds = time_peers(inputs.frames[0].hu(), ["RED-CNN"])["RED-CNN"], []
        for size in (1, 301):
            shutil.rmtree(out, ignore_errors=True)
            seconds.append(run([*LDCT, "denoise", inputs.series(size), out])[0])
        each = 1000 * (seconds[1] - seconds[0]) / 300
        rows.append({"RED-CNN ms": peer, "ldct denoise, ms each further": each, "ratio": peer / each})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, metavar="SCAN")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        inputs, out = Inputs(options.scan, Path(scratch)), Path(scratch, "out")
        series = inputs.series
        call = "import sys, ldct_ext; ldct_ext.denoise(*sys.argv[1:])"

        def slices(small: int, large: int) -> tuple[int, int]:
            """On a GPU a short scan's time is lost in the scatter of start-up."""
            return (small, 2000) if ON_GPU else (small, large)

        work = {
            "ldct denoise": (slices(1, 48), lambda n: [*LDCT, "denoise", series(n), out]),
            "ldct denoise, long": ((300, 1000), lambda n: [*LDCT, "denoise", series(n), out]),
            "ldct denoise, longest": ((1, 3000), lambda n: [*LDCT, "denoise", series(n), out]),
            "ldct denoise, JPEG-LS": (slices(1, 48), lambda n: [*LDCT, "denoise", series(n, compressed=True), out]),
            "ldct denoise, 1024x1024": (
                (1, 400 if ON_GPU else 17),
                lambda n: [*LDCT, "denoise", series(n, zoom=2), out],
            ),
            "AST-25": (slices(2, 8), lambda n: [*LDCT, "denoise", series(n), out, "--start", 25, "--steps", 25]),
            "cecdm": (slices(1, 48), lambda n: [*LDCT, "denoise", series(n), out, "--bundle", "cecdm"]),
            "cecdm, 10 steps": (
                slices(2, 12),
                lambda n: [*LDCT, "denoise", series(n), out, "--bundle", "cecdm", "--steps", 10],
            ),
            "Python call": (slices(1, 100), lambda n: [sys.executable, "-c", call, series(n), out]),
            "module": (slices(1, 48), lambda n: [sys.executable, "-c", MODULE, inputs.array(n)]),
            "exported ONNX": ((1, 16), lambda n: [sys.executable, "-c", EXPORTED, inputs.array(n), inputs.exported()]),
            "tree (64x64 series)": ((20, 2000), lambda n: [*LDCT, "denoise", inputs.tree(n), out]),
            "ldct compare": ((2, 300), lambda n: [*LDCT, "compare", series(n), series(n), out / "page.html"]),
            "bundle inference": (slices(1, 100), lambda n: bundle_run("inference", "inference.json", series(n), out)),
            "Deploy application": (
                (1, 100),
                lambda n: ["make", "-sC", ROOT, "deploy", f"INPUT={series(n)}", f"OUTPUT={out}"],
            ),
            "ldct simulate": ((1, 48), lambda n: [*LDCT, "simulate", series(n), out, "--dose", 0.25]),
            "ldct evaluate": (
                (1, 24),
                lambda n: [*LDCT, "evaluate", series(n), "--reference", inputs.pair(n), "--output", out],
            ),
            "bundle evaluation": ((1, 24), lambda n: bundle_run("evaluation", "evaluate.json", inputs.pair(n), out)),
            "ldct qa (slices a test)": ((2, 48), lambda n: [*LDCT, "qa", out, "--slices", n]),
            "training (steps)": (
                (10, 1000 if ON_GPU else 200),
                lambda n: bundle_run("training", "train.json", series(48), out, "--iterations", n),
            ),
        }
        rows: list[Row] = []
        for name, (sizes, command) in work.items():
            if re.search(options.only, name):
                results = []
                for size in sizes:
                    shutil.rmtree(out, ignore_errors=True)
                    results.append(run(command(size)))
                (small, small_peak, _), (large, peak, output) = results
                each = 1000 * (large - small) / (sizes[1] - sizes[0])
                note = "".join(re.findall(r"\d+% of it on data", output)[-1:])
                cells = (name, "{}, {}".format(*sizes), small, large, each, f"{small_peak:.0f}, {peak:.0f}", note)
                rows.append(dict(zip(COLUMNS, cells, strict=True)))
                print(rows[-1], file=sys.stderr)
        rounds = in_turns(inputs, out) if re.search(options.only, "in turns") else []
        errors = []
        if ON_GPU and re.search(options.only, "precision"):
            errors = half_precision(find_series(series(48)).whole()[0].stacks[0][0])

    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} {platform.machine()} cores"
    print(f"{device}, torch {torch.__version__}\n\n{markdown(rows, COLUMNS)}\n")
    for package in ("torch", "monai"):
        print(f"import {package}: {run([sys.executable, '-c', f'import {package}'])[0]:.2f} s")
    print(f"ldct --help: {run([*LDCT, '--help'])[0]:.2f} s")
    if re.search(options.only, "peers"):
        peers = [{"network alone": name, "ms a slice": ms} for name, ms in time_peers(inputs.frames[0].hu()).items()]
        print(f"\n{markdown(peers, {'network alone': '', 'ms a slice': '.2f'})}")
    if rounds:
        print(f"\n{markdown(rounds, dict.fromkeys(rounds[0], '.1f'))}")
    if errors:
        print(f"\n{markdown(errors, dict.fromkeys(errors[0], '.2f') | {'settings': ''})}")


if __name__ == "__main__":
    main()
