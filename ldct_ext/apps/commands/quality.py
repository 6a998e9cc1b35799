"""`ldct demo`, `ldct compare` and `ldct qa`."""

from pathlib import Path
from typing import Any

from ldct_ext.apps.commands.options import BUNDLE_HELP, add_model_options, command


def demo(**options: Any) -> None:
    from ldct_ext.apps.demo import demo

    print(demo(**options))


def compare(**options: Any) -> None:
    from ldct_ext.apps.compare import compare

    print(compare(**options))


def qa(**options: Any) -> None:
    from ldct_ext.qa.report import qa

    print(qa(**options))


def shares(text: str) -> list[float]:
    return [float(share) for share in text.split(",")]


def register(commands: Any) -> None:
    add = command(commands, demo, "denoise a phantom and save a before-and-after picture")
    add("picture", nargs="?", type=Path, default=Path("ldct-demo.png"))
    add("--bundle", default="ldct_ddpm", metavar="NAME|DIR", help=BUNDLE_HELP)
    add("--overwrite", action="store_true", help="replace an existing picture")

    add = command(commands, compare, "write a page that shows a scan before and after denoising")
    add("before", metavar="BEFORE", type=Path, help="the scan as it was: DICOM or a volume file")
    add("after", metavar="AFTER", type=Path, help="the same scan, denoised")
    add("page", metavar="OUT.html", type=Path)
    add("--slices", type=int, nargs=2, metavar=("FIRST", "LAST"), help="show only these slices, counted from 1")
    add("--overwrite", action="store_true", help="replace an existing page")

    add = command(commands, qa, "test what a bundle does to CT numbers, noise, resolution and lesions")
    add("target", metavar="OUTPUT", type=Path, help="the folder for qa.html and qa.json")
    add("--scan", type=Path, help="a patient scan, to insert lesions into")
    add("--doses", type=shares, metavar="D,D,...", help="shares of that scan's dose to simulate, such as 1,0.5,0.25")
    add("--phantom", type=Path, help="a scan of a water or QA phantom")
    add("--slices", type=int, metavar="N", help="of the simulated phantom (default: 48, or 16 beside your scans)")
    add("--overwrite", action="store_true", help="replace an earlier report")
    add_model_options(add)
