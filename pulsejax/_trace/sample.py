"""Choose the lengths to trace at, and find the range of lengths over which one merged graph is the function."""

import dataclasses
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pulsejax._errors import PulsifyError, Reason
from pulsejax._index.coords import time_axes
from pulsejax._index.expr import INF
from pulsejax._index.fit import Fitter
from pulsejax._trace import ends
from pulsejax._trace.domain import Domain
from pulsejax._trace.graph import Graph, param_leaves
from pulsejax._trace.match import first_difference, matches
from pulsejax._trace.merge import merge
from pulsejax._trace.recipes import Recipe, outline
from pulsejax._trace.traces import ELEMENTS_TO_FIT, Tracer, Traces

_FITTED = 6  # traces that are merged at first
_LARGEST_SCALE = 2**28
_LONGEST_WAIT = 2**16  # a graph that holds only from later on does not stand for the short inputs too


class Regime(NamedTuple):
    """A graph, and the lengths at which it is the function."""

    graph: Graph
    domain: Domain
    lengths: list[int]  # those that were merged

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.lengths, self.domain, outline(self.graph))


class Sampler:
    def __init__(
        self, trace: Tracer, pulse: int, multiple: int, max_length: int | None, example: int, frames: int = 1
    ) -> None:
        """Lengths are in units of T, each of which is `frames` of the first input."""
        self._frames = frames
        self._traces, self._pulse, self._multiple = Traces(trace), pulse, multiple
        self._max_length, self._example = max_length, max(example, 1)
        self._unit = math.lcm(pulse, multiple)

    def regimes(self) -> Iterator[Regime]:
        """Graphs that each stand for a range of lengths, the most useful first. Raises if there is none.

        A regime is fitted to traces between half a scale and the scale, and then followed down and up until a trace
        disagrees. So the choice of scales decides only which regimes are found, never whether one is right.

        The usual scale spans 16 pulses, enough to see every stride that divides the pulse jump several times. Where
        that fails, the function either stops short of it (a position table) or changes within it, and smaller scales
        are tried. Where the regime that they give ends early, it may be only the function's treatment of short
        inputs, or a stride longer than the samples, so a much larger scale is tried too.
        """
        goal = self._unit * max(16, -(-512 // self._unit))
        usual = self._whole_pulses(self._traces.climb(goal, 4 * self._unit, self._multiple))
        errors: list[PulsifyError] = []
        short = self._short_regime(usual, errors)
        long = self._long_regime(usual, short, errors) if short is None or self._may_go_on(short) else None
        if short and long:
            regimes = self._ranked(short, long)
        elif only := short or long:
            regimes = [only]
        else:
            raise self._advised(next((error for error in errors if error.__cause__ is None), errors[0]), usual)
        for regime in regimes:
            self._check_example(regime)
            self.record_ends(regime)
            yield regime

    def following(self, recipe: Recipe) -> Regime | None:
        """The regime that an earlier search found, if the same traces still give it. No other length is checked."""
        try:
            graph, _ = self._merged(recipe.lengths)
            if self._traces.drop_needless_stand_ins(graph):
                graph, _ = self._merged(recipe.lengths)
        except PulsifyError:
            return None
        if outline(graph) != recipe.outline:
            return None
        return Regime(graph, recipe.domain, recipe.lengths)

    def _advised(self, error: PulsifyError, top: int) -> PulsifyError:
        """The error, with the advice to promise a multiple if the function is one program at those lengths."""

        def is_one_program(multiple: int) -> bool:
            lengths = [top - multiple * k for k in dict.fromkeys([0, 1, 2, top // multiple // 3, top // multiple // 2])]
            try:
                self._refine(lengths, [2 * top], Domain(multiple))
            except PulsifyError:
                return False
            return True

        if error.__cause__ or self._unit == self._multiple or top < 4 * self._unit or not is_one_program(self._unit):
            return error
        divisors = (n for n in range(2 * self._multiple, self._unit + 1, self._multiple) if self._unit % n == 0)
        multiple = next(filter(is_one_program, divisors)) * self._frames
        advice = f"Only the length's remainder is at fault. Pass length_multiple={multiple}, and pad the input to it."
        return PulsifyError(error.problem, error.reason, error.lines, advice)

    def _whole_pulses(self, scale: int) -> int:
        return scale // self._unit * self._unit or max(scale, 8)

    def _short_regime(self, usual: int, errors: list[PulsifyError]) -> Regime | None:
        scales = [usual >> k for k in range(usual.bit_length() - 2)]
        if self._max_length is not None and self._max_length < usual:
            is_too_short_to_fit = self._max_length < max(16, 4 * self._unit)
            scales.insert(1 if is_too_short_to_fit else 0, self._max_length)
        floor = 0
        for scale in scales:
            if scale < floor:
                break
            try:
                return self._regime(scale)
            except PulsifyError as error:
                errors.append(error)
                if self._traces.unrolls():
                    raise _unrolled(errors[0]) from errors[0].__cause__
                if error.__cause__ is None and error.reason is not Reason.INPUT:
                    # It ran, but changed among these lengths. Half is below that; much less would fit anything.
                    floor = floor or scale // 2
        return None

    def _may_go_on(self, short: Regime) -> bool:
        """Whether a regime past this one's end is worth looking for."""
        graph, domain, _ = short
        if domain.longest >= (self._max_length or INF) or (domain.limit and domain.limit.is_costly):
            return False
        return domain.longest < ends.extent(graph).longest or self._example > domain.longest or not _streams(graph)

    def _long_regime(self, usual: int, short: Regime | None, errors: list[PulsifyError]) -> Regime | None:
        end = int(short.domain.longest) if short else usual
        for wish in [max(64 * usual, 4 * end)] if short else [64 * usual, 4096 * usual]:
            scale = self._whole_pulses(int(min(wish, _LARGEST_SCALE, self._traces.affordable(ELEMENTS_TO_FIT))))
            if scale < 2 * end:
                break
            try:
                return self._regime(scale)
            except PulsifyError as error:
                errors.append(error)
                end = scale
        return None

    def _ranked(self, short: Regime, long: Regime) -> list[Regime]:
        if long.domain.shortest < min(short.domain.longest, _LONGEST_WAIT):
            return [long]  # the short samples missed a stride, and the long graph covers their range too
        # Inputs shorter than a regime still get their result, from the function itself. Longer ones get none.
        pads_short_inputs = not _streams(short.graph) and long.domain.shortest <= short.domain.longest + 1
        return [long, short] if self._example > short.domain.longest or pads_short_inputs else [short, long]

    def _check_example(self, regime: Regime) -> None:
        graph, domain, _ = regime
        length = self._example
        if domain.holds(length) and self._traces.runs(length) and not self._traces.agrees(graph, length):
            eqn = first_difference(graph, self._traces.graph(length), length)
            raise PulsifyError(
                "at the example's length the function runs another program than at shorter and longer ones.",
                Reason.TRACE,
                [eqn.line if eqn else None],
                "Remove the Python branch on the length, and compute sizes with integers (//), which do not round.",
            )

    def record_ends(self, regime: Regime) -> None:
        """Keep the custom derivatives of the shortest and the longest trace that the graph stands for."""
        graph, domain, _ = regime
        lengths = [n for n in self._traces.lengths if domain.holds(n)]
        if any(eqn.has_custom_derivative for eqn in graph.walk()):
            for length in lengths[:1] + lengths[-1:]:
                if match := matches(graph, self._traces.graph(length), length):
                    match.record(lasting=True)

    def _regime(self, scale: int) -> Regime:
        top = self._anchor(scale)
        domain = Domain(self._multiple)
        rng = random.Random(0)
        wishes = [top, top - self._pulse + 1, top - 1, *(rng.randint(top // 2 + 1, top) for _ in range(40))]
        while True:
            lengths = list(dict.fromkeys(n for wish in wishes if (n := domain.nearest(wish, -1)) > top // 4))
            failing = next((n for n in lengths[:_FITTED] if not self._traces.runs(n)), None)
            if failing is None:
                break
            domain = self._remainders(top, failing, domain)
        graph, merged = self._refine(lengths[:_FITTED], lengths[_FITTED : _FITTED + 1], domain)
        if self._traces.drop_needless_stand_ins(graph):
            return self._regime(scale)
        shortest = ends.shortest(self._traces, graph, domain, min(lengths[:_FITTED]), self._example)
        if shortest > (self._max_length or INF):
            raise PulsifyError(f"the function does not run at any length up to max_length={self._max_length}.")
        longest, limit = ends.longest(self._traces, graph, domain, top, self._max_length)
        return Regime(graph, dataclasses.replace(domain, shortest=shortest, longest=longest, limit=limit), merged)

    def _anchor(self, scale: int) -> int:
        """A length near `scale` at which the function runs."""
        scale = max(scale // self._multiple, 1) * self._multiple
        example, pulse = self._example, self._pulse
        nearby = [scale, scale // example * example, scale - (scale - example) % pulse]
        nearby += [scale - k * self._multiple for k in range(1, 12)]
        for length in nearby:
            if length > scale // 2 and length % self._multiple == 0 and self._traces.runs(length):
                return length
        raise self._failure(scale)

    def _remainders(self, top: int, failing: int, domain: Domain) -> Domain:
        """The remainders at which the function runs, given that it does at `top` and not at `failing`."""
        runs = self._traces.runs
        divisors = (d for n in (self._pulse, self._example) for d in range(2, min(n, top // 4) + 1) if n % d == 0)
        for modulus in dict.fromkeys([*divisors, *range(2, 17)]):
            if modulus % domain.modulus or modulus == domain.modulus or (top - failing) % modulus == 0:
                continue
            if all(runs(top - k * modulus) for k in (1, 2, 3) if k == 1 or top > 2 * k * modulus):
                others = range(top - modulus + 1, top) if modulus <= 16 else ()
                working = [top, *(n for n in others if n % self._multiple == 0 and runs(n))]
                return Domain(modulus, tuple(sorted({n % modulus for n in working} - {failing % modulus})))
        raise self._failure(failing)

    def _failure(self, length: int) -> PulsifyError:
        error = self._traces.at(length)
        assert isinstance(error, PulsifyError)
        return error

    def _merged(self, lengths: list[int]) -> tuple[Graph, Fitter]:
        graphs = [self._traces.graph(n) for n in lengths]
        fit = Fitter(lengths, self._pulse, _hints(graphs[0]))
        return merge(graphs, fit, allow_tables=self._max_length is not None), fit

    def _refine(self, lengths: list[int], spare: list[int], domain: Domain) -> tuple[Graph, list[int]]:
        """Fit, then test where the fit is least sure and where it has not looked, until nothing contradicts it."""
        traces, top = self._traces, lengths[0]
        round_number = top // 100 * 100  # a multiple of most sizes that people choose
        wishes = [*range(top, max(top - 4, top // 2), -1), round_number, *spare]
        if top // 2 < self._example < top:
            wishes.append(self._example)
        for _ in range(32):
            graph, fit = self._merged(lengths)
            checks = [domain.nearest(n, -1) for n in wishes]
            # Two jumps of each floor, since round() goes up at every other tie.
            checks += [
                domain.nearest(n, side)
                for n in fit.untested_lengths(2, domain.modulus, domain.remainders[0])
                for side in (-1, 1)
            ]
            if self._max_length and self._max_length > top and any(time_axes(v.shape) for v in graph.constants()):
                # A table is known only as far as it was seen.
                checks.append(domain.nearest(ends.checkable_length(graph, self._max_length, is_requested=True), -1))
            tested = [n for n in dict.fromkeys(lengths + checks) if traces.runs(n)]
            failed = next((n for n in tested if not traces.agrees(graph, n)), None)
            if failed is None:
                return graph, lengths
            if failed in lengths:
                break
            lengths += [n for n in tested if n not in lengths]
        raise PulsifyError(
            "the function's program changes with the input's length in a way that follows no simple rule.",
            Reason.TRACE,
            advice="Remove Python branches on the length.",
        )


def _unrolled(error: PulsifyError) -> PulsifyError:
    if error.__cause__ is not None:
        return error
    problem = "the function's program grows with the input's length, as under a Python loop over time."
    return PulsifyError(problem, Reason.TRACE, error.lines, "Write the loop with lax.scan.")


def _streams(graph: Graph) -> bool:
    return any(time_axes(v.shape) for v in graph.outputs)


def _hints(graph: Graph) -> list[int]:
    """Integers in the program, any of which may be a stride."""
    found = {n for eqn in graph.eqns for n in param_leaves(tuple(eqn.params.values()), int)}
    scalars = (v.constant for v in graph.constants() if not v.shape and isinstance(v.constant, np.ndarray))
    found |= {int(scalar) for scalar in scalars if scalar.dtype.kind == "i"}
    return sorted(n for n in found if 32 < n <= 8192)[:48]
