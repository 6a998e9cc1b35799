"""Stock parts of MONAI and PyTorch, named by JSON alone, at each joint of the real configs."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from monai.engines import IterationEvents
from samples import SPACING, ct_series, hu_in, last_checkpoint, noisy, run_config, train, training_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ldct_ext
from ldct_ext.bundle import NAMES, find_bundle, load_denoiser, read_config

both = pytest.mark.parametrize("bundle", NAMES)
KEYS = ["image", "label"]
PLANE = {"spatial_dims": 2, "in_channels": 1, "out_channels": 1}
NETWORKS = {
    "BasicUNet": {"_target_": "BasicUNet", "features": [4, 4, 4, 8, 8, 4], **PLANE},
    "SegResNet": {"_target_": "SegResNet", "blocks_down": [1, 1], "blocks_up": [1], **PLANE},
}
DIFFUSION_UNET = {"_target_": "DiffusionModelUNet", "channels": [8, 8], "attention_levels": [False, False], **PLANE}
DIFFUSION_UNET |= {"num_res_blocks": 1, "norm_num_groups": 4}


class Outputs(list):
    """A handler that keeps each step's batch as the trainer had it."""

    def attach(self, trainer):
        trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, lambda: self.append(dict(trainer.state.output)))


def outputs_of(bundle, routine, folder, *overlays, **settings):
    handlers = {"train#handlers": [{"_target_": f"{__name__}.Outputs"}]}
    return train(bundle, routine, folder, *overlays, **settings | handlers).train_handlers[0]


def assert_denoises_in_hounsfield_units(folder):
    """A barely trained model changes a slice a little. One given HU unscaled, or with no residual, ruins it."""
    low = noisy()[:61, 5:]
    assert 0 < np.abs(ldct_ext.denoise_array(low, SPACING, folder) - low).mean() < 30


@both
def test_a_stock_loss_scores_the_prediction_against_the_label(tmp_path, routine, bundle):
    settings = {"loss": {"_target_": "torch.nn.L1Loss"}, "contrast_weight": 0, "network_def#backbone#out_channels": 1}
    for output in outputs_of(bundle, routine, tmp_path, **settings):
        assert output.keys() == {"image", "label", "pred", "loss"} and output["pred"].shape == output["label"].shape
        assert output["loss"] > 0
        if bundle == "ldct_ddpm":  # the other sums two stages
            assert torch.allclose(output["loss"], (output["pred"] - output["label"]).abs().mean())
    assert_denoises_in_hounsfield_units(tmp_path)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("bundle", "overlays", "key"),
    [
        *((bundle, ["regression"], "backbone") for bundle in NAMES),
        *((bundle, [], key) for bundle in NAMES for key in ("network_def#backbone", "network_def")),
        ("ldct_ddpm", ["redcnn"], "network_def"),
    ],
    ids=str,
)
def test_a_stock_network_trains(tmp_path, routine, bundle, overlays, key, network):
    train(bundle, routine, tmp_path, *overlays, **{key: NETWORKS[network]})
    assert type(load_denoiser(tmp_path).network.backbone).__name__ == network
    assert_denoises_in_hounsfield_units(tmp_path)


def test_a_stock_network_as_the_whole_model_keeps_the_users_loss_and_resumes(tmp_path, routine):
    settings = {"network_def": NETWORKS["SegResNet"], "loss": {"_target_": "torch.nn.L1Loss"}}
    for iterations in (1, 2):
        workflow = train("ldct_ddpm", routine, tmp_path, iterations=iterations, **settings)
    assert isinstance(workflow.trainer.loss_function, torch.nn.L1Loss) and last_checkpoint(tmp_path)["iteration"] == 2


@pytest.mark.parametrize(("bundle", "channels"), [("ldct_ddpm", 2), ("ldct_ddpm", 3), ("cecdm", 1), ("cecdm", 4)])
def test_monais_diffusion_unet_is_a_backbone_that_is_told_the_level(tmp_path, routine, bundle, channels):
    train(bundle, routine, tmp_path, **{"network_def#backbone": DIFFUSION_UNET | {"in_channels": channels}})
    assert_denoises_in_hounsfield_units(tmp_path)
    denoiser, timesteps = load_denoiser(tmp_path, raw=True, steps=3), set()
    denoiser.network.backbone.register_forward_pre_hook(lambda _, inputs: timesteps.add(float(inputs[1][0])))
    denoiser(torch.tensor(noisy()), SPACING)
    assert len(timesteps) == 3


@both
@pytest.mark.parametrize("keys", [["inferer"], ["train#inferer"], ["inferer", "train#inferer"]], ids=str)
def test_simple_inferer_trains(tmp_path, routine, bundle, keys):
    inferers = {key: {"_target_": "SimpleInferer"} for key in keys}
    train(bundle, routine, tmp_path, amp=False, **inferers)  # a GPU's loss scaler may skip all of so few steps
    assert_denoises_in_hounsfield_units(tmp_path)


