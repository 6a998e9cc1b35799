"""The optimiser."""

from typing import Any

import torch
from torch import Tensor, nn


def orthogonalised(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1, by five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the hidden convolutions, and AdamW for the rest.

    PyTorch's own Muon takes matrices only. Updates are scaled to AdamW's size, so one learning rate serves both.
    """

    def __init__(self, network: nn.Module, lr: float, momentum: float = 0.95, weight_decay: float = 0.01) -> None:
        super().__init__(network.parameters(), lr, betas=(0.9, 0.99), weight_decay=weight_decay)
        self.momentum = momentum
        self.hidden = [weight for weight in network.parameters() if weight.ndim == 4 and min(weight.shape[:2]) > 8]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in self.hidden:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state |= {"step": torch.tensor(0.0), "velocity": torch.zeros_like(weight)}
            velocity = state["velocity"].lerp_(weight.grad, 1 - self.momentum)
            update = orthogonalised(weight.grad.lerp(velocity, self.momentum).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=0.2 * group["lr"] * max(update.shape) ** 0.5)
            weight.grad = None  # AdamW passes over it
        super().step()
