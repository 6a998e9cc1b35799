"""The code blocks of docs/extending.md and docs/deploy.md, as they stand."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from samples import TINY_TRAINING, hu_in, last_checkpoint, nifti, noisy

import ldct_ext

BLOCK = re.compile(r"(?:^`([\w/.]+)`[^\n]*:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each block's file name, if it has one, its language and its text."""
    return BLOCK.findall((Path(__file__).parents[1] / "docs" / page).read_text())


def test_the_pages_own_parts_train_a_bundle_that_runs_without_the_original(tmp_path, routine):
    shutil.copytree(routine, tmp_path / "scans")
    quick = " ".join(f"--{name} {value}" for name, value in TINY_TRAINING.items())
    script = ["set -e"]
    for name, language, text in blocks("extending.md"):
        if name:
            script.append(f"mkdir -p {Path(name).parent}; cat > {name} <<'END'\n{text}END")
        elif language == "sh":
            script.append(re.sub(r"--iterations \d+", quick, text))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    log = subprocess.check_output(["bash", "-c", "\n".join(script)], cwd=tmp_path, env=os.environ | {"PATH": path})

    assert all(text in log for text in (b"loss: ", b"mean shift", b"val_mae: "))
    settings = str(last_checkpoint(tmp_path / "run")["config"])
    assert all(name in settings for name in ("PlainCNN", "EdgeLoss", "RandCalibrationd", "ShiftPrinter"))
    assert hu_in(tmp_path / "denoised").shape == hu_in(routine).shape


def test_the_pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nifti(tmp_path / "scan.nii.gz")
    (code,) = (text for name, language, text in blocks("extending.md") if language == "python" and not name)
    exec(code, names := {})
    wanted = ldct_ext.denoise_array([noisy(n) for n in range(3)], (2, 0.8, 0.8), strength=0.8)
    assert np.allclose(400 * names["image"][0].numpy().T - 160, wanted.clip(-160, 240), atol=0.01)
    assert names["clean"].std() < names["hu"].std()


def test_the_exported_file_in_overlapping_blocks(tmp_path, monkeypatch, ldct):
    monkeypatch.chdir(tmp_path)
    ldct("export", "denoiser.onnx")
    (code,) = (text for _, language, text in blocks("deploy.md") if language == "python")
    hu, results = np.array([noisy(n) for n in range(12)]), []
    for block in (hu[:9], hu[3:]):
        exec(code, names := {"hu": block})
        results.append(names["clean"])
    joined = np.concatenate([results[0][:-3], results[1][3:]])
    assert np.allclose(joined, ldct_ext.denoise_array(hu, (2, 0.7, 0.7), device="cpu"), atol=0.05)
