"""Find, load, upgrade and write MONAI bundles."""

from ldct_ext.bundle.files import NAMES, find_bundle, read_config
from ldct_ext.bundle.loading import load_denoiser

__all__ = ["NAMES", "find_bundle", "load_denoiser", "read_config"]
