"""What the sections share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from ldct_ext.qa.measures import Curve, Noise, Pair
from ldct_ext.qa.tolerances import noise_removed
from ldct_ext.reports.pictures import difference_limit, windowed

PAIRS_NOTE = "Each pair is without -> with denoising."


def arrow(pair: Iterable[Any], spec: str) -> str:
    return " -> ".join(format(value, spec) for value in pair)


def noise_cells(noise: Pair[Noise]) -> dict[str, str]:
    return {
        "Noise (HU)": arrow((each.hu for each in noise), ".1f"),
        "Noise removed": f"{noise_removed(noise):z.0%}",
        "Mean frequency (/mm)": arrow((each.mean_frequency for each in noise), ".3f"),
    }


def lines(curves: Iterable[Curve]) -> dict[str, Curve]:
    return dict(zip(("not denoised", "denoised"), curves, strict=True))


def triptych(images: Pair[np.ndarray], window: tuple[float, float], name: str) -> dict[str, Image.Image]:
    removed = images.input - images.output
    body = images.input > -950
    limit = difference_limit(float(np.sqrt(np.square(removed[body]).sum() / max(body.sum(), 1))))
    return {
        name: windowed(images.input, window),
        f"{name}, denoised": windowed(images.output, window),
        f"Removed, ±{limit} HU": windowed(removed, (-limit, limit)),
    }


def window_words(window: tuple[float, float]) -> str:
    return f"window {window[0]:.0f} to {window[1]:.0f} HU"
