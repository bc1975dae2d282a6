"""Find how far down and how far up a merged graph is the function.

Every graph gets the same checks, whatever its size. They are samples: `close` confirms a stream's own length.
"""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from pulsejax._errors import Line, PulsifyError
from pulsejax._index.coords import T, at_length, time_axes
from pulsejax._index.describe import Pattern
from pulsejax._index.expr import INF, Expr, Size, ge, lt, slope
from pulsejax._index.solve import greatest, least
from pulsejax._trace.domain import Domain, Limit
from pulsejax._trace.graph import Eqn, Graph, Var
from pulsejax._trace.match import first_difference
from pulsejax._trace.traces import ELEMENTS_ON_REQUEST, ELEMENTS_TO_CHECK, Traces, load

_LARGEST_SIZE = 2**31 - 2**20 - 77  # of an axis, with room for padding. Past int32, JAX indexes in another way.
# Close enough together that work which grows with the length is noticed before it is ruinous.
_LONG_LENGTHS = (2**20 - 42, 2**24 - 77, 3 * 2**26 - 20)


class Extent(NamedTuple):
    shortest: int
    longest: float
    runs_out: Eqn | None  # what sets `longest`


def extent(graph: Graph, smallest: int = 0) -> Extent:
    """The lengths between which every slice is in range and no time axis is shorter than `smallest`."""
    margins: dict[Size, Eqn] = {}
    for eqn in graph.walk():
        if eqn.varies:
            own = [n - smallest for v in eqn.outputs for n in v.shape if isinstance(n, Expr)]
            if taken := eqn.params.get("limit_indices") or eqn.params.get("slice_sizes"):
                own += [n - stop for n, stop in zip(eqn.inputs[0].shape, taken, strict=True)]
                own += eqn.params.get("start_indices", ())
            for margin in own:
                margins.setdefault(margin, eqn)
    shortest, longest, runs_out = 1, INF, None
    for margin, eqn in margins.items():
        if (last := greatest(T, lt(margin, 0))) < INF:
            shortest = int(max(shortest, last + 1))
        elif not smallest and greatest(T, ge(margin)) < INF and (end := least(T, lt(margin, 0)) - 1) < longest:
            longest, runs_out = end, eqn
    return Extent(shortest, longest, runs_out)


def shortest(traces: Traces, graph: Graph, domain: Domain, good: int, example: int) -> int:
    """The length from which on the graph agreed with every trace, given that it does at `good`."""
    start = extent(graph).shortest
    # JAX takes short cuts while an axis is empty or has size 1, so most graphs hold from one of these on.
    guesses = [extent(graph, smallest).shortest + k for smallest in (1, 2) for k in (0, -1)]
    wishes = [start, start + 1, start + 2, start + 4, guesses[-1], start + 24]
    seen = [n for n in traces.lengths if domain.holds(n)]
    if start <= example < good and domain.holds(example) and traces.runs(example):
        seen.append(example)
    ladder = sorted(n for n in {*(domain.nearest(wish, 1) for wish in wishes), *seen} if start <= n < good)
    for length in reversed(ladder):
        if not traces.agrees(graph, length):
            return _boundary(traces, graph, domain, good, length, guesses)
        good = length
    return good


