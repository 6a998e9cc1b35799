"""Denoise a phantom, to show that the installation works."""

from pathlib import Path

import numpy as np

from ldct_ext.bundle.recordings import quickest_denoiser
from ldct_ext.errors import InputError
from ldct_ext.evaluation.metrics import psnr
from ldct_ext.evaluation.protocols import to_unit
from ldct_ext.physics.phantom import FIELD_MM, body_phantom, scanned
from ldct_ext.physics.simulation import DoseSimulator
from ldct_ext.reports.pictures import SOFT_TISSUE, side_by_side
from ldct_ext.scans.stack import array_stack
from ldct_ext.scans.staging import staged

BODY = np.s_[64:424, 26:486]


def demo(picture: Path, bundle: str, overwrite: bool = False) -> str:
    if picture.suffix.lower() != ".png":
        raise InputError(f"{picture}: the picture's name must end in .png")
    if picture.exists() and not overwrite:
        raise InputError(f"{picture}: exists; add --overwrite to replace it")
    spacing = FIELD_MM / 512
    full = scanned(body_phantom(512), spacing, noise_hu=12)
    low = DoseSimulator(0.25).lowered(array_stack(full[None], (spacing, spacing))).read(0)
    (denoised,) = quickest_denoiser(bundle).stream(array_stack(low[None], (spacing, spacing)))
    panels = {"Quarter dose": low, "Quarter dose, denoised": denoised, "Full dose": full}
    with staged(picture) as path:
        side_by_side({title: hu[BODY] for title, hu in panels.items()}).save(path, optimize=True)
    before, after = (psnr(to_unit(image, SOFT_TISSUE), to_unit(full, SOFT_TISSUE)) for image in (low, denoised))
    return (
        f"PSNR against the full-dose phantom, in [-160, 240] HU: {before:.1f} dB before, {after:.1f} dB after, "
        f"a gain of {after - before:.1f} dB.\nSaved {picture}"
    )
