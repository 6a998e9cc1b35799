"""Migrate format 1 (versions 0.1 and 0.2). The user's settings stay, and the wiring around them is renewed."""

import json
from pathlib import Path
from typing import Any

import torch

from ldct_ext.bundle.files import Config, find_bundle, read_config, read_json, shipped_config, write_json
from ldct_ext.denoiser.weights import read_checkpoint
from ldct_ext.errors import InputError
from ldct_ext.scans.staging import staged

FORMAT = 2  # of last.pt
RENAMED = {
    "ldct_ext.diffusion.RegressionInferer": "SimpleInferer",
    "ldct_ext.training.Muon": "ldct_ext.workflows.optimizer.Muon",
    "ldct_ext.training.psnr_gain": "ldct_ext.workflows.validation.psnr_gain",
    'top_share"': 'share_from_top"',
}
# The module that each kind of config entered by, and the keys of it that were wiring.
WIRING = {
    "inference": ("ldct_ext.workflows import infer", {"denoiser", "dataset", "evaluator", "inference"}),
    "evaluate": ("ldct_ext.quality.evaluation import", {"denoiser", "validate", "evaluation"}),
    "train": ("ldct_ext.training import", {"folder", "split", "network", "average", "train", "validate", "training"}),
}


def upgraded(config: Config) -> Config:
    """Any config or overlay, in today's format."""
    text = json.dumps(config)
    for old, new in RENAMED.items():
        text = text.replace(old, new)
    config = json.loads(text)
    if "ldct_ext.training.GuardFolder" in text:
        return _guard_training(config)
    for name, (entry, wiring) in WIRING.items():
        if any(entry in line for line in config.get("imports", [])):
            return _rewired(config, name, wiring)
    if "train#inferer#skew" in config and _is_compound(config):
        config.setdefault("train#inferer#score_noise", True)
    return config


def _rewired(old: Config, name: str, wiring: set[str]) -> Config:
    new = read_config(shipped_config(name))
    imports = [*new["imports"], *(line for line in old["imports"] if WIRING[name][0] not in line)]
    new |= {key: value for key, value in old.items() if key not in wiring} | {"imports": imports}
    if name == "inference":  # these networks were not trained on the edge of a field of view
        new["preprocessing"]["transforms"] = [{"_target_": "ldct_ext.transforms.MirrorPaddingd", "keys": "image"}]
    if name == "train":
        new["contrast_weight"] = 0
        new["train"]["inferer"] = inferer = old["train"]["inferer"]
        if "NoisingInferer" in str(inferer):
            inferer["score_noise"] = _is_compound(old)
        new["train"]["handlers"] += _users_own(old["train"]["handlers"])
        new["train"]["preprocessing"]["transforms"] += _users_own(old["train"]["preprocessing"]["transforms"])
        new["validate"]["key_metric"] = old["validate"]["key_metric"]
    return new


def _guard_training(old: Config) -> Config:
    """The overlay guard.json, or the whole config of a run that used it."""
    overlay = shipped_config("guard")
    whole = "imports" in old
    new = read_config(shipped_config("train"), overlay) if whole else read_json(overlay)
    settings = {key: value for key, value in old.items() if key in new and not isinstance(value, dict | list)}
    return (
        new
        | {key: value for key, value in settings.items() if key != "network"}
        | ({"guard": old["guard"]} if whole else {})
    )


def _is_compound(config: Config) -> bool:
    return "CompoundLoss" in str(config.get("loss"))


def _users_own(parts: list[Any]) -> list[Any]:
    return [part for part in parts if "ldct_ext." not in str(part)]


def upgraded_checkpoint(path: Path) -> dict[str, Any]:
    saved = read_checkpoint(path)
    if saved.get("format") == 1:
        return saved | {"format": FORMAT, "config": upgraded(saved["config"])}
    if saved.get("format") != FORMAT:
        raise InputError(f"{path}: was written by a later version, or not by ldct's training")
    return saved


def upgrade_bundle(bundle: str | Path) -> list[Path]:
    """Rewrite a bundle's or a run's folder in place, each file whole, and return those that changed."""
    root, changed = find_bundle(bundle), []
    checkpoint = root / "models" / "last.pt"
    if checkpoint.exists() and read_checkpoint(checkpoint).get("format") != FORMAT:
        saved = upgraded_checkpoint(checkpoint)
        with staged(checkpoint) as partial:
            torch.save(saved, partial)
        changed.append(checkpoint)
    for path in sorted(root.glob("configs/*.json")):
        if (config := upgraded(old := read_json(path))) != old:
            write_json(path, config)
            changed.append(path)
    return changed
