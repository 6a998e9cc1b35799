"""Find, load, copy and write MONAI bundles."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from ldct_ext.denoiser.module import GUARD_WEIGHTS, Denoiser
from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.staging import staged
from ldct_ext.workflows.settings import plain_errors, with_references

PACKAGE = Path(__file__).parent
# In a wheel, or in a checkout.
SHIPPED = PACKAGE / "bundles" if (PACKAGE / "bundles").is_dir() else PACKAGE.parent / "bundles"
NAMES = ("ldct_ddpm", "cecdm")
MODEL_KEYS = ("name", "network_def", "inferer", "guard")
INHERITED = ("configs/evaluate.json", "configs/logging.conf", "LICENSE", f"models/{GUARD_WEIGHTS}")


def find_bundle(bundle: str | Path) -> Path:
    root = SHIPPED / bundle if isinstance(bundle, str) and bundle in NAMES else Path(bundle)
    if not (root / "configs" / "inference.json").is_file():
        raise InputError(f"{bundle}: not a bundle; give {', '.join(NAMES)} or a folder with configs/inference.json")
    return root


def read_config(*paths: Path) -> dict[str, Any]:
    """The first config, with the others laid over it."""
    parser = ConfigParser({})
    for path in paths:
        try:
            parser.update(json.loads(path.read_bytes()))
        except (OSError, ValueError, KeyError, AttributeError) as error:
            raise InputError(f"{path}: cannot be read as a config: {one_line(error)}") from error
    return parser.get()


def load_denoiser(
    bundle: str | Path = NAMES[0],
    *,
    strength: float | None = None,
    raw: bool | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    **sampling: Any,
) -> Denoiser:
    """Build the denoiser that a bundle's inference.json declares. A setting left as None keeps the bundle's own.

    Args:
        sampling: settings of the bundle's inferer, such as sampler, start, steps and invert.
    """
    root = find_bundle(bundle)
    config = read_config(root / "configs" / "inference.json")
    settings = {"bundle_root": str(root), "strength": strength, "raw": raw, "device": device, "batch_size": batch_size}
    config |= {key: value for key, value in settings.items() if value is not None}
    for key, value in sampling.items():
        if value is not None:
            if key not in config["inferer"]:
                raise InputError(f"bundle {config['name']} has no setting '{key}'")
            config["inferer"][key] = value
    with plain_errors():
        return ConfigParser(config).get_parsed_content("denoiser")


def copy_bundle(bundle: str | Path, target: Path) -> None:
    if target.exists():
        raise InputError(f"{target}: already exists")
    with staged(target) as folder:
        shutil.copytree(find_bundle(bundle), folder, copy_function=shutil.copyfile)


def write_bundle(target: Path, template: Path, config: Mapping[str, Any], weights: Mapping[str, torch.Tensor]) -> None:
    """Make `target` a bundle that runs `weights` under the model settings of the training `config`."""
    inference = read_config(template / "configs" / "inference.json") | with_references(config, MODEL_KEYS)
    metadata = read_config(template / "configs" / "metadata.json")
    metadata |= {"name": config["name"], "data_source": "Trained by the user: see configs/train.json"}
    metadata["network_data_format"]["inputs"]["image"] |= config.get("input_format", {})
    training = {key: value for key, value in config.items() if key != "_meta_"}
    training["held_out"] = None  # it names patients
    files = {
        Path(f"configs/{name}.json"): json_bytes(content)
        for name, content in {"metadata": metadata, "train": training, "inference": inference}.items()
    }
    files |= {Path(name): (template / name).read_bytes() for name in INHERITED if (template / name).exists()}
    write_files(target, files, "model.pt", weights)


def json_bytes(config: Mapping[str, Any]) -> bytes:
    return json.dumps(config, indent=4).encode() + b"\n"


def write_files(target: Path, files: Mapping[Path, bytes], name: str, weights: Mapping[str, torch.Tensor]) -> None:
    """Write each file whole, and last the weights, as models/`name`."""
    for relative, content in files.items():
        with staged(target / relative) as path:
            path.write_bytes(content)
    with staged(target / "models" / name) as path:
        torch.save({key: tensor.cpu().contiguous() for key, tensor in weights.items()}, path)
