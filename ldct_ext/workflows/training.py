"""A training run's folder: its checkpoints, and the bundle that it becomes."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import torch
from ignite import distributed
from ignite.engine import Engine, Events
from monai.engines import Evaluator
from torch import nn

from ldct_ext.bundle import write_bundle
from ldct_ext.data.splits import Split
from ldct_ext.denoiser.module import choose_device, load_weights, read_checkpoint
from ldct_ext.errors import InputError
from ldct_ext.scans.staging import staged
from ldct_ext.workflows.settings import checked_config, running_workflow, workflow_components

logger = logging.getLogger(__name__)
FORMAT = 1
# A run may resume with any of these changed.
FREE_SETTINGS = {"iterations", "val_interval", "device", "workers", "mlflow", "amp", "output_dir", "bundle_root"}
FREE_SETTINGS |= {"dataset_dir", "imports", "training", "initialize", "finalize", "run", "train", "validate", "guard"}


class RunFolder:
    """Opens `output_dir` for a new run, or for resuming the one in it. Under torchrun it joins the process group."""

    weights_file = "model.pt"

    def __init__(self, output_dir: str, seed: int = 0, device: str | None = None) -> None:
        self.config = json.loads(json.dumps(checked_config("train.json"), default=str))
        self.template = running_workflow().config_root_path.parent
        self.path, self.seed, self.device = Path(str(output_dir)), seed, choose_device(device)
        self.checkpoint = self.path / "models" / "last.pt"
        for name in ("iterations", "batch_size", "patch_size", "val_interval"):
            if not isinstance(self.config[name], int) or self.config[name] < 1:
                raise InputError(f"--{name} takes a whole number above 0, not {self.config[name]!r}")
        self.saved = self._resumable()
        self.completed: int = self.saved.get("iteration", 0)
        if "RANK" in os.environ and not torch.distributed.is_initialized():
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            torch.distributed.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.leads = distributed.get_rank() == 0
        if not self.leads:
            logging.disable(logging.INFO)
        torch.manual_seed(seed)

    def _resumable(self) -> dict[str, Any]:
        if not self.checkpoint.exists():
            if (self.path / "models" / "model.pt").exists() or (self.path / "configs").exists():
                raise InputError(
                    f"{self.path}: is a bundle, and training never overwrites one; choose another output_dir"
                )
            return {}
        saved = read_checkpoint(self.checkpoint)
        if saved.get("format") != FORMAT:
            raise InputError(f"{self.checkpoint}: was not written by this version's training")
        for name, value in saved["config"].items():
            if name not in FREE_SETTINGS and self.config.get(name, value) != value:
                raise InputError(f"{self.path}: holds a run with another '{name}'; choose another output_dir")
        return saved

    def prepare(self, network: nn.Module, finetune: bool | str = False) -> nn.Module:
        """The network on its device, from the bundle's own weights if `finetune` is True, or from those it names."""
        if finetune:
            source = self.template if finetune is True else Path(str(finetune))
            load_weights(network, source / "models" / self.weights_file if source.is_dir() else source)
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def parallel(self, network: nn.Module) -> nn.Module:
        if distributed.get_world_size() == 1:
            return network
        return nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)

    def publish(self, weights: dict[str, torch.Tensor]) -> None:
        if self.leads:
            write_bundle(self.path, self.template, self.config, weights)


class Checkpoints:
    """Validates every `interval` steps and at the end. Keeps last.pt to resume from, and the best as a bundle."""

    def __init__(
        self,
        folder: RunFolder,
        split: Split,
        network: nn.Module,
        average: nn.Module,
        validator: Evaluator,
        interval: int,
    ) -> None:
        self.folder, self.patients, self.network, self.average = folder, split.patients(), network, average
        self.validator, self.interval = validator, interval
        self.best = folder.saved.get("best", {"score": -math.inf})
        if folder.saved.get("patients", self.patients) != self.patients:
            raise InputError(f"{folder.path}: holds a run on other patients; choose another output_dir")

    def attach(self, trainer: Any) -> None:
        trainer.add_event_handler(Events.STARTED, self.restore)
        trainer.add_event_handler(Events.ITERATION_STARTED, self.reseed)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.validate_and_save)

    def restore(self, trainer: Any) -> None:
        self.parts = {"network": self.network, "average": self.average, "optimizer": trainer.optimizer}
        if saved := self.folder.saved:
            for name, part in self.parts.items():
                part.load_state_dict(saved[name])
            if trainer.scaler and saved["scaler"]:
                trainer.scaler.load_state_dict(saved["scaler"])
            logger.info("Resuming after step %d", self.folder.completed)

    def reseed(self, trainer: Engine) -> None:
        torch.manual_seed(hash((self.folder.seed, trainer.state.iteration, distributed.get_rank())))

    def validate_and_save(self, trainer: Any) -> None:
        step = trainer.state.iteration
        if step % self.interval and step != self.folder.config["iterations"]:
            return
        self.validator.run()
        score = float(self.validator.state.metrics[self.validator.state.key_metric_name])
        if not math.isfinite(score):
            raise InputError(f"training diverged by step {step}; start again with a lower learning_rate")
        logger.info("Step %d: %s %.3f", step, self.validator.state.key_metric_name, score)
        if score > self.best["score"]:
            weights = {name: tensor.clone() for name, tensor in self.average.state_dict().items()}
            self.best = {"score": score, "iteration": step, "weights": weights}
        if self.folder.leads:
            state = {name: part.state_dict() for name, part in self.parts.items()}
            state |= {"format": FORMAT, "iteration": step, "best": self.best, "config": self.folder.config}
            state |= {"patients": self.patients, "scaler": trainer.scaler and trainer.scaler.state_dict()}
            with staged(self.folder.checkpoint) as path:
                torch.save(state, path)
            with staged(self.folder.path / "split.json") as path:
                path.write_text(json.dumps(self.patients, indent=4))
        self.folder.publish(self.best["weights"])


def train() -> None:
    """Run the steps that remain of the running config's trainer."""
    with workflow_components() as component:
        folder = component("folder")
        component("inferer").check(component("network"))
        if folder.completed >= folder.config["iterations"]:
            folder.publish(folder.saved["best"]["weights"])
            logger.info("All %d steps were already done; raise --iterations to go on", folder.completed)
        else:
            trainer = component("train#trainer")
            trainer.state.iteration = folder.completed
            trainer.run()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
