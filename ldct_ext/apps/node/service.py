"""The running node: it receives, denoises and forwards at once, until a signal stops it."""

import ctypes
import logging
import os
import platform
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from ldct_ext.api import denoising_batch
from ldct_ext.apps.node.archive import Archive
from ldct_ext.apps.node.denoising import Denoising
from ldct_ext.apps.node.forwarding import Forwarding
from ldct_ext.apps.node.receiver import Listening, Receiver
from ldct_ext.apps.node.spool import Spool
from ldct_ext.bundle.recordings import quickest_denoiser

log = logging.getLogger(__name__)
M_ARENA_MAX = -8  # from glibc's malloc.h


def run_node(
    folder: Path, listening: Listening, archive: Archive, settle: float, max_spool_bytes: float, **model: Any
) -> None:
    """Takes over the process: its signals, umask, warnings and logging."""
    os.umask(0o077)
    spool = Spool(folder, max_spool_bytes)
    stop = Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    _share_one_heap()
    denoiser = quickest_denoiser(**model)
    _log_only_our_own_lines()

    receiver = Receiver(listening, spool)
    log.info(
        "listening as %s on %s port %d%s; denoising with %s on %s; sending to %s%s",
        *(listening.title, listening.host, receiver.port, " with TLS" if listening.tls else ""),
        *(denoiser.name, denoiser.device, archive.address, " with TLS" if archive.tls else ""),
    )
    with ThreadPoolExecutor(1) as thread:
        forwarding = thread.submit(Forwarding(spool, archive, stop).run)
        forwarding.add_done_callback(lambda _: stop.set())  # a node that cannot forward must not seem well
        try:
            Denoising(spool, partial(denoising_batch, denoiser=denoiser), settle, stop).run()
        finally:
            stop.set()
            archive.close()
            receiver.close()
        forwarding.result()
    log.info("stopped")


def _share_one_heap() -> None:
    """glibc gives new threads heaps of their own, and each keeps its peak: 140 MB more over the first ten series."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def _log_only_our_own_lines() -> None:
    """The warnings and logs of pydicom and pynetdicom quote header values."""
    warnings.simplefilter("ignore")
    for library in ("pydicom", "pynetdicom"):
        logging.getLogger(library).propagate = False
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    own = logging.getLogger(__package__)
    own.addHandler(handler)
    own.setLevel(logging.INFO)
    own.propagate = False
