"""The exponential moving average of the weights, which is what gets validated and shipped."""

import copy

import torch
from ignite.engine import Engine, Events
from torch import nn


class WeightAverage:
    def __init__(self, network: nn.Module, decay: float = 0.995) -> None:
        self.source, self.decay = network, decay
        self.network = copy.deepcopy(network).requires_grad_(False)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    @torch.no_grad()
    def __call__(self, engine: Engine) -> None:
        step = engine.state.iteration
        decay = min(self.decay, step / (step + 9))  # so that a short run is not mostly its starting point
        for average, current in zip(self.network.parameters(), self.source.parameters(), strict=True):
            average.lerp_(current, 1 - decay)
