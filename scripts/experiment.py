"""What the experiment scripts share: training through the real command, scoring on pairs, and resuming."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ldct_ext.bundle.files import Config, find_bundle, read_json, write_bytes, write_json
from ldct_ext.data.datasets import SliceDataset
from ldct_ext.data.layouts import find_cases
from ldct_ext.denoiser.module import Denoiser
from ldct_ext.denoiser.weights import digest_of
from ldct_ext.diffusion.windows import centre_slice
from ldct_ext.errors import InputError
from ldct_ext.evaluation.comparison import Row
from ldct_ext.evaluation.metrics import psnr, rmse, ssim_against
from ldct_ext.evaluation.protocols import to_unit
from ldct_ext.evaluation.tables import markdown, write_csv
from ldct_ext.reports.pictures import SOFT_TISSUE
from ldct_ext.scans.staging import staged
from ldct_ext.workflows.budget import spent

REACH, BATCH_PIXELS = 3, 8 * 512**2
MOST_STEPS_A_SECOND = 500


def setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=1, help="how many processes work side by side")
    parser.add_argument(
        "--set", type=setting, nargs="+", default=[], metavar="NAME=VALUE", help="settings of train.json, as JSON"
    )


def budget(seconds: float) -> Config:
    """The settings that make a training last this long."""
    return {
        "budget": {
            "_target_": "ldct_ext.workflows.budget.BudgetHandler",
            "seconds": seconds,
            "output_dir": "@output_dir",
            "validator": "@validate#evaluator",
        },
        "+train#handlers": ["@budget"],
        "lr_scheduler": {
            "_target_": "torch.optim.lr_scheduler.LambdaLR",
            "optimizer": "@optimizer",
            "lr_lambda": "$@budget.rate",
        },
        "iterations": int(MOST_STEPS_A_SECOND * seconds) + 2,
        "averaging#momentum": 0.02,  # by default it follows from the number of steps
    }


@dataclass
class Training:
    folder: Path
    bundle: str
    overlays: Sequence[str]
    settings: Config = field(default_factory=dict)

    def run(self) -> bool:
        """Train or resume, with the log beside the folder, and say whether it ended well."""
        overlay, log = (self.folder.with_name(self.folder.name + suffix) for suffix in (".json", ".log"))
        settings: Config = self.settings | {"output_dir": str(self.folder)}
        if "budget" in settings and spent(self.folder)["seconds"] >= settings["budget"]["seconds"]:
            if read_json(overlay) != settings:
                raise InputError(f"{self.folder}: was trained with other settings; choose another output folder")
            return True
        write_json(overlay, settings)
        configs = [str(find_bundle(self.bundle) / "configs" / f"{name}.json") for name in ("train", *self.overlays)]
        command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", str([*configs, str(overlay)])]
        print(f"Training {self.folder.name}; see {log}", flush=True)
        with log.open("a") as file:
            return subprocess.run(command, stdout=file, stderr=file).returncode == 0


def trained(trainings: Mapping[Any, Training], jobs: int) -> Iterator[Any]:
    """The key of each training as it ends well. One that fails does not stop the others."""
    with ThreadPoolExecutor(jobs) as pool:
        running = {pool.submit(training.run): key for key, training in trainings.items()}
        try:
            for future in as_completed(running):
                if future.result():
                    yield running[future]
                else:
                    print(f"error: training failed: see {trainings[running[future]].folder}.log", file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)


def weights_of(bundle: str | Path) -> str:
    return digest_of([find_bundle(bundle) / "models" / "model.pt"])


class Pairs:
    """Evenly spread low-dose windows and full-dose slices, cut to their central `crop` pixels if that is given."""

    def __init__(self, dataset: Path, count: int | None = None, crop: int | None = None) -> None:
        cases = [case for case in find_cases(dataset) if case.low]
        if not cases:
            raise InputError(f"{dataset}: holds no pairs")
        if not crop and len({case.full.shape for case in cases}) > 1:
            raise InputError(f"{dataset}: its slices differ in size; give --crop")

        def cut(images: torch.Tensor) -> torch.Tensor:
            rows, columns = (max(length - crop, 0) // 2 if crop else 0 for length in images.shape[1:])
            return images[:, rows:, columns:][:, :crop, :crop].clone()

        slices = SliceDataset(cases, count or sys.maxsize, REACH)
        samples = ((cut(each["image"]), cut(each["label"]), each["spacing"]) for each in slices)  # type: ignore[attr-defined]
        self.windows, full, self.spacing = map(torch.stack, zip(*samples, strict=True))
        self.low, self.full = centre_slice(self.windows)[:, 0].numpy(), full[:, 0].numpy()
        self.baseline = self.score(self.low)
        self.identity = {"pairs": str(dataset.resolve()), "slices": len(self.low), "crop": crop}

    def __str__(self) -> str:
        scores = "PSNR {psnr:.2f} dB, SSIM {ssim:.4f}, RMSE {rmse:.2f} HU".format(**self.baseline)
        count, rows, columns = self.low.shape
        return f"Protocol redcnn, raw, on {count} slices of {rows}x{columns}. Low-dose input: {scores}"

    def score(self, images: np.ndarray) -> Row:
        """In the redcnn protocol's window."""
        pairs = [[to_unit(each, SOFT_TISSUE) for each in pair] for pair in zip(images, self.full, strict=True)]
        metrics = {"psnr": psnr, "ssim": lambda image, reference: ssim_against(reference)(image), "rmse": rmse}
        scores = {name: float(np.mean([metric(*pair) for pair in pairs])) for name, metric in metrics.items()}
        return scores | {"rmse": scores["rmse"] * (SOFT_TISSUE[1] - SOFT_TISSUE[0])}

    @torch.no_grad()
    def run(self, denoiser: Denoiser, inferer: Callable[..., torch.Tensor]) -> tuple[Row, np.ndarray]:
        """The scores, network calls and seconds a slice, and the raw output in float32. Crops go in one batch."""
        size, calls, outputs = max(1, BATCH_PIXELS // self.low[0].size), [], []
        started = time.perf_counter()
        with denoiser.network.register_forward_hook(lambda *_: calls.append(1)):
            for batch in zip(self.windows.split(size), self.spacing.split(size), strict=True):
                windows, spacing = (each.to(denoiser.device) for each in batch)
                outputs.append(inferer(windows, denoiser.network, spacing=spacing, raw=True).cpu())
        cost = {"calls": len(calls) // len(outputs), "seconds": (time.perf_counter() - started) / len(self.low)}
        images = torch.cat(outputs)[:, 0].numpy()
        scores = self.score(images)
        return scores | {"gain": scores["psnr"] - self.baseline["psnr"]} | cost, images


def rms(difference: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(difference, dtype=float))))


def recalled(path: Path, settings: Row) -> Any:
    """The result saved at `path`, if it has these settings. This is what lets a script resume."""
    saved = read_json(path) if path.exists() else {}
    return saved["result"] if saved.get("settings") == settings else None


def remembered(path: Path, settings: Row, measure: Callable[[], Any]) -> Any:
    if (result := recalled(path, settings)) is None:
        result = measure()
        write_json(path, {"settings": settings, "result": result})
    return result


def write_table(stem: Path, heading: str, rows: Sequence[Row], formats: dict[str, str]) -> str:
    """Write the rows as CSV and as Markdown, and return the Markdown."""
    with staged(stem.with_suffix(".csv")) as path:
        write_csv(path, rows)
    text = f"{heading}\n\n{markdown(rows, formats)}\n"
    write_bytes(stem.with_suffix(".md"), text.encode())
    return text


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
