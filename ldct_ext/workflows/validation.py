"""The metric that validation reports."""

from ignite.metrics import Average
from monai.metrics import PSNRMetric
from torch import Tensor

from ldct_ext.diffusion.windows import centre_slice
from ldct_ext.reports.pictures import SOFT_TISSUE


def psnr_gain() -> Average:
    """Mean dB gained over the low-dose input, in the soft-tissue window."""

    def gain(outputs: list[dict[str, Tensor]]) -> float:
        (output,) = outputs
        psnr, label = PSNRMetric(SOFT_TISSUE[1] - SOFT_TISSUE[0]), output["label"][None].clamp(*SOFT_TISSUE)
        before, after = (
            float(psnr(image.clamp(*SOFT_TISSUE), label).clamp(max=100))  # type: ignore[union-attr]
            for image in (centre_slice(output["image"][None]), output["pred"][None])
        )
        return after - before

    return Average(gain)
