"""A function planned for one signature: everything that models with other weights can share."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax import _compat
from pulsejax._compile import make_plan
from pulsejax._define.arrays import Array
from pulsejax._define.constants import evaluate_constants
from pulsejax._errors import PulsifyError, Reason
from pulsejax._events import EventsOutput, Listing
from pulsejax._index.coords import T, at_length
from pulsejax._index.expr import INF, Size, evaluate, leaves
from pulsejax._ir.steps import Flag
from pulsejax._lower.derivatives import DerivativeChecks
from pulsejax._lower.program import Program, State
from pulsejax._plan.controls import Controls
from pulsejax._runtime import limits
from pulsejax._runtime.flags import FOUND_IN_THE_DATA
from pulsejax._runtime.once import Once
from pulsejax._runtime.progress import stage
from pulsejax._runtime.regimes import Regimes
from pulsejax._runtime.settings import Settings
from pulsejax._runtime.signature import Signature
from pulsejax._trace.graph import Eqn, Graph
from pulsejax._trace.match import first_difference, matches, same_array
from pulsejax._trace.source import raising_line
from pulsejax._trace.substitutes import SUBSTITUTES
from pulsejax._trace.traces import Tracer

_REMEMBERED_LENGTHS = 4096
_USUAL_LENGTH = 512


class Output(NamedTuple):
    """One output. `axis` is None if it has no time axis; then so are `rate` and `delay`."""

    axis: int | None
    rate: Any
    delay: Any
    size: Size
    listing: Listing | None  # for `nonzero` and `compress`

    def length(self, units: Any) -> Any:
        frames = evaluate(self.size, {T.atom: units})
        return frames * (frames > 0)


class Planned:
    def __init__(
        self,
        signature: Signature,
        settings: Settings,
        weights: Sequence[Array],
        example: int,
        max_length: int | None,
        length_multiple: int,
    ) -> None:
        self.signature, self.settings, self.unit = signature, settings, signature.ports[0].unit
        self.compiling = threading.RLock()
        multiple = math.lcm(length_multiple, self.unit) // self.unit
        longest = None if max_length is None else max(max_length // self.unit, 1) + signature.blank
        self._trace = Tracer(signature.call, signature.types)
        self._offline: Any = jax.jit(lambda *arrays: signature.call(*arrays))
        self.confirm = functools.lru_cache(_REMEMBERED_LENGTHS)(self._confirm)
        self.odd_lengths: set[int] = set()  # the last at which it was found to differ
        self._regimes = Regimes(self._trace, signature, settings, multiple, longest, example)
        refusals, visible = [], [None if k in signature.control_places else x for k, x in enumerate(weights)]
        for regime in self._regimes:
            self.graph, domain, _ = regime
            try:
                with stage("planning"):
                    self.plan = make_plan(self.graph, domain, visible, signature.pulse, self.unit, longest is not None)
                break
            except PulsifyError as refusal:
                refusals.append(refusal)
        else:
            raise refusals[0]
        self._regimes.remember(regime)
        state = limits.size_in_bytes(jax.tree.leaves(list(self.plan.state_shapes.values())))
        advice = "Lower max_length, or let the function look less far back."
        limits.check_room("a stream's state", state, jax.local_devices()[0], advice)
        self.outputs, self.out_tree = self._describe_outputs()
        self.derivatives = DerivativeChecks(self.graph, self.plan)
        self.program = functools.cache(functools.partial(Program, self.plan))
        self.shared = Once(self.compiling, settings, "compiling")  # the live engines' code
        self.engines: weakref.WeakSet[Any] = weakref.WeakSet()  # of the models that are alive
        self.derive = jax.jit(functools.partial(_derive, self.plan.controls))
        self.scans: dict[Program, Callable[..., Any]] = {}  # jitted, behind pulsed(x)

    def check_recalled(self) -> None:
        """Make the checks that a recipe from the cache let `bind` skip. Only a stream that is closed needs none."""
        if (regime := self._regimes.unchecked) is None:
            return
        with self.compiling, self.settings.as_bound():
            if self._regimes.unchecked and self.is_unchanged() and self._regimes.is_stale(regime):
                self._regimes.forget()
                raise PulsifyError(
                    "the function has changed, at some lengths, since its plan was cached.",
                    Reason.TRACE,
                    advice="The cached plan is gone now. Call pulsify and bind again.",
                )
            self._regimes.unchecked = None

    def owed(self, out: Output, clock: Any, rest: Any) -> Any:
        """How many frames of `end` lead up to the last real one. A late clock cancels out before it can overflow."""
        tick = self.plan.end_tick()
        known = {tick.clock.atom: clock} | dict.fromkeys(leaves(tick.rest), rest)
        return evaluate(tick.resolve(out.size) + out.delay - out.rate * tick.clock, known) + 0 * rest

    def units(self, frames: Any) -> Any:
        """A traced count of the first input's frames, in units; -1 if it is no whole number of them."""
        return jnp.where(frames % self.unit == 0, frames // self.unit, -1).astype(np.int32)

    def _describe_outputs(self) -> tuple[list[Output], Any]:
        plan = self.plan
        marks, tree = jax.tree.flatten(self.graph.out_tree.unflatten(plan.outputs), is_leaf=_is_events)
        outputs = []
        for mark, x in zip(marks, plan.outputs, strict=True):
            listing = mark.listing if _is_events(mark) else None
            if listing and (not x.axes or math.prod(x.shape[: x.axes[0]]) != 1):
                raise PulsifyError(
                    f"pulsejax.{listing.name} lists its results in order of axis 0, which must be time.",
                    Reason.FUTURE,
                    [x.line],
                    f"Move time to the front. Within a frame, use jnp.{listing.name}(..., size=).",
                )
            if x.axes:
                (axis,) = x.axes
                outputs.append(Output(axis, plan.delays.rate(x), plan.delays.emitted[x], x.shape[axis], listing))
            else:
                outputs.append(Output(None, None, None, 0, None))
        return outputs, tree

    @functools.cached_property
    def state_types(self) -> State:
        """Of the state that engines hold, which leaves the controls themselves out."""
        counter: Any = jax.ShapeDtypeStruct((), np.int32)
        derived = tuple(jax.ShapeDtypeStruct(x.sized(), x.dtype) for x in self.plan.controls.derived)
        return State(counter, counter, tuple(self.plan.state_shapes.values()), (), derived)

    def zero_state(self, derived: Sequence[np.ndarray]) -> State:
        """A new stream's, unless it has frames before its input."""
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.state_types)._replace(derived=tuple(derived))

    def shared_constants(self, originals: Sequence[Array]) -> list[Any]:
        return [jnp.asarray(x) for x in evaluate_constants(self.plan.controls.shared, originals)]

    def default_derived(self, originals: Sequence[Array]) -> tuple[Any, ...]:
        if not self.plan.controls.derived:
            return ()
        return self.derive(self.shared_constants(originals), [originals[k] for k in self.signature.control_places])

    def per_output(self, read: Callable[[Output], Any]) -> Any:
        return self.out_tree.unflatten([None if out.axis is None else read(out) for out in self.outputs])

    @property
    def is_reusable(self) -> bool:
        """False if the function closes over values of an enclosing trace, which die with it."""
        return not any(isinstance(v.constant, jax.core.Tracer) for v in self.graph.constants())

    @functools.cached_property
    def callbacks(self) -> list[Eqn]:
        return [eqn for eqn in self.graph.walk() if "callback" in eqn.name or eqn.name == "debug_print"]

    @functools.cached_property
    def takes_any_input(self) -> bool:
        """Whether the model may be run on made-up input: a callback would see it, and a loop might never end on it."""
        return not self.callbacks and not any(eqn.name == "while" for eqn in self.graph.walk())

    def suits(self, weights: Sequence[Array]) -> bool:
        """Whether the stored masks and indices that the plan was derived from are unchanged."""
        return all(same_array(array, weights[k]) for k, array in self.plan.pinned.items())

    def length_near(self, wish: int) -> int:
        """A length that the plan covers: the longest up to `wish`, or else the shortest."""
        domain = self.plan.domain
        return max(domain.nearest(int(min(wish, self.plan.longest)), -1), domain.nearest(domain.shortest, 1))

    def _confirm(self, length: int) -> None:
        """Check that the function, at this very length, is the one that was planned."""
        traced = self._trace(length)
        if isinstance(traced, PulsifyError):
            self._regimes.forget()
            raise traced
        if not (match := matches(self.graph, traced, length)):
            self._regimes.forget()
            self.odd_lengths = {length}
            eqn = first_difference(self.graph, traced, length)
            raise PulsifyError(
                f"at length {self.signature.frames(length)} the function runs another program than at other lengths.",
                Reason.TRACE,
                [eqn.line if eqn else None],
                "Remove the Python branch on the length: a stream could not follow it.",
            )
        match.record()

    def confirm_example(self, length: int) -> None:
        """An example may have any length. But if the plan claims it and the function runs there, they must agree."""
        if length == self.length_near(length):
            try:
                self.confirm(length)
            except PulsifyError as error:
                if error.__cause__ is None and self._is_indexable(length):
                    raise

    def confirm_stream(self, length: int) -> None:
        """`confirm`, for a live stream that is about to end. A short one is handed to the function itself."""
        if not self.plan.domain.shortest <= length <= limits.MOST_LENGTH // self.unit:
            return
        with self.settings.as_bound():
            try:
                self.confirm(length)
            except PulsifyError as error:
                if not self._is_indexable(length):
                    return
                problem, advice = error.problem, error.advice
                if not self.is_unchanged():
                    problem = "the function has changed since bind, so the stream's length cannot be confirmed."
                    advice = "Pass what changes as an array argument, or bind a copy of it."
                advice += "\nThe stream is still open. close(check=False) ends it by the plan that bind made."
                raise PulsifyError(problem, error.reason, error.lines, advice.lstrip()) from error.__cause__

    def is_like(self, other: "Planned") -> bool:
        """Whether another plan, of another `pulsify` or made since, is for the same function and options."""
        ours, theirs = ((x.signature.key, x.settings, x.plan.domain, x.plan.capacity) for x in (self, other))
        if ours != theirs:
            return False
        length = self.length_near(max(_USUAL_LENGTH, 2 * self.plan.domain.shortest))
        with self.settings.as_bound():
            traced = other._trace(length)
        return isinstance(traced, Graph) and all(matches(x.graph, traced, length) for x in (self, other))

    def confirm_afresh(self) -> bool:
        """Whether the plan holds, now that something which the function can read has changed."""
        if not self.is_unchanged():
            return False
        self.confirm.cache_clear()
        self._offline.clear_cache()
        return True

    def is_unchanged(self) -> bool:
        length = self.length_near(max(_USUAL_LENGTH, 2 * self.plan.domain.shortest))
        traced = self._trace(length)
        return isinstance(traced, Graph) and matches(self.graph, traced, length) is not None

    def _is_indexable(self, length: int) -> bool:
        """Past 32 bits on any axis JAX writes another program, or none, so there is nothing to compare with."""
        sizes = {n for v in self.graph.inputs for n in v.shape}
        sizes |= {n for eqn in self.graph.walk() for v in eqn.outputs for n in v.shape}
        return all(at_length(n, length) <= limits.MOST_LENGTH for n in sizes)

    def offline(self, weights: Sequence[Array], arrays: Sequence[Array]) -> list[Any]:
        """The function itself, for an input shorter than `min_length`. Events come as the arrays that hold them."""
        length = self.signature.length(arrays)
        try:
            with _compat.substituted(SUBSTITUTES):
                return jax.tree.leaves(self._offline(*weights, *arrays))
        except _compat.UnsupportedJax:
            raise
        except Exception as error:
            if length == self.signature.blank and all(x.axes for x in self.plan.outputs):
                return [jnp.zeros(x.sized(0), x.dtype) for x in self.plan.outputs]
            summary = str(error).strip().partition("\n")[0]
            raise PulsifyError(
                f"the function does not run on {self.signature.frames(length)} frames: {summary}",
                lines=[raising_line(error)],
                advice=f"It streams from {self.min_length} frames on.",
            ) from error

    def check_length(self, length: int, ended: bool) -> None:
        domain = self.plan.domain
        if length > self.plan.longest:
            self.raise_for(Flag.TOO_LONG, f"{self.signature.frames(length)} frames")
        if ended and length >= domain.shortest and not domain.fits(length):
            self.raise_for(Flag.BAD_LENGTH, f"{self.signature.frames(length)} frames")

    def raise_for(self, flags: int, what: str = "the stream") -> None:
        if flags:
            raise PulsifyError(*self.explain_flags(flags, what))

    def explain_flags(self, flags: int, what: str) -> tuple[str, Reason, list[Any], str]:
        plan, unit = self.plan, self.unit
        if flags & Flag.TOO_LONG:
            problem = f"{what} would run past max_length={self.max_length}."
            if (limit := plan.limit) is not None:
                return f"{problem} {limit.cause}", Reason.INPUT, [limit.line], limit.advice
            return problem, Reason.INPUT, [], "Close the stream and start another, or bind with a larger limit."
        if flags & Flag.BAD_LEAD:
            problem = f"{what} did not take its lead in the first step, and only there."
            return problem, Reason.INPUT, [], "Give the first step `lead` frames, and every later one whole pulses."
        if flags & Flag.BAD_LENGTH:
            rests = " or ".join(
                str(self.signature.frames(r) % (plan.domain.modulus * unit)) for r in plan.domain.remainders
            )
            wanted = f"a multiple of {plan.domain.modulus * unit}" + (f", plus {rests}" if rests != "0" else "")
            problem = f"{what} cannot be the end: the length must be {wanted} (length_multiple)."
            return (
                problem,
                Reason.INPUT,
                [],
                "Push the missing frames, padding if need be. A last pulse has 0 to pulse.",
            )
        if flags & Flag.TOO_SHORT:
            problem = f"{what} ended before min_length={self.min_length}."
            return problem, Reason.INPUT, [], "Call the offline function on so short an input; Stream.close does that."
        flag = next((flag for flag in FOUND_IN_THE_DATA if flags & flag), Flag.EMPTY_ROW)
        problem, reason, advice = FOUND_IN_THE_DATA[flag]
        return problem, reason, [check.value.line for check in plan.checks if check.flag is flag][:3], advice

    @property
    def min_length(self) -> int:
        return self.signature.frames(self.plan.domain.shortest)

    @property
    def max_length(self) -> int | None:
        return None if self.plan.longest == INF else self.signature.frames(int(self.plan.longest))


def _derive(controls: Controls, shared: Sequence[Array], given: Sequence[Array]) -> tuple[Any, ...]:
    known = dict(zip([*controls.shared, *controls.given], [*shared, *given], strict=True))
    pairs = zip(controls.derived, evaluate_constants(controls.derived, (), known), strict=True)
    return tuple(jnp.asarray(array, x.dtype) for x, array in pairs)


def _is_events(x: Any) -> bool:
    return isinstance(x, EventsOutput)
