"""Build the denoiser that a bundle declares."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ldct_ext.bundle.files import NAMES, find_bundle, read_config
from ldct_ext.errors import InputError

if TYPE_CHECKING:
    from ldct_ext.denoiser.module import Denoiser

WORKERS_ERROR = re.compile(r"^ldct_ext\.errors\.InputError: (.*)$", re.MULTILINE)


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

    from ldct_ext.bundle.format1 import upgraded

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
    with plain_errors(), _own_scripts(root):
        return ConfigParser(config).get_parsed_content("denoiser")


@contextmanager
def _own_scripts(root: Path) -> Iterator[None]:
    """As under `monai.bundle run`, a config may name the code in its bundle's folder `scripts`."""
    paths = [str(root.resolve())] if (root / "scripts").is_dir() else []
    sys.path[:0] = paths
    try:
        yield
    finally:
        for path in paths:
            sys.path.remove(path)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the user's error itself, where MONAI or a loader has wrapped it in others."""
    try:
        yield
    except Exception as error:
        plain = users_error(error)
        if plain is None or plain is error:
            raise
        raise plain from None


def users_error(error: BaseException | None) -> InputError | None:
    """The bad input, if that is what lies under an error."""
    while error:
        # A loader's worker hands over only the text of its traceback.
        if "DataLoader worker process" in str(error) and (found := WORKERS_ERROR.search(str(error))):
            return InputError(found[1])
        if isinstance(error, InputError):
            return error
        if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
            return InputError(f"unknown setting: {error}")
        error = error.__cause__
    return None
