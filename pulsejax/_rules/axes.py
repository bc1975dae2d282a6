"""Operations that rearrange, or work along, axes other than time, and reshapes that split or merge time."""

import math
from collections.abc import Sequence

from pulsejax._errors import PulsifyError, Reason
from pulsejax._facts import floats
from pulsejax._index.coords import Shape, at_length, coordinates, flat_index, time_axes
from pulsejax._index.expr import Expr, Size
from pulsejax._ir.monoids import is_integral
from pulsejax._ir.nodes import Node, made, traced
from pulsejax._ir.ops import Groups, Map
from pulsejax._ir.values import Need, Value
from pulsejax._plan import tangle
from pulsejax._plan.builder import Builder, Table
from pulsejax._plan.maker import Maker
from pulsejax._trace.graph import Eqn

rule = Table()


def rearranged(b: Maker, node: Node, x: Value, shape: Shape, where: Sequence[Size]) -> Value:
    """`x[where]`, which `node` computes on a tile because every frame stays in place."""
    return b.add(Map((Need(x, tuple(where)),), node, copies=True), shape, x.dtype)


@rule("iota", "Streams: a position value.", symbolic=True, knows="dimension dtype shape")
def _iota(b: Builder, eqn: Eqn) -> Value:
    (out,), axis = eqn.outputs, eqn.params["dimension"]
    position = coordinates(out.shape)[axis]
    if not eqn.varies:
        facts = b.facts_of_positions(position, out.shape, out.dtype)
        return b.add(Map((), made("iota", dimension=axis)), out.shape, out.dtype, facts)
    if floats.has_ramps(out.dtype) or is_integral(out.dtype):
        return b.index(position, out.shape, out.dtype)
    return b.cast(b.index(position, out.shape), out.dtype)


@rule("empty empty2", "Streams, as zeros.")
def _empty(b: Builder, eqn: Eqn) -> Value:
    return b.zeros(eqn.outputs[0].shape, eqn.outputs[0].dtype)


def broadcast(b: Maker, x: Value, shape: Shape, dims: Sequence[int]) -> Value:
    if shape == x.shape:
        return x
    where = [0 if n == 1 else coordinates(shape)[axis] for n, axis in zip(x.shape, dims, strict=True)]
    return rearranged(b, made("broadcast_in_dim", dimensions=tuple(dims)), x, shape, where)


@rule("broadcast_in_dim", "Streams.", moves=True, knows="broadcast_dimensions shape")
def _broadcast(b: Builder, eqn: Eqn, x: Value) -> Value:
    return broadcast(b, x, eqn.outputs[0].shape, eqn.params["broadcast_dimensions"])