def longest(traces: Traces, graph: Graph, domain: Domain, top: int, wanted: int | None) -> tuple[float, Limit | None]:
    """The length up to which the graph agreed with every trace, at most `wanted`, and why it is no more.

    It is infinite only if the graph still agrees where an axis is about to outgrow int32.
    """
    good, end, limit = top, wanted or INF, None
    if (in_range := extent(graph)).longest < end:
        end, limit = in_range.longest, _runs_out(in_range.runs_out.line if in_range.runs_out else None)
    far = int(min(end, max(_LARGEST_SIZE // _steepest(graph), 4 * good)))
    if (checkable := max(checkable_length(graph, far, wanted is not None), good)) < far:
        end = far = domain.nearest(checkable, -1)
        limit = _built_by_numpy(_reader_of_largest(graph, far))
    for wish in sorted({n for n in (6 * good + 1, *_LONG_LENGTHS) if n < far} | {far}):
        if (length := domain.nearest(wish, -1)) <= good:
            continue
        result = traces.at(length)
        if isinstance(result, PulsifyError) and isinstance(result.__cause__, MemoryError):
            return good, _too_costly(next(iter(result.lines), None))  # a search would find sizes that only just fit
        if not traces.agrees(graph, length):
            powers = [2**k + more for k in range(good.bit_length(), length.bit_length()) for more in (0, 1)]
            good = _boundary(traces, graph, domain, good, length, [domain.nearest(good + 1, 1), *powers])
            return good, _changes(traces, graph, domain.nearest(good + 1, 1))
        good = length
        if wish < far and not _numpy_arrays(graph) and traces.is_slow(length, top):
            return good, _too_costly(None)
    return end, limit


def checkable_length(graph: Graph, far: int, is_requested: bool) -> int:
    """The longest length up to `far` at which the graph's NumPy arrays are small enough to build."""
    sizes = [math.prod(v.shape) for v in _numpy_arrays(graph)]
    most = ELEMENTS_ON_REQUEST if is_requested else ELEMENTS_TO_CHECK
    return bisect.bisect_right(range(1, far + 1), most, key=lambda n: load([at_length(size, n) for size in sizes]))


def _numpy_arrays(graph: Graph) -> set[Var]:
    return {v for v in graph.constants() if time_axes(v.shape)}


def _reader_of_largest(graph: Graph, length: int) -> Line | None:
    arrays = _numpy_arrays(graph)
    reads = [(at_length(math.prod(v.shape), length), eqn) for eqn in graph.walk() for v in eqn.inputs if v in arrays]
    return max(reads, key=lambda read: read[0])[1].line if reads else None


def _steepest(graph: Graph) -> int:
    """How many times faster than T the graph's sizes and integers grow."""
    sizes = {n for eqn in graph.walk() for v in eqn.outputs for n in v.shape}
    patterns = (v for v in graph.constants() if isinstance(v.constant, Pattern))
    sizes |= {v.constant.formula for v in patterns if jnp.issubdtype(v.dtype, jnp.integer)}
    return math.ceil(max(abs(float(slope(n, T) or 1)) for n in (T, *sizes)))


def _boundary(traces: Traces, graph: Graph, domain: Domain, good: int, bad: int, guesses: Sequence[int]) -> int:
    """The last length, going from `good` towards `bad`, at which the graph agrees."""
    while True:
        wishes = [*guesses, (good + bad) // 2]
        between = (domain.nearest(n, side) for n in wishes for side in (1, -1))
        length = next((n for n in between if min(good, bad) < n < max(good, bad)), None)
        if length is None:
            return good
        good, bad = (length, bad) if traces.agrees(graph, length) else (good, length)


def _changes(traces: Traces, graph: Graph, length: int) -> Limit:
    result = traces.at(length)
    if isinstance(result, PulsifyError):
        advice = "Make the function run on longer inputs, or close the stream and start another."
        return Limit(f"On a longer input {result.problem}", next(iter(result.lines), None), advice)
    eqn = first_difference(graph, result, length)
    if eqn and _numpy_arrays(graph).intersection(eqn.inputs):
        return _built_by_numpy(eqn.line)
    return Limit(
        "On a longer input the function runs another program.",
        eqn.line if eqn else None,
        "Remove the branch or the cut at that length, or close the stream and start another.",
        is_branch=True,
    )


def _runs_out(line: Line | None) -> Limit:
    return Limit(
        "On a longer input an array of a fixed size runs out.",
        line,
        "Make it larger, compute it from jnp.arange(T) with jax.numpy, or close the stream and start another.",
    )


def _built_by_numpy(line: Line | None) -> Limit:
    return Limit(
        "An array as long as the input is built outside JAX, so it could be checked only this far.",
        line,
        "Build it with jax.numpy (jnp.arange, jnp.tril, jnp.ones, ...) instead of NumPy.",
    )


def _too_costly(line: Line | None) -> Limit:
    return Limit(
        "The function's work outside JAX grows with the input's length, so it could be checked only this far.",
        line,
        "Compute sizes by arithmetic, and arrays with jax.numpy (jnp.arange, ...) instead of NumPy or Python loops.",
        is_costly=True,
    )
