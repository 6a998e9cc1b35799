"""What `python -m monai.bundle run training` runs."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ldct_ext.bundle.files import Config, find_bundle, read_json, shipped_config
from ldct_ext.bundle.loading import load_denoiser
from ldct_ext.bundle.writing import Weights, write_bundle, write_guarded
from ldct_ext.data.datasets import Teacher, fits_cache
from ldct_ext.data.pairing import Case
from ldct_ext.denoiser.joints import check_inferer
from ldct_ext.denoiser.weights import GUARD_WEIGHTS, load_weights
from ldct_ext.errors import InputError
from ldct_ext.workflows.checkpoints import Checkpoints, saved_run
from ldct_ext.workflows.processes import leave_processes, rank
from ldct_ext.workflows.progress import Progress
from ldct_ext.workflows.settings import RunningConfig, running_config

logger = logging.getLogger(__name__)


def train() -> None:
    """Run the steps that remain of the running config's trainer."""
    with running_config("train.json") as config:
        _check_counts(config.settings)
        _adapt_stock_network(config)
        config.build("compute_device")
        settings, folder = config.settings, Path(str(config.build("output_dir")))
        saved = saved_run(folder, settings)

        torch.manual_seed(settings["seed"])
        network = config.build("network")
        check_inferer(config.build("inferer"), network)
        if "guarded" in settings:
            publish = partial(write_guarded, folder, find_bundle(str(config.build("guarded"))), settings)
        else:
            publish = partial(write_bundle, folder, config.bundle, settings)

        if saved.get("iteration", 0) < settings["iterations"]:
            if settings["finetune"] and not saved:
                load_weights(network, _starting_weights(config))
            _run(config, folder, saved, publish)
        elif not rank():
            publish(saved["best"]["weights"])
            logger.info("All %d steps were already done; raise --iterations to go on", saved["iteration"])
    leave_processes()


def _run(config: RunningConfig, folder: Path, saved: dict[str, Any], publish: Callable[[Weights], None]) -> None:
    settings, split = config.settings, config.build("split")
    logger.info("%s", split.summary())
    trainer, validator = config.build("train#trainer"), config.build("validate#evaluator")
    if not rank():
        Progress(folder, settings, validator).attach(trainer)
    Checkpoints(
        folder,
        saved,
        settings,
        split.patients(),
        parts={name: config.build(name) for name in ("network", "average", "optimizer")},
        scheduler=config.build("lr_scheduler"),
        validator=validator,
        publish=publish,
        keep_best=not settings["contrast_weight"],  # or the best PSNR would pick the weights that keep least contrast
    ).attach(trainer)
    trainer.run()


def _starting_weights(config: RunningConfig) -> Path:
    settings = config.settings
    source = config.bundle if settings["finetune"] is True else Path(str(settings["finetune"]))
    name = GUARD_WEIGHTS if "guarded" in settings else "model.pt"
    return source / "models" / name if source.is_dir() else source


def _adapt_stock_network(config: RunningConfig) -> None:
    """MONAI's networks take neither HU nor a level, so one given as the whole model is trained by regression."""
    if type(config.build("network_def")).__module__.startswith("monai."):
        overlay = read_json(shipped_config("regression"))
        config.parser.update(overlay | {"backbone": config.settings["network_def"], "loss": config.settings["loss"]})
        logger.info("network_def is a plain network, so it is trained as the backbone of regression.json")
    config.parser.parse()  # forgets that network, which was built before the seed was set


def _check_counts(settings: Config) -> None:
    for name in ("iterations", "batch_size", "patch_size", "patch_uses", "val_interval"):
        if not isinstance(count := settings.get(name, 1), int) or count < 1:
            raise InputError(f"--{name} takes a whole number above 0, not {count!r}")


def load_teacher(bundle: str | None, cases: Sequence[Case], device: torch.device) -> Teacher | None:
    """It runs on a GPU only for data that are read at the start, since a forked worker cannot use one."""
    if not bundle:
        return None
    return load_denoiser(str(bundle), raw=True, device=str(device) if fits_cache(cases) else "cpu").one_slice
