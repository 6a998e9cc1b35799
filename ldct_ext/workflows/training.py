"""What `python -m monai.bundle run training` runs."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from ldct_ext.bundle.files import Config, read_json, shipped_config
from ldct_ext.bundle.loading import load_denoiser
from ldct_ext.bundle.writing import write_bundle, write_guarded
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
        _adapt_stock_network(config)
        settings = config.settings
        _check_counts(settings)
        folder, trains_guard = Path(str(config.build("output_dir"))), "guarded" in settings
        saved = saved_run(folder, settings)
        if trains_guard:
            publish = partial(write_guarded, folder, str(config.build("guarded")), settings["guard"])
        else:
            publish = partial(write_bundle, folder, config.bundle, settings)  # type: ignore[assignment]

        config.build("compute_device")
        torch.manual_seed(settings["seed"])
        network = config.build("network")
        check_inferer(config.build("inferer"), network)
        if settings["finetune"] and not saved:
            source = config.bundle if settings["finetune"] is True else Path(str(settings["finetune"]))
            load_weights(
                network,
                source / "models" / (GUARD_WEIGHTS if trains_guard else "model.pt") if source.is_dir() else source,
            )

        if saved.get("iteration", 0) >= settings["iterations"]:
            if not rank():
                publish(saved["best"]["weights"])
            logger.info("All %d steps were already done; raise --iterations to go on", saved["iteration"])
        else:
            split = config.build("split")
            logger.info("%s", split.summary())
            trainer, validator = config.build("train#trainer"), config.build("validate#evaluator")
            if not rank():
                Progress(folder, settings, validator).attach(trainer)
            parts = {name: config.build(name) for name in ("network", "average", "optimizer")}
            # The best PSNR would be that of the weights which keep the least contrast.
            keep_best = not settings["contrast_weight"]
            scheduler = config.build("lr_scheduler")
            Checkpoints(
                folder, saved, settings, split.patients(), parts, scheduler, validator, publish, keep_best
            ).attach(trainer)
            trainer.run()
    leave_processes()


def _adapt_stock_network(config: RunningConfig) -> None:
    """MONAI's networks take neither HU nor a level, so one given as the whole model is trained by regression."""
    declared = config.settings["network_def"]
    if type(config.build("network_def")).__module__.startswith("monai."):
        config.parser.update(read_json(shipped_config("regression")) | {"backbone": declared})
        config.parser.parse()
        logger.info("network_def is a plain network, so it is trained as the backbone of regression.json")


def _check_counts(settings: Config) -> None:
    for name in ("iterations", "batch_size", "patch_size", "val_interval"):
        if not isinstance(settings[name], int) or settings[name] < 1:
            raise InputError(f"--{name} takes a whole number above 0, not {settings[name]!r}")


def load_teacher(bundle: str | None, cases: Sequence[Case], device: torch.device) -> Teacher | None:
    """It runs on a GPU only for data that are read at the start, since a forked worker cannot use one."""
    if not bundle:
        return None
    return load_denoiser(str(bundle), raw=True, device=str(device) if fits_cache(cases) else "cpu").one_slice
