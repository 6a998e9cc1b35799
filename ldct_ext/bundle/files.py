"""Where bundles are, and their configs as plain data."""

import json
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


def find_bundle(bundle: str | Path) -> Path:
    root = SHIPPED / bundle if isinstance(bundle, str) and bundle in NAMES else Path(bundle)
    if not (root / "configs" / "inference.json").is_file():
        raise InputError(f"{bundle}: not a bundle; give {', '.join(NAMES)} or a folder with configs/inference.json")
    return root


def shipped_config(name: str) -> Path:
    return SHIPPED / NAMES[0] / "configs" / f"{name}.json"


def read_json(path: Path) -> Config:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot be read as a config: {one_line(error)}") from error


def read_config(*paths: Path) -> Config:
    """The first config, with the others laid over it as MONAI lays them, and its macros resolved."""
    from monai.bundle import ConfigParser

    try:
        parser = ConfigParser(ConfigParser.load_config_files(paths))
        parser.resolve_macro_and_relative_ids()
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"{paths[-1]}: cannot be read as a config: {one_line(error)}") from error
    return parser.get()


def write_json(path: Path, config: Mapping[str, Any]) -> None:
    write_bytes(path, json.dumps(config, indent=4).encode() + b"\n")


def write_bytes(path: Path, content: bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(content)
