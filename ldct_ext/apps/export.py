"""Write the whole denoiser as one file for other programs."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ldct_ext.bundle import load_denoiser
from ldct_ext.bundle.files import write_bytes
from ldct_ext.denoiser.runtime import open_graph
from ldct_ext.denoiser.tracing import WholeDenoiser, to_onnx, to_torchscript
from ldct_ext.errors import InputError, one_line
from ldct_ext.physics.phantom import body_phantom, scanned

AXES = {0: "slices", 1: "rows", 2: "columns"}


def export(target: Path, overwrite: bool = False, **settings: Any) -> None:
    """The file is checked against the denoiser itself, on another matrix and spacing than it was recorded with."""
    kind = target.suffix.lower()
    if kind not in (".onnx", ".ts"):
        raise InputError(f"{target}: the name must end in .onnx or .ts")
    if target.exists() and not overwrite:
        raise InputError(f"{target}: exists; add --overwrite to replace it")
    settings["device"] = "cpu"
    denoiser = load_denoiser(**settings)
    recorded, other = _example(2, 70, 90, 0.8), _example(3, 211, 149, 0.5)
    refusal = f"bundle {denoiser.name} cannot be exported whole with these settings"
    try:
        if kind == ".onnx":
            graph = to_onnx(WholeDenoiser(denoiser), recorded, "denoised", {"hu": AXES, "denoised": AXES})
            (result,) = open_graph(graph).run(None, {name: value.numpy() for name, value in other.items()})
        else:
            graph = to_torchscript(WholeDenoiser(denoiser), recorded)
            with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
                result = torch.jit.load(io.BytesIO(graph))(*other.values()).numpy()
    except Exception as error:  # each operator that cannot be recorded fails in its own way
        raise InputError(f"{refusal}: {one_line(error)[:200]}") from error
    if not np.quantile(np.abs(result - denoiser(**other).numpy()), 0.999) < 1:
        raise InputError(f"{refusal}: its pixels would differ, as with random sampling or a sliding window")
    write_bytes(target, graph)


def _example(slices: int, rows: int, columns: int, pixel_mm: float) -> dict[str, Tensor]:
    hu = np.array([scanned(body_phantom(256), 1.5, 25, seed)[:rows, :columns] for seed in range(slices)], np.float32)
    return {"hu": torch.from_numpy(hu), "spacing": torch.tensor([2 * pixel_mm, pixel_mm, pixel_mm])}
