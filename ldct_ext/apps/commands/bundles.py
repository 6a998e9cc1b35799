"""The subcommands that make or change a bundle."""

from pathlib import Path
from typing import Any

from ldct_ext.apps.commands.options import add_model_options, command


def bundle(name: str, target: Path) -> None:
    from ldct_ext.bundle.writing import copy_bundle

    copy_bundle(name, target)
    print(f"Copied {name} to {target}")


def upgrade(folder: Path) -> None:
    from ldct_ext.bundle.upgrade import ORIGINALS, upgrade_bundle

    changed = upgrade_bundle(folder)
    if not changed:
        print(f"{folder} is already up to date")
        return
    print(f"Upgraded {', '.join(path.name for path in changed)}. The originals are in {folder / ORIGINALS}.")
    print("Your settings and parts were kept. Training gets today's rate schedule, weight average and patch sampling.")


def export(**options: Any) -> None:
    from ldct_ext.apps.export import export

    export(**options)
    print(f"Wrote {options['target']}")


def retrofit(**options: Any) -> None:
    from ldct_ext.apps.retrofit import retrofit

    retrofit(**options)
    print(f"Wrote the bundle {options['target']}")


def register(commands: Any) -> None:
    add = command(commands, bundle, "copy a bundle's folder, to train or change it")
    add("name", metavar="NAME", help="ldct_ddpm or cecdm")
    add("target", metavar="DIR", type=Path)

    add = command(commands, upgrade, "rewrite a bundle or run of an earlier version, for `monai.bundle run`")
    add("folder", metavar="DIR", type=Path)

    add = command(commands, export, "write the whole denoiser, HU in and HU out, as ONNX or TorchScript")
    add("target", metavar="OUT.onnx|OUT.ts", type=Path)
    add("--overwrite", action="store_true", help="replace an existing file")
    add_model_options(add)

    add = command(commands, retrofit, "make a bundle of your own DiffusionModelUNet checkpoint")
    add("checkpoint", type=Path)
    add("model", metavar="MODEL.json", type=Path, help="the network's arguments and how it was trained")
    add("target", metavar="DIR", type=Path)
