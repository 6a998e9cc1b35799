"""Make a bundle of a DiffusionModelUNet that was trained elsewhere, with MONAI or with monai-generative."""

import inspect
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from monai.networks.nets import DiffusionModelUNet
from torch import Tensor

from ldct_ext.bundle.files import NAMES, find_bundle, read_config, read_json, shipped_config
from ldct_ext.bundle.loading import load_denoiser
from ldct_ext.bundle.writing import write_bundle
from ldct_ext.denoiser.weights import read_checkpoint
from ldct_ext.diffusion import NoisePredictor
from ldct_ext.errors import InputError, one_line
from ldct_ext.physics.phantom import FIELD_MM, body_phantom, scanned
from ldct_ext.scans.staging import staged

WRAPPERS = ("state_dict", "model_state_dict", "model", "network", "net", "unet")
SIGNATURE_KEY = "conv_in.conv.weight"
PHANTOM_NOISE_HU = 40
GUARD = {
    "_target_": "ldct_ext.guard.ContrastGuard",
    "frequencies": [0.09, 0.16, 0.32, 0.5],
    "shares": [1, 0.26, 0.23, 0.03],
}


def retrofit(checkpoint: Path, model: Path, target: Path) -> None:
    """`model` is JSON: the DiffusionModelUNet's arguments under "network", beside any of NoisePredictor's."""
    if target.exists():
        raise InputError(f"{target}: already exists")
    settings = read_json(model)
    arguments = settings.pop("network", None)
    allowed = list(inspect.signature(NoisePredictor).parameters)[1:]
    if not isinstance(arguments, dict) or settings.keys() - set(allowed):
        raise InputError(
            f"{model}: needs 'network', the DiffusionModelUNet's arguments, and may have {', '.join(allowed)}"
        )
    _check_values(settings, model)
    weights = _unwrapped(read_checkpoint(checkpoint), checkpoint)

    # monai-generative holds an output projection in its attention blocks that it never applies.
    generative = any(".proj_attn." in name for name in weights)
    if "num_channels" in arguments:
        arguments["channels"] = arguments.pop("num_channels")
    arguments = {"spatial_dims": 2, "in_channels": 2, "out_channels": 1, **arguments}
    arguments |= {"include_fc": False} if generative else {}
    try:
        backbone = DiffusionModelUNet(**arguments)
        network = NoisePredictor(backbone, **settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"{model}: {one_line(error)}") from error
    layout = arguments["spatial_dims"], arguments["in_channels"], arguments["out_channels"]
    if layout != (2, len(network.channels), 1):
        raise InputError(f"{model}: the network must be 2D, with {len(network.channels)} channels in and 1 out")
    try:
        backbone.load_state_dict(_renamed(weights) if generative else weights)
    except RuntimeError as error:
        raise InputError(f"{checkpoint}: does not fit the network in {model}: {one_line(error)[:300]}") from error

    template = find_bundle(NAMES[0])
    config = read_config(shipped_config("train"), shipped_config("paper"))
    backbone_def = {"_target_": "DiffusionModelUNet", **arguments}
    config["network_def"] = {"_target_": "ldct_ext.diffusion.NoisePredictor", "backbone": backbone_def, **settings}
    config |= {"name": "retrofit", "guard": GUARD}
    config["inferer"] |= dict.fromkeys(("start", "steps"), min(25, len(network.schedule) - 1))
    with staged(target) as folder:
        write_bundle(folder, template, config, network.state_dict())
        _check_on_phantom(folder, model)


def _check_values(settings: dict[str, Any], model: Path) -> None:
    def is_number(value: Any) -> bool:
        return type(value) in (int, float) and math.isfinite(value)

    def is_range(value: Any) -> bool:
        return isinstance(value, list) and len(value) == 2 and all(map(is_number, value)) and value[0] < value[1]

    rules: dict[tuple[str, ...], tuple[Callable[[Any], bool], str]] = {
        ("hu_range", "value_range"): (is_range, "two rising numbers"),
        ("beta_start", "beta_end"): (lambda value: is_number(value) and 0 < value < 1, "a number between 0 and 1"),
        ("levels",): (lambda value: type(value) is int and 0 < value <= 100_000, "a whole number from 1 to 100,000"),
        ("condition", "schedule"): (lambda value: isinstance(value, str), "a name"),
    }
    for keys, (is_valid, wanted) in rules.items():
        for key in keys:
            if key in settings and not is_valid(settings[key]):
                raise InputError(f"{model}: '{key}' must be {wanted}, not {json.dumps(settings[key])}")


def _check_on_phantom(bundle: Path, model: Path) -> None:
    """A checkpoint does not record its scaling, and the guard would hide a wrong one."""
    spacing, liver = FIELD_MM / 512, body_phantom(512)[192:288, 128:224]
    clean, low = torch.from_numpy(liver), torch.from_numpy(scanned(liver, spacing, PHANTOM_NOISE_HU))
    before, after = (
        (image - clean).square().mean().sqrt() for image in (low, load_denoiser(bundle, raw=True)(low, spacing))
    )
    if not after < before:
        raise InputError(
            f"{model}: so described, the model makes a phantom worse (from {before:.0f} to {after:.0f} HU of error); "
            "check hu_range, value_range, condition and the schedule"
        )


def _unwrapped(saved: Any, path: Path) -> dict[str, Tensor]:
    """The network's weights, out of a training checkpoint and without the prefix that DDP or a wrapper gave them."""
    candidates = [saved, *(saved.get(key) for key in WRAPPERS)] if isinstance(saved, dict) else []
    for candidate in (candidate for candidate in candidates if isinstance(candidate, dict)):
        names = [name for name in candidate if str(name).endswith(SIGNATURE_KEY)]
        if len(names) == 1:
            prefix = names[0].removesuffix(SIGNATURE_KEY)
            return {name.removeprefix(prefix): value for name, value in candidate.items() if name.startswith(prefix)}
    raise InputError(f"{path}: does not hold the weights of exactly one DiffusionModelUNet")


def _renamed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """monai-generative's weights under MONAI's names.

    MONAI's own `load_old_state_dict` leaves a weight random, or drops one, when the arguments are wrong.
    """
    renames = {".to_q.": ".attn.to_q.", ".to_k.": ".attn.to_k.", ".to_v.": ".attn.to_v."}
    renames[".upsampler.conv.conv."] = ".upsampler.postconv.conv."
    result = {}
    for name, value in weights.items():
        if ".proj_attn." not in name:
            for old, new in renames.items():
                name = name.replace(old, new)
            result[name] = value
    return result
