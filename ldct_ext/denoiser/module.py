"""The one path from noisy slices to clean ones, which every interface takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import convert_to_tensor
from torch import Tensor, nn

from ldct_ext.denoiser.devices import choose_device, cpu_pool
from ldct_ext.denoiser.joints import check_inferer, options_for, reach_of
from ldct_ext.denoiser.pipeline import in_batches, windows
from ldct_ext.denoiser.weights import GUARD_WEIGHTS, digest_of, load_weights
from ldct_ext.diffusion.astn import has_values
from ldct_ext.diffusion.windows import centre_slice
from ldct_ext.errors import InputError
from ldct_ext.scans.stack import Stack, array_stack, check_matrix, check_spacing
from ldct_ext.scans.values import check_hounsfield, extremes

GPU_PIXELS = 16 * 512**2  # at a time, by default
GPU_THREADS = 2
Transform = Callable[[dict[str, Tensor]], Any]
Window = list[tuple[Tensor, Tensor] | None]  # each slice as it came, and preprocessed


class Denoiser(nn.Module):
    """A bundle's network, inferer and guard, HU in and HU out.

    Args:
        preprocessing: a dictionary transform of "image", with slices as channels.
        postprocessing: one of "pred", beside the untouched "image".
        strength: from 0, the input, to 1, the full effect.
        raw: give the sampler's own output, with no contrast given back.
    """

    def __init__(
        self,
        network: nn.Module,
        weights: str | Path,
        inferer: Callable[..., Tensor],
        name: str,
        guard: nn.Module | None = None,
        preprocessing: Transform = dict,
        postprocessing: Transform = dict,
        strength: float = 1.0,
        raw: bool = False,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= strength <= 1:
            raise InputError(f"strength runs from 0 (the input) to 1, not {strength}")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"the batch size must be at least 1, not {batch_size}")
        if not isinstance(raw, bool):
            raise InputError(f"raw is True or False, not {raw!r}")
        self.network, self.inferer, self.guard = network, inferer, None if raw else guard
        self.preprocessing, self.postprocessing = preprocessing, postprocessing
        self.name, self.strength, self.raw, self.batch_size = name, strength, raw, batch_size
        self.reach = reach_of(network)

        parts = {Path(weights): network}
        if self.guard is not None and self.guard.state_dict():
            parts[Path(weights).with_name(GUARD_WEIGHTS)] = self.guard
        for path, part in parts.items():
            load_weights(part, path)
        check_inferer(inferer, network)
        self.eval().requires_grad_(False).to(choose_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]

        sampler = inferer if type(inferer).__str__ is not object.__str__ else type(inferer).__name__
        guarding = "raw" if raw else self.guard or "unguarded"
        self.description = f"bundle={name} weights={digest_of(parts)} {sampler} {guarding} strength={strength:g}"

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def forward(self, hu: Tensor, spacing: float | Sequence[float] | Tensor) -> Tensor:
        """Denoise a slice (rows, columns) or axial slices (slices, rows, columns). The result has no gradient.

        Args:
            spacing: millimetres along each axis. Without a slice spacing, the slices are taken to be unrelated.
        """
        if isinstance(hu, MetaTensor) and "original_affine" in hu.meta:
            raise InputError("a loaded image's axes are not (slices, rows, columns): use ldct_ext.Denoise on it")
        slices = convert_to_tensor(hu, torch.float32).detach()
        stack = _checked_stack(slices, torch.as_tensor(spacing, dtype=torch.float64).flatten().tolist())
        result = torch.empty(slices.shape, device=slices.device)
        for place, denoised in zip(
            result.view(-1, *stack.shape),
            self._run(stack, slices.reshape(-1, *stack.shape), slices.device),
            strict=True,
        ):
            place.copy_(denoised)
        return result

    def stream(self, stack: Stack) -> Iterator[np.ndarray]:
        """The stack's denoised slices in order, in flat memory."""
        slices = (torch.tensor(hu, dtype=torch.float32) for hu in stack)
        return (denoised.numpy() for denoised in self._run(stack, slices, torch.device("cpu")))

    def one_slice(self, stack: Stack, index: int) -> np.ndarray:
        """One slice of a stack, denoised in the calling thread."""
        window = [
            None if n is None else self._held(torch.tensor(stack.read(n))) for n in stack.window(index, self.reach)
        ]
        return self._denoise([window], stack, self.device.type == "cuda", torch.device("cpu"))[0].numpy()

    def prepare(self, slices: Tensor) -> Tensor:
        return convert_to_tensor(self.preprocessing({"image": slices})["image"])

    def restore(self, originals: Tensor, windows: Tensor, spacing: Tensor, half: bool = False) -> Tensor:
        """Denoise slices, given their prepared windows, and the millimetres between slices, rows and columns."""
        if not self.strength:
            return originals
        options = options_for(self.inferer, self.network, spacing=spacing[None].to(windows), raw=self.raw)
        # Autocast lowers the convolutions alone: images and solver state stay in float32.
        with torch.autocast(windows.device.type.replace("meta", "cpu"), torch.float16, enabled=half):
            denoised = self.inferer(windows, self.network, **options).float()
        low = centre_slice(windows)
        if self.guard is not None:
            denoised = self.guard(low, denoised, spacing[1:])
        if self.strength != 1:
            denoised = low.lerp(denoised, self.strength)
        # Clipping would hide an overflow, so it is made NaN first.
        return convert_to_tensor(
            self.postprocessing({"image": originals, "pred": (denoised + 0 * denoised)[:, 0]})["pred"]
        )

    def _held(self, hu: Tensor) -> tuple[Tensor, Tensor]:
        hu = hu.to(self.device)
        return hu, self.prepare(hu[None])[0]

    def _run(self, stack: Stack, slices: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
        half = self.device.type == "cuda" or torch.is_autocast_enabled("cpu")
        work = partial(self._denoise, stack=stack, half=half, device=device)
        with _workers(self.device, prod(stack.shape), self.batch_size) as (size, pool, ahead):
            yield from in_batches(work, windows(stack, map(self._held, slices), self.reach), size, pool, ahead)

    @torch.no_grad()
    def _denoise(self, batch: list[Window], stack: Stack, half: bool, device: torch.device) -> Tensor:
        missing = torch.full(stack.shape, torch.nan, device=self.device)
        originals = torch.stack([window[self.reach][0] for window in batch])  # type: ignore[index]
        inputs = torch.stack([missing if held is None else held[1] for window in batch for held in window])
        inputs = inputs.view(len(batch), -1, *stack.shape)
        spacing = torch.tensor([stack.step, *stack.spacing], dtype=torch.float64)
        results = self.restore(originals, inputs, spacing, half)
        if has_values(results):
            for n in results.sum((1, 2)).isnan().nonzero()[:, 0].tolist():  # float16 ends at 65,504
                results[n] = self.restore(originals[n : n + 1], inputs[n : n + 1], spacing)[0]
                if results[n].isnan().any():
                    raise InputError(f"bundle {self.name} gave NaN or infinite values; its weights may have diverged")
        return results.to(device)


def _checked_stack(hu: Tensor, spacing: list[float]) -> Stack:
    if hu.ndim not in (2, 3) or not hu.numel():
        raise InputError(f"the array must be (rows, columns) or (slices, rows, columns), not {tuple(hu.shape)}")
    if not 0 < len(spacing) <= hu.ndim or not all(0 < millimetres < np.inf for millimetres in spacing):
        raise InputError(f"spacing must be positive millimetres, one for each axis of the array, not {spacing}")
    spacing = spacing * 2 if len(spacing) == 1 else spacing
    check_matrix(hu.shape[-2:], "the array")
    check_spacing(spacing[-2:], "the array")
    slices = hu.reshape(-1, *hu.shape[-2:])
    if has_values(hu):
        check_hounsfield(np.array([extremes(image.cpu().numpy()) for image in slices]), "the array")
    return array_stack(np.broadcast_to(np.float32(0), slices.shape), spacing)


@contextmanager
def _workers(device: torch.device, pixels: int, batch_size: int | None) -> Iterator[tuple[int, Executor, int]]:
    """The size of a batch, the threads that take batches, and how many of them there are."""
    if device.type != "cpu":
        yield batch_size or min(max(GPU_PIXELS // pixels, 1), 64), _gpu_threads(), GPU_THREADS
    else:
        with cpu_pool(pixels, batch_size) as (pool, threads):
            yield 1, pool, threads


@cache
def _gpu_threads() -> Executor:
    """They are kept, since cuDNN plans each convolution anew in each thread."""
    return ThreadPoolExecutor(GPU_THREADS)
