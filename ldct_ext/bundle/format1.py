"""Translate the configs of versions 0.1 and 0.2. The user's settings and parts stay, and our wiring is renewed."""

import json
from typing import Any

from monai.bundle import ConfigParser

from ldct_ext.bundle.files import MIRROR_PADDING, Config, read_config, read_json, shipped_config

# The line that each kind of config entered by.
ENTRIES = {
    "inference": "$from ldct_ext.workflows import infer",
    "evaluate": "$from ldct_ext.quality.evaluation import evaluate",
    "train": "$from ldct_ext.training import train",
}
RENAMED = {
    "ldct_ext.denoiser.Denoiser": "ldct_ext.denoiser.module.Denoiser",
    "ldct_ext.diffusion.RegressionInferer": "SimpleInferer",
    "ldct_ext.quality.evaluation.": "ldct_ext.workflows.evaluation.",
    "ldct_ext.training.Muon": "ldct_ext.workflows.optimizer.Muon",
    "ldct_ext.training.psnr_gain": "ldct_ext.workflows.validation.psnr_gain",
    "ldct_ext.workflows.ScanEvaluator": "ldct_ext.workflows.inference.ScanEvaluator",
    "ldct_ext.workflows.inference_jobs": "ldct_ext.workflows.inference.inference_jobs",
    '"$@folder.device"': '"@compute_device"',
    "@folder.device": "@compute_device",
    'top_share"': 'share_from_top"',
}
BOTH = ["image", "label"]
TRANSFORMS: dict[str, list[Config]] = {
    "RandBodyPatch": [{"_target_": "ldct_ext.transforms.RandReconstructiond", "resample_prob": 0}],
    "RandDropNeighbours": [{"_target_": "ldct_ext.transforms.RandDropNeighboursd"}],
    "RandLesion": [{"_target_": "ldct_ext.transforms.RandLesiond"}],
    "RandLowDose": [{"_target_": "ldct_ext.transforms.RandLowDosed"}],
    "RandOrientation": [
        {"_target_": "RandFlipd", "keys": BOTH, "prob": 0.5, "spatial_axis": 0},
        {"_target_": "RandRotate90d", "keys": BOTH, "prob": 0.75},
    ],
    "ToImageAndLabel": [],
}
# What today's config declares for itself. The rest of an old one is laid over it.
WIRING = {
    *("imports", "folder", "network", "average", "split#_requires_", "train#dataloader#first"),
    *("train#dataset#neighbours", "train#dataset#teacher", "train#dataset#device", "validate#dataset#neighbours"),
    *("train#trainer#network", "train#trainer#prepare_batch", "train#trainer#decollate"),
    "train#trainer#train_handlers",
    "validate#evaluator#decollate",
}
GUARD_WIRING = {"folder", "network", "inferer", "loss", "validate"}


def upgraded(config: Config) -> Config:
    """Any config or overlay, in today's format."""
    text = json.dumps(config)
    if "ldct_ext.training.GuardFolder" in text:
        return _guard_training(config)
    for old, new in RENAMED.items():
        text = text.replace(old, new)
    config = _translated(json.loads(text))
    for name, entry in ENTRIES.items():
        if entry in config.get("imports", []):
            return _rewired(config, name)
    if "train#inferer#skew" in config and _scores_noise(config):
        config.setdefault("train#inferer#score_noise", True)
    return config


def _translated(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _translated(value) for key, value in node.items()}
    if isinstance(node, list):
        return [new for part in node for new in _successors(_translated(part))]
    return node


def _successors(part: Any) -> list[Any]:
    """What takes an item's place in a list of transforms or handlers."""
    module, _, name = str(part.get("_target_") if isinstance(part, dict) else "").rpartition(".")
    if module == "ldct_ext.training":  # train#standard_handlers now do their work
        return []
    if module == "ldct_ext.data.transforms" and name in TRANSFORMS:
        arguments = {"label_share" if key == "kept" else key: value for key, value in part.items()}
        arguments.pop("soft_tissue_share", None)
        return [arguments | successor for successor in TRANSFORMS[name]]
    return [part]


def _rewired(old: Config, name: str) -> Config:
    new = read_config(shipped_config(name))
    new["imports"] += [line for line in old["imports"] if line != ENTRIES[name]]
    _lay_over(new, old)
    if name == "inference":  # these networks were not trained on the edge of a field of view
        new["preprocessing"]["transforms"] = [MIRROR_PADDING]
    if name == "train":
        new["contrast_weight"] = 0
        inferer = new["train"]["inferer"]
        if "NoisingInferer" in str(inferer):
            inferer["score_noise"] = _scores_noise(old)
    return new


def _lay_over(new: Config, old: Config, path: str = "") -> None:
    """The model and the other parts that a user chooses are taken whole. Ours that hold wiring are merged."""
    merged = ("denoiser", "evaluator", "split", "train", "validate", "dataset", "dataloader", "trainer")
    for key, value in old.items():
        if path + key in WIRING:
            continue
        if key in merged and isinstance(value, dict) and value.get("_target_") == new.get(key, {}).get("_target_"):
            _lay_over(new.setdefault(key, {}), value, f"{path}{key}#")
        else:
            new[key] = value


def _scores_noise(config: Config) -> bool:
    """In format 1 the loss decided that."""
    return "CompoundLoss" in str(config.get("loss"))


def _guard_training(old: Config) -> Config:
    """The overlay guard.json, or the whole config of a run that used it. Both give a run the same settings."""
    overlay = read_json(shipped_config("guard"))
    del overlay["guard"]  # it was the bundle's own
    if "imports" not in old:
        return overlay | {key: value for key, value in old.items() if key.split("#")[0] not in GUARD_WIRING | {"train"}}
    settings = {key: value for key, value in old.items() if key not in GUARD_WIRING | {"network_def"}}
    parser = ConfigParser(upgraded(settings))
    parser.update({key: settings.get(key, value) for key, value in overlay.items()})
    return parser.get()
