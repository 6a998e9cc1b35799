"""The AST-n paper's experiment: model x solver x regime x steps x inversion. Run it again to resume."""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from experiment import (
    Pairs,
    Training,
    add_training_options,
    budget,
    remembered,
    rms,
    run,
    trained,
    weights_of,
    write_table,
)
from matplotlib.figure import Figure
from torch import Tensor

from ldct_ext.bundle import load_denoiser
from ldct_ext.diffusion import ASTInferer
from ldct_ext.diffusion.solvers import SOLVERS, Noise
from ldct_ext.errors import InputError
from ldct_ext.evaluation.comparison import Row
from ldct_ext.reports.pictures import side_by_side
from ldct_ext.scans.dicom.series import grouped
from ldct_ext.workflows.mlflow_run import TrackedRun, can_track

AST, FROM_NOISE, DEFAULT = "AST-n", "from noise", "default"
TOP, MOST_STEPS_WITHOUT_NOISE = 1000, 150
DISTINCT_SOLVERS = [name for name in SOLVERS if name != "dpmsolver1"]  # which is DDIM
PAPER_MODELS: dict[str, Row] = {
    "conditioned": {},
    "unconditional": {"network_def#condition": "none", "network_def#backbone#in_channels": 1},
}
COLUMNS = {"model": "", "regime": "", "sampler": "", "steps": "", "invert": "", "psnr": ".2f", "gain": "+.2f"}
COLUMNS |= {"ssim": ".4f", "rmse": ".2f", "calls": "", "seconds": ".4f", "change_hu": ".2f"}
COLUMNS |= {"latent_hu": ".2f", "gain_without_latent": "+.2f"}
load_pairs, load_model = cache(Pairs), cache(partial(load_denoiser, raw=True))


class NoiselessInferer(ASTInferer):
    """Starts from the low-dose image itself."""

    def latent(self, image: Tensor, sigma: float, noise: Noise) -> Tensor:
        return image


@dataclass(frozen=True)
class Cell:
    model: str
    regime: str
    sampler: str
    steps: int
    invert: bool = False

    @property
    def start(self) -> int:
        return self.steps if self.regime == AST else TOP

    @property
    def name(self) -> str:
        """The same work has the same name."""
        sampling = f"{SOLVERS[self.sampler].__name__}-{self.start}-{self.steps}-{self.invert}"
        return f"{self.model}-{DEFAULT if self.regime == DEFAULT else sampling}"


def grid(models: list[str], options: argparse.Namespace) -> Iterator[Cell]:
    """Every solver for the first model, and DDIM for the others."""
    for model, regime, sampler, steps in product(models, (AST, FROM_NOISE), DISTINCT_SOLVERS, options.steps):
        in_full = model == models[0] and steps <= options.full_to
        if in_full or sampler == "ddim" or (model == models[0] and sampler == "ddpm" and steps == TOP):
            yield Cell(model, regime, sampler, steps)
        if in_full and sampler in options.invert:
            yield Cell(model, regime, sampler, steps, invert=True)
    yield Cell("shipped", DEFAULT, "ddim", 1)


def measure(cell: Cell, bundle: str, pairs: Pairs, example: Path) -> Row:
    denoiser = load_model(bundle)
    inferer = ASTInferer(cell.sampler, cell.start, cell.steps, cell.invert)
    scores, images = pairs.run(denoiser, denoiser.inferer if cell.regime == DEFAULT else inferer)
    np.save(example, images[0])
    scores |= {"change_hu": rms(images - pairs.low), "latent_hu": None, "gain_without_latent": None}
    if cell == Cell(cell.model, AST, "ddim", cell.steps) and cell.steps <= MOST_STEPS_WITHOUT_NOISE:
        without, noiseless = pairs.run(denoiser, NoiselessInferer("ddim", cell.start, cell.steps))
        scores |= {"latent_hu": rms(images - noiseless), "gain_without_latent": without["gain"]}
    return scores


def scores_of(cell: Cell, models: dict[str, str], options: argparse.Namespace) -> Row:
    pairs, cells = load_pairs(options.pairs, options.slices, options.crop), options.output / "cells"
    work = partial(measure, cell, models[cell.model], pairs, cells / f"{cell.name}.npy")
    return remembered(cells / f"{cell.name}.json", pairs.identity | {"weights": weights_of(models[cell.model])}, work)


def sweep(cells: list[Cell], models: dict[str, str], options: argparse.Namespace) -> Iterator[list[Row]]:
    """The rows so far, after each piece of work. The cheapest come first."""
    (options.output / "cells").mkdir(parents=True, exist_ok=True)
    work = sorted({cell.name: cell for cell in cells}.values(), key=lambda cell: cell.steps)
    scores: dict[str, Row] = {}
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        results = (pool.map if options.jobs > 1 else map)(partial(scores_of, models=models, options=options), work)
        for done, result in zip(work, results, strict=True):
            scores[done.name] = result
            yield [asdict(cell) | scores[cell.name] for cell in cells if cell.name in scores]


