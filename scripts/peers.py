"""The benchmark's peers, each at its own best settings, and our networks timed the same way."""

import importlib.util
import runpy
import time
from argparse import Namespace
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.inferers import DiffusionInferer
from monai.networks.schedulers import DDIMScheduler

from ldct_ext.bundle import find_bundle, load_denoiser, read_config
from ldct_ext.denoiser.devices import choose_device
from ldct_ext.diffusion import ColdInferer


def _network(bundle: str, *overlays: str) -> Any:
    configs = (find_bundle(bundle) / "configs" / f"{name}.json" for name in ("train", *overlays))
    return ConfigParser(read_config(*configs)).get_parsed_content("network_def")


def _redcnn() -> Any:
    """From the ldct-benchmark package, whose own imports need dependencies that are not installed."""
    spec = importlib.util.find_spec("ldctbench")
    assert spec and spec.origin
    return runpy.run_path(str(Path(spec.origin).parent / "methods/redcnn/network.py"))["Model"](Namespace())


def _stock_monai(images: torch.Tensor, network: Any, steps: int = 25) -> torch.Tensor:
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(steps)
    noise = torch.randn_like(images)
    return DiffusionInferer(scheduler).sample(noise, network, conditioning=images, mode="concat", verbose=False)  # type: ignore[return-value]


@torch.inference_mode()
def time_peers(hu: np.ndarray, only: Collection[str] = ()) -> dict[str, float]:
    """Milliseconds a slice, by the name of the network."""
    device = choose_device()
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    images = torch.from_numpy(hu).to(device).expand(16 if on_gpu else 1, 1, -1, -1).contiguous()

    def seconds(work: Callable[[Any], object], network: Any) -> float:
        started = time.perf_counter()
        with torch.autocast("cuda", torch.float16, enabled=on_gpu):
            work(network)
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / len(images)

    def best(network: Any, one_call: Callable[[Any], object], whole: Callable[[Any], object] | None = None) -> float:
        """Try both memory layouts on one call, then time the whole job in the faster."""
        times = {}
        for layout in (torch.contiguous_format, torch.channels_last):
            network.eval().to(device, memory_format=layout)
            times[layout] = min(seconds(one_call, network) for _ in range(5 if on_gpu else 2))
        network.to(memory_format=min(times, key=times.__getitem__))
        return 1000 * (min(seconds(whole, network) for _ in range(1 + on_gpu)) if whole else min(times.values()))

    ours, three = load_denoiser(), images.repeat(1, 3, 1, 1)
    cold = partial(ColdInferer(1), three), partial(ColdInferer(10), three)
    stock = partial(_stock_monai, images / 4096, steps=1), partial(_stock_monai, images / 4096)
    peers: dict[str, tuple] = {
        "ldct_ddpm, 1 step": (ours.network, partial(ours.inferer, images.repeat(1, 2 * ours.reach + 1, 1, 1))),
        "RED-CNN": (_redcnn(), lambda network: network(images / 1000)),
        "CoreDiff-style, 10 steps": (_network("cecdm", "paper", "corediff"), *cold),
        "Stock MONAI, 25 steps": (_network("ldct_ddpm", "paper").backbone, *stock),
    }
    times = {name: best(*peers[name]) for name in only or peers}
    torch.backends.cudnn.benchmark = False
    return times
