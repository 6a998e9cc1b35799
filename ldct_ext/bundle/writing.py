"""Write and copy bundles."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch

from ldct_ext.bundle.files import (
    FADING_OUTPUT,
    MIRROR_PADDING,
    Config,
    configs_in,
    find_bundle,
    read_config,
    read_json,
    resuming_config,
    write_bytes,
    write_json,
)
from ldct_ext.bundle.format1 import upgraded
from ldct_ext.denoiser.weights import GUARD_WEIGHTS
from ldct_ext.errors import InputError
from ldct_ext.scans.staging import staged

Weights = Mapping[str, torch.Tensor]
MODEL_KEYS = ("name", "network_def", "inferer", "guard")
COMMON = ("configs/*.conf", "scripts/**/*.py", "LICENSE")
SHAREABLE = (*COMMON, "models/model.pt", f"models/{GUARD_WEIGHTS}", "docs/*.md")
# Settings that may name a patient, outright or in a path, and what stands in for each.
PRIVATE = {"held_out": None, "patients": None, "dataset_dir": "", "dataset": "", "output_dir": "output"}
PRIVATE |= {"log_dir": "output", "bundle_root": ".", "teacher": None, "guarded": "@bundle_root"}
WIRING = re.compile(r"""[@$%][^'"]*""")  # a reference, or an expression that quotes no text
REFERENCE = re.compile(r"@(\w+)")


def copy_bundle(bundle: str | Path, target: Path) -> None:
    """Copy what is needed to run and train the bundle, in today's format, and nothing about patients."""
    if target.exists():
        raise InputError(f"{target}: already exists")
    with staged(target) as folder:
        _copy_files(find_bundle(bundle), folder, SHAREABLE)
        _copy_configs(find_bundle(bundle), folder)


def write_bundle(target: Path, template: Path, config: Mapping[str, Any], weights: Weights) -> None:
    """Make `target` a bundle that runs `weights` under the model settings of the training `config`."""
    metadata = read_json(template / "configs" / "metadata.json")
    metadata |= {"name": config["name"], "data_source": "Trained by the user: see configs/train.json"}
    formats = metadata["network_data_format"]
    formats["inputs"]["image"] |= config.get("input_format", {})
    if not config.get("contrast_weight"):
        formats["outputs"]["pred"] |= FADING_OUTPUT
    inference = upgraded(read_config(template / "configs" / "inference.json")) | _with_references(config, MODEL_KEYS)
    if "RandFieldEdged" not in str(config["train"]):  # the network never saw padding
        transforms = inference["preprocessing"]["transforms"]
        transforms[:] = [MIRROR_PADDING if "InRanged" in str(transform) else transform for transform in transforms]

    write_json(target / "configs" / "metadata.json", metadata)
    write_json(target / "configs" / "inference.json", inference)
    _write_run_config(target, config)
    guard_files = [f"models/{GUARD_WEIGHTS}"] if config["guard"] else []
    _copy_files(template, target, [*COMMON, "configs/evaluate.json", *guard_files])
    _write_weights(target / "models" / "model.pt", weights)


def write_guarded(target: Path, guarded: Path, config: Mapping[str, Any], weights: Weights) -> None:
    """Make `target` a copy of the bundle `guarded`, with the guard of the training `config` in it."""
    _copy_files(guarded, target, [pattern for pattern in SHAREABLE if GUARD_WEIGHTS not in pattern])
    _copy_configs(guarded, target, guard=config["guard"])
    _write_run_config(target, config)
    _write_weights(target / "models" / GUARD_WEIGHTS, weights)


def _copy_files(source: Path, target: Path, patterns: Iterable[str]) -> None:
    for path in [path for pattern in patterns for path in source.glob(pattern)]:
        write_bytes(target / path.relative_to(source), path.read_bytes())


def _copy_configs(source: Path, target: Path, **model: Any) -> None:
    for path, original in configs_in(source).items():
        config = _anonymous(upgraded(original)) | (model if path.stem in ("train", "inference") else {})
        if config == original:
            write_bytes(target / "configs" / path.name, path.read_bytes())
        else:
            write_json(target / "configs" / path.name, config)


def _anonymous(value: Any, name: str = "") -> Any:
    """A config without the names of patients, and without paths, which often hold them."""
    if name in ("network_def", "backbone") or WIRING.fullmatch(str(value)):
        return value
    if isinstance(value, dict):
        return {key: _anonymous(part, re.split("#|::", key)[-1]) for key, part in value.items()}
    if name in PRIVATE:
        return PRIVATE[name]
    if name == "finetune":  # what it started from lives on in the bundle's own weights
        return bool(value)
    if isinstance(value, list):
        return [_anonymous(part) for part in value]
    is_path = isinstance(value, str) and any(kind(value).is_absolute() for kind in (PurePosixPath, PureWindowsPath))
    return "." if is_path else value


def _write_run_config(target: Path, config: Mapping[str, Any]) -> None:
    write_json(resuming_config(target, config), {**config, "held_out": None})  # it names patients


def _write_weights(path: Path, weights: Weights) -> None:
    with staged(path) as partial:
        torch.save({key: tensor.cpu().contiguous() for key, tensor in weights.items()}, partial)


def _with_references(config: Mapping[str, Any], keys: Iterable[str]) -> Config:
    """Those keys of the config, and every other that they refer to."""
    chosen = {key: config[key] for key in keys}
    missing = set(REFERENCE.findall(json.dumps(chosen, default=str))) - set(chosen)
    return _with_references(config, [*chosen, *sorted(missing)]) if missing else chosen
