"""Write and copy bundles."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from ldct_ext.bundle.files import Config, find_bundle, read_config, read_json, write_bytes, write_json
from ldct_ext.bundle.upgrade import upgraded
from ldct_ext.denoiser.weights import GUARD_WEIGHTS
from ldct_ext.errors import InputError
from ldct_ext.scans.staging import staged

Weights = Mapping[str, torch.Tensor]
MODEL_KEYS = ("name", "network_def", "inferer", "guard")
INHERITED = ("configs/evaluate.json", "configs/logging.conf", "LICENSE", f"models/{GUARD_WEIGHTS}")
SHAREABLE = ("configs/*.conf", "models/model.pt", f"models/{GUARD_WEIGHTS}", "docs/*.md", "scripts/**/*.py", "LICENSE")
# Settings that may name a patient, outright or in a path, and what stands in for each.
PRIVATE = {"held_out": None, "patients": None, "dataset_dir": "", "output_dir": "output", "bundle_root": "."}
REFERENCE = re.compile(r"@(\w+)")


def copy_bundle(bundle: str | Path, target: Path) -> None:
    """Copy what is needed to run and train the bundle, in today's format, and nothing about patients."""
    if target.exists():
        raise InputError(f"{target}: already exists")
    with staged(target) as folder:
        _copy(find_bundle(bundle), folder)


def _copy(source: Path, target: Path, changes: Config | None = None) -> None:
    for path in (path for pattern in SHAREABLE for path in source.glob(pattern)):
        write_bytes(target / path.relative_to(source), path.read_bytes())
    for path in source.glob("configs/*.json"):
        original = read_json(path)
        if _lists_patients(original):
            continue
        config = upgraded(original)
        config |= {key: blank for key, blank in PRIVATE.items() if key in config}
        config |= changes if changes and path.stem in ("train", "inference") else {}
        if config == original:
            write_bytes(target / "configs" / path.name, path.read_bytes())
        else:
            write_json(target / "configs" / path.name, config)


def _lists_patients(content: Config) -> bool:
    """A datalist or a split. In a config, "training" holds expressions."""
    return "validation" in content or "test" in content or not re.search("[$%]", str(content.get("training", "$")))


def write_bundle(target: Path, template: Path, config: Mapping[str, Any], weights: Weights) -> None:
    """Make `target` a bundle that runs `weights` under the model settings of the training `config`."""
    metadata = read_json(template / "configs" / "metadata.json")
    metadata |= {"name": config["name"], "data_source": "Trained by the user: see configs/train.json"}
    formats = metadata["network_data_format"]
    formats["inputs"]["image"] |= config.get("input_format", {})
    if not config.get("contrast_weight"):
        formats["outputs"]["pred"]["channel_def"] = {"0": "full-dose estimate, with no guard: it fades faint lesions"}
    inference = upgraded(read_config(template / "configs" / "inference.json")) | _with_references(config, MODEL_KEYS)
    write_json(target / "configs" / "metadata.json", metadata)
    write_json(target / "configs" / "train.json", {**config, "held_out": None})  # it names patients
    write_json(target / "configs" / "inference.json", inference)
    for name in INHERITED:
        if (template / name).exists():
            write_bytes(target / name, (template / name).read_bytes())
    _write_weights(target / "models" / "model.pt", weights)


def write_guarded(target: Path, guarded: str | Path, guard: Config, weights: Weights) -> None:
    """Make `target` a copy of the bundle `guarded`, with a new guard in it."""
    _copy(find_bundle(guarded), target, {"guard": guard})
    _write_weights(target / "models" / GUARD_WEIGHTS, weights)


def _write_weights(path: Path, weights: Weights) -> None:
    with staged(path) as partial:
        torch.save({key: tensor.cpu().contiguous() for key, tensor in weights.items()}, partial)


def _with_references(config: Mapping[str, Any], keys: Iterable[str]) -> Config:
    """Those keys of the config, and every other that they refer to."""
    chosen = {key: config[key] for key in keys}
    missing = set(REFERENCE.findall(json.dumps(chosen, default=str))) - set(chosen)
    return _with_references(config, [*chosen, *missing]) if missing else chosen
