"""CT slices as pictures."""

from collections.abc import Iterable, Mapping
from itertools import chain, repeat

import numpy as np
from PIL import Image, ImageDraw

SOFT_TISSUE = (-160.0, 240.0)
WINDOWS = {"soft tissue": SOFT_TISSUE, "lung": (-1350.0, 150.0), "bone": (-500.0, 1300.0), "brain": (0.0, 80.0)}


def difference_limit(removed_hu: float) -> int:
    """The half-width of a window in which a difference of this RMS size shows its grain, and any anatomy in it."""
    return max(2, round(3 * removed_hu))


def windowed(hu: np.ndarray, window: tuple[float, float] = SOFT_TISSUE) -> Image.Image:
    return Image.fromarray(np.interp(hu, window, (0, 255)).round().astype(np.uint8))


def ringed(
    picture: Image.Image, rings: Iterable[tuple[float, float, float]], labels: Iterable[str] = ()
) -> Image.Image:
    """A copy at twice the size, so that thin rings can be drawn. Each is a row, a column and a radius."""
    result = picture.convert("RGB").resize((2 * picture.width, 2 * picture.height), Image.Resampling.BICUBIC)
    draw, colour, line = ImageDraw.Draw(result), "#ffd25e", max(1, result.width // 400)
    for (row, column, radius), label in zip(rings, chain(labels, repeat("")), strict=False):
        x, y = 2 * column + 1, 2 * row + 1
        draw.circle((x, y), 2 * radius, outline=colour, width=line)
        above, size = (x, y - 2 * radius - line), result.width / 17
        draw.text(above, label, colour, anchor="md", font_size=size, stroke_width=2 * line, stroke_fill="black")
    return result


def side_by_side(slices: Mapping[str, np.ndarray], window: tuple[float, float] = SOFT_TISSUE) -> Image.Image:
    picture = windowed(np.hstack(list(slices.values())), window)
    draw = ImageDraw.Draw(picture)
    for n, title in enumerate(slices):
        draw.text((n * picture.width // len(slices) + 6, 4), title, 255, font_size=16, stroke_width=2, stroke_fill=0)
    return picture
