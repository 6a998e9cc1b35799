"""The inferer of a plain one-pass baseline such as RED-CNN."""

from collections.abc import Callable
from typing import Any

from monai.inferers import Inferer
from torch import Tensor

from ldct_ext.diffusion.losses import Estimate


class RegressionInferer(Inferer):
    """Gives the image when sampling, and an `Estimate` when training, which it knows by being handed a target."""

    neighbours = False

    def check(self, network: Any) -> None:
        """It has no settings."""

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], full: Tensor | None = None) -> Any:  # type: ignore[override]
        images = network(inputs)
        return images if full is None else Estimate(images)

    def __str__(self) -> str:
        return "one pass"
