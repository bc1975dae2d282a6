"""Merge the graphs traced at several lengths into one whose integers are expressions in T.

The result is a hypothesis. `match.matches` confirms it, at these lengths and at others.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import Shape, coordinates, time_axes
from pulsejax._index.describe import Pattern, describe, table
from pulsejax._index.expr import Size
from pulsejax._index.fit import Fitter
from pulsejax._trace.graph import Eqn, Graph, Var, like, param_leaves, param_varies, same_param
from pulsejax._trace.match import same_array

# One value as each trace has it; None where a trace skipped the code that makes it.
Seen = tuple[Var | None, ...]
Params = dict[str, Any]
Item = TypeVar("Item")

# JAX, or an `if`, leaves these out at lengths where they would change nothing.
_OPTIONAL = ("slice", "pad", "concatenate")


class _Aligned(NamedTuple):
    """One equation in all traces: an instance of it, its operands, and its parameters in each trace that has it."""

    template: Eqn
    operands: list[Seen]
    params: list[Params | None]


class _Visit(NamedTuple):
    seen: Seen
    user: Eqn | None  # the equation that reads it, for messages
    aligned: _Aligned | None = None  # set once its operands are on the stack


def merge(graphs: Sequence[Graph | None], fit: Fitter, allow_tables: bool = False) -> Graph:
    """`allow_tables` accepts constants that were only seen to grow at their end: a bound on T makes those safe."""
    return _Merger(graphs, fit, allow_tables).graph


def _present(items: Sequence[Item | None]) -> list[Item]:
    return [item for item in items if item is not None]


def _main_operand(eqn: Eqn) -> int:
    if eqn.name != "concatenate":
        return 0
    return int(np.argmax([v.shape[eqn.params["dimension"]] for v in eqn.inputs]))


def _optional_depth(v: Var) -> int:
    depth = 0
    while v.eqn is not None and v.eqn.name in _OPTIONAL:
        depth, v = depth + 1, v.eqn.inputs[_main_operand(v.eqn)]
    return depth


def _kind(v: Var) -> tuple[str, int, int] | None:
    return (v.eqn.name, len(v.eqn.inputs), v.slot) if v.eqn else None


def _is_same_call(a: Eqn, b: Eqn) -> bool:
    """One call of the user's may join pieces at both ends, as padding by reflection does."""
    return a.source.site == b.source.site and _main_operand(a) == _main_operand(b)


def _size(piece: Var | None, axis: int) -> Size:
    return piece.shape[axis] if piece else 0


def _as_no_op(template: Eqn, v: Var) -> tuple[list[Var | None], Params]:
    """The inputs and parameters with which `template` would return `v` unchanged."""
    inputs: list[Var | None] = [None] * len(template.inputs)
    inputs[_main_operand(template)] = v
    zeros = (0,) * len(v.shape)
    neutral = {"start_indices": zeros, "limit_indices": v.shape, "padding_config": ((0, 0, 0),) * len(v.shape)}
    return inputs, {key: neutral.get(key, param) for key, param in template.params.items()}


