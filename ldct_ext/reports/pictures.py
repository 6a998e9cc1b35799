"""CT slices as pictures."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

SOFT_TISSUE = (-160.0, 240.0)
WINDOWS = {"soft tissue": SOFT_TISSUE, "lung": (-1350.0, 150.0), "bone": (-500.0, 1300.0), "brain": (0.0, 80.0)}


def difference_limit(removed_hu: float) -> int:
    """The half-width of a window in which a difference of this RMS size shows its grain, and any anatomy in it."""
    return max(2, round(3 * removed_hu))


def windowed(hu: np.ndarray, window: tuple[float, float] = SOFT_TISSUE) -> Image.Image:
    return Image.fromarray(np.interp(hu, window, (0, 255)).round().astype(np.uint8))


def side_by_side(slices: Mapping[str, np.ndarray], window: tuple[float, float] = SOFT_TISSUE) -> Image.Image:
    picture = windowed(np.hstack(list(slices.values())), window)
    draw = ImageDraw.Draw(picture)
    for n, title in enumerate(slices):
        draw.text((n * picture.width // len(slices) + 6, 4), title, 255, font_size=16, stroke_width=2, stroke_fill=0)
    return picture
