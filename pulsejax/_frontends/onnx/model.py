"""An ONNX model as a function of JAX arrays."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph, RuntimeException
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from pulsejax._errors import PulsifyError, Reason
from pulsejax._frontends.compare import Comparisons
from pulsejax._frontends.imported import Imported, lacks_64_bits, narrowed, needs_x64
from pulsejax._frontends.onnx.graph import OPSETS, SMALL, Graph, Value
from pulsejax._frontends.onnx.load import dtype_of, embed_external_data, read_model

_MOST_INLINED_NODES = 10**6


def imported(source: Any) -> Imported:
    proto, path = read_model(source)
    name = "the ONNX model" if path is None else path.name
    if not proto.graph.output:
        raise PulsifyError(f"{name} is damaged, or not an ONNX file: it has no graph with outputs.")
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=OPSETS[-1])
    if opset not in OPSETS:
        advice = "Convert it with onnx.version_converter."
        raise PulsifyError(
            f"opset {opset} is not supported, only {OPSETS[0]} to {OPSETS[-1]}.", Reason.NO_RULE, [], advice
        )
    embed_external_data(proto, path)
    try:
        proto = _inlined(proto)
        # In angle brackets, the name is not opened in search of a line's text.
        model = _Model(proto, Graph(proto.graph, "<onnx>" if path is None else f"<{path.name}>", opset), name)
    except PulsifyError:
        raise
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise PulsifyError(f"{name} is damaged: {error}") from error
    with jax.ensure_compile_time_eval():
        return Imported({name: jnp.asarray(array) for name, array in model.weights.items()}, model)


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Without functions. A few that call each other can stand for any number of nodes, so they are counted first."""
    bodies = {(function.domain, function.name, function.overload): function for function in proto.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Sequence[onnx.NodeProto]) -> int:
        total = 0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in bodies and key not in counts:
                counts[key] = _MOST_INLINED_NODES  # should it call itself
                counts[key] = count(bodies[key].node)
            total += 1 + counts.get(key, 0) + sum(count(attribute.g.node) for attribute in node.attribute)
        return total

    if count(proto.graph.node) > _MOST_INLINED_NODES:
        raise ValueError(f"it has more than {_MOST_INLINED_NODES} nodes")
    return onnx.inliner.inline_local_functions(proto) if bodies else proto


