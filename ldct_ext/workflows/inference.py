"""What `python -m monai.bundle run inference` runs."""

from typing import Any

import torch
from monai.engines import Evaluator

from ldct_ext.api import checked, denoising_batch
from ldct_ext.denoiser.module import Denoiser
from ldct_ext.errors import InputError
from ldct_ext.jobs.runner import Batch
from ldct_ext.workflows.settings import running_config


def inference_jobs(source: str, target: str, denoiser: Denoiser, overwrite: bool = False) -> Batch:
    if not source:
        raise InputError("say where the scans are, with --dataset_dir")
    return denoising_batch(str(source), str(target), denoiser, overwrite, shared=True)


class ScanEvaluator(Evaluator):
    """An engine whose iteration is one series or volume, from file to file."""

    def __init__(self, device: torch.device, jobs: Batch, val_handlers: list | None = None) -> None:
        super().__init__(device, jobs.jobs, val_handlers=val_handlers, decollate=False)
        self.jobs = jobs

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        self.jobs.do(batchdata)


def infer() -> None:
    with running_config("inference.json") as config:
        evaluator = config.build("evaluator")
        if evaluator.jobs.jobs:
            evaluator.run()
        summary = evaluator.jobs.finish()
        print(summary)
        checked(summary)
