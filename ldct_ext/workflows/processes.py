"""Training in several processes, under torchrun."""

import logging
import os
from unittest.mock import patch

import ignite.distributed
import torch
from torch import distributed, nn

from ldct_ext.denoiser.devices import choose_device


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def join_processes(device: str | None) -> torch.device:
    """This process's device, once it has joined any others that torchrun started. Only the first goes on logging."""
    chosen = choose_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if "RANK" in os.environ and not distributed.is_initialized():
        distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
        _tell_ignite()
    if rank():
        logging.disable(logging.INFO)
    return chosen


def leave_processes() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
        _tell_ignite()


def _tell_ignite() -> None:
    """Inside a SLURM job, Ignite would take the rank from variables that only srun sets, and not from torchrun's."""
    with patch.dict(os.environ):
        os.environ.pop("SLURM_JOB_ID", None)
        ignite.distributed.sync()


def data_parallel(network: nn.Module) -> nn.Module:
    return network if world_size() == 1 else nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)
