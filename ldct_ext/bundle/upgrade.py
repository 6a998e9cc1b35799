"""Bring a bundle's or a run's folder to today's format."""

from pathlib import Path
from typing import Any

import torch

from ldct_ext.bundle.files import (
    FADING_OUTPUT,
    Config,
    configs_in,
    find_bundle,
    read_json,
    resuming_config,
    shipped_config,
    write_bytes,
    write_json,
)
from ldct_ext.bundle.format1 import upgraded
from ldct_ext.denoiser.weights import read_checkpoint
from ldct_ext.errors import InputError
from ldct_ext.scans.staging import staged

FORMAT = 2
LAST = Path("models", "last.pt")
ORIGINALS = "before_upgrade"


def upgraded_checkpoint(path: Path) -> dict[str, Any]:
    saved = read_checkpoint(path)
    if saved.get("format") == 1:
        return saved | {"format": FORMAT, "config": upgraded(saved["config"])}
    if saved.get("format") != FORMAT:
        raise InputError(f"{path}: was written by a later version, or not by ldct's training")
    return saved


def upgrade_bundle(bundle: str | Path) -> list[Path]:
    """Rewrite the folder in place, each file whole and with its original kept, and return the files that changed."""
    root = find_bundle(bundle)
    configs = {path: new for path, old in configs_in(root).items() if (new := upgraded(old)) != old}
    metadata = root / "configs" / "metadata.json"
    if root / "configs" / "inference.json" in configs and metadata.exists():
        configs[metadata] = _described_anew(read_json(metadata))
    is_old_run = (root / LAST).exists() and read_checkpoint(root / LAST).get("format") != FORMAT
    saved = upgraded_checkpoint(root / LAST) if is_old_run else None
    changed = [*configs, *([root / LAST] if saved else [])]
    for path in changed:
        write_bytes(root / ORIGINALS / path.relative_to(root), path.read_bytes())
    for path, config in configs.items():
        write_json(path, config)
    if saved:
        if not resuming_config(root, saved["config"]).exists():
            write_json(resuming_config(root, saved["config"]), saved["config"] | {"held_out": None})
        with staged(root / LAST) as partial:
            torch.save(saved, partial)
    return changed


def _described_anew(metadata: Config) -> Config:
    """MONAI's exports now call the network on one slice, and still leave out the guard that these networks need."""
    formats = read_json(shipped_config("metadata"))["network_data_format"]
    formats["outputs"]["pred"] |= FADING_OUTPUT
    return metadata | {"network_data_format": formats}
