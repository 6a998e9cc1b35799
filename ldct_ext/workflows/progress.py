"""Report a training run's progress, to the log and to MLflow."""

import logging
import time
from pathlib import Path
from statistics import fmean

from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer
from monai.engines.workflow import Workflow

from ldct_ext.bundle.files import Config
from ldct_ext.denoiser.weights import GUARD_WEIGHTS
from ldct_ext.diffusion.windows import centre_slice
from ldct_ext.reports.pictures import side_by_side
from ldct_ext.workflows.mlflow_run import TrackedRun, can_track

logger = logging.getLogger(__name__)
BUNDLE_FILES = ("models/model.pt", f"models/{GUARD_WEIGHTS}", "configs/inference.json", "configs/metadata.json")


class Progress:
    def __init__(self, folder: Path, settings: Config, validator: Engine, interval: int = 100) -> None:
        self.folder, self.settings, self.validator, self.interval = folder, settings, validator, interval
        self.run: TrackedRun | None = None
        self.losses: list[float] = []
        self.waited, self.since = 0.0, time.perf_counter()

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.STARTED, self.start)
        trainer.add_event_handler(Events.GET_BATCH_STARTED, self.time_waiting, -1)
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, self.time_waiting, 1)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.log_loss)
        trainer.add_event_handler(Events.COMPLETED, self.finish)
        trainer.add_event_handler(Events.EXCEPTION_RAISED, self.fail)
        self.validator.add_event_handler(Events.COMPLETED, self.log_validation, trainer)

    def start(self, trainer: SupervisedTrainer) -> None:
        if can_track(self.settings["mlflow"]):
            name = f"{self.settings['name']} {self.folder.resolve().name}"
            resolved = {"first_step": trainer.state.iteration + 1, "learning_rate": trainer.optimizer.defaults["lr"]}
            self.run = TrackedRun(self.folder, name, self.settings | resolved)
        self.since = time.perf_counter()

    def time_waiting(self, sign: int) -> None:
        self.waited += sign * time.perf_counter()

    def log_loss(self, trainer: Workflow) -> None:
        self.losses.append(trainer.state.output[0]["loss"])
        step, last = trainer.state.iteration, self.settings["iterations"]
        if step % min(self.interval, max(1, last // 10)) and step != last:
            return
        elapsed = time.perf_counter() - self.since
        loss, seconds, waiting = fmean(self.losses), elapsed / len(self.losses), self.waited / elapsed
        logger.info(
            "Step %d of %d: loss %.4f, %.3f s a step, %.0f%% of it on data", step, last, loss, seconds, 100 * waiting
        )
        if self.run:
            self.run.log_metrics({"train_loss": loss, "seconds_per_step": seconds, "data_wait_share": waiting}, step)
        self.losses, self.waited, self.since = [], 0.0, time.perf_counter()

    def log_validation(self, validator: Workflow, trainer: Workflow) -> None:
        if self.run:
            step, output = trainer.state.iteration, validator.state.output[0]
            self.run.log_metrics({name: float(value) for name, value in validator.state.metrics.items()}, step)
            images = {
                "low dose": centre_slice(output["image"][None])[0],
                "denoised": output["pred"],
                "full dose": output["label"],
            }
            picture = side_by_side({title: image[0].cpu().numpy() for title, image in images.items()})
            self.run.client.log_image(self.run.id, picture, f"validation/step_{step:07d}.png")

    def finish(self) -> None:
        if self.run:
            with self.run:
                for path in (self.folder / name for name in BUNDLE_FILES):
                    if path.exists():
                        self.run.log_file(path, f"bundle/{path.parent.name}")

    def fail(self, _: Engine, error: BaseException) -> None:
        if self.run:
            self.run.__exit__(type(error))
        raise error
