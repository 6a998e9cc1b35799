"""AST-n on a DiffusionModelUNet that was trained elsewhere."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.networks.nets import DiffusionModelUNet
from monai.networks.schedulers import DDPMScheduler
from samples import noisy, write_json

import ldct_ext
from ldct_ext.apps import retrofit
from ldct_ext.bundle import load_denoiser
from ldct_ext.diffusion.solvers import SOLVERS

SIZES = {"attention_levels": [False, True], "num_res_blocks": 1, "norm_num_groups": 4, "num_head_channels": 8}


def generative_unet():
    """The real monai-generative network. Its package as a whole no longer imports beside MONAI."""
    path = Path(importlib.util.find_spec("generative").origin).parent / "networks/nets/diffusion_model_unet.py"
    spec = importlib.util.spec_from_file_location("generative_unet", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.DiffusionModelUNet


def make(folder, origin, **settings):
    torch.manual_seed(0)
    kind, key = (DiffusionModelUNet, "channels") if origin == "monai" else (generative_unet(), "num_channels")
    arguments = SIZES | {key: [8, 16]}
    network = kind(2, 2, 1, **arguments).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.add_(0.1 * torch.randn_like(weight))  # some layers start at zero
    saved = {"epoch": 3, "state_dict": {f"module.{name}": value for name, value in network.state_dict().items()}}
    torch.save(saved, folder / "mine.pt")
    write_json(folder / "mine.json", {"network": arguments} | settings)
    return network


@pytest.mark.parametrize("origin", ["monai", "generative"])
@pytest.mark.parametrize("settings", [{}, {"value_range": [-1, 1], "condition": "first"}], ids=["paper", "other"])
def test_the_bundle_computes_what_the_original_network_does(tmp_path, ldct, monkeypatch, origin, settings):
    monkeypatch.setattr(retrofit, "_check_on_phantom", lambda *_: None)  # random weights denoise nothing
    original = make(tmp_path, origin, **settings)
    ldct("retrofit", tmp_path / "mine.pt", tmp_path / "mine.json", tmp_path / "bundle")
    black, unit = (1024, 2048) if settings else (-1024, 4096)
    x_t, low = torch.rand(2, 1, 1, 16, 16)
    alpha = DDPMScheduler().alphas_cumprod[99]
    noise = original(torch.cat([low, x_t] if settings else [x_t, low], dim=1), torch.tensor([99]))
    wanted = (x_t - (1 - alpha).sqrt() * noise) / alpha.sqrt() * unit + black
    images = torch.cat([x_t / alpha.sqrt(), low], dim=1) * unit + black
    network = load_denoiser(tmp_path / "bundle", device="cpu").network
    assert torch.allclose(network(images, torch.tensor([100])), wanted, atol=0.1)
    for sampler in SOLVERS:
        result = ldct_ext.denoise_array(noisy()[:21, :30], 1, tmp_path / "bundle", sampler=sampler, steps=3)
        assert result.shape == (21, 30) and np.isfinite(result).all()


def test_wrong_arguments_are_refused(tmp_path, ldct):
    make(tmp_path, "generative")
    write_json(tmp_path / "mine.json", {"network": SIZES | {"channels": [8, 16], "attention_levels": [False, False]}})
    assert "does not fit" in ldct("retrofit", tmp_path / "mine.pt", tmp_path / "mine.json", tmp_path / "b", fails=True)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("beta_start", float("nan")),
        ("beta_end", None),
        ("levels", "1000"),
        ("levels", 10**12),
        ("hu_range", [0, 0]),
        ("value_range", ["0", "1"]),
        ("condition", ["last"]),
        ("condition", "middle"),
        ("schedule", "cosine"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(tmp_path, ldct, key, value):
    make(tmp_path, "monai", **{key: value})
    assert (
        key
        in ldct("retrofit", tmp_path / "mine.pt", tmp_path / "mine.json", tmp_path / "b", fails=True).split(": ", 3)[-1]
    )
    assert not (tmp_path / "b").exists()


def test_a_model_is_refused_if_its_description_makes_the_phantom_worse(tmp_path, ldct, monkeypatch):
    def exact_noise(self, images, timesteps):
        """What a model would predict whose full-dose estimate is the smoothed condition."""
        x_t, low = images.chunk(2, dim=1)
        alpha = DDPMScheduler().alphas_cumprod.to(images.device)[timesteps].view(-1, 1, 1, 1)
        clean = torch.nn.functional.avg_pool2d(low, 3, 1, 1, count_include_pad=False)
        return (x_t - alpha.sqrt() * clean) / (1 - alpha).sqrt()

    monkeypatch.setattr(DiffusionModelUNet, "forward", exact_noise)
    arguments = "retrofit", tmp_path / "mine.pt", tmp_path / "mine.json", tmp_path / "bundle"
    make(tmp_path, "monai", condition="first")
    assert "makes a phantom worse" in ldct(*arguments, fails=True) and not (tmp_path / "bundle").exists()
    make(tmp_path, "monai")
    ldct(*arguments)
    assert "guard=" in load_denoiser(tmp_path / "bundle").description
