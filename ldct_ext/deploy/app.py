"""DICOM in, a derived series out, through the code of `ldct denoise`.

The SDK's own loader drops slices that share a position, and it has no writer for a derived CT series.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, OperatorSpec

from ldct_ext.api import denoising_batch
from ldct_ext.bundle import NAMES
from ldct_ext.bundle.recordings import quickest_denoiser
from ldct_ext.denoiser.memory import reuse_freed_memory
from ldct_ext.errors import InputError, error_lines
from ldct_ext.jobs.runner import Batch


class SelectSeries(Operator):
    """Emits one job for each CT series."""

    def __init__(self, application: Application, batch: Batch) -> None:
        self.jobs = iter(batch.jobs)
        super().__init__(application, CountCondition(application, len(batch.jobs)), name="select_series")

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("job")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(next(self.jobs), "job")


class DenoiseSeries(Operator):
    def __init__(self, application: Application, batch: Batch) -> None:
        self.batch = batch
        super().__init__(application, name="denoise_series")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("job")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        self.batch.do(op_input.receive("job"))


class DenoiserApplication(Application):
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        super().__init__()

    def compose(self) -> None:
        self.add_flow(SelectSeries(self, self.batch), DenoiseSeries(self, self.batch))


def _packaged_bundle(models: Path) -> Path | None:
    """The bundle given as the SDK's model. The packager puts it one folder down."""
    found = [*models.glob("configs/inference.json"), *models.glob("*/configs/inference.json")]
    if len(found) > 1:
        raise InputError(f"{models}: holds more than one bundle")
    if not found and (models.is_file() or any(models.glob("*"))):
        raise InputError(f"{models}: the model must be a bundle's folder, with configs/inference.json")
    return found[0].parents[1] if found else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The SDK's own options (-i, -o, -m, -l) apply too.")
    parser.add_argument("--bundle", default=os.environ.get("LDCT_BUNDLE"), help="ldct_ddpm, cecdm or a bundle's folder")
    options, rest = parser.parse_known_args()
    reuse_freed_memory()
    context = Application.init_app_context([sys.argv[0], *rest])
    try:
        denoiser = quickest_denoiser(options.bundle or _packaged_bundle(Path(context.model_path)) or NAMES[0])
        batch = denoising_batch(context.input_path, context.output_path, denoiser)
    except InputError as error:
        sys.exit(error_lines(error))
    if batch.jobs:
        DenoiserApplication(batch).run()
    print(batch.summary)
    if batch.summary.failures:
        sys.exit(error_lines(*batch.summary.failures))
