"""Run a module on tensors without data, and record its ATen operations.

The module's Python runs anew for each input shape, as a JAX function's does. So a branch on the length needs no guard,
and sizes that are computed from integer buffers are plain numbers.
"""

import collections
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pulsejax import _compat
from pulsejax._errors import Line, PulsifyError, Reason
from pulsejax._frontends.torch import private, shapes
from pulsejax._frontends.torch.table import rule_for
from pulsejax._frontends.torch.values import MOST_ELEMENTS, Call, Value, calls_behind, evaluate, found, mapped
from pulsejax._frontends.torch.views import REWRITES, WRITE_BACK, Place

aten = torch.ops.aten
_TORCH, _OURS = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules", "")
_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index.Tensor, aten.index_put.default)


class Traced(private.Hollow):
    def __init__(self, meta: torch.Tensor, place: Place) -> None:
        self.place = place

    def __repr__(self, **_: Any) -> str:
        return f"Traced({self.dtype}, {list(self.shape)})"


def users_line() -> Line | None:
    """The innermost line of the module's own code. Failing that, the line of the built-in layer."""
    layer, frame = None, sys._getframe(1)
    while frame.f_code is not Recorder.run.__code__ and frame.f_back is not None:
        code = frame.f_code
        if not code.co_filename.startswith((_TORCH, _OURS, "<frozen")):
            return Line(code.co_filename, frame.f_lineno, code.co_name)
        if layer is None and code.co_filename.startswith(_LAYERS):
            layer = Line(code.co_filename, frame.f_lineno, code.co_qualname)
        frame = frame.f_back
    return layer


class _Reads(TorchFunctionMode):
    """Serves the reads that bypass ATen. Any such mode also turns the fused transformer layers off."""

    def __init__(self, concrete: Callable[[torch.Tensor, str], torch.Tensor]) -> None:
        super().__init__()
        self._concrete = concrete

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(fn is read for read in _READS):
            with private.unrecorded():
                return fn(self._concrete(args[0], fn.__name__).detach().clone(), *args[1:], **(kwargs or {}))
        return fn(*args, **(kwargs or {}))


