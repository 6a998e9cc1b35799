"""Make a bundle of a DiffusionModelUNet that was trained elsewhere, with MONAI or with monai-generative."""

import inspect
from pathlib import Path
from typing import Any

from monai.networks.nets import DiffusionModelUNet
from torch import Tensor

from ldct_ext.bundle import NAMES, find_bundle, read_config, write_bundle
from ldct_ext.denoiser.module import read_checkpoint
from ldct_ext.diffusion import NoisePredictor
from ldct_ext.errors import InputError, one_line
from ldct_ext.scans.staging import staged

WRAPPERS = ("state_dict", "model_state_dict", "model", "network", "net", "unet")
SIGNATURE_KEY = "conv_in.conv.weight"


def retrofit(checkpoint: Path, model: Path, target: Path) -> None:
    """`model` is JSON: the DiffusionModelUNet's arguments under "network", beside any of NoisePredictor's."""
    if target.exists():
        raise InputError(f"{target}: already exists")
    settings = read_config(model)
    arguments = settings.pop("network", None)
    allowed = list(inspect.signature(NoisePredictor).parameters)[1:]
    if not isinstance(arguments, dict) or settings.keys() - set(allowed):
        raise InputError(
            f"{model}: needs 'network', the DiffusionModelUNet's arguments, and may have {', '.join(allowed)}"
        )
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
    config = read_config(template / "configs" / "train.json", template / "configs" / "paper.json")
    backbone_def = {"_target_": "DiffusionModelUNet", **arguments}
    config["network_def"] = {"_target_": "ldct_ext.diffusion.NoisePredictor", "backbone": backbone_def, **settings}
    config["name"] = "retrofit"
    with staged(target) as folder:
        write_bundle(folder, template, config, network.state_dict())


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
