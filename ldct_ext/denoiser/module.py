"""The one path from noisy slices to clean ones, which every interface takes."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ldct_ext.denoiser.batching import across_cores, in_batches
from ldct_ext.errors import InputError, one_line
from ldct_ext.guard import ContrastGuard
from ldct_ext.scans.stack import Stack
from ldct_ext.scans.values import keep_unmeasured, mirrored_into_padding

GUARD_WEIGHTS = "guard.pt"  # beside the network's


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device named, or else this process's GPU, or else the CPU."""
    if name is None:
        count = torch.cuda.device_count()
        return torch.device(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % count}" if count else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name} cannot be used: try cpu, or cuda on a machine with a GPU") from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain values only: a checkpoint that holds pickled code is refused, not run."""
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{path}: is damaged, or holds more than tensors and plain values") from error


def load_weights(network: nn.Module, path: Path) -> None:
    try:
        network.load_state_dict(read_checkpoint(path))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{path}: does not fit this bundle's network: {one_line(error)[:200]}") from error


def centre_slice(images: Tensor) -> Tensor:
    return images.narrow(1, images.shape[1] // 2, 1)


class Denoiser:
    """A bundle's network, inferer and guard. Called on a stack, it yields the denoised slices in order.

    Args:
        strength: from 0, the input, to 1, the full effect.
        raw: leave out the guard, and give the sampler's own output.
    """

    def __init__(
        self,
        network: nn.Module,
        weights: str | Path,
        inferer: Any,
        guard: ContrastGuard,
        name: str,
        strength: float = 1.0,
        raw: bool = False,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not 0 <= strength <= 1:
            raise InputError(f"strength runs from 0 (the input) to 1, not {strength}")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        if not isinstance(raw, bool):
            raise InputError(f"raw is True or False, not {raw!r}")
        self.device = choose_device(device)
        self.half_precision = self.device.type == "cuda"
        parts = {Path(weights): network}
        if guard.state_dict() and not raw:
            parts[Path(weights).with_name(GUARD_WEIGHTS)] = guard
        for path, part in parts.items():
            load_weights(part, path)
            part.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network, self.inferer, self.guard = network, inferer, None if raw else guard
        self.name, self.strength, self.batch_size = name, strength, batch_size
        self.digest = hashlib.sha256(b"".join(path.read_bytes() for path in parts)).hexdigest()[:12]
        inferer.check(network)

    def __str__(self) -> str:
        return (
            f"bundle={self.name} weights={self.digest} {self.inferer} {self.guard or 'raw'} strength={self.strength:g}"
        )

    @property
    def description(self) -> str:
        return str(self)

    def __call__(self, stack: Stack) -> Iterator[np.ndarray]:
        return self.stream(stack)

    def stream(self, stack: Stack) -> Iterator[np.ndarray]:
        read = lru_cache(3)(stack.read)
        slices = (stack.neighbourhood(n, read) if self.inferer.neighbours else read(n)[None] for n in range(len(stack)))
        run = across_cores if self.device.type == "cpu" else in_batches
        return run(partial(self.denoise_slices, spacing=stack.spacing), slices, prod(stack.shape), self.batch_size)

    @torch.inference_mode()
    def denoise_slices(self, slices: Sequence[np.ndarray], spacing: tuple[float, float]) -> list[np.ndarray]:
        """Each item is one slice, (1, rows, columns), or a neighbourhood of three."""
        middle = len(slices[0]) // 2
        originals = [item[middle] for item in slices]
        if not self.strength:
            return originals
        wanted = slice(None) if self.inferer.neighbours else slice(middle, middle + 1)
        inputs = torch.from_numpy(np.array([[mirrored_into_padding(hu) for hu in item[wanted]] for item in slices]))
        inputs = inputs.to(self.device)
        # Autocast lowers the convolutions alone: images and solver state stay in float32.
        with torch.autocast("cuda", torch.float16, enabled=self.half_precision):
            denoised = self.inferer(inputs, self.network)
        low = centre_slice(inputs)
        if self.guard:
            denoised = self.guard(low, denoised, spacing)
        results = low.lerp(denoised, self.strength)[:, 0].cpu().numpy()
        if not np.isfinite(results).all():
            raise InputError(f"bundle {self.name} gave NaN or infinite values; its weights may have diverged")
        return [keep_unmeasured(original, result) for original, result in zip(originals, results, strict=True)]
