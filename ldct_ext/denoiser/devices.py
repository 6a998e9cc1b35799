"""Choose a device that works, and share a CPU among slices."""

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch.nn import functional as F

from ldct_ext.denoiser.pipeline import cpu_threads
from ldct_ext.errors import InputError

SUPPORTED = ("cpu", "cuda", "meta")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The device named, or else this process's GPU if it works, or else the CPU. "cuda" is this process's GPU too."""
    own_gpu = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % max(torch.cuda.device_count(), 1)}"
    if name is None:
        return torch.device(own_gpu if torch.cuda.device_count() and _runs_a_kernel(own_gpu) else "cpu")
    wanted = own_gpu if str(name) == "cuda" else str(name)
    if wanted.split(":")[0] not in SUPPORTED or not _runs_a_kernel(wanted):
        raise InputError(
            f"device {name} cannot be used: try cpu, or cuda on a machine with a GPU that PyTorch supports"
        )
    return torch.device(wanted)


def _runs_a_kernel(device: str) -> bool:
    """A card is counted, and can even hold a tensor, when this PyTorch has no code for it or the driver is too old."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 3, 3, device=device)
            result = F.conv2d(ones, ones)
            return result.is_meta or result.item() == 9
    except (RuntimeError, AssertionError):
        return False


@contextmanager
def cpu_pool(pixels: int, count: int | None = None) -> Iterator[tuple[Executor, int]]:
    """Threads for slices of this size, which share PyTorch's cores, and how many of them there are."""
    cores = torch.get_num_threads()
    threads = cpu_threads(cores, pixels)
    try:
        with ThreadPoolExecutor(count or threads, "", torch.set_num_threads, (cores // threads,)) as pool:
            yield pool, count or threads
    finally:
        torch.set_num_threads(cores)  # the workers' setting would be every new thread's
