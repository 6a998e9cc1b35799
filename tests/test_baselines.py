"""The baselines against their publications, and the overlays that train them."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ldct_ext.bundle.files import NAMES, find_bundle, read_config
from ldct_ext.networks import EDCNN, QAE, CTformer, RedCNN
from ldct_ext.networks.ctformer import linear_attention

# The trainable weights of the authors' networks.
# CTformer's 1.45 million include a classifier and its token, which are never used.
PUBLISHED = {RedCNN: 1_848_865, QAE: 49_818, EDCNN: 80_961, CTformer: 1_447_477 - (64 * 1000 + 1000) - 64}


def disturbed(kind):
    """A network whose layers all take part, as after training."""
    torch.manual_seed(0)
    network = kind()
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.01 * torch.randn_like(weight)
    return network


@pytest.mark.parametrize(("kind", "count"), PUBLISHED.items())
def test_parameter_count(kind, count):
    assert sum(weight.numel() for weight in kind().parameters()) == count


@given(st.sampled_from(list(PUBLISHED)), st.integers(1, 40), st.integers(1, 40))
def test_any_matrix_size(kind, rows, columns):
    low = 100 * torch.randn(1, 1, rows, columns)
    output = disturbed(kind)(low)
    assert output.shape == low.shape and output.isfinite().all() and (output != low).float().mean() > 0.99


@pytest.mark.parametrize("kind", PUBLISHED)
def test_float16_holds_air_beside_metal(kind):
    network, low = disturbed(kind), 30 * torch.randn(1, 1, 24, 24)
    low[..., :8], low[..., -4:] = -1024, 3071
    with torch.autocast("cpu", torch.float16):
        half = network(low)
    change = network(low) - low
    assert half.dtype == torch.float32 and (half - low - change).abs().max() < 0.02 * change.abs().max()
    half.square().mean().sqrt().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in network.parameters())


def test_qae_is_that_of_ldct_benchmark():
    package = find_spec("ldctbench") or pytest.skip("ldct-benchmark is not installed")
    theirs = runpy.run_path(str(Path(package.origin).parent / "methods/qae/network.py"))["Model"](None)
    ours = disturbed(lambda: QAE(input_hu=1, output_hu=1))
    for mine, other in zip([*ours.encoder, *ours.decoder, ours.head], [*theirs.encoder, *theirs.decoder], strict=True):
        weights = {f"W_{name}": part.weight for name, part in mine.named_children()}
        other.load_state_dict(weights | {f"b_{name}": part.bias for name, part in mine.named_children()})
    image = torch.rand(2, 1, 20, 27)
    assert torch.allclose(ours(image), theirs(image), atol=1e-5) and (ours(image) - image).abs().mean() > 1e-3


def test_linear_attention_tends_to_softmax_attention():
    torch.manual_seed(0)
    query, key, value = 0.5 * torch.randn(3, 1, 6, 3)
    approximate = linear_attention(query, key, value, torch.randn(200_000, 3))
    assert torch.allclose(approximate, (query @ key.mT).softmax(-1) @ value, atol=0.01)


@pytest.mark.parametrize("bundle", NAMES)
def test_the_papers_recipe_has_none_of_our_additions(bundle):
    config = read_config(*(find_bundle(bundle) / "configs" / f"{name}.json" for name in ("train", "paper")))
    parts = [*config["train"]["preprocessing"]["transforms"], *config["train"]["standard_handlers"]]
    assert [part["_target_"].split(".")[-1] for part in parts] == [
        *("RandReconstructiond", "RandLowDosed"),  # which only cut a real pair
        *("StagesHandler", "LrScheduleHandler", "ValidationHandler"),
    ]
    assert (config["guard"], config["average"], config["optimizer"]["_target_"]) == (
        None,
        "@network",
        "torch.optim.Adam",
    )
    assert config["network_def"]["backbone"].get("out_channels", 1) == 1
