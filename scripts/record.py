"""Record the shipped bundles anew, so that even a first `ldct denoise` starts without PyTorch."""

import shutil
import sys

from ldct_ext.bundle import NAMES, find_bundle, load_denoiser
from ldct_ext.bundle.recordings import SHIPPED_RECORDINGS, file_name, save
from ldct_ext.denoiser.tracing import recorded


def main() -> None:
    shutil.rmtree(SHIPPED_RECORDINGS, ignore_errors=True)
    for name in NAMES:
        recording = recorded(load_denoiser(name, device="cpu")) or sys.exit(f"{name} cannot be recorded faithfully")
        save(recording, SHIPPED_RECORDINGS / file_name(find_bundle(name), {}))


if __name__ == "__main__":
    main()
