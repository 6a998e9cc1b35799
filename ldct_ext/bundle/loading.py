"""Build the denoiser that a bundle declares."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ldct_ext.bundle.files import NAMES, find_bundle, read_config
from ldct_ext.errors import InputError

if TYPE_CHECKING:
    from ldct_ext.denoiser.module import Denoiser


def load_denoiser(
    bundle: str | Path = NAMES[0],
    *,
    strength: float | None = None,
    raw: bool | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    **sampling: Any,
) -> "Denoiser":
    """The torch module that a bundle's inference.json declares. A setting left as None keeps the bundle's own.

    Args:
        sampling: settings of the bundle's inferer, such as sampler, start, steps and invert.
    """
    from monai.bundle import ConfigParser

    from ldct_ext.bundle.upgrade import upgraded

    root = find_bundle(bundle)
    config = upgraded(read_config(root / "configs" / "inference.json"))
    settings = {"bundle_root": str(root), "strength": strength, "raw": raw, "device": device, "batch_size": batch_size}
    config |= {key: value for key, value in settings.items() if value is not None}
    for key, value in sampling.items():
        if value is not None:
            if key not in config["inferer"]:
                raise InputError(f"bundle {config['name']} has no setting '{key}'")
            config["inferer"][key] = value
    config["imports"] = [line for line in config.get("imports", []) if "ldct_ext.workflows" not in line]  # slow, unused
    with plain_errors():
        return ConfigParser(config).get_parsed_content("denoiser")


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the user's error itself, where MONAI has wrapped it in those of each component above it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError):
            if isinstance(cause, TypeError) and "unexpected keyword argument" in str(cause):
                raise InputError(f"unknown setting: {cause}") from None
            cause = cause.__cause__
        if cause and cause is not error:
            raise cause from None
        raise
