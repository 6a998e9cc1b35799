"""Process-wide speed-ups. Only our own programs apply them; a library call must leave its host as it is."""

import ctypes
import platform
import sys

UNUSED_BY_MONAI_HERE = ("mlflow", "pandas", "matplotlib", "skimage", "itk", "transformers", "huggingface_hub")
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def import_monai_quickly() -> None:
    """MONAI imports every optional package that it finds, which takes seconds. Hide those that no subcommand needs."""
    hidden = [name for name in UNUSED_BY_MONAI_HERE if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import monai  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]


def reuse_freed_memory() -> None:
    """glibc gives each freed feature map back to the kernel, and faulting it in again costs a sixth of the time."""
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in {M_TRIM_THRESHOLD: 256, M_TOP_PAD: 64, M_MMAP_THRESHOLD: 32}.items():
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
