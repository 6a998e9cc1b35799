"""The metric that picks the best checkpoint."""

from ignite.metrics import Average
from torch import Tensor

WINDOW_HU = (-160, 240)


def centre_slice(images: Tensor) -> Tensor:
    return images.narrow(1, images.shape[1] // 2, 1)


def psnr_gain() -> Average:
    """Mean dB gained over the low-dose input, in the soft-tissue window."""

    def gain(output: dict[str, Tensor]) -> float:
        before, after = (
            (image.clamp(*WINDOW_HU) - output["label"].clamp(*WINDOW_HU)).square().mean() + 1e-6
            for image in (centre_slice(output["image"]), output["pred"])
        )
        return 10 * float((before / after).log10())

    return Average(gain)
