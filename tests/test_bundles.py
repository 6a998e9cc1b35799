"""What MONAI and its model zoo ask of a bundle."""

import pytest
import torch
from monai.bundle import ConfigWorkflow, ckpt_export, verify_net_in_out
from samples import pairs

from ldct_ext.bundle import MODEL_KEYS, NAMES, find_bundle, load_denoiser, read_config

pytestmark = pytest.mark.parametrize("root", [find_bundle(name) for name in NAMES], ids=NAMES)


def files(root):
    return {"config_file": str(root / "configs/inference.json"), "meta_file": str(root / "configs/metadata.json")}


def test_files_keys_and_shapes(root, tmp_path):
    assert (root / "LICENSE").exists() and "not a medical device" in (root / "docs/README.md").read_text()
    assert (root / "models/model.pt").stat().st_size < 10**7
    paths = {
        "bundle_root": str(root),
        "dataset_dir": str(pairs(tmp_path / "data")),
        "output_dir": str(tmp_path / "out"),
    }
    for kind, name in (("train", "train"), ("infer", "inference")):
        workflow = ConfigWorkflow(str(root / f"configs/{name}.json"), workflow_type=kind, logging_file=False, **paths)
        workflow.initialize()
        assert workflow.check_properties() == []
    verify_net_in_out("network_def", any=40, **files(root))


def test_training_and_inference_declare_the_same_model(root):
    training, inference = (read_config(root / f"configs/{name}.json") for name in ("train", "inference"))
    assert [training[key] for key in MODEL_KEYS] == [inference[key] for key in MODEL_KEYS]


@pytest.mark.filterwarnings("ignore:.*jit")
def test_the_export_gives_the_same_output(root, tmp_path):
    ckpt_export("network_def", tmp_path / "model.ts", str(root / "models/model.pt"), **files(root))
    exported, denoiser = torch.jit.load(tmp_path / "model.ts"), load_denoiser(root, device="cpu")
    images = 50 * torch.randn(2, 3 if denoiser.inferer.neighbours else 2, 130, 75)
    with torch.no_grad():
        assert torch.allclose(exported(images), denoiser.network(images), atol=1e-2)
        low = images if denoiser.inferer.neighbours else images[:, :1]
        assert torch.allclose(denoiser.inferer(low, exported), denoiser.inferer(low, denoiser.network), atol=1e-2)
