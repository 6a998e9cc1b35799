"""`ldct evaluate`."""

from pathlib import Path
from typing import Any

from ldct_ext.apps.commands.options import command


def evaluate(**options: Any) -> None:
    from ldct_ext.evaluation.folders import evaluate_folders

    print(evaluate_folders(**options))


def register(commands: Any) -> None:
    add = command(commands, evaluate, "compare the outputs of any methods with a reference")
    add("methods", nargs="+", metavar="[NAME=]PATH", help="each method's output")
    add("--reference", type=Path, required=True, help="the full-dose scans, or a data set of pairs")
    add("--input", dest="low", type=Path, help="the low-dose scans, unless the reference holds pairs")
    add("--output", dest="target", type=Path, required=True, help="the folder for the report and the CSV files")
    add("--protocol", default="redcnn", help="redcnn (the default), corediff, full, benchmark, or several with commas")
    add("--patients", help="only these patients, with commas")
    add("--dose", type=float, help="only this dose, of a set with several")
    add("--time", dest="times", action="append", metavar="NAME=SECONDS", help="a method's time a slice, to list")
    add("--overwrite", action="store_true", help="replace an earlier report")
