"""The HU windows in which published scores are taken. The same images differ by 18 dB between them."""

import numpy as np

from ldct_ext.errors import InputError

Window = tuple[float, float]
FIXED: dict[str, Window] = {"redcnn": (-160, 240), "corediff": (-1000, 1000), "full": (-1024, 3072)}
BENCHMARK: dict[str, Window] = {"abdomen": (-150, 250), "chest": (-1350, 150), "head": (0, 80)}
BODY_PARTS = {"lung": "chest", "thorax": "chest", "brain": "head", "skull": "head", "liver": "abdomen"}
BODY_PARTS |= {"pelvis": "abdomen", "abdomenpelvis": "abdomen", "kidney": "abdomen", "pancreas": "abdomen"}
PROTOCOLS = (*FIXED, "benchmark")


def parse_protocols(names: str | list[str]) -> list[str]:
    chosen = names.split(",") if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in PROTOCOLS:
            raise InputError(f"unknown protocol {name!r}: choose from {', '.join(PROTOCOLS)}")
    return list(dict.fromkeys(chosen))


def window_of(protocol: str, region: str = "") -> Window:
    if protocol in FIXED:
        return FIXED[protocol]
    region = BODY_PARTS.get(region.lower(), region.lower())
    if region not in BENCHMARK:
        raise InputError(
            f"the benchmark protocol needs a region of {', '.join(BENCHMARK)}, not {region!r}; a datalist can give it"
        )
    return BENCHMARK[region]


def describe(protocol: str) -> str:
    windows = {"": FIXED[protocol]} if protocol in FIXED else BENCHMARK
    return f"{protocol}: " + ", ".join(
        f"{region} [{low}, {high}] HU".strip() for region, (low, high) in windows.items()
    )


def to_unit(hu: np.ndarray, window: Window) -> np.ndarray:
    """Clip to the window and map it to [0, 1]."""
    return (hu.astype(np.float64).clip(*window) - window[0]) / (window[1] - window[0])
