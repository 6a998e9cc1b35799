"""Train CECDM and each of its ablations on one budget, and tabulate them. Run it again to resume."""

import argparse
from pathlib import Path

from experiment import Pairs, remembered, train

from ldct_ext.bundle import load_denoiser
from ldct_ext.evaluation.comparison import Row
from ldct_ext.evaluation.tables import markdown, write_csv

VARIANTS = {name: ["t10", name] for name in ("no_tam", "no_sobel_cbam", "no_compound_loss", "corediff")}
VARIANTS = {f"t{levels}": [f"t{levels}"] for levels in (10, 1, 50, 200)} | VARIANTS
COLUMNS = {
    "variant": "",
    "seed": "",
    "psnr": ".2f",
    "gain": "+.2f",
    "ssim": ".4f",
    "rmse": ".2f",
    "calls": "",
    "seconds": ".3f",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path, help="the scans to train on")
    parser.add_argument("pairs", type=Path, help="the pairs to score on")
    parser.add_argument("output", type=Path)
    parser.add_argument("--iterations", type=int, default=8000)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--paper", action="store_true", help="at the paper's sizes and training settings")
    parser.add_argument("--slices", type=int, help="how many to score (default: all)")
    parser.add_argument("--crop", type=int, help="score only the centre of each slice")
    options = parser.parse_args()
    pairs = Pairs(options.pairs, options.slices, options.crop)
    data = {name: str(value) for name, value in vars(options).items() if name not in ("output", "variants")}

    rows: list[Row] = []
    # The first variant runs with a second seed too, to show how large a difference chance makes.
    for variant, seed in [(options.variants[0], 1), *((variant, 0) for variant in options.variants)]:
        folder = options.output / f"{variant}-seed{seed}"

        def measure(variant: str = variant, seed: int = seed, folder: Path = folder) -> Row:
            overlays = ["paper"] * options.paper + VARIANTS[variant]
            budget = {"iterations": options.iterations, "seed": seed, "val_slices": 1, "inferer#steps": 1}
            train("cecdm", overlays, folder, dataset_dir=options.training, **budget)
            denoiser = load_denoiser(folder, raw=True)
            denoiser.inferer.steps = None  # every level that was trained
            return pairs.run(denoiser)[0]

        rows.append({"variant": variant, "seed": seed} | remembered(folder / "scores.json", data, measure))
    write_csv(options.output / "table.csv", rows)
    baseline = pairs.score(pairs.low)["psnr"]
    table = f"Protocol redcnn, raw. Low-dose input: PSNR {baseline:.2f} dB\n\n{markdown(rows, COLUMNS)}\n"
    (options.output / "table.md").write_text(table)
    print(table)


if __name__ == "__main__":
    main()
