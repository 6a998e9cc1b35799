"""Where bundles are, and their configs as plain data."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.staging import staged

Config = dict[str, Any]
PACKAGE = Path(__file__).parents[1]
# In a wheel, or in a checkout.
SHIPPED = PACKAGE / "bundles" if (PACKAGE / "bundles").is_dir() else PACKAGE.parent / "bundles"
NAMES = ("ldct_ddpm", "cecdm")
FADING_OUTPUT = {"channel_def": {"0": "full-dose estimate, with no guard: it fades faint lesions"}}
MIRROR_PADDING = {"_target_": "ldct_ext.transforms.MirrorPaddingd", "keys": "image"}


def find_bundle(bundle: str | Path) -> Path:
    root = SHIPPED / bundle if isinstance(bundle, str) and bundle in NAMES else Path(bundle)
    if not (root / "configs" / "inference.json").is_file():
        raise InputError(f"{bundle}: not a bundle; give {', '.join(NAMES)} or a folder with configs/inference.json")
    return root


def shipped_config(name: str) -> Path:
    return SHIPPED / NAMES[0] / "configs" / f"{name}.json"


def read_json(path: Path) -> Config:
    if not isinstance(content := _parsed(path), dict):
        raise InputError(f"{path}: cannot be read as a config: it is not a JSON object")
    return content


def _parsed(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as a config: {one_line(error)}") from error


def resuming_config(folder: Path, settings: Mapping[str, Any]) -> Path:
    """The config that resumes a run. In a guard's run, train.json is the guarded bundle's."""
    return folder / "configs" / ("train_guard.json" if "guarded" in settings else "train.json")


def read_config(*paths: Path) -> Config:
    """The first config, with the others laid over it as MONAI lays them, and its macros resolved."""
    from monai.bundle import ConfigParser

    try:
        parser = ConfigParser(ConfigParser.load_config_files(paths))
        parser.resolve_macro_and_relative_ids()
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"{paths[-1]}: cannot be read as a config: {one_line(error)}") from error
    return parser.get()


def configs_in(root: Path) -> dict[Path, Config]:
    """A bundle's configs, overlays and metadata, without the datalists, splits and notes that may lie beside them."""
    contents = {path: _parsed(path) for path in sorted(root.glob("configs/*.json"))}
    bases = [contents.get(root / "configs" / f"{name}.json") or {} for name in ("train", "inference", "evaluate")]
    names = {"name", *(name for base in bases for name in base)}
    return {path: content for path, content in contents.items() if _is_config(content, names)}


def _is_config(content: Any, names: set[str]) -> bool:
    if not isinstance(content, dict) or "validation" in content or "test" in content:
        return False
    training = content.get("training") or "$"  # in a config it holds expressions, and in a datalist scans
    if not str(training).lstrip("['\"").startswith(("$", "%", "@")):
        return False
    return any(re.split("#|::", key.lstrip("+"))[0] in names for key in content)


def write_json(path: Path, config: Mapping[str, Any]) -> None:
    write_bytes(path, json.dumps(config, indent=4).encode() + b"\n")


def write_bytes(path: Path, content: bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(content)
