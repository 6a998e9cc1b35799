"""The subcommands that make or change a bundle."""

from pathlib import Path
from typing import Any

from ldct_ext.apps.commands.options import command


def bundle(name: str, target: Path) -> None:
    from ldct_ext.bundle import copy_bundle

    copy_bundle(name, target)
    print(f"Copied {name} to {target}")


def retrofit(**options: Any) -> None:
    from ldct_ext.apps.retrofit import retrofit

    retrofit(**options)
    print(f"Wrote the bundle {options['target']}")


def register(commands: Any) -> None:
    add = command(commands, bundle, "copy a bundle's folder, to train or change it")
    add("name", metavar="NAME", help="ldct_ddpm or cecdm")
    add("target", metavar="DIR", type=Path)

    add = command(commands, retrofit, "make a bundle of your own DiffusionModelUNet checkpoint")
    add("checkpoint", type=Path)
    add("model", metavar="MODEL.json", type=Path, help="the network's arguments and how it was trained")
    add("target", metavar="DIR", type=Path)
