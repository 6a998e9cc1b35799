"""Everything under an input path: what to do, doing it, and what came of it."""

import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from tqdm import tqdm

from ldct_ext.errors import InputError, one_line
from ldct_ext.jobs.job import Job, SeriesJob
from ldct_ext.jobs.planning import plan
from ldct_ext.jobs.summary import Summary
from ldct_ext.scans.provenance import Derivation
from ldct_ext.scans.stack import Process


def torchrun_rank() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "TORCHELASTIC_RUN_ID" in os.environ else (0, 1)


class Batch:
    """The jobs that turn `source` into `target`. If `shared`, each process that torchrun started takes its share."""

    def __init__(
        self, source: Path, target: Path, process: Process, derivation: Derivation, overwrite: bool, shared: bool
    ) -> None:
        self.process, self.derivation, self.overwrite = process, derivation, overwrite
        self.rank, self.ranks = torchrun_rank() if shared else (0, 1)
        jobs, inventory = plan(source, target, derivation.command)
        self.summary = Summary([], inventory.skipped, inventory.failures)
        self.jobs = jobs[self.rank :: self.ranks]

    def do(self, job: Job, tick: Callable[[], object] = lambda: None) -> None:
        """Run one job. Its failure is recorded, and does not stop the others."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="pydicom")  # they quote header values
                self.summary.written.append(job.run(self.process, self.derivation, self.overwrite, tick))
        except InputError as error:
            self.summary.failures.append(str(error))
        except OSError as error:
            cause = error.strerror or str(error).split("Traceback")[0]  # pydicom appends one
            self.summary.failures.append(f"{job.target}: cannot be written: {one_line(cause)}")
        except Exception as error:
            self.summary.failures.append(f"{job.source}: failed with {type(error).__name__}: {one_line(error)[:200]}")

    def run(self, progress: bool = False) -> Summary:
        counts = [len(job.series.frames) for job in self.jobs if isinstance(job, SeriesJob)]
        total = sum(counts) if len(counts) == len(self.jobs) else None
        with tqdm(total=total, unit="slice", disable=not progress or self.rank > 0, mininterval=0.5) as bar:
            for job in self.jobs:
                self.do(job, bar.update)
        return self.finish()

    def finish(self) -> Summary:
        """Wait for the other ranks, since torchrun kills them all when one exits with an error."""
        if self.ranks == 1:
            return self.summary
        import torch.distributed as distributed

        distributed.init_process_group("gloo", timeout=timedelta(days=30))
        parts = [Summary()] * self.ranks
        distributed.all_gather_object(parts, self.summary)
        distributed.destroy_process_group()
        failures = dict.fromkeys(failure for part in parts for failure in part.failures)
        return Summary([item for part in parts for item in part.written], self.summary.skipped, list(failures))