def curves(rows: list[Row], baseline: float) -> Figure:
    figure = Figure((11, 4.5), layout="constrained")
    for axes, regime in zip(figure.subplots(1, 2, sharey=True), (AST, FROM_NOISE), strict=True):
        chosen = [row for row in rows if row["regime"] == regime]
        for line in grouped(chosen, lambda row: (row["model"], row["sampler"], row["invert"])):
            label = "{model}, {sampler}".format(**line[0]) + ", inverted" * line[0]["invert"]
            style = ".:" if line[0]["invert"] else ".-"
            axes.semilogx(*([row[key] for row in line] for key in ("steps", "psnr")), style, label=label)
        axes.axhline(baseline, color="black", linestyle="--", label="low-dose input")
        steps = sorted({row["steps"] for row in chosen})
        axes.set_xticks(steps, steps)
        axes.minorticks_off()
        axes.set(title=regime, xlabel="steps", ylabel="PSNR in [-160, 240] HU, dB")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure


def write_strip(model: str, pairs: Pairs, options: argparse.Namespace) -> None:
    """The paper's Figure 2."""
    fewest, most = min(options.steps), max(options.steps)
    shown = {f"AST-{n}": Cell(model, AST, "ddim", n) for n in (fewest, 150 if 150 in options.steps else most)}
    shown[f"noise, {most}"] = Cell(model, FROM_NOISE, "ddim", most)
    strip = {title: np.load(options.output / "cells" / f"{cell.name}.npy") for title, cell in shown.items()}
    side_by_side({"low dose": pairs.low[0], **strip, "full dose": pairs.full[0]}).save(options.output / "strip.png")


def track(rows: list[Row], folder: Path, settings: Row) -> None:
    with TrackedRun(folder, "sampler sweep", settings) as tracked:
        for row in rows:
            line = "{model}/{regime}/{sampler}{0}".format(" inverted" * row["invert"], **row).replace("++", "pp")
            metrics = {f"{line}/{key}": row[key] for key in ("psnr", "ssim", "rmse", "calls", "seconds")}
            tracked.log_metrics(metrics, row["steps"])
        for name in ("table.csv", "table.md", "curves.png", "strip.png"):
            tracked.log_file(folder / name)


def train_paper_models(options: argparse.Namespace) -> dict[str, str]:
    settings = {"dataset_dir": str(options.train.resolve())} | dict(options.set)
    settings |= budget(options.seconds) if options.seconds else {}
    trainings = {
        name: Training(options.output / name, "ldct_ddpm", ["paper"], settings | own)
        for name, own in PAPER_MODELS.items()
    }
    if len(list(trained(trainings, options.jobs))) < len(trainings):
        raise InputError("the paper's models could not be trained")
    return {name: str(training.folder) for name, training in trainings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pairs", type=Path)
    add("output", type=Path)
    add("--train", type=Path, help="first train paper.json on these scans, conditioned and unconditional")
    add("--seconds", type=float, help="train each for this long (default: paper.json's steps)")
    add("--conditioned", help="a bundle already trained with paper.json, or retrofitted")
    add("--unconditional", help="a bundle trained without the low-dose image")
    add("--bundle", default="ldct_ddpm", help="the model listed as shipped")
    add("--steps", type=int, nargs="+", default=[10, 25, 50, 100, 150, 500, 1000])
    add("--full-to", type=int, default=TOP, help="above this many steps, run only DDIM, and DDPM at 1000")
    add("--invert", nargs="*", choices=DISTINCT_SOLVERS, default=DISTINCT_SOLVERS, help="the solvers to invert for")
    add("--slices", type=int, help="how many to use (default: all)")
    add("--crop", type=int, help="use only the centre of each slice")
    add_training_options(parser)
    options = parser.parse_args()
    pairs = load_pairs(options.pairs, options.slices, options.crop)

    given = {"conditioned": options.conditioned, "shipped": options.bundle, "unconditional": options.unconditional}
    given |= train_paper_models(options) if options.train else {}
    models = {name: bundle for name, bundle in given.items() if bundle}
    for rows in sweep(list(grid(list(models), options)), models, options):
        write_table(options.output / "table", str(pairs), rows, COLUMNS)
    curves(rows, pairs.baseline["psnr"]).savefig(options.output / "curves.png", dpi=120)
    write_strip(next(iter(models)), pairs, options)
    if can_track(True):
        track(rows, options.output, pairs.identity | {name: weights_of(bundle) for name, bundle in models.items()})
    print(f"Wrote {options.output / 'table.md'}")


if __name__ == "__main__":
    run(main)
