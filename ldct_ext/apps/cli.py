"""The `ldct` command."""

import argparse
import sys
from collections.abc import Sequence

from ldct_ext import __version__
from ldct_ext.apps.commands import bundles, evaluate, node, quality, scans
from ldct_ext.apps.startup import unused_packages_hidden
from ldct_ext.denoiser.memory import reuse_freed_memory
from ldct_ext.errors import InputError, error_lines


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="ldct", description="Low-dose CT denoising. For research; not a medical device."
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    for group in (scans, quality, evaluate, node, bundles):
        group.register(commands)
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(parser().parse_args(arguments))
    try:
        reuse_freed_memory()
        with unused_packages_hidden():
            options.pop("run")(**options)
    except (InputError, OSError) as error:
        sys.exit(error_lines(error))
    except KeyboardInterrupt:
        sys.exit(130)
