"""The `ldct` command. Each subcommand imports its own work, so that `--help` is instant."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ldct_ext import __version__
from ldct_ext.errors import InputError, error_lines
from ldct_ext.startup import import_monai_quickly, reuse_freed_memory

BUNDLE_HELP = "ldct_ddpm (the default), cecdm, or a bundle's folder"


def _summarised(work: Callable[..., object], **options: Any) -> None:
    from ldct_ext.api import BatchError
    from ldct_ext.scans.batch import torchrun_rank

    started, leads = time.perf_counter(), torchrun_rank()[0] == 0
    try:
        summary = work(progress=True, shared=True, **options)
    except BatchError as error:
        if leads:
            print(error.summary, flush=True)
            sys.exit(error_lines(*error.summary.failures))
    else:
        if leads:
            print(f"{summary}, in {time.perf_counter() - started:.1f} s")


def _denoise(**options: Any) -> None:
    from ldct_ext.api import denoise

    _summarised(denoise, **options)


def _simulate(**options: Any) -> None:
    from ldct_ext.api import simulate

    _summarised(simulate, **options)


def _demo(**options: Any) -> None:
    from ldct_ext.demo import demo

    print(demo(**options))


def _evaluate(**options: Any) -> None:
    from ldct_ext.quality.evaluation import evaluate_folders

    print(evaluate_folders(**options))


def _qa(**options: Any) -> None:
    from ldct_ext.quality.qa import qa

    print(qa(**options))


def _bundle(name: str, target: Path) -> None:
    from ldct_ext.bundle import copy_bundle

    copy_bundle(name, target)
    print(f"Copied {name} to {target}")


def _retrofit(**options: Any) -> None:
    from ldct_ext.retrofit import retrofit

    retrofit(**options)
    print(f"Wrote the bundle {options['target']}")


def _add_model_options(add: Callable[..., object]) -> None:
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


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="ldct", description="Low-dose CT denoising. For research; not a medical device."
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., None], summary: str) -> Callable[..., object]:
        subparser = commands.add_parser(run.__name__[1:], help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    def scan_command(run: Callable[..., None], summary: str) -> Callable[..., object]:
        add = command(run, summary)
        add(
            "source", metavar="INPUT", type=Path, help="a DICOM file, a folder tree, or a NIfTI, NRRD or MetaImage file"
        )
        add("target", metavar="OUTPUT", type=Path, help="a folder, or for a volume a file of the same format")
        add("--overwrite", action="store_true", help="replace earlier output")
        return add

    add = scan_command(_denoise, "denoise CT scans")
    _add_model_options(add)

    add = scan_command(_simulate, "lower the dose of CT scans")
    add("--dose", type=float, required=True, metavar="D", help="the share of the scan's own dose, such as 0.25")
    add("--seed", type=int, default=0)

    add = command(_demo, "denoise a phantom and save a before-and-after picture")
    add("picture", nargs="?", type=Path, default=Path("ldct-demo.png"))
    add("--bundle", default="ldct_ddpm", metavar="NAME|DIR", help=BUNDLE_HELP)
    add("--overwrite", action="store_true", help="replace an existing picture")

    add = command(_evaluate, "compare the outputs of any methods with a reference")
    add("methods", nargs="+", metavar="[NAME=]PATH", help="each method's output")
    add("--reference", type=Path, required=True, help="the full-dose scans, or a data set of pairs")
    add("--input", dest="low", type=Path, help="the low-dose scans, unless the reference holds pairs")
    add("--output", dest="target", type=Path, required=True, help="the folder for the report and the CSV files")
    add("--protocol", default="redcnn", help="redcnn (the default), corediff, full, benchmark, or several with commas")
    add("--patients", help="only these patients, with commas")
    add("--dose", type=float, help="only this dose, of a set with several")
    add("--time", dest="times", action="append", metavar="NAME=SECONDS", help="a method's time a slice, to list")
    add("--overwrite", action="store_true", help="replace an earlier report")

    add = command(_qa, "test what a bundle does to CT numbers, noise, resolution and lesions")
    add("target", metavar="OUTPUT", type=Path, help="the folder for qa.html and qa.json")
    add("--scan", type=Path, help="a patient scan, to insert lesions into")
    add("--phantom", type=Path, help="a scan of a water or QA phantom")
    add("--slices", type=int, default=48, metavar="N", help="simulated slices for each test (default: 48)")
    add("--overwrite", action="store_true", help="replace an earlier report")
    _add_model_options(add)

    add = command(_bundle, "copy a bundle's folder, to train or change it")
    add("name", metavar="NAME", help="ldct_ddpm or cecdm")
    add("target", metavar="DIR", type=Path)

    add = command(_retrofit, "make a bundle of your own DiffusionModelUNet checkpoint")
    add("checkpoint", type=Path)
    add("model", metavar="MODEL.json", type=Path, help="the network's arguments and how it was trained")
    add("target", metavar="DIR", type=Path)
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(parser().parse_args(arguments))
    try:
        import_monai_quickly()
        reuse_freed_memory()
        options.pop("run")(**options)
    except (InputError, OSError) as error:
        sys.exit(error_lines(error))
    except KeyboardInterrupt:
        sys.exit(130)
