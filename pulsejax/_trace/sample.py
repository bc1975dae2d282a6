"""Choose the lengths to trace at, and find the range of lengths over which one merged graph is the function."""

import dataclasses
import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from pulsejax import _compat
from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import T, at_length, time_axes
from pulsejax._index.expr import INF, Expr, Size, both, either, eq, ge, lt, slope
from pulsejax._index.fit import Fitter
from pulsejax._index.solve import greatest, least
from pulsejax._trace.flatten import flatten
from pulsejax._trace.graph import Graph, param_leaves
from pulsejax._trace.match import matches
from pulsejax._trace.merge import merge
from pulsejax._trace.source import raising_line
from pulsejax._trace.substitutes import SUBSTITUTES

_VERY_LONG = 2**24 - 77
_MOST_CONSTANT_ELEMENTS = 2**22  # in the long trace, of an array that NumPy builds at the input's length
_CHECKED_EQUATIONS = 2500  # small graphs trace quickly, so they are checked at more lengths


@dataclasses.dataclass(frozen=True)
class Domain:
    """The lengths at which a graph is the function."""

    modulus: int = 1
    remainders: tuple[int, ...] = (0,)
    shortest: int = 1
    longest: float = INF

    def fits(self, length: Size) -> Size:
        return either(*(eq(length % self.modulus, r) for r in self.remainders))

    def nearest(self, length: int, direction: int) -> int:
        return length + direction * min((direction * (r - length)) % self.modulus for r in self.remainders)

    @property
    def condition(self) -> Size:
        """What may be assumed of T. The upper bound is left out: nothing may wait for it."""
        return both(ge(T, self.shortest), self.fits(T))


class Tracer:
    """Traces one function, for inputs of one shape apart from their length."""

    def __init__(self, fn: Callable[..., Any], avals: Callable[[int], Sequence[jax.ShapeDtypeStruct]]) -> None:
        self._fn, self._avals = fn, avals

    def __call__(self, length: int) -> Graph | PulsifyError:
        """The graph at this length, or why the function does not run there."""
        try:
            with _compat.substituted(SUBSTITUTES):
                jaxpr, captured, out_tree = _compat.trace(lambda *args: self._fn(*args), self._avals(length))
        except _compat.UnsupportedJax:
            raise
        except Exception as error:
            summary = str(error).strip().partition("\n")[0]
            refusal = PulsifyError(
                f"the function raised {type(error).__name__}: {summary}",
                Reason.TRACE,
                [raising_line(error)],
                "It must run under jax.jit on these arguments. For choices made by the data, use jnp.where or\n"
                "lax.cond; for a data-dependent count along time, return pulsejax.nonzero(mask).",
            )
            refusal.__cause__ = error
            if isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError)):
                raise refusal from error  # no other length would help
            return refusal
        graph = flatten(jaxpr, length, captured)
        graph.out_tree = out_tree
        return graph


