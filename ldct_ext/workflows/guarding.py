"""Train a learnt guard on what one bundle removes."""

import torch
from monai.inferers import Inferer
from torch import Tensor, nn

from ldct_ext.bundle import load_denoiser
from ldct_ext.denoiser.joints import options_for
from ldct_ext.diffusion.windows import centre_slice


class GuardInferer(Inferer):
    """Denoises with a frozen bundle, and then with the guard that is given as the network.

    The guard takes every patch to have pixels of `nominal_spacing` mm, which varies the anatomy's scale as patients do.
    """

    def __init__(self, bundle: str, nominal_spacing: float, device: torch.device) -> None:
        self.frozen = load_denoiser(str(bundle), device=str(device))
        self.pixel_mm, self.reach = (nominal_spacing, nominal_spacing), self.frozen.reach

    def __call__(self, inputs: Tensor, network: nn.Module, spacing: Tensor) -> Tensor:  # type: ignore[override]
        inferer, frozen = self.frozen.inferer, self.frozen.network
        with torch.no_grad():
            denoised = inferer(inputs, frozen, **options_for(inferer, frozen, spacing=spacing)).float()
        with torch.autocast(inputs.device.type, enabled=False):
            return network(centre_slice(inputs), denoised, self.pixel_mm)
