"""An ONNX graph, checked against the table and run in JAX.

Arithmetic on shapes is redone at each length, in 64 bits, by ONNX's own NumPy operators. Only small values take that
way, so a file cannot make it allocate much.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from pulsejax._errors import Line, PulsifyError, Reason
from pulsejax._frontends import wide_integers
from pulsejax._frontends.imported import lacks_64_bits, narrowed, needs_x64
from pulsejax._frontends.onnx import movement, nn, pointwise, reductions, signal
from pulsejax._frontends.onnx.load import array_of
from pulsejax._frontends.onnx.rule import Rule
from pulsejax._frontends.places import called_from

OPSETS = range(7, 30)
SMALL = 64  # elements
RULES = {**movement.RULES, **nn.RULES, **pointwise.RULES, **reductions.RULES, **signal.RULES}
RULES["If"] = Rule(
    lambda condition, *, then_branch, else_branch: then_branch if np.all(condition) else else_branch, "condition"
)

# These give little from little.
_ON_SHAPES = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Div Equal Flatten Floor Gather Greater GreaterOrEqual Identity Less
    LessOrEqual Max Min Mod Mul Neg Not Or Pow Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Round Sign
    Slice Split Sqrt Squeeze Sub Transpose Unsqueeze Where Xor""".split()
)
# These can be as long as the input. They stay in JAX even when they are short, so that all lengths trace alike.
_GROWING = frozenset("ConstantOfShape Expand Pad Range Tile".split())
# These can leave the range of their operands.
_MAY_OVERFLOW = frozenset(
    """Abs Add Cast CastLike CumProd CumSum Einsum Gemm MatMul Mul Neg Pow PRelu ReduceL1 ReduceProd ReduceSum
    ReduceSumSquare ScatterElements ScatterND Sub""".split()
)
_SHAPE_ONLY = frozenset(["Shape", "Size"])
_ADVICE = {
    "Loop": "If it runs over time, export the layer as GRU, LSTM, RNN or CumSum. Or import its body, for lax.scan.",
    "Random": "Make the noise an input of the graph, or cut the graph after it with onnx.utils.extract_model.",
}
_ADVICE["Scan"] = _ADVICE["Loop"]


class Value(NamedTuple):
    array: Any  # for JAX. None if `known` will do.
    known: np.ndarray | None = None  # if it is small and follows from shapes and constants

    @classmethod
    def constant(cls, array: np.ndarray) -> "Value":
        return cls(None, array) if array.size <= SMALL else cls(array)

    @property
    def content(self) -> Any:
        return self.known if self.array is None else self.array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.content.shape

    def for_jax(self) -> jax.Array:
        array = self.content
        if needs_x64(array.dtype):
            raise lacks_64_bits("a value")
        return narrowed(array, "a constant") if isinstance(array, np.ndarray) else array