class Recorder:
    """One call of a module. `weights` are the tensors, by name, whose values come from outside."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.weights = {name: Value(tuple(x.shape), x.dtype, False) for name, x in weights.items()}
        self.pieces: collections.Counter[tuple[Line | None, Place]] = collections.Counter()  # cut from one tensor
        # Each tensor is kept, so that its id stays its own.
        self._real = {id(x): (x, Place(self.weights[name], name)) for name, x in weights.items()}
        self._mode = private.Mode(self._handle)
        self._within: list[private.Op] = []

    def input(self, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        return Traced(shapes.meta(shape, dtype), Place(Value(tuple(shape), dtype, False)))

    def run(self, call: Callable[[], Any]) -> Any:
        with private.as_if_exporting(), torch.no_grad(), private.whole_operations():
            with self._mode, _Reads(self._concrete):
                return call()

    def read(self, tensor: torch.Tensor) -> Value:
        return self._place(tensor).read()

    def _place(self, tensor: torch.Tensor) -> Place:
        if isinstance(tensor, Traced):
            return tensor.place
        if id(tensor) not in self._real:
            self._real[id(tensor)] = tensor, Place(Value.of(tensor), "a tensor that the module keeps")
        return self._real[id(tensor)][1]

    def _concrete(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        if not (value := self.read(tensor)).is_fixed:
            raise PulsifyError(
                f"{what} makes a Python value or a shape depend on the input's data, or on a weight.",
                Reason.TRACE,
                [users_line()],
                "Keep the value in a tensor, and choose with torch.where.",
            )
        return evaluate(value)

    def _refusal(self, op: private.Op, problem: str, reason: Reason, advice: str) -> PulsifyError:
        name = f"{self._within[0]}, by way of {op}," if self._within else op
        return PulsifyError(f"{name} {problem}", reason, [users_line()], advice)

    def _handle(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:  # torch.tensor(...), which may share NumPy's memory
            return args[0] if isinstance(args[0], Traced) else _literal(args[0].clone())
        if op in REWRITES:
            with self._mode:
                return REWRITES[op](*args, **kwargs)
        if op in _INDEXING:
            args = (args[0], self._without_masks(op, args[1]), *args[2:])
        if rule_for(op) is not None:
            return self._record(op, args, kwargs)
        if not private.is_composite(op):
            if torch.Tag.nondeterministic_seeded in op.tags:
                raise self._refusal(op, "draws random numbers.", Reason.NO_RULE, "Pass the noise in as an argument.")
            if private.is_written(op):
                return self._in_place(op, args, kwargs)
        if (decomposition := private.decomposition(op)) is not None:
            self._within.append(op)
            try:
                with self._mode:
                    result = decomposition(*args, **kwargs)
            finally:
                self._within.pop()
            if result is not NotImplemented:
                return result
        return self._computed_now(op, args, kwargs)

    def _computed_now(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An operation without a rule is still of use on constants: windows, filter design, sizes."""
        if not _READ_TAGS.intersection(op.tags):
            if op.is_view or not all(self.read(x).is_fixed for x in found(torch.Tensor, (args, kwargs))):
                raise self._refusal(op, "is not supported.", Reason.NO_RULE, "Write this step with other operations.")
            if any(y.numel() > MOST_ELEMENTS for y in found(torch.Tensor, shapes.results(op, args, kwargs))):
                raise MemoryError(f"{op} would build too large a constant")
        name = str(self._within[0] if self._within else op)
        args, kwargs = mapped(torch.Tensor, lambda x: self._concrete(x, name), (args, kwargs))
        return mapped(torch.Tensor, _literal, op(*args, **kwargs))

    def _without_masks(self, op: private.Op, indices: Sequence[Any]) -> list[Any]:
        """Masks become positions. A write through a mask alone needs none, so its mask may come from the data."""
        is_mask = lambda x: x is not None and x.dtype in (torch.bool, torch.uint8)
        if op is aten.index_put.default and sum(x is not None for x in indices) == 1:
            return list(indices)
        positions = lambda mask: map(_literal, self._concrete(mask, "indexing by a mask").nonzero().unbind(1))
        return [y for x in indices for y in (positions(x) if is_mask(x) else [x])]

    def _record(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        metas = shapes.results(op, args, kwargs)
        call = Call(op, mapped(torch.Tensor, self.read, args), mapped(torch.Tensor, self.read, kwargs), users_line())
        inputs = call.inputs
        is_fixed = all(v.is_fixed for v in inputs) or op.overloadpacket in _SHAPE_ONLY
        if op.overloadpacket in _SHAPE_ONLY:
            call = _filled(call, metas)

        def traced(meta: torch.Tensor) -> Traced:
            call.outputs.append(value := Value(tuple(meta.shape), meta.dtype, is_fixed, call, len(call.outputs)))
            if is_fixed and value.size == 1 and _is_arithmetic_on_sizes(call):
                _check_countable(call)
                value.literal = evaluate(value)
            if not op.is_view:
                return Traced(meta, Place(value))
            parent = self._place(args[0])
            if op in (aten.select.int, aten.slice.Tensor):
                self.pieces[call.line, parent] += 1
            return Traced(meta, Place(value, parent.owner, parent, call, inputs[0]))

        return mapped(torch.Tensor, traced, metas)

    def _in_place(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        written = [p for p in private.parameters(op) if p.is_written]
        plain = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
        is_known = op.namespace == "aten" and hasattr(aten, plain) and name not in ("resize_", "set_", "as_strided_")
        if not is_known or len(written) != 1 or (plain == name and not written[0].is_keyword):
            raise self._refusal(op, "is not supported.", Reason.NO_RULE, "Use the form that returns a new tensor.")
        kwargs = dict(kwargs)
        target = kwargs.pop(written[0].name) if written[0].is_keyword else args[0]
        if (owner := self._place(target).owner) is not None and (
            torch.Tag.inplace_view not in op.tags or not isinstance(target, Traced)
        ):
            raise self._refusal(
                op,
                f"writes to {owner}, so one call would change the next.",
                Reason.EFFECT,
                "Import the offline model, which keeps no state: pulsify derives the state.",
            )
        with self._mode:
            if torch.Tag.inplace_view in op.tags:
                return _become(target, getattr(aten, plain)(*args, **kwargs))
            result = getattr(aten, plain)(*args, **kwargs)
            if result.shape != target.shape:
                raise RuntimeError(f"{op} cannot write {list(result.shape)} into {list(target.shape)}")
            self._write(op, target.place, result.to(target.dtype))
        return target

    def _write(self, op: private.Op, place: Place, new: torch.Tensor) -> None:
        while place.parent is not None and (view := place.view) is not None:
            if view.op not in WRITE_BACK:
                raise self._refusal(op, f"writes through {view.op}.", Reason.NO_RULE, "Clone that view first.")
            place = place.parent
            old = place.read()
            with private.unrecorded():
                whole = Traced(shapes.meta(old.shape, old.dtype), Place(old))
            new = WRITE_BACK[view.op](whole, new, *view.args[1:])
        place.value = self.read(new)


_FILLS = {"zeros_like": 0, "ones_like": 1, "empty_like": 0, "new_zeros": 0, "new_ones": 1, "new_empty": 0, "zero": 0}
_SHAPE_ONLY = {getattr(aten, name) for name in (*_FILLS, "full_like", "new_full")}


def _filled(call: Call, meta: torch.Tensor) -> Call:
    """The same call without its tensor, of which only the shape was used."""
    fill = _FILLS.get(call.op.overloadpacket.__name__, call.args[-1])
    return Call(aten.full.default, (tuple(meta.shape), fill), {"dtype": meta.dtype}, call.line)


def _is_arithmetic_on_sizes(call: Call) -> bool:
    """Whether a call with one fixed result is worth doing now: JAX has no 64 bits, and takes a sum for a summary."""
    if call.op.overloadpacket is aten.sum:
        calls = calls_behind(call.inputs, lambda v: v.literal is not None)
        is_small = all(v.size <= MOST_ELEMENTS for c in calls for v in c.outputs)
        return is_small and not call.outputs[0].dtype.is_floating_point
    is_elementwise = torch.Tag.pointwise in call.op.tags or call.op is aten._to_copy.default
    return is_elementwise and all(v.literal is not None for v in call.inputs)


def _check_countable(call: Call) -> None:
    """Sizes that pass through float32 come out wrong at some lengths past 2^24. A stream has to end before those."""
    if _compat.is_substituting() and call.outputs[0].dtype == torch.float32:
        counts = [v.literal.item() for v in call.inputs if v.literal is not None and v.dtype == torch.int64]
        if max(map(abs, counts), default=0) >= 2**24:
            raise ValueError(f"{call.op} rounds a count of 2^24 or more to float32")


def _literal(tensor: torch.Tensor) -> Traced:
    return Traced(tensor, Place(Value.of(tensor)))


def _become(tensor: Traced, view: Traced) -> Traced:
    """For `unsqueeze_` and its like, which change a tensor's shape but not its memory."""
    with private.unrecorded():
        tensor.as_strided_(view.shape, view.stride(), 0)
    tensor.place = view.place
    return tensor
