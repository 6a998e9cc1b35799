"""Keep a GPU busy when the cores cannot make patches as fast as it trains on them."""

import random
from collections import deque
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor


class ReplayHandler:
    """Joins to each new batch `uses - 1` that are drawn from the `remembered` latest, which stay on the device."""

    def __init__(self, uses: int, remembered: int = 200) -> None:
        self.uses = uses
        self.batches: deque[dict[str, Tensor]] = deque(maxlen=remembered)

    def attach(self, trainer: Any) -> None:
        if self.uses > 1:
            trainer.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, trainer: Any) -> None:
        state = trainer.state
        new = {key: values.to(state.device, non_blocking=True) for key, values in state.batch.items()}
        self.batches.append(new)
        joined = [new, *random.Random(state.iteration).choices(self.batches, k=self.uses - 1)]
        state.batch = {key: torch.cat([batch[key] for batch in joined]) for key in new}