class _Model:
    def __init__(self, proto: onnx.ModelProto, graph: Graph, name: str) -> None:
        self._graph, self._comparisons = graph, Comparisons("ONNX's own evaluation")
        self._inputs = [_Input(info, name) for info in proto.graph.input if info.name not in graph.constants]
        self._static = graph.setting_shapes()
        names = [
            name
            for name, array in graph.constants.items()
            if jnp.issubdtype(array.dtype, jnp.floating) and array.size > 1 and name in graph.reads - self._static
        ]
        self.weights = {name: graph.constants.pop(name) for name in names}
        if double := next((name for name, array in self.weights.items() if needs_x64(array.dtype)), None):
            raise lacks_64_bits(f"tensor {double!r}")
        self._skeleton = self._without_weights(proto)
        onnx.checker.check_model(self._skeleton)
        self._traced = functools.lru_cache(maxsize=16)(self._for_settings)

    def _without_weights(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        """The nodes that are used, with the weights as inputs. It stays under protobuf's limit of 2 GB."""
        declare, code = onnx.helper.make_tensor_value_info, onnx.helper.np_dtype_to_tensor_dtype
        inputs = [declare(x.name, code(x.dtype), [None] * len(x.shape)) for x in self._inputs]
        inputs += [declare(name, code(array.dtype), array.shape) for name, array in self.weights.items()]
        constants = [tensor for tensor in proto.graph.initializer if tensor.name in self._graph.constants]
        outputs = [declare(info.name, info.type.tensor_type.elem_type, []) for info in proto.graph.output]
        graph = onnx.helper.make_graph([node.proto for node in self._graph.nodes], "graph", inputs, outputs, constants)
        return onnx.helper.make_model(graph, opset_imports=proto.opset_import, ir_version=max(proto.ir_version, 4))

    def __call__(self, weights: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = [x.name for x in self._inputs]
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise PulsifyError(f"the graph takes the inputs {names}, but got {len(args)} and {list(kwargs)}.")
        given = dict(zip(names, args, strict=False)) | kwargs
        arrays = [x.accept(given[x.name]) for x in self._inputs]
        # Inputs that set shapes are part of the program, if their values are at hand.
        settings = tuple(
            (x.name, array.shape, np.asarray(array, x.dtype).tobytes())
            for x, array in zip(self._inputs, arrays, strict=True)
            if x.name in self._static and array.size <= SMALL and not isinstance(array, jax.core.Tracer)
        )
        run, sizes = self._traced(settings)
        fixed = {name for name, _, _ in settings}
        with jax.ensure_compile_time_eval():
            inputs = [
                narrowed(array, f"input {x.name!r}") if isinstance(array, np.ndarray) else array
                for x, array in zip(self._inputs, arrays, strict=True)
                if x.name not in fixed
            ]
        run.trace(weights, inputs)
        if self._comparisons.is_due(settings, inputs, sizes[tuple(x.shape for x in inputs)]):
            self._comparisons.run(settings, run, functools.partial(self._original, settings), self.weights, inputs)
        outputs = run(weights, inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _feeds(self, settings: tuple[Any, ...], arrays: Sequence[Any]) -> dict[str, Any]:
        """Every input by name."""
        fixed, supply = {name: (shape, data) for name, shape, data in settings}, iter(arrays)
        return {
            x.name: np.frombuffer(fixed[x.name][1], x.dtype).reshape(fixed[x.name][0])
            if x.name in fixed
            else next(supply)
            for x in self._inputs
        }

    def _for_settings(self, settings: tuple[Any, ...]) -> tuple[jax.stages.Wrapped, dict[Any, int]]:
        """The function, and the size of its largest value for the shapes that it has been traced at."""
        largest = {}

        def run(weights: Mapping[str, Any], inputs: Sequence[Any]) -> list[jax.Array]:
            given, sizes = {**weights, **self._feeds(settings, inputs)}, [0]
            values = {name: Value.constant(x) if isinstance(x, np.ndarray) else Value(x) for name, x in given.items()}
            outputs = [y.for_jax() for y in self._graph.run(values, sizes)]
            largest[tuple(x.shape for x in inputs)] = max(sizes)
            return outputs

        return jax.jit(run), largest

    def _original(self, settings: tuple[Any, ...], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = self._feeds(settings, arrays)
        feeds = self.weights | {x.name: np.asarray(given[x.name], x.dtype) for x in self._inputs}
        return [np.asarray(y) for y in self._evaluate(feeds)]

    def _evaluate(self, feeds: dict[str, np.ndarray]) -> Any:
        """ONNX Runtime where it has the kernels. ONNX's NumPy operators are complete, but far too slow for most."""
        model = onnx.ModelProto()
        model.CopyFrom(self._skeleton)
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if all(x.elem_type != onnx.TensorProto.BFLOAT16 for x in _tensor_types(model.graph)):
            with contextlib.suppress(Fail, InvalidGraph, NoKernel, RuntimeException):
                return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(
                    None, feeds
                )
        return ReferenceEvaluator(model).run(None, feeds)


def _tensor_types(graph: onnx.GraphProto) -> list[Any]:
    return [info.type.tensor_type for info in (*graph.input, *graph.output)]


class _Input:
    def __init__(self, info: onnx.ValueInfoProto, model: str) -> None:
        self.name, self._model, kind = info.name, model, info.type.tensor_type
        try:
            if not info.type.HasField("tensor_type") or not kind.HasField("shape"):
                raise NotImplementedError("an input that is not a tensor of known rank")
            self.dtype = dtype_of(kind.elem_type)
        except NotImplementedError as error:
            raise PulsifyError(f"{error} is not supported, at input {info.name!r}.", Reason.NO_RULE) from error
        self.shape = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in kind.shape.dim]

    def accept(self, x: Any) -> Any:
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        if needs_x64(self.dtype):
            raise lacks_64_bits(f"input {self.name!r}")
        if x.ndim != len(self.shape):
            raise PulsifyError(f"input {self.name!r} has the shape {self.shape}, not {list(x.shape)}.")
        if any(isinstance(wanted, int) and n != wanted for n, wanted in zip(x.shape, self.shape, strict=True)):
            raise PulsifyError(
                f"{self._model} was exported with input {self.name!r} fixed at {self.shape}, not {list(x.shape)}.",
                Reason.TRACE,
                advice="To stream it, export it again with a dynamic time axis (dynamic_shapes or dynamic_axes).",
            )
        kinds = (jnp.floating, jnp.integer, jnp.bool_)
        if not any(jnp.issubdtype(x.dtype, kind) and jnp.issubdtype(self.dtype, kind) for kind in kinds):
            raise PulsifyError(f"input {self.name!r} has the dtype {self.dtype}, not {x.dtype}.")
        return x.astype(self.dtype if isinstance(x, np.ndarray) else jax.dtypes.canonicalize_dtype(self.dtype))
