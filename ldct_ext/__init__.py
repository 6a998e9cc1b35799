"""Low-dose CT denoising with diffusion models."""

from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = ["InputError", "denoise", "denoise_array", "simulate"]

if TYPE_CHECKING:
    from ldct_ext.api import denoise, denoise_array, simulate
    from ldct_ext.errors import InputError


def __getattr__(name: str) -> Any:
    """PyTorch and MONAI take seconds to import, so they wait until they are needed."""
    if name not in __all__:
        raise AttributeError(f"module 'ldct_ext' has no attribute {name!r}")
    from ldct_ext import api

    return getattr(api, name)
