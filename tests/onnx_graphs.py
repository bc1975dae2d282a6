"""Run functions through the ONNX back end, in ONNX Runtime."""

import io

import jax
import numpy as np
import onnx
import onnxruntime

import pulsejax._lower.onnx.rules  # noqa: F401
from pulsejax._lower.flat.graphs import graph_of
from pulsejax._lower.onnx import protos
from pulsejax._lower.onnx.builder import Builder, blank
from pulsejax._lower.onnx.rules.control import hopefully
from pulsejax._lower.onnx.translate import flat, translate


def _parts(x):
    return [np.array(part) for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]


def emitted(graph, args):
    b, inputs = Builder(), [tuple(blank(part.dtype, part.shape) for part in _parts(x)) for x in args]
    with b.block(flat(b, inputs)) as block:
        block.outputs = hopefully(b, lambda: flat(b, translate(b, graph, inputs)))
    protos.Model(block, [f"y{k}" for k in range(len(block.outputs))], {}).write(file := io.BytesIO())
    return onnx.load_from_string(file.getvalue()), [x.stored for x in block.inputs]


def in_onnx(fn, *args, **_):
    """The leaves of `fn(*args)`."""
    graph = graph_of(lambda *xs: jax.tree.leaves(fn(*xs)), args)
    model, stored = emitted(graph, args)
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    arrays = [part.astype(dtype) for part, dtype in zip((part for x in args for part in _parts(x)), stored)]
    feed = {x.name: array for x, array in zip(model.graph.input, arrays)}
    results = iter(onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed))

    def joined(v):
        y = np.array(next(results)).astype(v.dtype)
        if v.dtype.kind == "c":
            y.imag = next(results)
        return y

    return [joined(v) for v in graph.outputs]