class Node:
    def __init__(self, proto: onnx.NodeProto, line: Line, opset: int) -> None:
        self.proto, self.line, self._opset = proto, line, opset
        self.kind, self.inputs, self.outputs = proto.op_type, list(proto.input), list(proto.output)
        if proto.domain not in ("", "ai.onnx") or self.kind not in RULES:
            advice = _ADVICE.get("Random" if self.kind.startswith("Random") else self.kind)
            raise self.refusal(f"the operator {proto.domain}{'.' if proto.domain else ''}{self.kind}", advice)
        self._rule = RULES[self.kind]
        self._parameters = self._rule.parameters
        positional = [name for name, p in self._parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.static = {k for k, name in enumerate(positional) if name in self._rule.static.split()}
        self.attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        self.branches = [a for a in self.attributes.values() if isinstance(a, Graph)]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.name not in (*self._parameters, *self._rule.settings.split()):
            raise self.refusal(f"the attribute {attribute.name} of {self.kind}")
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return Graph(value, self.line.file, self._opset)
        text = lambda item: item.decode(errors="replace") if isinstance(item, bytes) else item
        try:
            if isinstance(value, onnx.TensorProto):
                return array_of(value)
        except NotImplementedError as error:
            raise self.refusal(f"{self.kind} with {error}") from error
        return list(map(text, value)) if isinstance(value, list) else text(value)

    def refusal(self, what: str, advice: str | None = None) -> PulsifyError:
        advice = advice or "Export this step in another way, or cut it off with onnx.utils.extract_model."
        return PulsifyError(f"{what} is not supported.", Reason.NO_RULE, [self.line], advice)

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *(name for branch in self.branches for name in branch.reads)]

    @functools.cached_property
    def _numpy(self) -> ReferenceEvaluator:
        return ReferenceEvaluator(self.proto, opsets={"": self._opset})

    def _in_numpy(self, inputs: Sequence[Value | None]) -> list[np.ndarray]:
        feeds = {name: x.known for name, x in zip(self.inputs, inputs, strict=True) if x is not None}
        return [np.asarray(y) for y in self._numpy.run(None, feeds)]

    def _in_jax(self, inputs: Sequence[Value | None]) -> list[Any]:
        args: list[Any] = []
        for k, x in enumerate(inputs):
            if x is not None and k in self.static and x.known is None:
                raise PulsifyError(
                    f"input {self.inputs[k]!r} of {self.kind} sets a shape, but it comes from the data.",
                    Reason.TRACE,
                    [self.line],
                    "Make it a constant. If it is an input of the graph, close over a NumPy array.",
                )
            if x is None or self.kind in _SHAPE_ONLY:
                args.append(x)
            else:
                args.append(np.asarray(x.known).tolist() if k in self.static else x.for_jax())
        first = inputs[0].known if inputs and inputs[0] else None
        context = {"opset": self._opset, "outputs": len(self.outputs), "like": first}
        options = self.attributes | {k: v for k, v in context.items() if k in self._parameters}
        results = self._rule.fn(*args, **options)
        if self.kind in _MAY_OVERFLOW and wide_integers.is_narrowed(results.dtype):
            results = self._checked(results, args, options)
        return list(results) if isinstance(results, (list, tuple)) else [results]

    def _checked(self, y: jax.Array, args: list[Any], options: dict[str, Any]) -> jax.Array:
        """The same rule, on floats, gives the estimate."""
        is_cast, index = self.kind.startswith("Cast"), 1 if self.kind.startswith("Scatter") else None
        if is_cast and np.can_cast(args[0].dtype, y.dtype):
            return y
        places = [k for k, x in enumerate(args) if isinstance(x, jax.Array)]

        def in_floats(*arrays: jax.Array) -> jax.Array:
            floats = {k: x if k == index else wide_integers.as_float(x) for k, x in zip(places, arrays, strict=True)}
            return floats[0] if is_cast else self._rule.fn(*(floats.get(k, x) for k, x in enumerate(args)), **options)

        return wide_integers.checked(y, in_floats, [args[k] for k in places])

    def run(self, values: Mapping[str, Value], sizes: list[int]) -> list[Value]:
        inputs = [values[name] if name else None for name in self.inputs]
        given = [x for x in inputs if x is not None]
        is_known = all(x.known is not None and x.known.size <= SMALL for x in given)
        try:
            if is_known and self.kind in _ON_SHAPES and all(x.array is None for x in given):
                return [Value.constant(y) for y in self._in_numpy(inputs)]
            results = self._in_jax(inputs)
        except NotImplementedError as error:
            raise self.refusal(f"{self.kind} with {error}") from error
        except PulsifyError as error:
            raise PulsifyError(error.problem, error.reason, [self.line], error.advice) from None
        if self.branches:
            return results[0].run(values, sizes)
        if self.kind in _SHAPE_ONLY or self.kind == "Constant":
            return [Value.constant(y) for y in results]
        if is_known and self.kind in _ON_SHAPES | _GROWING and all(0 < y.size <= SMALL for y in results):
            return [Value(*pair) for pair in zip(results, self._in_numpy(inputs), strict=True)]
        return [Value(y, np.zeros(y.shape, y.dtype) if y.size == 0 else None) for y in results]


class Graph:
    def __init__(self, proto: onnx.GraphProto, file: str, opset: int) -> None:
        if proto.sparse_initializer:
            raise PulsifyError("sparse initializers are not supported.", Reason.NO_RULE)
        self.constants = {}
        for tensor in proto.initializer:
            try:
                self.constants[tensor.name] = array_of(tensor)
            except NotImplementedError as error:
                raise PulsifyError(f"{error} of tensor {tensor.name!r} is not supported.", Reason.NO_RULE) from error
        self.outputs = [output.name for output in proto.output]
        self.nodes: list[Node] = []
        self.reads = set(self.outputs)
        for k, node in reversed(list(enumerate(proto.node, 1))):
            if self.reads.intersection(node.output) - {""}:
                name = f"{node.op_type} node {node.name or next(filter(None, node.output))!r}"
                self.nodes.append(Node(node, Line(file, k, name), opset))
                self.reads.update(self.nodes[-1].reads)
        self.nodes.reverse()

    def setting_shapes(self, later: Iterable[str] = ()) -> set[str]:
        """The values that must be known while tracing, given the `later` ones."""
        names = set(later)
        for node in reversed(self.nodes):
            names.update(name for k, name in enumerate(node.inputs) if k in node.static)
            is_needed = bool(names.intersection(node.outputs))
            if is_needed and node.kind not in _SHAPE_ONLY:
                names.update(node.inputs)
            for branch in node.branches:
                names |= branch.setting_shapes(branch.outputs if is_needed else ())
        return names

    def run(self, given: Mapping[str, Value], sizes: list[int]) -> list[Value]:
        """The outputs. The size of every value is added to `sizes`."""
        values = {**given, **{name: Value.constant(array) for name, array in self.constants.items()}}
        for node in self.nodes:
            results = called_from(node.line)(node.run, values, sizes)
            if any(node.outputs[len(results) :]):
                raise node.refusal(f"output {len(results)} of {node.kind}")
            values.update(zip(node.outputs, results, strict=False))
            sizes += [math.prod(y.shape) for y in results]
        return [values[name] for name in self.outputs]
