"""Train CECDM and each of its ablations for as many steps, with several seeds. Run it again to resume."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from experiment import Pairs, Training, add_training_options, recalled, remembered, rms, run, trained, write_table

from ldct_ext.bundle import load_denoiser
from ldct_ext.bundle.files import find_bundle, read_json
from ldct_ext.denoiser.module import Denoiser
from ldct_ext.diffusion import ColdInferer, TwoStageInferer
from ldct_ext.errors import InputError
from ldct_ext.evaluation.comparison import Row
from ldct_ext.scans.dicom.series import grouped

WHOLE = "t10"  # CECDM with all its parts
VARIANTS = {"t10": ["t10"], "no_tam": ["t10", "no_tam"], "no_sobel_cbam": ["t10", "no_sobel_cbam"]}
VARIANTS |= {"no_compound_loss": ["t10", "no_compound_loss"], "t1": ["t1"], "t50": ["t50"], "t200": ["t200"]}
VARIANTS |= {"corediff": ["t10", "corediff"]}
RUN_COLUMNS = {"variant": "", "seed": "", "psnr": ".2f", "gain": "+.2f", "ssim": ".4f", "rmse": ".2f", "calls": ""}
RUN_COLUMNS |= {"plain_gain": "+.2f", "live_weights": ".1%", "deepest_hu": ".2f"}
EFFECT_COLUMNS = {"variant": "", "seeds": "", "gain": "+.2f", "effect": "+.2f", "spread": ".2f", "ssim": ".4f"}
EFFECT_COLUMNS |= {"calls": "", "live_weights": ".1%", "deepest_hu": ".2f"}


def papers_objective() -> Row:
    """The paper's loss and draw of levels, for a network of any size."""
    paper = read_json(find_bundle("cecdm") / "configs" / "paper.json")
    chosen = {name: value for name, value in paper.items() if name.startswith(("train#inferer#", "loss#"))}
    return chosen | {"contrast_weight": 0, "guard": None, "network_def#backbone#out_channels": 1}


def live_weights(pairs: Pairs, denoiser: Denoiser) -> float:
    """The share of the weights that still get a gradient."""
    network = denoiser.network.requires_grad_()
    torch.manual_seed(0)
    for sample in zip(pairs.windows[:8], torch.from_numpy(pairs.full), pairs.spacing, strict=False):
        window, full, spacing = (each[None].to(denoiser.device) for each in sample)
        stages = TwoStageInferer(network.get_buffer("alphas"))(window, network, full[None], spacing)
        stages.loss(torch.nn.MSELoss(), full[None]).backward()
    live = sum(int(weight.grad.count_nonzero()) for weight in network.parameters() if weight.grad is not None)
    return live / sum(weight.numel() for weight in network.parameters())


def deepest_effect(pairs: Pairs, denoiser: Denoiser) -> float:
    """By how many HU, RMS, one step's output changes when the U-Net's deepest level is silenced."""
    _, whole = pairs.run(denoiser, ColdInferer(1))
    deepest = denoiser.network.get_submodule("backbone.encoder")[-1]  # type: ignore[index]
    with deepest.register_forward_hook(lambda _, __, output: torch.zeros_like(output)):
        return rms(pairs.run(denoiser, ColdInferer(1))[1] - whole)


def measure(pairs: Pairs, folder: Path) -> Row:
    denoiser = load_denoiser(folder, raw=True)
    scores = pairs.run(denoiser, ColdInferer())[0]
    scores["plain_gain"] = pairs.run(denoiser, ColdInferer(sampler="plain"))[0]["gain"]
    return scores | {"deepest_hu": deepest_effect(pairs, denoiser), "live_weights": live_weights(pairs, denoiser)}


def effects(rows: list[Row]) -> list[Row]:
    """Each variant's mean gain, that less the whole method's, and the range of its gain over the seeds."""
    whole = [row["gain"] for row in rows if row["variant"] == WHOLE]
    table = []
    for runs in grouped(rows, lambda row: row["variant"]):
        gains = [row["gain"] for row in runs]
        summary = {"variant": runs[0]["variant"], "seeds": len(runs), "gain": float(np.mean(gains))}
        summary["effect"] = summary["gain"] - float(np.mean(whole)) if whole else None
        summary["spread"] = max(gains) - min(gains) if len(gains) > 1 else None
        summary |= {"ssim": float(np.mean([row["ssim"] for row in runs])), "calls": runs[0]["calls"]}
        table.append(summary | {key: min(row[key] for row in runs) for key in ("live_weights", "deepest_hu")})
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path, help="the scans to train on")
    parser.add_argument("pairs", type=Path, help="the pairs to score on, of other patients")
    parser.add_argument("output", type=Path)
    parser.add_argument("--iterations", type=int, default=8000)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--paper", action="store_true", help="at the paper's sizes and training settings")
    parser.add_argument("--slices", type=int, help="how many to score (default: all)")
    parser.add_argument("--crop", type=int, help="score only the centre of each slice")
    add_training_options(parser)
    options = parser.parse_args()
    pairs = Pairs(options.pairs, options.slices, options.crop)

    settings = papers_objective() | {"dataset_dir": str(options.training.resolve()), "iterations": options.iterations}
    settings |= {"val_slices": 1, "inferer#steps": 1} | dict(options.set)
    trainings = {
        (variant, seed): Training(
            options.output / f"{variant}-seed{seed}",
            "cecdm",
            ["paper"] * options.paper + VARIANTS[variant],
            settings | {"seed": seed},
        )
        for variant, seed in product(options.variants, options.seeds)
    }
    identity = pairs.identity | settings | {"paper": options.paper}
    scores = {key: recalled(training.folder / "scores.json", identity) for key, training in trainings.items()}

    def tabulate() -> str:
        rows = [{"variant": variant, "seed": seed} | row for (variant, seed), row in scores.items() if row]
        heading = f"{pairs}. {options.iterations} steps each."
        write_table(options.output / "table", heading, rows, RUN_COLUMNS)
        return write_table(options.output / "effects", heading, effects(rows), EFFECT_COLUMNS)

    for key in trained({key: training for key, training in trainings.items() if not scores[key]}, options.jobs):
        folder = trainings[key].folder
        scores[key] = remembered(folder / "scores.json", identity, partial(measure, pairs, folder))
        tabulate()
    print(tabulate())
    if not all(scores.values()):
        raise InputError("some trainings failed, and are missing from the tables")


if __name__ == "__main__":
    run(main)
