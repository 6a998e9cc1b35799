"""The AST-n paper's experiment: solver x regime x steps x inversion. Run it again to resume."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from experiment import Pairs, remembered
from matplotlib.figure import Figure
from tqdm import tqdm

from ldct_ext.bundle import load_denoiser
from ldct_ext.denoiser.module import Denoiser
from ldct_ext.diffusion import ASTInferer
from ldct_ext.diffusion.solvers import SOLVERS
from ldct_ext.evaluation.comparison import Row
from ldct_ext.evaluation.tables import markdown, write_csv
from ldct_ext.reports.pictures import side_by_side
from ldct_ext.scans.dicom.series import grouped
from ldct_ext.workflows.mlflow_run import TrackedRun, can_track

REGIMES = ("AST-n", "from noise")
COLUMNS = {"model": "", "regime": "", "sampler": "", "steps": "", "invert": ""}
COLUMNS |= {"psnr": ".2f", "gain": "+.2f", "ssim": ".4f", "rmse": ".2f", "calls": "", "seconds": ".3f"}


def measure(pairs: Pairs, denoiser: Denoiser, example: Path) -> Row:
    scores, images = pairs.run(denoiser)
    np.save(example, images[0])
    return scores


def curves(rows: list[Row], baseline: float) -> Figure:
    figure = Figure((11, 4.5), layout="constrained")
    for axes, regime in zip(figure.subplots(1, 2, sharey=True), REGIMES, strict=True):
        chosen = [row for row in rows if row["regime"] == regime and row["model"] == "conditioned"]
        for line in grouped(chosen, lambda row: (row["sampler"], row["invert"])):
            sampler, invert = line[0]["sampler"], line[0]["invert"]
            style = f"C{list(SOLVERS).index(sampler)}{':' if invert else '.-'}"
            axes.semilogx(
                *([row[key] for row in line] for key in ("steps", "psnr")), style, label=None if invert else sampler
            )
        axes.axhline(baseline, color="grey", label="low-dose input")
        steps = sorted({row["steps"] for row in rows})
        axes.set_xticks(steps, steps)
        axes.minorticks_off()
        axes.set(title=f"{regime} (dotted: with inversion)", xlabel="steps", ylabel="PSNR in [-160, 240] HU, dB")
    axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--bundle", default="ldct_ddpm")
    parser.add_argument("--unconditional", help="a bundle trained with unconditional.json, to run with DDIM")
    parser.add_argument("--steps", type=int, nargs="+", default=[10, 25, 50, 100, 150, 500, 1000])
    parser.add_argument("--slices", type=int, help="how many to use (default: all)")
    parser.add_argument("--crop", type=int, help="use only the centre of each slice")
    options = parser.parse_args()
    pairs, cells = Pairs(options.pairs, options.slices, options.crop), options.output / "cells"
    cells.mkdir(parents=True, exist_ok=True)
    data = {"pairs": str(options.pairs.resolve()), "slices": len(pairs.low), "crop": options.crop}

    models = {"conditioned": load_denoiser(options.bundle, raw=True)}
    grid = list(product(models, REGIMES, SOLVERS, options.steps, (False, True)))
    if options.unconditional:
        models["unconditional"] = load_denoiser(options.unconditional, raw=True)
        grid += product(["unconditional"], REGIMES, ["ddim"], options.steps, [False])
    rows = []
    for cell in tqdm(grid):
        model, regime, sampler, steps, invert = cell
        denoiser, start = models[model], steps if regime == "AST-n" else 1000
        denoiser.inferer = ASTInferer(sampler, start, steps, invert)
        name = f"{model}-{SOLVERS[sampler].__name__}-{start}-{steps}-{invert}"  # the same work has the same name
        work = partial(measure, pairs, denoiser, cells / f"{name}.npy")
        scores = remembered(cells / f"{name}.json", data | {"weights": denoiser.digest}, work)
        rows.append(dict(zip(COLUMNS, cell, strict=False)) | scores)

    baseline = pairs.score(pairs.low)
    heading = "Protocol redcnn. Low-dose input: PSNR {psnr:.2f} dB, SSIM {ssim:.4f}, RMSE {rmse:.2f} HU".format(
        **baseline
    )
    write_csv(options.output / "table.csv", rows)
    (options.output / "table.md").write_text(f"{heading}\n\n{markdown(rows, COLUMNS)}\n")
    curves(rows, baseline["psnr"]).savefig(options.output / "curves.png", dpi=120)
    fewest, most = min(options.steps), max(options.steps)
    shown = {f"AST-{n}": (n, n) for n in (fewest, 150 if 150 in options.steps else most)} | {
        f"noise, {most}": (1000, most)
    }
    strip = {
        title: np.load(cells / f"conditioned-ddim-{start}-{steps}-False.npy") for title, (start, steps) in shown.items()
    }
    side_by_side({"low dose": pairs.low[0], **strip, "full dose": pairs.full[0]}).save(options.output / "strip.png")

    if can_track(True):
        with TrackedRun(options.output, "sampler sweep", data | {"weights": models["conditioned"].digest}) as run:
            for row in rows:
                line = "{model}/{regime}/{sampler}{0}".format(" inverted" * row["invert"], **row).replace("++", "pp")
                run.log_metrics(
                    {f"{line}/{key}": row[key] for key in ("psnr", "ssim", "rmse", "calls", "seconds")}, row["steps"]
                )
            for name in ("table.csv", "table.md", "curves.png", "strip.png"):
                run.log_file(options.output / name)
    print(f"Wrote {options.output / 'table.md'}")


if __name__ == "__main__":
    main()
