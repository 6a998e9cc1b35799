"""Train for a time instead of a number of steps, so that methods of any cost can be compared."""

import math
import time
from pathlib import Path
from typing import Any

from ignite.engine import Events

from ldct_ext.bundle.files import Config, read_json, write_json

RECORD = "budget.json"
WARMUP_SHARE = 0.05


def spent(folder: str | Path) -> Config:
    """The "seconds" and "steps" of training in a run's last checkpoint."""
    path = Path(folder, RECORD)
    return read_json(path) if path.exists() else {"seconds": 0.0, "steps": 0}


class BudgetHandler:
    """Validates and ends a run after `seconds` of steps. Starting, the first step and validating are not counted."""

    def __init__(self, seconds: float, output_dir: str, validator: Any) -> None:
        self.seconds, self.folder, self.validator = seconds, Path(output_dir), validator
        self.elapsed: float = spent(output_dir)["seconds"]
        self.since: float | None = None

    def rate(self, step: int) -> float:
        """For `LambdaLR`: a warm-up and then a cosine, by the clock."""
        share = min(self.elapsed / self.seconds, 1)
        return min(share / WARMUP_SHARE, (1 + math.cos(math.pi * share)) / 2)

    def attach(self, trainer: Any) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.count)
        trainer.add_event_handler(Events.STARTED, self.start)

    def start(self, trainer: Any) -> None:
        # Added after the checkpoint's handler, so that the record never runs ahead of it.
        self.validator.add_event_handler(Events.COMPLETED, self.save, trainer)

    def count(self, trainer: Any) -> None:
        now = time.perf_counter()
        if self.since is not None:
            self.elapsed += now - self.since
        self.since = now
        if self.elapsed >= self.seconds:
            self.validator.run()
            trainer.terminate()

    def save(self, validator: Any, trainer: Any) -> None:
        write_json(self.folder / RECORD, {"seconds": self.elapsed, "steps": trainer.state.iteration})
        self.since = time.perf_counter()