class Sampler:
    def __init__(self, trace: Tracer, pulse: int, multiple: int, max_length: int | None, example: int) -> None:
        self._trace, self._pulse, self._multiple = trace, pulse, multiple
        self._max_length, self._example = max_length, max(example, 1)
        self._traces: dict[int, Graph | PulsifyError] = {}

    def regimes(self) -> Iterator[tuple[Graph, Domain]]:
        """Graphs that each stand for a range of lengths, the most useful first. Raises if there is none."""
        unit = math.lcm(self._pulse, self._multiple)
        usual = unit * max(16, -(-512 // unit))
        scales = [usual >> k for k in range(usual.bit_length() - 2)]
        if self._max_length is not None and self._max_length < usual:
            scales.insert(self._max_length < max(16, 4 * unit), self._max_length)
        errors: list[PulsifyError] = []
        found, floor = None, 0
        for scale in scales:
            try:
                found = self._regime(scale) if scale >= floor else None
                break
            except PulsifyError as error:
                errors.append(error)
                if self._unrolls():
                    raise errors[0] from errors[0].__cause__
                if error.__cause__ is None and error.reason is not Reason.INPUT:
                    # It ran, but changed among these lengths. Half is below that; much less would fit anything.
                    floor = floor or scale // 2
        if found is not None and found[1].longest >= (self._max_length or INF):
            yield found
            return
        longer = None
        for scale in (64 * usual, 4096 * usual)[: 1 if found else 2] if self._may_trace_longer(found) else ():
            try:
                longer = self._regime(scale)
                break
            except PulsifyError as error:
                errors.append(error)
        regimes = [regime for regime in (found, longer) if regime is not None]
        if not regimes:
            raise next((error for error in errors if error.__cause__ is None), errors[0])
        # The short samples can miss a stride longer than they are. Then the long graph covers their range too.
        yield from regimes[1:] if found and longer and longer[1].shortest < found[1].longest else regimes

    def _may_trace_longer(self, found: tuple[Graph, Domain] | None) -> bool:
        graphs = [g for g in self._traces.values() if isinstance(g, Graph)]
        sizes = [sum(v.constant.size for v in g.constants()) for g in graphs]
        if sizes and 4096 * (max(sizes) - min(sizes)) > 16 * _MOST_CONSTANT_ELEMENTS:
            return False
        return found is None or found[1].longest < _extent(found[0])[1]

    def _unrolls(self) -> bool:
        """Whether the program grows with the length, as under a Python loop over time."""
        counts = [len(g.eqns) for _, g in sorted(self._traces.items()) if isinstance(g, Graph)]
        return len(set(counts)) > 3 and counts == sorted(counts)

    def _at(self, length: int) -> Graph | PulsifyError:
        if length not in self._traces:
            self._traces[length] = self._trace(length)
        return self._traces[length]

    def _runs(self, length: int) -> bool:
        return length > 0 and isinstance(self._at(length), Graph)

    def _agrees(self, graph: Graph, length: int) -> bool:
        traced = self._at(length)
        return isinstance(traced, Graph) and matches(graph, traced, length) is not None

    def _regime(self, scale: int) -> tuple[Graph, Domain]:
        top = self._anchor(scale)
        domain = Domain(self._multiple)
        rng = random.Random(0)
        wishes = [top, top - self._pulse + 1, top - 1, *(rng.randint(top // 2 + 1, top) for _ in range(40))]
        while True:
            lengths = list(dict.fromkeys(n for wish in wishes if (n := domain.nearest(wish, -1)) > top // 4))
            failing = next((n for n in lengths[:6] if not self._runs(n)), None)
            if failing is None:
                break
            domain = self._remainders(top, failing, domain)
        graph = self._refine(lengths[:6], lengths[6:], domain)
        shortest, longest = _extent(graph)
        extra = _extra_checks(graph)
        with warnings.catch_warnings(action="ignore"):  # about inputs this short, which the user never gave
            shortest = self._shortest(graph, domain, shortest, min(lengths[:6]), extra)
        domain = dataclasses.replace(domain, shortest=shortest)
        if domain.shortest > (self._max_length or INF):
            raise PulsifyError(f"the function does not run at any length up to max_length={self._max_length}.")
        domain = dataclasses.replace(domain, longest=self._longest(graph, domain, top, longest))
        self._record_ends(graph, domain)
        return graph, domain

    def _record_ends(self, graph: Graph, domain: Domain) -> None:
        """Keep the custom derivatives of the shortest and the longest trace that the graph stands for."""
        if any(eqn.has_custom_derivative for eqn in graph.walk()):
            lengths = [n for n in self._traces if domain.shortest <= n <= domain.longest and self._runs(n)]
            for length in (min(lengths), max(lengths)) if lengths else ():
                if match := matches(graph, self._graph(length), length):
                    match.record(lasting=True)

    def _anchor(self, scale: int) -> int:
        """A length near `scale` at which the function runs."""
        scale = max(scale // self._multiple, 1) * self._multiple
        example, pulse = self._example, self._pulse
        nearby = [scale, scale // example * example, scale - (scale - example) % pulse]
        nearby += [scale - k * self._multiple for k in range(1, 12)]
        for length in nearby:
            if length > scale // 2 and length % self._multiple == 0 and self._runs(length):
                return length
        error = self._at(scale)
        assert isinstance(error, PulsifyError)
        raise error

    def _remainders(self, top: int, failing: int, domain: Domain) -> Domain:
        """The remainders at which the function runs, given that it does at `top` and not at `failing`."""
        divisors = (d for n in (self._pulse, self._example) for d in range(2, min(n, top // 4) + 1) if n % d == 0)
        for modulus in dict.fromkeys([*divisors, *range(2, 17)]):
            if modulus % domain.modulus or modulus == domain.modulus or (top - failing) % modulus == 0:
                continue
            if all(self._runs(top - k * modulus) for k in (1, 2, 3) if k == 1 or top > 2 * k * modulus):
                others = range(top - modulus + 1, top) if modulus <= 16 else ()
                working = [top, *(n for n in others if n % self._multiple == 0 and self._runs(n))]
                return Domain(modulus, tuple(sorted({n % modulus for n in working} - {failing % modulus})))
        error = self._at(failing)
        assert isinstance(error, PulsifyError)
        raise error

    def _refine(self, lengths: list[int], spare: list[int], domain: Domain) -> Graph:
        """Fit, then test where the fit is least sure and where it has not looked, until nothing contradicts it."""
        top = lengths[0]
        if self._max_length and len({sum(v.constant.size for v in self._graph(n).constants()) for n in lengths}) > 1:
            longest = domain.nearest(self._max_length, -1)  # a table is known only as far as it was seen
            lengths += [longest] * (longest > top and self._runs(longest))
        for _ in range(32):
            fit = Fitter(lengths, self._pulse, _hints(self._graph(top)))
            graph = merge([self._graph(n) for n in lengths], fit, allow_tables=self._max_length is not None)
            extra = _extra_checks(graph)
            untested = fit.untested_lengths(2 if extra > 2 else 1)  # round() goes up at every other tie
            checks = [domain.nearest(n, side) for n in untested for side in (-1, 1)]
            checks += [domain.nearest(top - k, -1) for k in range(min(max(self._pulse, 4), extra, top // 2))]
            checks += [domain.nearest(top // 100 * 100, -1)] * (extra > 2)  # a multiple of most round numbers
            tested = [n for n in dict.fromkeys(lengths + checks + spare[: 1 + extra // 8]) if self._runs(n)]
            failed = next((n for n in tested if not self._agrees(graph, n)), None)
            if failed is None:
                return graph
            if failed in lengths:
                break
            lengths += [n for n in tested if n not in lengths]
        raise PulsifyError(
            "the function's program changes with the input's length in a way that follows no simple rule.",
            Reason.TRACE,
            advice="Remove Python branches on the length, or fix its remainder with length_multiple.",
        )

    def _graph(self, length: int) -> Graph:
        graph = self._at(length)
        assert isinstance(graph, Graph)
        return graph

    def _shortest(self, graph: Graph, domain: Domain, start: int, good: int, extra: int) -> int:
        """The length from which on the graph agreed with every trace."""
        ladder = [start + k for k in range(extra // 2)] + [start + 3 * 2**k for k in range(extra // 2)]
        ladder = sorted({n for wish in ladder if (n := domain.nearest(wish, 1)) < good})
        bad = max((n for n in ladder if not self._agrees(graph, n)), default=None)
        if bad is None:
            return min(domain.nearest(start, 1), good)
        good = min([good, *(n for n in ladder if n > bad)])
        # Most often the graph holds as soon as no axis is empty, or none has size 1.
        guesses = [_extent(graph, smallest)[0] + k for smallest in (1, 2) for k in (0, -1)]
        return self._boundary(graph, domain, good, bad, guesses)

    def _longest(self, graph: Graph, domain: Domain, top: int, extent: float) -> float:
        limit = min(extent, self._max_length or INF)
        sizes = {n for eqn in graph.eqns for v in eqn.outputs for n in v.shape}
        steepest = max(math.ceil(slope(n, T) or 1) for n in (T, *sizes))  # past int32, JAX indexes in another way
        far = int(min(limit, max(min(_VERY_LONG, 2**30 // steepest), 4 * top)))
        sized = [v.shape for v in graph.constants() if time_axes(v.shape)]
        while far > 4 * top and any(at_length(math.prod(s), far) > _MOST_CONSTANT_ELEMENTS for s in sized):
            far //= 2
        ladder = [n for k in range(_extra_checks(graph) // 3) if (n := 3 * top * 4**k + 1) < far] + [far]
        lengths = (domain.nearest(n, -1) for n in ladder)
        bad = next((n for n in lengths if n > top and not self._agrees(graph, n)), None)
        if bad is None:
            return limit
        guesses = [2**k + more for k in range(top.bit_length(), bad.bit_length()) for more in (0, 1)]
        return self._boundary(graph, domain, top, bad, guesses)

    def _boundary(self, graph: Graph, domain: Domain, good: int, bad: int, guesses: list[int]) -> int:
        """The last length, going from `good` towards `bad`, at which the graph agrees."""
        while True:
            wishes = [*guesses, (good + bad) // 2]
            between = (domain.nearest(n, side) for n in wishes for side in (1, -1))
            length = next((n for n in between if min(good, bad) < n < max(good, bad)), None)
            if length is None:
                return good
            good, bad = (length, bad) if self._agrees(graph, length) else (good, length)


def _extra_checks(graph: Graph) -> int:
    return max(2, min(16, _CHECKED_EQUATIONS // max(len(graph.eqns), 1)))


def _hints(graph: Graph) -> list[int]:
    """Integers in the program, any of which may be a stride."""
    found = {n for eqn in graph.eqns for n in param_leaves(tuple(eqn.params.values()), int)}
    found |= {int(v.constant) for v in graph.constants() if not v.shape and _is_plain_integer(v.constant)}
    return sorted(n for n in found if 32 < n <= 8192)[:48]


def _is_plain_integer(value: Any) -> bool:
    return not isinstance(value, jax.Array) and value.dtype.kind == "i"


def _extent(graph: Graph, smallest: int = 0) -> tuple[int, float]:
    """The lengths between which every slice is in range and no time axis is shorter than `smallest`."""
    margins: set[Size] = set()
    for eqn in graph.walk():
        if eqn.varies:
            margins.update(n - smallest for v in eqn.outputs for n in v.shape if isinstance(n, Expr))
            taken = eqn.params.get("limit_indices") or eqn.params.get("slice_sizes")
            if taken:
                margins.update(n - stop for n, stop in zip(eqn.inputs[0].shape, taken, strict=True))
                margins.update(eqn.params.get("start_indices", ()))
    shortest, longest = 1, INF
    for margin in margins:
        if (last := greatest(T, lt(margin, 0))) < INF:
            shortest = int(max(shortest, last + 1))
        elif not smallest and greatest(T, ge(margin)) < INF:
            longest = min(longest, least(T, lt(margin, 0)) - 1)
    return shortest, longest