@both
def test_simple_inferer_gives_what_one_step_gives(tmp_path, bundle):
    source = ct_series(tmp_path / "in")
    settings = {"dataset_dir": source, "output_dir": tmp_path / "simple", "inferer": {"_target_": "SimpleInferer"}}
    run_config(bundle, "run", "inference", **settings)
    ldct_ext.denoise(source, tmp_path / "own", bundle, steps=1)
    assert np.abs(hu_in(tmp_path / "simple") - hu_in(tmp_path / "own")).max() <= 1
    assert np.abs(hu_in(tmp_path / "simple") - hu_in(source)).max() > 10


@both
def test_stock_transforms_fit_anywhere_in_the_list(tmp_path, routine, bundle):
    stock = [
        {"_target_": "RandFlipd", "keys": KEYS, "prob": 0.5, "spatial_axis": 1},
        {"_target_": "RandShiftIntensityd", "keys": KEYS, "offsets": 5, "prob": 0.5},
        {"_target_": "RandSpatialCropd", "keys": KEYS, "roi_size": 32},
        {"_target_": "RandAffined", "keys": KEYS, "prob": 0.5, "rotate_range": 0.3, "padding_mode": "reflection"},
        {"_target_": "RandGaussianNoised", "keys": "image", "prob": 0.5},
        {"_target_": "EnsureTyped", "keys": KEYS},
    ]
    own = read_config(find_bundle(bundle) / "configs/train.json")["train"]["preprocessing"]["transforms"]
    mixed = [*stock, *(each for transform in own for each in (transform, *stock))]
    outputs = outputs_of(bundle, routine, tmp_path, iterations=4, **{"train#preprocessing#transforms": mixed})
    assert all(output["loss"].isfinite() and output["label"].shape == (2, 1, 32, 32) for output in outputs)


def test_a_stock_transform_changes_the_image_and_the_label_alike(tmp_path, routine):
    own = [{"_target_": "ldct_ext.transforms.RandReconstructiond", "size": 32}]
    plain, flipped = (
        outputs_of("cecdm", routine, tmp_path / name, **{"train#preprocessing#transforms": transforms})[0]
        for name, transforms in {"plain": own, "flipped": [*own, {"_target_": "Flipd", "keys": KEYS}]}.items()
    )
    for key in KEYS:
        torch.testing.assert_close(flipped[key], plain[key].flip(2, 3), equal_nan=True)


@both
def test_stock_handlers_and_metrics_log(tmp_path, routine, bundle):
    def metric(name):
        return {
            name: {
                "_target_": "MeanAbsoluteError",
                "output_transform": "$monai.handlers.from_engine(['pred', 'label'])",
            }
        }

    loss = "$monai.handlers.from_engine(['loss'], first=True)"
    board = {"_target_": "TensorBoardStatsHandler", "log_dir": str(tmp_path / "board")}
    settings = {
        "train#handlers": [{"_target_": "StatsHandler"}, board | {"tag_name": "train_loss", "output_transform": loss}],
        "train#key_metric": metric("train_mae"),
        "validate#handlers": [{"_target_": "StatsHandler", "iteration_log": False}, board | {"iteration_log": False}],
        "validate#additional_metrics": metric("val_mae"),
    }
    command = [sys.executable, *training_command(bundle, routine, tmp_path / "run", **settings)]
    log = subprocess.check_output(command, text=True, cwd=tmp_path)  # under the bundle's own logging.conf

    events = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.step for event in events.Scalars("train_loss")] == [1, 2]
    for name, shown in {"train_loss": "loss", "train_mae": "train_mae", "val_mae": "val_mae"}.items():
        assert all(f"{shown}: {event.value:.4f}"[:-1] in log for event in events.Scalars(name))
    assert 0 < events.Scalars("train_mae")[0].value < 300 and 0 < events.Scalars("val_mae")[0].value < 300


@pytest.mark.parametrize(
    ("compare", "best_step"), [("$lambda new, best: new > best", 3), ("$lambda new, best: new < best", 1)]
)
def test_the_key_metric_chooses_the_weights_that_are_kept(tmp_path, routine, compare, best_step):
    settings = {
        "imports": ["$from ldct_ext.workflows.training import train", "$import itertools", "$import ignite"],
        "validate#key_metric": {"count": "$ignite.metrics.Average(lambda _, counter=itertools.count(): next(counter))"},
        "validate#evaluator#metric_cmp_fn": compare,
    }
    train("ldct_ddpm", routine, tmp_path, iterations=3, val_interval=1, contrast_weight=0, **settings)
    best = last_checkpoint(tmp_path)["best"]
    assert best["iteration"] == best_step
    torch.testing.assert_close(torch.load(tmp_path / "models/model.pt"), best["weights"])
