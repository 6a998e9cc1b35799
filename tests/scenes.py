"""Plain anatomy and phantoms for the tests of `ldct qa` and `ldct compare`."""

from pathlib import Path

import numpy as np
from scipy import special

from ldct_ext.qa.source import Source
from ldct_ext.scans.catalogue import Scan
from ldct_ext.scans.stack import array_stack

SIZE, PIXEL_MM = 160, 1.5


def discs(*parts, size=SIZE, pixel_mm=PIXEL_MM, blur_mm=0.8):
    """Each part is x, y and radius in millimetres, and HU. Later ones cover earlier ones."""
    y, x = (np.indices((size, size)) - (size - 1) / 2) * pixel_mm
    hu = np.full((size, size), -1000.0)
    for centre_x, centre_y, radius, value in parts:
        hu += (value - hu) * special.ndtr((radius - np.hypot(x - centre_x, y - centre_y)) / blur_mm)
    return hu


def abdomen():
    return discs((0, 0, 112, -100), (0, 0, 98, 60))


def chest():
    return discs((0, 0, 112, 40), (-50, 0, 48, -850), (50, 0, 48, -850))


def head():
    return discs((0, 0, 90, 40), (0, 0, 84, 900), (0, 0, 77, 32))


def with_noise(hu, noise, count, seed=0):
    return (hu + np.random.default_rng(seed).normal(0, noise, (count, *hu.shape))).astype(np.float32)


def source_of(hu, pixel_mm=PIXEL_MM, step_mm=3.0):
    stack = array_stack(hu, (step_mm, pixel_mm, pixel_mm))
    return Source(Scan(Path("scan"), [stack]), stack, 1)
