"""The PyTorch steps as ONNX files."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx  # noqa: F401  (without it, the peer should be missing, not failed)
import torch

from benchmarks.peers.torch_steps import Step
from benchmarks.workloads import Workload


@contextlib.contextmanager
def onnx_file(step: Step, workload: Workload, whole: bool = False) -> Iterator[Path]:
    """One step with its caches as inputs and outputs or, with `whole`, the offline model over a length named S."""
    x = torch.from_numpy(workload.as_batch(workload.pieces[0]))
    state = [] if whole else step.initial
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder) / "model.onnx"
        torch.onnx.export(
            step,
            (x, *state),
            path,
            input_names=["x", *(f"state{k}" for k in range(len(state)))],
            dynamic_axes={"x": {1: "S"}} if whole else None,
            opset_version=17,
            dynamo=False,
        )
        yield path
