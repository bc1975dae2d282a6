"""Trace a function at concrete lengths, and tell from short traces how long a trace can be afforded.

JAX's part of a trace costs the same at any length. What the function does in NumPy or in Python does not.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from pulsejax import _compat
from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.expr import INF
from pulsejax._trace.flatten import flatten
from pulsejax._trace.graph import Graph
from pulsejax._trace.match import matches
from pulsejax._trace.source import raising_line
from pulsejax._trace.substitutes import SUBSTITUTES, Choices, choices, choose

# How many elements an array may have that NumPy builds at the input's length.
ELEMENTS_TO_FIT = 2**20  # in the many traces that are merged
ELEMENTS_TO_CHECK = 2**22  # in the longest trace
ELEMENTS_ON_REQUEST = 2**24  # in a trace at the user's max_length

_MOST_UNROLLED = 2000  # equations that a Python loop over time may add to a trace
_NOTICEABLE = 0.02  # seconds of this thread's CPU time
_cache_key = jax.make_user_context(None)


class Tracer:
    """Traces one function, for inputs of one shape apart from their length."""

    def __init__(self, fn: Callable[..., object], avals: Callable[[int], Sequence[jax.ShapeDtypeStruct]]) -> None:
        self._fn, self._avals = fn, avals
        self.choices: Choices | None = None  # None until a merged graph has shown which axes are time

    def __call__(self, length: int) -> Graph | PulsifyError:
        """The graph at this length, or why the function does not run there."""
        try:
            with _compat.substituted(SUBSTITUTES), choices(self.choices or Choices()):
                jaxpr, captured, out_tree = _compat.trace(lambda *args: self._fn(*args), self._avals(length))
        except _compat.UnsupportedJax:
            raise
        except Exception as error:
            if isinstance(error, PulsifyError) and error.reason is not Reason.INPUT:
                raise  # from an imported model, say: it has its own line and advice
            summary = str(error).strip().partition("\n")[0]
            refusal = PulsifyError(
                f"the function raised {type(error).__name__}: {summary}",
                Reason.TRACE,
                [raising_line(error)],
                "It must run under jax.jit on these arguments. For choices made by the data, use jnp.where or\n"
                "lax.cond; for a data-dependent count along time, return pulsejax.compress(mask, x) or\n"
                "pulsejax.nonzero(mask).",
            )
            refusal.__cause__ = error
            if isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError)):
                raise refusal from error  # no other length would help
            return refusal
        graph = flatten(jaxpr, length, captured)
        graph.out_tree = out_tree
        return graph


def load(sizes: Sequence[int]) -> int:
    """What arrays of these sizes count as: the largest, or a share of them all if there is one in every layer."""
    return max(max(sizes, default=0), sum(sizes) // 4)


class Traces:
    """The traces of one function so far, each made when it is first asked for."""

    def __init__(self, trace: Tracer) -> None:
        self._trace = trace
        self._results: dict[int, Graph | PulsifyError] = {}
        self._seconds: dict[int, float] = {}

    def at(self, length: int) -> Graph | PulsifyError:
        if length not in self._results:
            self._results[length], self._seconds[length] = self._timed(length)
        return self._results[length]

    def runs(self, length: int) -> bool:
        return length > 0 and isinstance(self.at(length), Graph)

    def graph(self, length: int) -> Graph:
        """Raises if the function does not run at this length."""
        result = self.at(length)
        if isinstance(result, PulsifyError):
            raise result
        return result

    def agrees(self, graph: Graph, length: int) -> bool:
        return self.runs(length) and matches(graph, self.graph(length), length) is not None

    @property
    def lengths(self) -> list[int]:
        """Those at which the function has run, in order."""
        return sorted(n for n, result in self._results.items() if isinstance(result, Graph))

    def drop_needless_stand_ins(self, merged: Graph) -> bool:
        """Learn from the first merged graph where JAX's own functions will do. True if that voids the traces so far."""
        if self._trace.choices is not None:
            return False
        self._trace.choices = choose(merged)
        if any(self._trace.choices):
            self._results.clear()
        return any(self._trace.choices)

    def unrolls(self) -> bool:
        """Whether the program grows with the length, as under a Python loop over time."""
        counts = [len(self.graph(n).eqns) for n in self.lengths]
        return len(set(counts)) > 3 and counts == sorted(counts)

    def is_slow(self, length: int, short: int) -> bool:
        """Whether a trace takes far more work at `length` than at `short`.

        That is the only sign of a Python loop, or of a NumPy array that never reaches JAX. But one slow trace may be
        the garbage collector's doing, or the others may have come from jit's cache, so it must repeat without that.
        """
        if self._seconds[length] < 3 * statistics.median(self._seconds[n] for n in self.lengths) + _NOTICEABLE:
            return False
        usual = min(self._seconds_afresh(short) for _ in range(2))
        return all(self._seconds_afresh(length) > 2 * usual + _NOTICEABLE for _ in range(3))

    def _seconds_afresh(self, length: int) -> float:
        with _cache_key(object()):
            return self._timed(length)[1]

    def _timed(self, length: int) -> tuple[Graph | PulsifyError, float]:
        started = time.thread_time()
        with np.errstate(all="ignore"):  # at lengths that the user never gave; NumPy keeps this per thread
            return self._trace(length), time.thread_time() - started

    def affordable(self, elements: int) -> float:
        """The length at which the constants would have so many elements, if they go on growing as they last did."""
        lengths = self.lengths
        shorter = [n for n in lengths if n <= 0.8 * lengths[-1]]
        if not shorter:
            return INF
        short, long = shorter[-1], lengths[-1]
        before, after = _constant_sizes(self.graph(short)), _constant_sizes(self.graph(long))
        fixed = set(before) & set(after)
        small, large = (load([n for n in sizes if n not in fixed]) for sizes in (before, after))
        if not 0 < small < large:
            return INF
        power = max(math.log(large / small) / math.log(long / short), 1)
        return round(long * (elements / large) ** (1 / power))

    def climb(self, goal: int, needed: int, multiple: int) -> int:
        """`goal`, or less if many traces that long cannot be afforded. More is spent to reach `needed`.

        It traces at lengths eight times apart on the way, and looks at the growth before each step.
        """
        rungs = [goal >> k for k in range(3, goal.bit_length() - 3, 3)]
        for rung in [*reversed(rungs), goal]:
            if len(self.lengths) == 1 and rung > 1024:  # growth takes two traces to see
                (only,) = self.lengths
                if not self.runs(only // 2 // multiple * multiple):
                    self.at(2 * only)
            reach = max(self.affordable(ELEMENTS_TO_FIT), min(needed, self.affordable(ELEMENTS_TO_CHECK)))
            reach = min(reach, self._unrolled_reach())
            if rung > reach:
                return int(reach)
            if rung < goal:
                self.runs(rung // multiple * multiple)
        return goal

    def _unrolled_reach(self) -> float:
        """The length up to which to trace a program that has at least doubled between each of the last traces."""
        lengths = self.lengths[-3:]
        counts = [len(self.graph(n).eqns) for n in lengths]
        if len(counts) < 2 or any(more < max(2 * fewer, 1) for fewer, more in itertools.pairwise(counts)):
            return INF
        return lengths[-1] * max(_MOST_UNROLLED / counts[-1], 1)


def _constant_sizes(graph: Graph) -> list[int]:
    return list({id(v.constant): v.constant.size for v in graph.constants() if v.shape}.values())
