"""Read checkpoints without running what they may hold."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ldct_ext.errors import InputError, one_line

GUARD_WEIGHTS = "guard.pt"  # beside the network's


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


def digest_of(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
