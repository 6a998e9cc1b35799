"""What a step of MONAI's stock engines needs beside: the batch's spacing, stages to score, and a check for collapse."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from monai.engines import IterationEvents, PrepareBatch
from torch import Tensor, nn

from ldct_ext.denoiser.joints import options_for
from ldct_ext.diffusion.losses import Stages
from ldct_ext.errors import InputError


@dataclass
class PrepareWindows(PrepareBatch):
    """Gives an inferer the batch's "spacing" and, in training, its "label", if it takes them."""

    inferer: Callable
    network: nn.Module
    training: bool = False

    def __call__(
        self, batchdata: dict[str, Tensor], device: Any = None, non_blocking: bool = False, **kwargs: Any
    ) -> Any:
        batch = {
            key: batchdata[key].to(device, non_blocking=non_blocking, **kwargs) for key in ("image", "label", "spacing")
        }
        offered = {key: batch[key] for key in (("spacing", "label") if self.training else ("spacing",))}
        return batch["image"], batch["label"], (), options_for(self.inferer, self.network, **offered)


class StagesHandler:
    """Where an inferer gives `Stages`, makes the last of them the "pred", and the sum over all of them the "loss"."""

    def attach(self, trainer: Any) -> None:
        trainer.add_event_handler(IterationEvents.FORWARD_COMPLETED, self.unpack)
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self.rescore)

    def unpack(self, trainer: Any) -> None:
        output = trainer.state.output
        if isinstance(output["pred"], Stages):
            output["stages"], output["pred"] = output["pred"], output["pred"].estimates[-1]

    def rescore(self, trainer: Any) -> None:
        output = trainer.state.output
        if "stages" in output:
            output["loss"] = output.pop("stages").loss(trainer.loss_function, output["label"])


@dataclass
class CollapseHandler:
    """Stops a run once much of the network gets no gradient, as behind a shut gate. Such weights never recover."""

    network: nn.Module
    interval: int = 100
    most_dead: float = 0.25

    def attach(self, trainer: Any) -> None:
        trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self)

    def __call__(self, trainer: Any) -> None:
        if trainer.state.iteration % self.interval:
            return
        gradients = [weight.grad for weight in self.network.parameters() if weight.grad is not None]
        peaks = torch.stack([gradient.abs().max() for gradient in gradients]).cpu()
        sizes = torch.tensor([gradient.numel() for gradient in gradients])
        dead = float(sizes[peaks <= 1e-9 * peaks.max()].sum() / sizes.sum())
        if peaks.isfinite().all() and dead > self.most_dead:
            raise InputError(
                f"by step {trainer.state.iteration}, {dead:.0%} of the weights get no gradient; "
                "start again with a lower learning_rate, or a gate_floor for CBAM"
            )
