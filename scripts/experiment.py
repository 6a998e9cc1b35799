"""What the experiment scripts share: training through the real command, and scoring on pairs."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ldct_ext.bundle import find_bundle
from ldct_ext.data.layouts import find_cases
from ldct_ext.denoiser.module import Denoiser
from ldct_ext.errors import InputError
from ldct_ext.evaluation.comparison import Row
from ldct_ext.evaluation.metrics import psnr, rmse, ssim
from ldct_ext.evaluation.protocols import to_unit
from ldct_ext.reports.pictures import SOFT_TISSUE
from ldct_ext.scans.stack import array_stack
from ldct_ext.scans.staging import staged


def train(bundle: str, overlays: Sequence[str], output: Path, **settings: object) -> None:
    """Training resumes by itself, and returns at once if it is complete."""
    configs = [str(find_bundle(bundle) / "configs" / f"{name}.json") for name in ("train", *overlays)]
    options = {"config_file": configs, "output_dir": output} | settings
    words = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    subprocess.run([sys.executable, "-m", "monai.bundle", "run", "training", *words], check=True)


class Pairs:
    """Evenly spread low-dose and full-dose slices, each cut to its central `crop` pixels if that is given."""

    def __init__(self, dataset: Path, count: int | None = None, crop: int | None = None) -> None:
        places = [(case.low, case.full, n) for case in find_cases(dataset) if case.low for n in range(len(case.low))]
        if not places:
            raise InputError(f"{dataset}: holds no pairs")
        count = min(count or len(places), len(places))
        chosen = [places[n * len(places) // count] for n in range(count)]
        half = crop and crop // 2
        window = tuple(
            slice(max(size // 2 - half, 0), size // 2 + half) if half else slice(None) for size in chosen[0][1].shape
        )
        self.low = np.array([low.read(n)[window] for low, _, n in chosen])
        self.full = np.array([full.read(n)[window] for _, full, n in chosen])
        self.spacing = chosen[0][1].spacing

    def score(self, images: np.ndarray) -> Row:
        """In the redcnn protocol's window."""
        pairs = [
            (to_unit(image, SOFT_TISSUE), to_unit(full, SOFT_TISSUE))
            for image, full in zip(images, self.full, strict=True)
        ]
        scores = {metric.__name__: float(np.mean([metric(*pair) for pair in pairs])) for metric in (psnr, ssim, rmse)}
        return scores | {"rmse": scores["rmse"] * (SOFT_TISSUE[1] - SOFT_TISSUE[0])}

    def run(self, denoiser: Denoiser) -> tuple[Row, np.ndarray]:
        """The scores, network calls and seconds a slice, and the denoised slices."""
        calls: list[int] = []
        with denoiser.network.register_forward_hook(lambda *_: calls.append(1)):
            denoiser.denoise_slices([self.low[0, :16, :16][None].repeat(3, axis=0)], self.spacing)
        started = time.perf_counter()
        images = np.array(list(denoiser(array_stack(self.low, self.spacing))))
        seconds = (time.perf_counter() - started) / len(images)
        scores = self.score(images)
        return scores | {
            "gain": scores["psnr"] - self.score(self.low)["psnr"],
            "calls": len(calls),
            "seconds": seconds,
        }, images


def remembered(path: Path, settings: Row, measure: Callable[[], Row]) -> Row:
    """The result saved at `path` if it has these settings, or else a new one. This is what lets a script resume."""
    if path.exists() and (saved := json.loads(path.read_text()))["settings"] == settings:
        return saved["result"]
    result = measure()
    with staged(path) as file:
        file.write_text(json.dumps({"settings": settings, "result": result}))
    return result
