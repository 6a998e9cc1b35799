"""Train a learnt guard on what one bundle's sampler removes."""

from pathlib import Path
from typing import Any

import torch
from ignite.metrics import Average
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn import functional as F

from ldct_ext.bundle import find_bundle, json_bytes, load_denoiser, read_config, write_files
from ldct_ext.denoiser.module import GUARD_WEIGHTS, centre_slice
from ldct_ext.diffusion.losses import Estimate, LogMSELoss
from ldct_ext.workflows.training import RunFolder


class GuardInferer(Inferer):
    """Denoises and guards each patch twice, with and without lesions, in the same noise.

    The result's channels are the patch without them, what came through of them, and then each lesion.
    Every patch is taken to have pixels of `spacing` mm, which varies the anatomy's scale as patients do.
    """

    def __init__(self, bundle: str, spacing: float, device: torch.device) -> None:
        self.denoiser = load_denoiser(str(bundle), raw=True, device=str(device))
        self.spacing, self.neighbours = (spacing, spacing), self.denoiser.inferer.neighbours

    def check(self, network: nn.Module) -> None:
        """Loading the bundle has checked its sampler."""

    def __call__(self, inputs: Tensor, network: Any, lesions: Tensor) -> Tensor:  # type: ignore[override]
        beside = inputs.shape[1] // 2
        both = torch.cat([inputs, inputs + F.pad(lesions.sum(1, keepdim=True), [0, 0, 0, 0, beside, beside])])
        with torch.no_grad():
            denoised = self.denoiser.inferer(both, self.denoiser.network)
        plain, marked = network(centre_slice(both), denoised, self.spacing).chunk(2)
        return torch.cat([plain, marked - plain, lesions], dim=1)


class ContrastLoss(LogMSELoss):
    """The log of the error without lesions, plus `weight` times the square of the share of each one's contrast lost."""

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, result: Tensor, full: Tensor) -> Tensor:  # type: ignore[override]
        plain, through, lesions = result.tensor_split([1, 2], dim=1)
        lost = ((lesions.sum(1, keepdim=True) - through) * lesions).sum((2, 3)) / lesions.square().sum((2, 3))
        # A faint lesion that lies on a plain one can seem to lose more than all of itself.
        return super().forward(Estimate(plain), full) + self.weight * lost.clamp(-1, 1).square().mean()


def negative_loss(loss: nn.Module) -> Average:
    """A metric for picking the best checkpoint, where PSNR alone would pick a guard that does nothing."""
    return Average(lambda output: -float(loss(output["pred"], output["label"])))


class GuardFolder(RunFolder):
    """A run that becomes a copy of the bundle `guarded`, with the new guard in it."""

    weights_file = GUARD_WEIGHTS

    def __init__(self, guarded: str, **settings: Any) -> None:
        super().__init__(**settings)
        self.guarded = find_bundle(str(guarded))

    def publish(self, weights: dict[str, Tensor]) -> None:
        if self.leads:
            source = self.guarded
            files = [*source.glob("configs/*"), *source.glob("LICENSE"), source / "models" / "model.pt"]
            contents = {path.relative_to(source): path.read_bytes() for path in files if path.is_file()}
            for path in (Path("configs/train.json"), Path("configs/inference.json")):
                contents[path] = json_bytes(read_config(source / path) | {"guard": self.config["guard"]})
            write_files(self.path, contents, self.weights_file, weights)
