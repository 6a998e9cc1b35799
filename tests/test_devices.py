"""The GPU path, as far as a CPU can hold it: half precision, the meta device, and the choice of a card."""

import numpy as np
import pytest
import torch
from monai.engines import IterationEvents
from samples import noisy, pairs, train

import ldct_ext
from ldct_ext.bundle import NAMES, load_denoiser
from ldct_ext.denoiser import devices
from ldct_ext.denoiser.devices import choose_device
from ldct_ext.diffusion.solvers import SOLVERS

HU, SPACING = torch.tensor(np.array([noisy(seed, 40, 256)[100:132, 20:68] for seed in range(2)])), (1.5, 0.8, 0.8)
SAMPLING = [
    *((bundle, {}) for bundle in NAMES),
    *(("ldct_ddpm", {"sampler": sampler, "start": 25, "steps": 4}) for sampler in SOLVERS),
    ("ldct_ddpm", {"start": 25, "steps": 3, "invert": True}),
    ("ldct_ddpm", {"start": 1000, "steps": 3}),
    *(("cecdm", {"sampler": sampler, "steps": 4}) for sampler in ("improved", "plain")),
]


def half():
    return torch.autocast("cpu", torch.float16)


def convolution_types(network):
    seen = []
    convolution = next(part for part in network.modules() if isinstance(part, torch.nn.Conv2d))
    convolution.register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
    return seen


@pytest.mark.parametrize(("bundle", "settings"), SAMPLING, ids=str)
def test_half_precision_is_within_one_hounsfield_unit(bundle, settings):
    denoiser = load_denoiser(bundle, device="cpu", **settings)
    wanted, types = denoiser(HU, SPACING), convolution_types(denoiser.network)
    with half():
        result = denoiser(HU, SPACING)
    assert result.dtype == torch.float32 and (result - wanted).abs().max() < 1
    assert set(types) == {torch.float16}, "no slice may need redoing"


@pytest.mark.parametrize(("bundle", "settings"), SAMPLING, ids=str)
def test_no_tensor_is_left_on_another_device(bundle, settings):
    result = load_denoiser(bundle, device="meta", **settings)(HU.to("meta"), SPACING)
    assert result.is_meta and result.shape == HU.shape


@pytest.mark.parametrize("bundle", NAMES)
def test_a_slice_that_overflows_is_redone_in_float32(bundle):
    denoiser = load_denoiser(bundle, device="cpu", batch_size=1)
    wanted, block = denoiser(HU, SPACING), denoiser.network.backbone.decoder[-1].blocks[0]
    # The same function, by way of values past 65,504.
    block.first.weight *= 2**14
    block.first.bias *= 2**14
    block.first.register_forward_hook(lambda _, inputs, output: output * 2**10)
    block.second.weight /= 2**24
    types = convolution_types(denoiser.network)
    with half():
        assert torch.allclose(denoiser(HU, SPACING), wanted, atol=0.01)
    assert set(types) == {torch.float16, torch.float32}


def one_step(workflow, device="cpu", scale=1.0):
    """The real trainer's forward and backward pass, with its handlers. The loss is scaled as GradScaler would."""
    trainer = workflow.trainer
    batch = torch.utils.data.default_collate([workflow.train_dataset[item] for item in range(2)])
    trainer.state.batch, trainer.state.device = batch, torch.device(device)
    inputs, labels, _, options = trainer.prepare_batch(batch, device)
    torch.manual_seed(0)
    output = trainer.state.output = {"image": inputs, "label": labels}
    output["pred"] = trainer.inferer(inputs, trainer.network, **options)
    trainer.fire_event(IterationEvents.FORWARD_COMPLETED)
    output["loss"] = trainer.loss_function(output["pred"], labels)
    trainer.fire_event(IterationEvents.LOSS_COMPLETED)
    trainer.optimizer.zero_grad()
    (scale * output["loss"]).backward()
    gradients = [weight.grad.flatten() for weight in trainer.network.parameters() if weight.grad is not None]
    return output, torch.cat(gradients) / scale


@pytest.mark.parametrize(
    ("bundle", "overlays", "settings"),
    [
        ("ldct_ddpm", [], {"finetune": True}),
        ("cecdm", [], {"finetune": True}),
        ("cecdm", ["paper"], {"network_def#backbone#widths": [16, 16, 16], "inferer#steps": 1}),
    ],
    ids=[*NAMES, "paper"],
)
def test_a_training_step_in_half_precision_and_on_the_meta_device(tmp_path, bundle, overlays, settings):
    workflow = train(bundle, pairs(tmp_path / "data"), tmp_path / "run", *overlays, device="cpu", **settings)
    wanted, wanted_gradient = one_step(workflow)
    # The paper's batch has 512 times these pixels, so each one's gradient is that much smaller.
    scale = 2.0**16 / 512 if overlays else 256.0
    with half():
        output, gradient = one_step(workflow, scale=scale)
    assert (output["pred"] - wanted["pred"]).abs().max() < 1
    assert (gradient - wanted_gradient).norm() < 0.05 * wanted_gradient.norm()
    assert (gradient == 0).float().mean() < (wanted_gradient == 0).float().mean() + 0.05

    workflow.trainer.network.to("meta")
    for name, table in vars(workflow.trainer.inferer).items():
        if isinstance(table, torch.Tensor):
            setattr(workflow.trainer.inferer, name, table.to("meta"))
    assert one_step(workflow, "meta")[1].is_meta


@pytest.fixture
def cards(monkeypatch):
    """Sets which of the cards that PyTorch counts can run a kernel."""

    def install(*working):
        real_ones = torch.ones

        def ones(*shape, device):
            if device.startswith("cuda") and not (working[int(device[5:]) :] or [False])[0]:
                raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
            return real_ones(*shape)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(working))
        monkeypatch.setattr(devices.torch, "ones", ones)
        monkeypatch.delenv("LOCAL_RANK", raising=False)

    return install


@pytest.mark.parametrize(("working", "wanted"), [((), "cpu"), ((False,), "cpu"), ((True, True), "cuda:0")])
def test_a_gpu_is_chosen_only_if_a_kernel_runs_on_it(cards, working, wanted):
    cards(*working)
    assert choose_device() == torch.device(wanted)


def test_each_rank_takes_its_own_card(cards, monkeypatch):
    cards(True, True)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [str(choose_device(name)) for name in (None, "cuda", "cuda:0", "cpu")] == [
        "cuda:1",
        "cuda:1",
        "cuda:0",
        "cpu",
    ]


@pytest.mark.parametrize("name", ["cuda", "cuda:0", "cuda:5", "mps", "gpu", ""])
def test_a_device_that_cannot_work_is_refused(cards, name):
    cards(False)
    with pytest.raises(ldct_ext.InputError, match="cannot be used"):
        choose_device(name)
