"""How far a GPU's half precision is from the CPU's result, and how much of its memory denoising takes."""

from typing import Any

import numpy as np
import torch

from ldct_ext.bundle import load_denoiser
from ldct_ext.evaluation.comparison import Row
from ldct_ext.scans.stack import Stack

SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "AST-25": {"start": 25, "steps": 25},
    "cecdm": {"bundle": "cecdm"},
    "cecdm, 10 steps": {"bundle": "cecdm", "steps": 10},
}


def half_precision(stack: Stack) -> list[Row]:
    rows: list[Row] = []
    for name, settings in SETTINGS.items():
        denoiser = load_denoiser(**settings)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        half = np.array(list(denoiser.stream(stack)))
        peak = torch.cuda.max_memory_reserved() / 1e9
        error = np.abs(half - np.array(list(load_denoiser(**settings, device="cpu").stream(stack))))
        rows.append({"settings": name, "99.9% HU": np.percentile(error, 99.9), "most HU": error.max(), "GPU GB": peak})
    return rows
