"""What MONAI and its model zoo ask of a bundle, and what a copy of one holds."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import bundle as monai_bundle
from samples import noisy, pairs, train, write_json

import ldct_ext
from ldct_ext.bundle import NAMES, find_bundle, load_denoiser, read_config
from ldct_ext.bundle.writing import MODEL_KEYS, copy_bundle
from ldct_ext.denoiser.runtime import open_graph

both = pytest.mark.parametrize("root", [find_bundle(name) for name in NAMES], ids=NAMES)
pytestmark = pytest.mark.filterwarnings("ignore")  # MONAI's exporters use what PyTorch has deprecated


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(root):
    return {"config_file": str(root / "configs/inference.json"), "meta_file": str(root / "configs/metadata.json")}


def one_call(root, hu):
    """What the stock routes must give: the network as `ldct denoise` has it, called once on a slice."""
    return load_denoiser(root, device="cpu").network(hu)


@both
def test_files_keys_and_shapes(root, tmp_path):
    assert (root / "LICENSE").exists() and "not a medical device" in (root / "docs/README.md").read_text()
    assert (root / "models/model.pt").stat().st_size < 10**7
    paths = {"bundle_root": str(root), "dataset_dir": str(pairs(tmp_path / "data")), "output_dir": "out"}
    for kind, name in (("train", "train"), ("infer", "inference")):
        config = str(root / f"configs/{name}.json")
        workflow = monai_bundle.ConfigWorkflow(config, workflow_type=kind, logging_file=False, **paths)
        workflow.initialize()
        assert workflow.check_properties() == []
    monai_bundle.verify_net_in_out("network_def", any=40, **files(root))


@both
def test_training_and_inference_declare_the_same_model(root):
    training, inference = (read_config(root / f"configs/{name}.json") for name in ("train", "inference"))
    assert [training[key] for key in MODEL_KEYS] == [inference[key] for key in MODEL_KEYS]


@both
def test_ckpt_export_takes_a_slice_of_any_size(root):
    monai_bundle.ckpt_export("network_def", "model.ts", str(root / "models/model.pt"), **files(root))
    hu = torch.tensor(noisy(0, 25, 160)[None, None, :130, 20:95])
    assert torch.allclose(torch.jit.load("model.ts")(hu), one_call(root, hu), atol=0.01)


@both
def test_onnx_export_takes_the_slice_that_the_metadata_describes(root):
    monai_bundle.onnx_export("network_def", "model.onnx", str(root / "models/model.pt"), **files(root))
    graph = open_graph(Path("model.onnx").read_bytes())
    (wanted,) = graph.get_inputs()
    assert wanted.shape == [1, 1, 512, 512]
    hu = noisy(0, 25, 512)[None, None].copy()
    assert np.allclose(graph.run(None, {wanted.name: hu})[0], one_call(root, torch.tensor(hu)), atol=0.05)


@both
@pytest.mark.parametrize("kind", ["train", "inference"])
def test_monai_loads_the_network_with_its_weights(root, kind):
    network = monai_bundle.load(root.name, bundle_dir=root.parent, workflow_type=kind, device="cpu").eval()
    hu = torch.tensor(noisy()[None, None])
    assert torch.allclose(network(hu), one_call(root, hu), atol=0.01)


def test_a_copy_holds_nothing_about_patients(tmp_path):
    private = tmp_path / "Jane Doe"
    data = pairs(private / "scans", [f"HEADER-ID-{number}" for number in range(3)])
    copy_bundle("ldct_ddpm", private / "start")
    settings = {"teacher": private / "start", "finetune": "Jane Doe/start", "held_out": "HEADER-ID-1", "mlflow": True}
    logger = {"_target_": "StatsHandler", "name": str(private / "log")}
    run = private / "run"
    train(private / "start", data, run, **settings, **{"validate#handlers": [logger]})
    write_json(run / "configs/list.json", {"name": "mine", "training": [{"image": "Jane Doe/100%/a"}]})
    write_json(run / "configs/names.json", ["Jane Doe"])
    write_json(run / "configs/notes.json", {"HEADER-ID-1": "Jane Doe"})
    write_json(
        run / "configs/mine.json", {"seed": 3, "split#held_out": "$['HEADER-ID-2']", "split#dataset": "Jane Doe"}
    )

    copy = tmp_path / "copy"
    copy_bundle(run, copy)
    paths = [path for path in copy.rglob("*") if path.is_file()]
    configs = {"train.json", "inference.json", "evaluate.json", "metadata.json", "mine.json", "logging.conf"}
    assert {path.name for path in paths} - {"guard.pt"} == {"LICENSE", "model.pt", *configs}
    for path in paths:
        assert not any(secret in path.read_bytes() for secret in (b"Jane", b"HEADER-ID", bytes(tmp_path))), path
    assert json.loads((copy / "configs/mine.json").read_text())["seed"] == 3
    assert np.array_equal(ldct_ext.denoise_array(noisy(), 1, copy), ldct_ext.denoise_array(noisy(), 1, run))
    train(copy, data, tmp_path / "next")


@both
def test_a_copy_of_a_shipped_bundle_is_the_same_files(root, tmp_path):
    copy_bundle(root.name, tmp_path / "copy")
    for path in root.rglob("*.*"):
        assert (tmp_path / "copy" / path.relative_to(root)).read_bytes() == path.read_bytes()
