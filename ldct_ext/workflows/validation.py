"""The metric that picks the best checkpoint."""

from ignite.metrics import Average
from torch import Tensor

from ldct_ext.denoiser.module import centre_slice
from ldct_ext.reports.pictures import SOFT_TISSUE


def psnr_gain() -> Average:
    """Mean dB gained over the low-dose input, in the soft-tissue window."""

    def gain(output: dict[str, Tensor]) -> float:
        before, after = (
            (image.clamp(*SOFT_TISSUE) - output["label"].clamp(*SOFT_TISSUE)).square().mean() + 1e-6
            for image in (centre_slice(output["image"]), output["pred"])
        )
        return 10 * float((before / after).log10())

    return Average(gain)
