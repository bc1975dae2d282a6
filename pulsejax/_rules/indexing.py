"""Gather and scatter. Each operand axis gets an index expression; what happens next depends on what those mean."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from pulsejax._define import extremes
from pulsejax._errors import Reason
from pulsejax._facts import integers
from pulsejax._index.coords import Shape, T, at, coordinates, time_axes
from pulsejax._index.expr import INF, Size, both, cells, clip, ge, leaves, mentions, within
from pulsejax._index.solve import simplify
from pulsejax._ir import ops
from pulsejax._ir.nodes import Bins, Combine, made, traced
from pulsejax._ir.ops import Map
from pulsejax._ir.values import Need, Value
from pulsejax._plan.builder import Builder, Table
from pulsejax._rules.pointwise import elementwise
from pulsejax._trace.graph import Eqn

rule = Table()

_FILL = lax.GatherScatterMode.FILL_OR_DROP
_CLIP = lax.GatherScatterMode.CLIP


class _Access:
    """Where in `x` each element of an array of windows, of shape `shape`, lies.

    For some axes of `x`, `windows` gives the axis of `shape` that runs along it within a window, `starts` the
    window's first position, and `batched` the position on a batch axis.
    """

    def __init__(
        self,
        b: Builder,
        x: Value,
        shape: Shape,
        windows: dict[int, int],
        starts: dict[int, Size],
        batched: dict[int, Size],
    ) -> None:
        xs, given = coordinates(shape), b.given(shape)
        offsets = [xs[windows[axis]] if axis in windows else 0 for axis in range(len(x.shape))]
        sizes = [shape[windows[axis]] if axis in windows else 1 for axis in range(len(x.shape))]
        starts = {axis: simplify(b.refine(start), given) for axis, start in starts.items()}
        room = {axis: x.shape[axis] - sizes[axis] for axis in starts}
        self.in_range = simplify(both(*(within(start, 0, room[axis] + 1) for axis, start in starts.items())), given)
        self.exact = [starts.get(axis, batched.get(axis, 0)) + offset for axis, offset in enumerate(offsets)]
        if not x.axes and b.domain.longest < INF and all(leaves(start) <= {T.atom} for start in starts.values()):
            given = both(given, ge(int(b.domain.longest), T))  # a cut of a table is in range until the table runs out
            starts = {axis: simplify(start, given) for axis, start in starts.items()}
        self.clipped = [
            simplify(clip(starts[axis], 0, room[axis]), given) + offsets[axis] if axis in starts else e
            for axis, e in enumerate(self.exact)
        ]
        # Frames stay in place if time is carried along, by a whole window or as a batch axis.
        times = {xs[axis]: shape[axis] for axis in time_axes(shape)}
        self.in_place = all(times.get(self.clipped[axis]) is x.shape[axis] for axis in x.axes)
        self.indexes_time = any(axis in starts for axis in x.axes)
        self.from_data = any(cells(start) for start in starts.values())


def _indexed(b: Builder, x: Value, indices: Value, shape: Shape, dims: Sequence[Any]) -> tuple[_Access, Need]:
    """The access that gather or scatter dimension numbers describe, and the need for the indices."""
    window_axes, collapsed, index_map, x_batch, index_batch = dims
    position = [c for axis, c in enumerate(coordinates(shape)) if axis not in window_axes]
    sliced = [axis for axis in range(len(x.shape)) if axis not in (*collapsed, *x_batch)]
    form = integers.exact(indices, b.scope)
    starts = {axis: at(form, indices.shape, [*position, k]) for k, axis in enumerate(index_map)}
    batched = {axis: position[k] for axis, k in zip(x_batch, index_batch, strict=True)}
    access = _Access(b, x, shape, dict(zip(sliced, window_axes, strict=True)), starts, batched)
    return access, Need(indices, (*position, coordinates(indices.shape, "r")[-1]))


def _frame_need(x: Value, access: _Access) -> Need:
    free = coordinates(x.shape, "s")
    return Need(x, tuple(free[axis] if cells(e) or mentions(e, T) else e for axis, e in enumerate(access.clipped)))


def _whole_windows(x: Value, sizes: Sequence[Size]) -> bool:
    return all(isinstance(n, int) or n is x.shape[axis] for axis, n in enumerate(sizes))


_SUMMARY = "Streams within a frame. Along time, indices must be positions, or data whose reach is provably bounded."


@rule("gather", _SUMMARY, knows="dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices")
def _gather(b: Builder, eqn: Eqn, x: Value, indices: Value) -> Value:
    p, (out,) = eqn.params, eqn.outputs
    access, index_need = _indexed(b, x, indices, out.shape, p["dimension_numbers"])
    along_time = access.indexes_time or not access.in_place or not _whole_windows(x, p["slice_sizes"])
    if not along_time and (access.from_data or not indices.timed):
        node = traced(eqn, slice_sizes=p["slice_sizes"])
        return b.add(Map((_frame_need(x, access), index_need), node), out.shape, out.dtype)
    fill = p["fill_value"] if p["mode"] == _FILL else None
    if not x.axes and not access.from_data and p["mode"] != _CLIP and (fill is None or fill != fill):
        b.require(access.in_range, out.shape, "A table of positions runs out there.", "Use a longer table.")
    taken = b.view(x, out.shape, access.clipped)
    if p["mode"] != _FILL or access.in_range == 1:
        return taken
    return either_of(b, access.in_range, taken, b.scalar(fill, out.dtype))


def either_of(b: Builder, when: Size, x: Value, otherwise: Value) -> Value:
    if not cells(when):
        return b.choose(x.shape, [(when, x), (1 - when, otherwise)])
    return b.pointwise("select_n", b.computed(when, x.shape, bool), otherwise, x, dtype=x.dtype)


def _window_at(b: Builder, x: Value, shape: Shape, starts: Sequence[Value]) -> _Access:
    forms = {axis: integers.exact(start, b.scope) for axis, start in enumerate(starts)}
    return _Access(b, x, shape, {axis: axis for axis in forms}, forms, {})


@rule("dynamic_slice", _SUMMARY, knows="slice_sizes")
def _dynamic_slice(b: Builder, eqn: Eqn, x: Value, *starts: Value) -> Value:
    shape = eqn.outputs[0].shape
    access = _window_at(b, x, shape, starts)
    if not (access.in_place and _whole_windows(x, shape)):
        return b.view(x, shape, access.clipped)
    needs = _frame_need(x, access), *(Need(start, ()) for start in starts)
    return b.add(Map(needs, traced(eqn, slice_sizes=shape)), shape, x.dtype)


@rule("dynamic_update_slice", _SUMMARY, knows="")
def _dynamic_update_slice(b: Builder, eqn: Eqn, x: Value, updates: Value, *starts: Value) -> Value:
    return _scattered(b, Combine.SET, x, updates, _window_at(b, x, updates.shape, starts).clipped, 1)


_COMBINERS = {
    "scatter": Combine.SET,
    "scatter-add": Combine.ADD,
    "scatter-sub": Combine.SUBTRACT,
    "scatter-mul": Combine.MULTIPLY,
    "scatter-min": Combine.MIN,
    "scatter-max": Combine.MAX,
}
_PAIRWISE = {
    Combine.ADD: "add",
    Combine.SUBTRACT: "sub",
    Combine.MULTIPLY: "mul",
    Combine.MIN: "min",
    Combine.MAX: "max",
}
_ON_FLAGS = {"add": "or", "mul": "and"}


@rule(
    " ".join(_COMBINERS),
    _SUMMARY,
    knows="dimension_numbers indices_are_sorted mode unique_indices update_consts update_jaxpr",
)
def _scatter(b: Builder, eqn: Eqn, x: Value, indices: Value, updates: Value) -> Value:
    access, index_need = _indexed(b, x, indices, updates.shape, eqn.params["dimension_numbers"])
    whole = tuple(access.exact) == x.coords and eqn.name != "scatter"  # pointwise, and perhaps a mask
    if access.in_place and not access.indexes_time and len(updates.axes) == len(x.axes) and not whole:
        # Each time axis of the updates is one of the result's, under another name.
        own = {access.clipped[axis]: x.coords[axis] for axis in x.axes}
        needs = [Need(x, x.coords)]
        for y, where in ((indices, index_need.where), (updates, updates.coords)):
            needs.append(Need(y, tuple(own.get(e, r) for e, r in zip(where, coordinates(y.shape, "r"), strict=True))))
        return b.add(Map(tuple(needs), traced(eqn)), x.shape, x.dtype)
    update = eqn.params["update_jaxpr"]
    if eqn.name == "scatter" and update is not None and update.outputs != update.inputs[-1:]:
        raise b.refusal(".at[].apply along time.", Reason.NO_RULE, "Use jnp.where with a mask of positions.")
    clips = eqn.params["mode"] == _CLIP
    places, when = (access.clipped, 1) if clips else (access.exact, access.in_range)
    return _scattered(b, _COMBINERS[eqn.name], x, updates, places, when)


def _scattered(b: Builder, combine: Combine, x: Value, updates: Value, where: Sequence[Size], when: Size) -> Value:
    if 0 in updates.shape:
        return x
    if not x.axes and updates.axes:
        return _into_bins(b, combine, x, updates, where, when)
    if (source := _as_shift(x, updates, where, when)) is not None:
        new, lands = b.view(updates, x.shape, source[0]), source[1]
        if (name := _PAIRWISE.get(combine)) is not None:
            name = _ON_FLAGS.get(name, name) if x.dtype == bool else name
            new = elementwise(b, made(name), [x, new], x.shape, x.dtype)
        return b.choose(x.shape, [(lands, new), (1 - lands, x)], kept=True)
    formulas, data = b.with_data([when, *where], updates.shape)
    return b.add(ops.scatter(combine, x, updates, formulas[1:], formulas[0], data), x.shape, x.dtype)


def _as_shift(x: Value, updates: Value, where: Sequence[Size], when: Size) -> tuple[list[Size], Size] | None:
    """For one window at a known place: the update that each element of `x` gets, and whether it gets one."""
    index: list[Size | None] = [0 if n == 1 else None for n in updates.shape]
    lands = [when]
    for position, e in zip(x.coords, where, strict=True):
        axis = next((axis for axis, u in enumerate(updates.coords) if mentions(e, u) and index[axis] is None), None)
        start = e if axis is None else e - updates.coords[axis]
        if not leaves(start) | leaves(when) <= {T.atom}:
            return None
        lands.append(within(position - start, 0, 1 if axis is None else updates.shape[axis]))
        if axis is not None:
            index[axis] = position - start
    return None if None in index else ([e for e in index if e is not None], both(*lands))


def _into_bins(b: Builder, combine: Combine, x: Value, updates: Value, where: Sequence[Size], when: Size) -> Value:
    """Updates from all of time into a fixed array, as in a histogram: a summary."""
    if len(updates.axes) > 1:
        raise b.refusal("scatter of attention scores.", Reason.NO_RULE, "Reduce over one time axis first.")
    (axis,) = updates.axes
    grids = [b.computed(e, updates.shape) for e in (when, *where)]
    is_extreme = extremes.shares_ties(extremes.OF_UPDATE.get(combine), x.dtype)
    carry = extremes.carry_of(x.sized(), x.dtype) if is_extreme else [x]
    running = b.recur(Bins(combine, axis), [x, updates, *grids], updates.shape[axis], carry)
    return b.final(running, x.shape, x.dtype)
