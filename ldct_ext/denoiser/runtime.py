"""Open a graph in ONNX Runtime."""

from typing import Any


def open_graph(graph: bytes, threads: int = 0) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