class _Merger:
    def __init__(self, graphs: Sequence[Graph | None], fit: Fitter, allow_tables: bool) -> None:
        self.fit, self.allow_tables = fit, allow_tables
        self.eqns: list[Eqn] = []
        self.vars: dict[Seen, Var] = {}
        first = _present(graphs)[0]
        if any((len(g.outputs), g.out_tree) != (len(first.outputs), first.out_tree) for g in _present(graphs)):
            raise _differs(None, "returns another structure")
        inputs = [tuple(g.inputs[k] if g else None for g in graphs) for k in range(len(first.inputs))]
        self.vars.update({seen: Var(self.shape(seen, None), _present(seen)[0].dtype) for seen in inputs})
        outputs = [self.resolve(tuple(g.outputs[k] if g else None for g in graphs)) for k in range(len(first.outputs))]
        merged_inputs = [self.vars[seen] for seen in inputs]
        varies = any(eqn.varies for eqn in self.eqns) or any(map(_var_varies, merged_inputs + outputs))
        self.graph = Graph(merged_inputs, self.eqns, outputs, varies, first.out_tree)

    def resolve(self, root: Seen, may_look_ahead: bool = True) -> Var:
        """The merged value for `root`, found from the outputs backwards.

        Values that play one role in every trace are made by equations that do, whose operands then do too. So the
        walk never compares equations by their place in a list, which an optional slice or pad would shift. It may
        still pair the wrong ones: that costs a refusal, since the result is matched against every trace afterwards.

        Operands are merged before their equation, because a size is fitted from the terms of the sizes before it.
        The stack is explicit, because graphs are thousands of equations deep.
        """
        stack = [_Visit(root, None)]
        while stack:
            seen, user, aligned = stack.pop()
            if seen in self.vars:
                continue
            if aligned is not None:
                try:
                    self.add_eqn(seen, *aligned)
                except PulsifyError:
                    # A size may follow from a branch that has not been visited yet, as min(len(a), len(b)) does.
                    # Visiting the next two early changes only the order, and they may not look ahead in turn.
                    unvisited = [visit.seen for visit in stack if visit.aligned is None] if may_look_ahead else []
                    for waiting in unvisited[-2:]:
                        with contextlib.suppress(PulsifyError):
                            self.resolve(waiting, may_look_ahead=False)
                    if seen not in self.vars:
                        self.add_eqn(seen, *aligned)
            elif all(v.constant is not None for v in _present(seen)):
                self.vars[seen] = self.constant(seen, user)
            elif (known := self.known_in_other_traces(seen)) is not None:
                self.vars[seen] = known
            else:
                aligned = self.align(seen, user)
                stack.append(_Visit(seen, user, aligned))
                stack += [_Visit(operand, aligned.template) for operand in reversed(aligned.operands)]
        return self.vars[root]

    def known_in_other_traces(self, seen: Seen) -> Var | None:
        if None not in seen:
            return None
        fits = (v for key, v in self.vars.items() if all(a is None or a is b for a, b in zip(seen, key, strict=True)))
        return next(fits, None)

    def align(self, seen: Seen, user: Eqn | None) -> _Aligned:
        """The equation that makes `seen`. Where a trace left it out, it is taken to be there and do nothing."""
        present = _present(seen)
        uneven = len({_optional_depth(v) for v in present}) > 1
        model = max(present, key=_optional_depth) if uneven else present[0]
        template = model.eqn
        if template is None:
            raise _differs(next((v.eqn for v in present if v.eqn), user), "takes another path")
        rows: list[tuple[Sequence[Var | None], Params | None]] = []
        for v in seen:
            if v is None:
                rows.append(([None] * len(template.inputs), None))
            elif v.eqn and _kind(v) == _kind(model) and (not uneven or _is_same_call(v.eqn, template)):
                rows.append((v.eqn.inputs, v.eqn.params))
            elif template.name in _OPTIONAL and len(v.shape) == len(model.shape):
                rows.append(_as_no_op(template, v))
            else:
                raise _differs(template, "takes another path")
        if template.name == "concatenate" and any(None in inputs for inputs, params in rows if params):
            axis, main = template.params["dimension"], _main_operand(template)
            self.resolve(tuple(inputs[main] for inputs, _ in rows))
            for k in range(len(template.inputs)):  # only here is it known that a skipped piece has size 0
                self.integer([_size(inputs[k], axis) if params else None for inputs, params in rows], user)
        operands = list(zip(*(inputs for inputs, _ in rows), strict=True))
        return _Aligned(template, operands, [params for _, params in rows])

    def add_eqn(self, seen: Seen, template: Eqn, operands: list[Seen], rows: list[Params | None]) -> None:
        if len(template.outputs) == 1:
            results = [seen]
        else:
            results = [
                tuple(v.eqn.outputs[k] if v and v.eqn else None for v in seen) for k in range(len(template.outputs))
            ]
        shapes = [self.shape(result, template) for result in results]
        params = {
            key: self.param([(row[key],) if row else None for row in rows], template)[0] for key in template.params
        }
        originals = dict(template.originals)
        if template.has_custom_derivative:
            originals |= {n: original for v in _present(seen) if v.eqn for n, original in v.eqn.originals.items()}
        eqn = Eqn(template.primitive, params, [self.vars[o] for o in operands], template.source, originals)
        eqn.fitted = tuple(originals)
        eqn.outputs = [Var(shape, v.dtype, eqn, v.slot) for shape, v in zip(shapes, template.outputs, strict=True)]
        eqn.varies = any(map(_var_varies, eqn.inputs + eqn.outputs)) or param_varies(tuple(params.values()))
        self.vars.update(zip(results, eqn.outputs, strict=True))
        self.eqns.append(eqn)

    def integer(self, values: Sequence[Any], eqn: Eqn | None) -> Size:
        fitted = self.fit.where([value is not None for value in values])(_present(values))
        if fitted is None:
            raise PulsifyError(
                "pulsejax cannot yet find how a size here follows from the input's length.",
                Reason.NO_RULE,
                [eqn.line if eqn else None],
                "Compute sizes from the length by adding, multiplying and // with constants, one rounding at a time.",
            )
        return fitted

    def shape(self, seen: Seen, eqn: Eqn | None) -> Shape:
        present = _present(seen)
        if len({(len(v.shape), v.dtype) for v in present}) > 1:
            raise _differs(eqn, "has another rank or dtype")
        if len({v.shape for v in present}) == 1:
            return present[0].shape
        return tuple(
            self.integer([v.shape[axis] if v else None for v in seen], eqn) for axis in range(len(present[0].shape))
        )

    def param(self, boxes: Sequence[Any], eqn: Eqn) -> Any:
        """Merge sequences of parameters. None stands for a trace without them, so single ones come boxed."""
        first = _present(boxes)[0]
        if any(len(box) != len(first) for box in _present(boxes)):
            raise _differs(eqn, "has other parameters")
        merged = []
        for k, item in enumerate(first):
            items = [None if box is None else box[k] for box in boxes]
            if isinstance(item, Graph):
                item = merge(items, self.fit, self.allow_tables)
            elif not any(param_leaves(item, Graph)) and all(box is None or same_param(item, box[k]) for box in boxes):
                pass
            elif isinstance(item, (tuple, list)):
                item = self.param(items, eqn)
            elif isinstance(item, int) and not isinstance(item, bool):
                item = self.integer(items, eqn)
            else:
                raise _differs(eqn, "has other parameters")
            merged.append(item)
        return like(first, merged)

    def constant(self, seen: Seen, user: Eqn | None) -> Var:
        first, shape = _present(seen)[0], self.shape(seen, user)
        values = [v.constant for v in _present(seen)]
        if not time_axes(shape) and all(same_array(first.constant, value) for value in values[1:]):
            return Var(shape, first.dtype, constant=first.constant)
        pattern = None
        if not any(isinstance(value, jax.core.Tracer) for value in values):
            arrays = [np.asarray(value) for value in values]
            pattern = describe(arrays, shape, self.fit.where([v is not None for v in seen]))
            pattern = pattern or (_growing_table(arrays, shape) if self.allow_tables else None)
        if pattern is not None:
            return Var(shape, first.dtype, constant=pattern)
        if time_axes(shape):
            raise PulsifyError(
                "an array as long as the input was computed outside JAX, so its rule cannot be seen.",
                Reason.TRACE,
                [user.line if user else None],
                "Build it with jax.numpy (jnp.arange, jnp.sin, ...) instead of NumPy, or pass max_length.",
            )
        raise PulsifyError(
            "a number here is computed from the input's length, which a stream learns only at its end.",
            Reason.FUTURE,
            [user.line if user else None],
            "Use a constant, or a running count such as jnp.arange(1, T + 1).",
        )


def _growing_table(arrays: list[np.ndarray], shape: Shape) -> Pattern | None:
    longest = max(arrays, key=np.size)
    prefixes = all(same_array(longest[tuple(map(slice, array.shape))], array) for array in arrays)
    return table(longest, coordinates(shape)) if prefixes and time_axes(shape) else None


def _var_varies(v: Var) -> bool:
    return bool(time_axes(v.shape)) or isinstance(v.constant, Pattern)


def _differs(eqn: Eqn | None, how: str) -> PulsifyError:
    return PulsifyError(
        f"the function {how} at different input lengths" + (f", at {eqn.name}." if eqn else "."),
        Reason.TRACE,
        [eqn.line if eqn else None],
        "A stream cannot know its length in advance. Remove the branch on the length.",
    )
