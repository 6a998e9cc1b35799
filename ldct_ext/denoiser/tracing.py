"""Record the denoiser as a graph that needs none of our code."""

import io
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ldct_ext.denoiser.module import Denoiser
from ldct_ext.denoiser.runtime import RecordedDenoiser, load_runtime
from ldct_ext.diffusion import ASTInferer
from ldct_ext.scans.stack import MAX_NEIGHBOUR_GAP_MM, array_stack

OPSET = 17


class WholeDenoiser(nn.Module):
    """`Denoiser.forward` in tensor operations alone: all slices at once, with three spacings."""

    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.denoiser = denoiser

    def forward(self, hu: Tensor, spacing: Tensor) -> Tensor:
        prepared, reach, count = self.denoiser.prepare(hu), self.denoiser.reach, hu.shape[0]
        offsets = torch.arange(-reach, reach + 1)
        places = torch.arange(count)[:, None] + offsets
        present = (places >= 0) & (places < count) & ((spacing[0] <= MAX_NEIGHBOUR_GAP_MM) | (offsets == 0))
        padded = torch.cat([prepared, prepared[:1] * torch.nan])
        return self.denoiser.restore(hu, padded[torch.where(present, places, count)], spacing)


@contextmanager
def _recording() -> Iterator[None]:
    # Tracing warns of what may not generalise, and that it is deprecated. Its successor takes ten times as long.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        yield


def to_torchscript(module: nn.Module, inputs: Mapping[str, Tensor]) -> bytes:
    file = io.BytesIO()
    with _recording():
        torch.jit.save(torch.jit.trace(module.eval(), tuple(inputs.values()), check_trace=False), file)
    return file.getvalue()


def to_onnx(
    module: nn.Module, inputs: Mapping[str, Tensor], output: str, axes: Mapping[str, Mapping[int, str]]
) -> bytes:
    file = io.BytesIO()
    with _recording():
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=[output],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return file.getvalue()


def _simplified(graph: bytes) -> bytes:
    """With constants folded and repeats merged, it opens in half the time. It stays standard ONNX, for any CPU."""
    runtime = load_runtime()
    options = runtime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC, 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "graph.onnx"))
        runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    del model.opset_import[:]  # it lists every set that this runtime knows, which an older one would refuse
    model.opset_import.add(version=OPSET)
    return model.SerializeToString()


class _Method(nn.Module):
    def __init__(self, denoiser: Denoiser, name: str) -> None:
        super().__init__()
        self.denoiser, self.name = denoiser, name

    def forward(self, *inputs: Tensor) -> Tensor:
        return getattr(self.denoiser, self.name)(*inputs)


def recorded(denoiser: Denoiser) -> RecordedDenoiser | None:
    """The denoiser as graphs for one slice at a time, if they give its results on another matrix and spacing."""
    if isinstance(denoiser.inferer, ASTInferer) and not denoiser.inferer.gives_mean:  # a graph would draw other noise
        return None
    hu, plane = torch.zeros(1, 70, 90), {1: "rows", 2: "columns"}
    inputs = {"originals": hu, "windows": hu.repeat(1, 2 * denoiser.reach + 1, 1, 1), "spacing": torch.ones(3)}
    axes = {"originals": plane, "windows": {2: "rows", 3: "columns"}, "denoised": plane}
    trial = array_stack(np.random.default_rng(0).normal(40, 25, (2, 211, 149)), (1.5, 0.5, 0.5))
    try:
        recording = RecordedDenoiser(
            to_onnx(_Method(denoiser, "prepare"), {"slices": hu}, "prepared", {"slices": plane, "prepared": plane}),
            _simplified(to_onnx(_Method(denoiser, "restore"), inputs, "denoised", axes)),
            denoiser.name,
            denoiser.description,
            denoiser.reach,
            denoiser.strength,
            denoiser.batch_size,
        )
        agrees = np.allclose(list(recording.stream(trial)), list(denoiser.stream(trial)), rtol=0, atol=0.05)
    except Exception:  # each operator that cannot be recorded fails in its own way
        return None
    return recording if agrees else None
