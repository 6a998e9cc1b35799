"""What a network or an inferer may offer beyond MONAI's contract. All of it is optional, so stock parts fit."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from torch import nn


@runtime_checkable
class UsesNeighbours(Protocol):
    """A network whose input is a window: the slice, in channels between `reach` neighbours on each side."""

    reach: int


@runtime_checkable
class ChecksNetwork(Protocol):
    """An inferer that can refuse impossible settings before any work starts."""

    def check(self, network: Any) -> object: ...


def reach_of(network: nn.Module) -> int:
    return network.reach if isinstance(network, UsesNeighbours) else 0


def check_inferer(inferer: object, network: nn.Module) -> None:
    if isinstance(inferer, ChecksNetwork):
        inferer.check(network)


def options_for(inferer: Callable, network: nn.Module, **options: Any) -> dict[str, Any]:
    """Those options that the inferer takes, or that it hands on to a network that does, as MONAI's inferers do."""
    parameters = dict(inspect.signature(inferer).parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        parameters |= inspect.signature(network.forward).parameters
    return {name: value for name, value in options.items() if name in parameters}
