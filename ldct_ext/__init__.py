"""Low-dose CT denoising with diffusion models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.6.0"
__all__ = ["Denoise", "Denoised", "InputError", "denoise", "denoise_array", "load_denoiser", "simulate"]

if TYPE_CHECKING:
    from ldct_ext.api import denoise, simulate
    from ldct_ext.bundle import load_denoiser
    from ldct_ext.errors import InputError
    from ldct_ext.transforms.denoise import Denoise, Denoised, denoise_array

_HOMES = {"denoise": "api", "simulate": "api", "load_denoiser": "bundle", "InputError": "errors"}


def __getattr__(name: str) -> Any:
    """PyTorch and MONAI take seconds to import, so they wait until they are needed."""
    if name not in __all__:
        raise AttributeError(f"module 'ldct_ext' has no attribute {name!r}")
    return getattr(import_module(f"ldct_ext.{_HOMES.get(name, 'transforms.denoise')}"), name)
