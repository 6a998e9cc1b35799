"""`ldct denoise` and `ldct simulate`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ldct_ext.apps.commands.options import Add, add_model_options, command
from ldct_ext.errors import error_lines


def _summarised(work: Callable[..., object], **options: Any) -> None:
    from ldct_ext.api import BatchError
    from ldct_ext.jobs.runner import torchrun_rank

    started, leads = time.perf_counter(), torchrun_rank()[0] == 0
    try:
        summary = work(progress=True, shared=True, **options)
    except BatchError as error:
        if leads:
            print(error.summary, flush=True)
            sys.exit(error_lines(*error.summary.failures))
    else:
        if leads:
            print(f"{summary}, in {time.perf_counter() - started:.1f} s")


def denoise(**options: Any) -> None:
    from ldct_ext import api

    _summarised(api.denoise, **options)


def simulate(**options: Any) -> None:
    from ldct_ext import api

    _summarised(api.simulate, **options)


def register(commands: Any) -> None:
    def scan_command(run: Callable[..., None], summary: str) -> Add:
        add = command(commands, run, summary)
        add(
            "source", metavar="INPUT", type=Path, help="a DICOM file, a folder tree, or a NIfTI, NRRD or MetaImage file"
        )
        add("target", metavar="OUTPUT", type=Path, help="a folder, or for a volume a file of the same format")
        add("--overwrite", action="store_true", help="replace earlier output")
        return add

    add = scan_command(denoise, "denoise CT scans")
    add_model_options(add)

    add = scan_command(simulate, "lower the dose of CT scans")
    add("--dose", type=float, required=True, metavar="D", help="the share of the scan's own dose, such as 0.25")
    add("--seed", type=int, default=0)
