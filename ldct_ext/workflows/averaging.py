"""The exponential moving average of the weights, which is what gets validated and shipped."""

import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    def __init__(self, network: nn.Module, average: nn.Module, decay: float = 0.995) -> None:
        self.network, self.average, self.decay = network, average, decay

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    @torch.no_grad()
    def __call__(self, engine: Engine) -> None:
        step = engine.state.iteration
        decay = min(self.decay, step / (step + 9))  # so that a short run is not mostly its starting point
        get_ema_multi_avg_fn(decay)(list(self.average.parameters()), list(self.network.parameters()), None)
