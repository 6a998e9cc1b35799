"""Run a recorded denoiser in ONNX Runtime, which starts in a tenth of the time that PyTorch and MONAI take."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ldct_ext.denoiser.pipeline import cpu_threads, in_batches, usable_cores, windows
from ldct_ext.errors import InputError
from ldct_ext.scans.stack import Stack

FEWEST_PIXELS = 256**2  # that pay for opening a graph anew, fitted to their matrix
Window = list[tuple[np.ndarray, np.ndarray] | None]  # each slice as it came, and prepared


def load_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def open_graph(graph: bytes, threads: int = 0, **sizes: int) -> Any:
    """`sizes` fix those of the named axes."""
    onnxruntime = load_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # or each open graph would keep its peak memory
    for axis, size in sizes.items():
        options.add_free_dimension_override_by_name(axis, size)
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


_kept_open = lru_cache(6)(open_graph)


@dataclass
class RecordedDenoiser:
    """Streams what a `Denoiser` would on a CPU, from the graphs of its `prepare` and its `restore`."""

    prepare: bytes
    restore: bytes
    name: str
    description: str
    reach: int
    strength: float
    batch_size: int | None = None
    device = "cpu"

    def stream(self, stack: Stack) -> Iterator[np.ndarray]:
        rows, columns = stack.shape
        sizes = {"rows": rows, "columns": columns} if rows * columns >= FEWEST_PIXELS else {}
        prepare, restore = (_kept_open(graph, 1, **sizes) for graph in (self.prepare, self.restore))
        spacing, missing = np.array([stack.step, *stack.spacing], np.float32), np.full(stack.shape, np.nan, np.float32)

        def held(hu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            hu = np.asarray(hu, np.float32)[None]
            return hu, prepare.run(None, {"slices": hu})[0][0]

        def denoise(batch: list[Window]) -> np.ndarray:
            (window,) = batch
            prepared = np.stack([missing if each is None else each[1] for each in window])[None]
            inputs = {"originals": window[self.reach][0], "windows": prepared, "spacing": spacing}  # type: ignore[index]
            (result,) = restore.run(None, {used.name: inputs[used.name] for used in restore.get_inputs()})
            if np.isnan(result.sum()):
                raise InputError(f"bundle {self.name} gave NaN or infinite values; its weights may have diverged")
            return result

        threads = self.batch_size or cpu_threads(usable_cores(), rows * columns)
        with ThreadPoolExecutor(threads) as pool:
            yield from in_batches(denoise, windows(stack, map(held, stack), self.reach), 1, pool, threads)
