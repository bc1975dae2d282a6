"""Open the files of format version 1, whose buffers come in the order of the plan that pulsejax 0.1 made.

When plans come to keep something else, `layout` must go on describing the old buffers, and `migrated` converts them.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._define import extremes
from pulsejax._define.compute import compute
from pulsejax._define.constants import evaluate_constants
from pulsejax._ir.monoids import Monoid
from pulsejax._ir.nodes import Bins, Running, Total
from pulsejax._ir.ops import Argument, Literal, Map, Recurrence
from pulsejax._ir.steps import Flag, Kept, Store
from pulsejax._ir.values import Value, ancestors
from pulsejax._plan import storage
from pulsejax._plan.plan import Plan, Schedule
from pulsejax._runtime.identity import Mismatch
from pulsejax._runtime.planned import Planned
from pulsejax._runtime.sketch import as_bytes
from pulsejax._trace.graph import Eqn
from pulsejax._trace.prefixes import carry_from_totals, level_axes
from pulsejax._trace.substitutes import is_counting_scan

_ARITHMETIC = frozenset(
    """abs argmax argmin conv_general_dilated cos cummax cummin cumsum dot_general erf exp fft log logistic reduce_max
    reduce_min reduce_window_max reduce_window_sum rsqrt scan sin sort sqrt tanh top_k""".split()
)
_MOST_GUESSES, _MOST_BYTES_HASHED = 4096, 2**33


class Buffer(NamedTuple):
    """One array of the file. A carry of several arrays has one for each."""

    kind: str
    rate: int
    delay: int
    shape: tuple[int, ...]
    dtype: np.dtype


def _old_types(kept: Kept, types: list[jax.ShapeDtypeStruct]) -> list[jax.ShapeDtypeStruct]:
    if (scan := _associative_scan(kept)) is not None:  # it kept whether it had started, and running totals
        pairs = zip(types[1:], level_axes(scan), strict=True)
        totals = [jax.ShapeDtypeStruct(x.shape[:axis] + x.shape[axis + 1 :], x.dtype) for x, axis in pairs]
        return [jax.ShapeDtypeStruct((), bool), *totals]
    op = kept.value.op
    if isinstance(op, Recurrence) and isinstance(kind := op.accumulator, Running) and kind.monoid is Monoid.LOGSUMEXP:
        return [jax.ShapeDtypeStruct(types[0].shape, kept.value.operands[0].dtype)]  # without what rounding loses
    if isinstance(op, Recurrence) and isinstance(kind := op.accumulator, (Total, Bins)):
        monoid = kind.monoid if isinstance(kind, Total) else extremes.OF_UPDATE.get(kind.combine)
        if extremes.shares_ties(monoid, types[0].dtype):
            return types[:1]  # without the count of ties, which only gradients read
    return types


def _associative_scan(kept: Kept) -> Eqn | None:
    eqn = kept.value.eqn
    return eqn if kept.kind is Store.CARRY and eqn and is_counting_scan(eqn) else None


def _old_state(plan: Plan) -> dict[Kept, list[jax.ShapeDtypeStruct]]:
    """It watched for empty rows and for nothing else, and every stream kept its own past."""
    checks = [check for check in plan.checks if check.flag is Flag.EMPTY_ROW]
    values = ancestors([*plan.inputs, *plan.outputs, *(check.value for check in checks)])
    delays = dataclasses.replace(plan.delays, delay={x: plan.delays.delay[x] for x in values if x in plan.delays.delay})
    schedule = Schedule(plan.inputs, plan.outputs, checks, values, delays, plan.capacity, aliases=frozenset())
    sizes = storage.find_sizes(map(schedule.everything, schedule.ticks))
    return {kept: _old_types(kept, jax.tree.leaves(storage.type_of(kept, size))) for kept, size in sizes.items()}


def layout(plan: Plan) -> list[Buffer]:
    """The arrays that version 1 kept for this model, in its order."""
    return [
        Buffer(kept.kind.value, plan.delays.rate(kept.value), plan.delays.delay[kept.value], x.shape, x.dtype)
        for kept, types in _old_state(plan).items()
        for x in types
    ]


def migrated(plan: Plan, buffers: Sequence[np.ndarray]) -> tuple[Any, ...]:
    """`state.buffers`, from the arrays that `layout` lists. What version 1 did not keep starts at zero."""
    remaining = iter(buffers)
    old = {kept: [next(remaining) for _ in types] for kept, types in _old_state(plan).items()}
    new = []
    for kept, shapes in plan.state_shapes.items():
        types, tree = jax.tree.flatten(shapes)
        arrays = old.get(kept, []) if kept.kind is Store.CARRY else [_frames(plan, kept, old)]
        if (scan := _associative_scan(kept)) is not None:
            arrays = carry_from_totals(scan, arrays[0], arrays[1:])
        pairs = itertools.zip_longest(types, arrays)
        new.append(
            jax.tree.unflatten(tree, [np.zeros(x.shape, x.dtype) if y is None else y.astype(x.dtype) for x, y in pairs])
        )
    return tuple(new)


def _frames(plan: Plan, kept: Kept, old: Mapping[Kept, list[np.ndarray]]) -> np.ndarray:
    """A history or a head, from the old ones of the streams that now share it."""
    (axis,), size = kept.value.axes, plan.sizes[kept]
    frames = np.zeros(kept.value.sized(size), kept.value.dtype)
    for (x, kind), arrays in old.items():
        chain = storage.rearrangements(x) if x in plan.aliases else [x]
        if kind is not kept.kind or kept.value not in chain:
            continue
        count = arrays[0].shape[x.axes[0]]
        held = np.arange(size - count, size) if kind is Store.HISTORY else np.arange(count)
        places = np.take(np.arange(frames.size, dtype=np.int32).reshape(frames.shape), held, axis)
        for y in chain[chain.index(kept.value) + 1 :]:
            assert isinstance(y.op, Map)
            places = compute(y.op.node, y.sized(count), places.dtype, [places])
        frames.reshape(-1)[np.asarray(places)] = arrays[0]
    return frames


def read_buffers(
    planned: Planned,
    weights: Sequence[Any],
    digests: Mapping[str, str],
    read: Callable[[int, tuple[int, ...], np.dtype], np.ndarray],
) -> tuple[Any, ...]:
    """`state.buffers` from a file with these digests. Raises `Mismatch` if another model wrote it."""
    plan, buffers = planned.plan, layout(planned.plan)
    ports = [(port.axis, port.unit * plan.pulse, port.shape, port.dtype.name) for port in planned.signature.ports]
    outputs = [(out.axis, out.rate, out.delay) for out in planned.outputs]
    if digests["inputs"] != _digest(ports):
        raise Mismatch("other inputs or another pulse")
    if digests["state"] != _digest([*outputs, *((*x[:-1], x.dtype.name) for x in buffers)]):
        raise Mismatch("other delays or buffers")
    if digests["weights"] not in _weight_digests(planned, weights):
        raise Mismatch("other weights")
    # Another JAX spells the same function with other primitives.
    if any(name.startswith(f"program under JAX {jax.__version__},") for name in digests):
        names = {eqn.name for eqn in planned.graph.walk()} & _ARITHMETIC
        # It also wrote an associative scan as a scan where the axis is not time.
        if digests["operations"] not in (_digest(sorted(names)), _digest(sorted(names | {"scan"}))):
            raise Mismatch("other operations")
    return migrated(plan, [read(k, x.shape, x.dtype) for k, x in enumerate(buffers)])


def _weight_digests(planned: Planned, weights: Sequence[Any]) -> Iterator[str]:
    """What version 1 may have recorded: a digest of the weights that its plan used, in order.

    It folded some arithmetic on positions into formulas, and then used none of the constants in it. So each choice
    of those is left out in turn, as are constants that the planner made itself. Any other weight must be there.
    """
    values = planned.plan.values
    stored = [x for x in values if not x.timed and (isinstance(x.op, Argument) or _is_float_array(x))]
    arrays = dict(zip(stored, evaluate_constants(stored, weights), strict=True))
    positional = set(ancestors([x for x in values if x.timed and not x.data]))
    traced = {id(v.constant) for v in planned.graph.constants()}
    optional = [x for x in stored if x in positional or (isinstance(x.op, Literal) and id(x.op.original) not in traced)]
    counts = sorted(range(len(optional) + 1), key=lambda count: min(count, len(optional) - count))
    choices = itertools.chain.from_iterable(itertools.combinations(optional, count) for count in counts)
    affordable = _MOST_BYTES_HASHED // (1 + sum(x.size * x.dtype.itemsize for x in arrays.values()))
    for left_out in itertools.islice(choices, max(min(affordable, _MOST_GUESSES), 2)):
        yield _digest(array for x, array in arrays.items() if x not in left_out)


def _is_float_array(x: Value) -> bool:
    return isinstance(x.op, Literal) and x.op.array.size > 1 and jnp.issubdtype(x.op.array.dtype, jnp.inexact)


def _digest(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        if isinstance(item, (np.ndarray, jax.Array)):
            digest.update(repr(item.shape).encode())
            digest.update(as_bytes(item).data)
        else:
            digest.update(repr(item).encode())
    return digest.hexdigest()
