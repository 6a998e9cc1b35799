"""Makes format1.tar.xz. Run it in a checkout of 0.2.0: PYTHONPATH=.:tests python make_format1.py ARCHIVE

The archive holds that version's two bundles without weights, tiny runs that it trained on phantoms, and their pixels.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from ldct_ext.cli import main
from made import ct_series, noisy, run_config
from monai.networks.nets import DiffusionModelUNet

import ldct_ext
from ldct_ext.guard import LearntGuard

QUICK = {"iterations": 30, "batch_size": 2, "patch_size": 32, "val_slices": 1, "mlflow": False, "workers": 0}
QUICK |= {"learning_rate": 0.02, "dataset_dir": "routine"}
UNET = {"network_def#backbone#widths": [4, 4], "guard#widths": [4, 4]}
DIFFUSION_UNET = {"channels": [4, 4], "attention_levels": [False, False], "norm_num_groups": 2, "num_head_channels": 4}
RUNS = {
    "ldct_ddpm": ("ldct_ddpm", [], UNET),
    "cecdm": ("cecdm", [], UNET),
    "redcnn": ("ldct_ddpm", ["redcnn"], {"network_def#width": 4, "guard#widths": [4, 4]}),
    "unconditional": ("ldct_ddpm", ["unconditional"], UNET),
    "paper": (
        "ldct_ddpm",
        ["paper"],
        {f"network_def#backbone#{key}": value for key, value in DIFFUSION_UNET.items()} | {"inferer#steps": 3},
    ),
    "cecdm_paper": ("cecdm", ["paper"], UNET | {"network_def#backbone#sobel_groups": 1}),
    "guard": ("ldct_ddpm", ["guard"], {"guard#widths": [4, 4], "guarded": "runs/cecdm"}),
}

assert ldct_ext.__version__ == "0.2.0"
archive, shipped = Path(sys.argv[1]).resolve(), Path("bundles").resolve()
os.chdir(tempfile.mkdtemp())
shutil.copytree(shipped, "bundles", ignore=shutil.ignore_patterns("*.pt", "docs", "LICENSE"))
torch.manual_seed(0)
guard = LearntGuard([0.1], [0], [4, 4])
torch.nn.init.normal_(guard.gates.head.weight, std=0.3)
for name in ("ldct_ddpm", "cecdm"):
    torch.save(guard.state_dict(), f"bundles/{name}/models/guard.pt")
for number in range(3):
    ct_series(Path("routine", str(number)), noise=10, PatientID=f"HEADER-ID-{number}")

for name, (bundle, overlays, settings) in RUNS.items():
    run_config(Path("bundles", bundle), "training", "train", *overlays, output_dir=f"runs/{name}", **QUICK | settings)
commands = {name: [bundle, overlays, QUICK | settings] for name, (bundle, overlays, settings) in RUNS.items()}
Path("commands.json").write_text(json.dumps(commands))

network = DiffusionModelUNet(2, 2, 1, num_res_blocks=1, **DIFFUSION_UNET).requires_grad_(False)
for weight in network.parameters():
    weight.add_(0.05 * torch.randn_like(weight))
torch.save(network.state_dict(), "mine.pt")
Path("mine.json").write_text(json.dumps({"network": DIFFUSION_UNET | {"num_res_blocks": 1}}))
main(["retrofit", "mine.pt", "mine.json", "runs/retrofit"])
for name in ("LICENSE", "models/guard.pt"):  # large, and its fixed guard has no weights
    Path("runs/retrofit", name).unlink()

pixels = {"input": np.array([noisy(seed)[8:48, 4:52] for seed in range(3)], np.float32)}
for run in Path("runs").iterdir():
    for kind in ("raw", "guarded"):
        pixels[f"{run.name}/{kind}"] = ldct_ext.denoise_array(pixels["input"], (2, 0.8, 0.8), run, raw=kind == "raw")
        print(run.name, kind, "changes by", (pixels[f"{run.name}/{kind}"] - pixels["input"]).std(), "HU")
np.savez("pixels.npz", **{name: (hu * 8).round().astype(np.int32) for name, hu in pixels.items()})  # in 1/8 HU


def anonymous(member):
    member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
    return member


with tarfile.open(archive, "w:xz") as tar:
    for name in ("bundles", "runs", "commands.json", "pixels.npz"):
        tar.add(name, filter=anonymous)
