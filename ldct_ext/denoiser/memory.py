"""A process-wide speed-up. Only our own programs apply it; a library call must leave its host as it is."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def reuse_freed_memory() -> None:
    """glibc gives each freed feature map back to the kernel, and faulting it in again costs a sixth of the time."""
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in {M_TRIM_THRESHOLD: 256, M_TOP_PAD: 64, M_MMAP_THRESHOLD: 32}.items():
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
