"""Mixed precision on a CPU, which MONAI's trainer has only for a GPU."""

from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents


@dataclass
class Bfloat16Handler:
    """Runs a step's convolutions in bfloat16. It must come after any handler that adds to the loss."""

    enabled: bool

    def attach(self, trainer: Any) -> None:
        if self.enabled and trainer.state.device.type == "cpu":
            autocast = torch.autocast("cpu", torch.bfloat16)
            trainer.add_event_handler(Events.ITERATION_STARTED, lambda: autocast.__enter__())
            trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, lambda: autocast.__exit__(None, None, None))
