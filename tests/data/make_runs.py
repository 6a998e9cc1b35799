"""Makes runs_030.tar.xz and its like. In a checkout of that version: PYTHONPATH=.:tests python make_runs.py ARCHIVE

The archive holds a tiny run of each of that version's bundles, trained on phantoms, and their pixels.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from samples import ct_series, noisy, train

import ldct_ext

SETTINGS = {"iterations": 30, "learning_rate": 0.02}
SETTINGS |= {"network_def#backbone#widths": [4, 4], "network_def#backbone#blocks": 1}

version, archive = ldct_ext.__version__, Path(sys.argv[1]).resolve()
os.chdir(tempfile.mkdtemp())
for number in range(3):
    ct_series(Path("routine", str(number)), noise=10, PatientID=f"HEADER-ID-{number}")

pixels = {"input": np.array([noisy(seed)[8:48, 4:52] for seed in range(3)], np.float32)}
for name in ("ldct_ddpm", "cecdm"):
    train(name, Path("routine"), Path(version, name), **SETTINGS)
    pixels[name] = ldct_ext.denoise_array(pixels["input"], (2, 0.8, 0.8), Path(version, name))
np.savez(f"{version}/pixels.npz", **pixels)
subprocess.run(["tar", "caf", archive, "--owner=0", "--group=0", "--mtime=@0", version], check=True)
