"""`ldct export`, against `ldct denoise`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from samples import SPACING, ct_series, hu_in, noisy, train

import ldct_ext
from ldct_ext.bundle import NAMES
from ldct_ext.bundle.writing import copy_bundle
from ldct_ext.denoiser.runtime import open_graph

pytestmark = pytest.mark.filterwarnings("ignore:.*jit")


def opened(path):
    if path.suffix == ".ts":
        module = torch.jit.load(path)
        return lambda hu, spacing: module(torch.tensor(hu), torch.tensor(spacing)).numpy()
    graph = open_graph(path.read_bytes())
    return lambda hu, spacing: graph.run(None, {"hu": hu, "spacing": np.float32(spacing)})[0]


def scan(count, rows, columns, fill=None):
    hu = np.array([noisy(seed, 30, 256)[60:, 10:][:rows, :columns] for seed in range(count)])
    if fill is not None:
        y, x = np.linspace(-1, 1, rows)[:, None], np.linspace(-1, 1, columns)
        hu[:, np.hypot(y, x) > 1] = fill
        hu[:, 20:23, 20:23] = 9000  # metal
    return hu


@pytest.mark.parametrize("suffix", [".onnx", ".ts"])
@pytest.mark.parametrize("bundle", NAMES)
def test_the_file_gives_what_the_command_gives_at_any_size(tmp_path, ldct, bundle, suffix):
    ldct("export", tmp_path / f"model{suffix}", "--bundle", bundle)
    exported = opened(tmp_path / f"model{suffix}")
    cases = {"thin": (scan(8, 64, 64), 1.0), "lone": (scan(1, 33, 241), 2.0), "apart": (scan(2, 190, 37), 20.0)}
    cases |= {"padded": (scan(3, 101, 150, -3024), 2.0), "air": (scan(2, 60, 50, -1000), 2.0)}
    for name, (hu, step) in cases.items():
        source = ct_series(tmp_path / name, slices=hu, positions=[step * n for n in range(len(hu))])
        ldct("denoise", source, tmp_path / "out" / name, "--bundle", bundle)
        result = exported(hu, [step, SPACING, SPACING])
        assert np.quantile(np.abs(result - hu_in(tmp_path / "out" / name)), 0.999) < 1, name
        assert np.abs(result - hu).max() > 10 and np.array_equal(result[hu < -2000], hu[hu < -2000])


def test_settings_are_recorded_and_the_file_needs_none_of_our_code(tmp_path, ldct):
    ldct("export", tmp_path / "model.ts", "--raw", "--strength", 0.5)
    script = (
        "import sys, numpy, torch; sys.modules['ldct_ext'] = sys.modules['monai'] = None;"
        "numpy.save('out', torch.jit.load('model.ts')(torch.tensor(numpy.load('in.npy')), torch.tensor([2, 0.8, 0.8])))"
    )
    np.save(tmp_path / "in", hu := scan(2, 50, 70))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    wanted = ldct_ext.denoise_array(hu, (2, 0.8, 0.8), raw=True, strength=0.5)
    assert np.allclose(np.load(tmp_path / "out.npy"), wanted, atol=0.05)


@pytest.mark.parametrize("suffix", [".onnx", ".ts"])
def test_a_network_that_never_saw_padding_has_it_mirrored_in_the_file_too(tmp_path, ldct, routine, suffix):
    transforms = [{"_target_": "ldct_ext.transforms.RandReconstructiond", "size": 32}]
    transforms += [{"_target_": "ldct_ext.transforms.RandLowDosed"}]
    settings = {"network_def#width": 4, "learning_rate": 0.02, "train#preprocessing#transforms": transforms}
    train("ldct_ddpm", routine, tmp_path, "redcnn", **settings)
    assert "MirrorPaddingd" in (tmp_path / "configs/inference.json").read_text()
    ldct("export", tmp_path / f"model{suffix}", "--bundle", tmp_path)
    hu = scan(2, 60, 50, -2048)
    wanted = ldct_ext.denoise_array(hu, (2, 0.8, 0.8), tmp_path)
    assert np.allclose(opened(tmp_path / f"model{suffix}")(hu, [2, 0.8, 0.8]), wanted, atol=0.05)


@pytest.mark.parametrize("suffix", [".onnx", ".ts"])
def test_what_cannot_be_recorded_faithfully_is_refused(tmp_path, ldct, suffix):
    copy_bundle("ldct_ddpm", tmp_path / "bundle")
    path = tmp_path / "bundle/configs/inference.json"
    guard = {"_target_": "ldct_ext.guard.ContrastGuard", "frequencies": [0.05, 0.3], "shares": [1, 0]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"guard": guard}))
    target = tmp_path / f"model{suffix}"
    assert "cannot be exported" in ldct("export", target, "--bundle", tmp_path / "bundle", fails=True)
    assert not target.exists()


def test_a_wrong_name_or_an_existing_file_is_refused(tmp_path, ldct):
    (tmp_path / "model.ts").write_text("mine")
    assert "--overwrite" in ldct("export", tmp_path / "model.ts", fails=True)
    assert ".onnx or .ts" in ldct("export", tmp_path / "model.pt", fails=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
