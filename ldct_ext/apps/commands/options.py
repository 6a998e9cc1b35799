"""What several subcommands share."""

from collections.abc import Callable
from typing import Any

Add = Callable[..., object]
BUNDLE_HELP = "ldct_ddpm (the default), cecdm, or a bundle's folder"


def command(commands: Any, run: Callable[..., None], summary: str) -> Add:
    """Declare the subcommand that is named after `run`, and return the function that adds its arguments."""
    subparser = commands.add_parser(run.__name__, help=summary, description=summary)
    subparser.set_defaults(run=run)
    return subparser.add_argument


def add_model_options(add: Add) -> None:
    add("--bundle", default="ldct_ddpm", metavar="NAME|DIR", help=BUNDLE_HELP)
    add("--strength", type=float, metavar="S", help="from 0 (the input) to 1 (the default)")
    add(
        "--raw",
        action="store_true",
        default=None,
        help="the sampler's own output: smoother, but it fades small lesions",
    )
    add("--device", metavar="D", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--batch-size", type=int, metavar="N", help="slices at a time")
    add("--sampler", help="ddpm, ddim, dpmsolver1, dpmsolver2, dpmsolver++ or unipc; for cecdm, improved or plain")
    add("--start", type=int, metavar="N", help="the level to start from; 1000 is pure noise")
    add("--steps", type=int, metavar="K", help="network calls")
    add("--invert", action="store_true", default=None, help="start from the DDIM inversion of the input")
