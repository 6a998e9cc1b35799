"""Save a run after each validation, and resume it to the bit."""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

from ldct_ext.bundle.files import Config, resuming_config, write_json
from ldct_ext.bundle.upgrade import FORMAT, LAST, upgraded_checkpoint
from ldct_ext.bundle.writing import Weights
from ldct_ext.errors import InputError
from ldct_ext.scans.staging import staged
from ldct_ext.workflows.processes import rank

logger = logging.getLogger(__name__)
# A run may resume with any of these changed. The patients on each side are compared apart from the settings.
FREE_SETTINGS = {
    "iterations",
    "val_interval",
    "device",
    "workers",
    "mlflow",
    "amp",
    "bfloat16",
    "output_dir",
    "bundle_root",
}
FREE_SETTINGS |= {"dataset_dir", "held_out", "imports", "training", "initialize", "finalize", "run"}


def completed_steps(output_dir: str | Path) -> int:
    path = Path(str(output_dir)) / LAST
    return upgraded_checkpoint(path)["iteration"] if path.exists() else 0


def saved_run(folder: Path, settings: Config) -> dict[str, Any]:
    """The run to resume in `folder`, if there is one and it has these settings."""
    if not (folder / LAST).exists():
        if (folder / "models" / "model.pt").exists() or (folder / "configs").exists():
            raise InputError(f"{folder}: is a bundle, and training never overwrites one; choose another output_dir")
        return {}
    saved = upgraded_checkpoint(folder / LAST)
    for name in sorted({*saved["config"], *settings} - FREE_SETTINGS):
        if saved["config"].get(name) != settings.get(name):
            raise InputError(
                f"{folder}: holds a run with another '{name}'; choose another output_dir, or resume that run with its "
                f"own config: `ldct upgrade {folder}`, then --config_file {resuming_config(folder, saved['config'])}"
            )
    return saved


@dataclass
class Checkpoints:
    """Restores a trainer, and after each validation writes last.pt and publishes the weights to keep.

    Args:
        parts: "network", its "average" and the "optimizer".
        keep_best: publish the best weights so far, and not the latest.
    """

    folder: Path
    saved: dict[str, Any]
    settings: Config
    patients: dict[str, list[str]]
    parts: dict[str, Any]
    scheduler: torch.optim.lr_scheduler.LRScheduler
    validator: Any
    publish: Callable[[Weights], None]
    keep_best: bool

    def __post_init__(self) -> None:
        if self.saved.get("patients", self.patients) != self.patients:
            raise InputError(f"{self.folder}: holds a run on other patients; give its held_out, or another output_dir")
        self.best = self.saved.get("best", {"score": -math.inf})

    def attach(self, trainer: Any) -> None:
        trainer.state.iteration = self.saved.get("iteration", 0)
        trainer.add_event_handler(Events.STARTED, self.restore)
        trainer.add_event_handler(Events.ITERATION_STARTED, self.reseed)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=self.settings["iterations"]), self.validate_last)
        self.validator.add_event_handler(Events.COMPLETED, self.save, trainer)
        self.saved_step = trainer.state.iteration

    def restore(self, trainer: Any) -> None:
        if not self.saved:
            return
        Checkpoint.load_objects(self.parts, self.saved)
        if trainer.scaler and self.saved["scaler"]:
            trainer.scaler.load_state_dict(self.saved["scaler"])
        # The schedule is not restored but moved on, since the run may have been made longer.
        self.scheduler.last_epoch = self.saved["iteration"] - 1
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped yet
            self.scheduler.step()
        logger.info("Resuming after step %d", self.saved["iteration"])

    def reseed(self, trainer: Engine) -> None:
        torch.manual_seed(hash((self.settings["seed"], trainer.state.iteration, rank())))

    def validate_last(self, trainer: Engine) -> None:
        if self.saved_step != trainer.state.iteration:
            self.validator.run()

    def save(self, validator: Any, trainer: Any) -> None:
        step = self.saved_step = trainer.state.iteration
        metric = validator.state.key_metric_name
        score = float(validator.state.metrics[metric])
        weights = {name: tensor.clone() for name, tensor in self.parts["average"].state_dict().items()}
        if math.isnan(score) or not all(tensor.isfinite().all() for tensor in weights.values()):
            raise InputError(f"training diverged by step {step}; start again with a lower learning_rate")
        logger.info("Step %d: %s %.3f", step, metric, score)
        if not self.keep_best or "weights" not in self.best or validator.metric_cmp_fn(score, self.best["score"]):
            self.best = {"score": score, "iteration": step, "weights": weights}
        if rank():
            return
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"format": FORMAT, "iteration": step, "best": self.best, "config": self.settings}
        state |= {"patients": self.patients, "scaler": trainer.scaler and trainer.scaler.state_dict()}
        with staged(self.folder / LAST) as path:
            torch.save(state, path)
        write_json(self.folder / "split.json", self.patients)
        self.publish(self.best["weights"])
