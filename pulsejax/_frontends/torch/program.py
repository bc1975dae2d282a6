"""One recorded call, run in JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from pulsejax._errors import PulsifyError, Reason
from pulsejax._frontends import wide_integers
from pulsejax._frontends.imported import lacks_64_bits, narrowed, needs_x64
from pulsejax._frontends.layers.pointwise import convert
from pulsejax._frontends.places import called_from
from pulsejax._frontends.torch import private
from pulsejax._frontends.torch.table import rule_for
from pulsejax._frontends.torch.values import Call, Value, calls_behind, evaluate, found, mapped, numpy_dtype, to_numpy

# The result's dtype is known already, and the rest says where it is stored.
_IGNORED = frozenset("dtype layout device pin_memory memory_format non_blocking implicit".split())
# These can leave the range of their operands. A conversion can if it starts from floats.
_GROWING = frozenset(
    """abs add addmm addmv baddbmm bitwise_left_shift __lshift__ bmm col2im convolution cumprod cumsum dot einsum
    index_put linear matmul mm mul mv neg pow prod rsub scatter_add square sub sum""".split()
)
_CONVERTING = frozenset(["_to_copy", "copy", "fill", "masked_fill"])


class Program:
    def __init__(self, weights: Mapping[str, Value], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._weights, self._inputs, self._outputs = weights, inputs, outputs
        self._calls = calls_behind(outputs, _is_constant)
        self.largest = max((v.size for call in self._calls for v in call.outputs), default=0)
        used = [*outputs, *(v for call in self._calls for v in call.inputs)]
        self._constants = {v: to_numpy(evaluate(v)) for v in used if _is_constant(v)}

    def run(self, weights: Mapping[str, Any], inputs: Sequence[Any]) -> list[Array]:
        known: dict[Value, Any] = {value: weights[name] for name, value in self._weights.items()}
        known.update(zip(self._inputs, inputs, strict=True))
        known.update({value: narrowed(array, "a constant") for value, array in self._constants.items()})

        def read(value: Value) -> Array:
            if known[value] is None and (call := value.call) is not None:
                problem = f"result {value.slot} of {call.op} is not supported."
                raise PulsifyError(problem, Reason.NO_RULE, [call.line], "Use its first result only.")
            return known[value]

        with jax.disable_jit():  # each jax.numpy function would make a trace of its own, at every length
            for call in self._calls:
                args, kwargs = mapped(Value, read, (call.args, call.kwargs))
                known.update(zip(call.outputs, called_from(call.line)(_apply, call, args, kwargs), strict=True))
        return [read(value) for value in self._outputs]


def _is_constant(value: Value) -> bool:
    """Tables that are built in double precision are left to PyTorch, since JAX would round each step."""
    if value.literal is not None or not value.is_fixed or value.call is None:
        return value.literal is not None
    return any(v.shape and needs_x64(numpy_dtype(v.dtype)) for v in value.call.inputs) or needs_x64(
        numpy_dtype(value.dtype)
    )


def _apply(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array | None]:
    dtypes = [numpy_dtype(v.dtype) for v in call.outputs]
    if any(map(needs_x64, dtypes)):
        raise lacks_64_bits(str(call.op), call.line)
    outs = [
        jax.ShapeDtypeStruct(v.shape, jax.dtypes.canonicalize_dtype(dtype))
        for v, dtype in zip(call.outputs, dtypes, strict=True)
    ]
    defaults = [kwargs.get(p.name, p.default) for p in private.parameters(call.op)[len(args) :] if not p.is_keyword]
    options = {p.name: kwargs[p.name] for p in private.parameters(call.op) if p.is_keyword and p.name in kwargs}
    options = {name: option for name, option in options.items() if name not in _IGNORED}
    rule = rule_for(call.op)
    assert rule is not None
    try:
        results = rule(outs[0], *args, *defaults, **options)
    except OverflowError as error:
        raise lacks_64_bits(f"a number in {call.op}", call.line) from error
    except (NotImplementedError, TypeError) as error:
        advice = "Write this step in another way."
        raise PulsifyError(f"{call.op} is not supported here: {error}.", Reason.NO_RULE, [call.line], advice) from error
    results = list(results) if isinstance(results, (list, tuple)) else [results]
    declared = [_as_declared(call, y, out) for y, out in zip(results, outs, strict=True)]
    if declared[0] is None or not _may_overflow(call):
        return declared
    return [_checked(call, declared[0], (*args, *defaults), options)]


def _may_overflow(call: Call) -> bool:
    if call.outputs[0].dtype != torch.int64 or not wide_integers.is_narrowed(np.dtype(np.int32)):
        return False
    name = call.op.overloadpacket.__name__
    return name in _GROWING or (name in _CONVERTING and any(v.dtype.is_floating_point for v in call.inputs))


def _checked(call: Call, y: Array, args: tuple[Any, ...], options: dict[str, Any]) -> Array:
    """The same rule, on floats, gives the estimate."""
    rule, out = rule_for(call.op), jax.ShapeDtypeStruct(y.shape, np.float32)
    assert rule is not None
    names = [p.name for p in private.parameters(call.op)]

    def in_floats(*arrays: Array) -> Array:
        rest = iter(arrays)
        given = zip(names, mapped(Array, lambda _: next(rest), args), strict=False)
        xs = [
            x if name in ("index", "indices", "mask") else mapped(Array, wide_integers.as_float, x) for name, x in given
        ]
        return xs[0] * 2.0 ** xs[1] if "shift" in call.op.__name__ else rule(out, *xs, **options)

    return wide_integers.checked(y, in_floats, list(found(Array, args)))


def _as_declared(call: Call, y: Array | None, out: jax.ShapeDtypeStruct) -> Array | None:
    """A rule gives None for a result that it lacks, which is refused only if it is used."""
    if y is not None and y.shape != out.shape:
        raise PulsifyError(
            f"{call.op} is not supported here: it gives the shape {y.shape}, not {out.shape}.",
            Reason.NO_RULE,
            [call.line],
            "Write this step in another way, and please report it.",
        )
    return y if y is None or y.dtype == out.dtype else convert(jnp.asarray(y), out.dtype)