def transpose(b: Maker, x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    shape = tuple(x.shape[axis] for axis in order)
    where = [coordinates(shape)[list(order).index(axis)] for axis in range(len(order))]
    return rearranged(b, made("transpose", permutation=tuple(order)), x, shape, where)


@rule("transpose", "Streams.", moves=True, knows="permutation")
def _transpose(b: Builder, eqn: Eqn, x: Value) -> Value:
    return transpose(b, x, eqn.params["permutation"])


@rule(
    "reshape squeeze",
    "Streams, splitting or merging time too. One that spreads frames apart streams if later moves gather them again.",
    moves=True,
    knows="dimensions new_sizes",
)
def _reshape(b: Builder, eqn: Eqn, x: Value) -> Value:
    if eqn.name == "reshape" and eqn.params["dimensions"] is not None:
        x = transpose(b, x, eqn.params["dimensions"])
    return reshape(b, x, eqn.outputs[0].shape)


def reshape(b: Maker, x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    groups = _groups(b, x.shape, shape)
    sides = [([x.shape[axis] for axis in old], [shape[axis] for axis in new]) for old, new in groups]
    if any(time_axes(tuple(sizes[1:])) for pair in sides for sizes in pair):
        return _mix(b, x, shape, groups)
    where = _source_index(x.shape, shape, groups)
    if any(time_axes(tuple(old)) and len(old) + len(new) > 2 for old, new in sides):
        return b.view(x, shape, where)
    return rearranged(b, made("reshape"), x, shape, where)


def _groups(b: Maker, old: Shape, new: Shape) -> Groups:
    """The shortest runs of axes that hold the same elements before and after."""
    lengths = [b.domain.nearest(b.domain.shortest + n, 1) for n in (1_000_003, 1_999_993, 3_000_017)]

    def counts(shape: Shape, axes: list[int]) -> list[int]:
        return [math.prod(at_length(shape[axis], n) for axis in axes) for n in lengths]

    left, right = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    groups = []
    while left and right:
        taken, given = [left.pop(0)], [right.pop(0)]
        while (ours := counts(old, taken)) != (theirs := counts(new, given)) and (left or right):
            side, rest = (taken, left) if left and (ours < theirs or not right) else (given, right)
            side.append(rest.pop(0))
        groups.append((taken, given))
    return groups


def _source_index(old: Shape, new: Shape, groups: Groups) -> list[Size]:
    where: list[Size] = [0] * len(old)
    for taken, given in groups:
        flat = flat_index([coordinates(new)[axis] for axis in given], [new[axis] for axis in given])
        for axis in reversed(taken[1:]):
            size = old[axis]
            assert isinstance(size, int)
            where[axis], flat = flat % size, flat // size
        where[taken[0]] = flat
    return where


def _mix(b: Maker, x: Value, shape: Shape, groups: Groups) -> Value:
    if len(x.axes) == 1:
        (time,) = x.axes
        taken, given = next(group for group in groups if time in group[0])
        if len(given) == 1 and (plain := _untangled(b, x)) is not None:
            order = [axis for axis in range(len(x.shape)) if axis != time]
            order.insert(taken[0], time)
            sizes = x.sized(1)
            folded = math.prod(sizes[taken[0] : time]), math.prod(sizes[time : taken[-1] + 1])
            return tangle.mix(b, x, shape, groups, reshape(b, transpose(b, plain, order), shape), folded)
    return tangle.mix(b, x, shape, groups)


def _untangled(b: Maker, x: Value) -> Value | None:
    try:
        return tangle.untangle(b, x) if x in b.tangled else x
    except PulsifyError:
        return None


def per_frame(b: Builder, eqn: Eqn, operands: Sequence[Value], node: Node) -> list[Value]:
    """The results of `node`, where the k-th time axis of every operand is the k-th of every result."""
    outs = eqn.outputs
    shape = outs[0].shape if len(outs) == 1 else tuple(n for n in outs[0].shape if isinstance(n, Expr))
    times = [coordinates(shape)[axis] for axis in time_axes(shape)]
    needs = []
    for x in operands:
        if x.axes and [x.shape[axis] for axis in x.axes] != [shape[axis] for axis in time_axes(shape)]:
            raise b.refusal(f"the time axes of {eqn.name} do not line up.", Reason.NO_RULE, "Split the call.")
        placed = dict(zip(x.axes, times, strict=False))
        needs.append(Need(x, tuple(placed.get(axis, r) for axis, r in enumerate(coordinates(x.shape, "r")))))
    value = b.add(Map(tuple(needs), node), shape, outs[0].dtype if len(outs) == 1 else None)
    return [value] if len(outs) == 1 else b.results(value, outs)


def off_time(b: Builder, eqn: Eqn, operands: Sequence[Value], axes: Sequence[int], advice: str) -> list[Value]:
    """An operation that works along `axes`, none of which may be time."""
    for x in operands:
        if set(x.axes) & {axis if axis >= 0 else axis + len(x.shape) for axis in axes}:
            raise b.refusal(f"{eqn.name} along time makes every frame depend on all the others.", Reason.FUTURE, advice)
    return per_frame(b, eqn, operands, traced(eqn))


@rule("sort approx_top_k", "Streams within a frame. Along time it needs the whole future.")
def _order(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    axis = next(eqn.params[key] for key in ("dimension", "reduction_dimension") if key in eqn.params)
    return off_time(
        b,
        eqn,
        operands,
        [axis],
        "Cut the signal into frames, and sort within each. To keep only some, return pulsejax.compress(mask, x).",
    )


@rule("bitcast_convert_type", "Streams.")
def _bitcast(b: Builder, eqn: Eqn, x: Value) -> list[Value]:
    return off_time(b, eqn, [x], [], "")


@rule(
    """cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu lu_pivots_to_permutation ormqr qr
    schur svd symmetric_product triangular_solve tridiagonal tridiagonal_solve""",
    "Streams with time as a batch axis. On a matrix that spans time it needs the whole future.",
)
def _linear_algebra(b: Builder, eqn: Eqn, *operands: Value) -> list[Value]:
    matrix = max(operands, key=lambda x: len(x.shape))
    inner = 1 if eqn.name == "lu_pivots_to_permutation" else 2
    if eqn.name == "triangular_solve" and not operands[0].axes:  # one matrix, and a right-hand side for each frame
        return off_time(b, eqn, operands, [-2 if eqn.params["left_side"] else -1], "Put time on the other side.")
    axes = range(len(matrix.shape) - inner, len(matrix.shape))
    return off_time(b, eqn, operands, axes, "Factor one small matrix per frame, with time as a batch axis.")
