"""`pulsify`, and what it returns."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._define.arrays import Array
from pulsejax._errors import PulsifyError, Reason
from pulsejax._runtime import limits
from pulsejax._runtime.controls import as_arrays, names_of, with_defaults
from pulsejax._runtime.model import Model
from pulsejax._runtime.planned import Planned
from pulsejax._runtime.progress import stage, waiting
from pulsejax._runtime.settings import Settings
from pulsejax._runtime.signature import Signature
from pulsejax._runtime.whole import run_whole
from pulsejax._trace.source import calling_line
from pulsejax._trace.surroundings import Surroundings

_MOST_PLANS = 64


class Pulsed:
    """A function that can run pulse by pulse. Call it on whole sequences, or `bind` it to stream."""

    def __init__(
        self,
        fn: Callable[..., Any],
        pulse: Any,
        in_axes: Any,
        max_length: Any,
        length_multiple: int,
        lead: Any = 0,
        controls: Any = (),
    ) -> None:
        if not callable(fn):
            raise PulsifyError(f"pulsify takes a function or a module, not {type(fn).__name__}.")
        for frames in jax.tree.leaves(pulse) or [pulse]:
            limits.positive("pulse", frames, limits.MOST_PULSE)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._pulse, self._in_axes = fn, pulse, in_axes
        longest = None if max_length is None else limits.positive("max_length", max_length, limits.MOST_LENGTH)
        self._limits = longest, limits.positive("length_multiple", length_multiple, limits.MOST_PULSE)
        self._lead = 0 if limits.integer(lead) == 0 else limits.positive("lead", lead, limits.MOST_PULSE)
        self._controls = names_of(controls)
        self._plans: dict[Hashable, tuple[Planned, Surroundings]] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pulsed, (self._fn, self._pulse, self._in_axes, *self._limits, self._lead, self._controls)

    def _planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Planned, list[Any], list[Any]]:
        given = with_defaults(self._fn, args, kwargs, self._controls)
        kwargs = as_arrays(given, self._controls)
        signature = Signature(
            self._fn, args, kwargs, self._in_axes, self._pulse, self._lead, self._limits[1], self._controls
        )
        settings = Settings.current()
        weights, streamed = signature.split(self._fn, args, kwargs)
        example, key = signature.length(streamed) + signature.blank, (signature.key, settings)
        with self._lock, settings.kept():
            planned, before = self._plans.pop(key, (None, None))
            if planned is None or before is None or not _still_holds(planned, before, weights):
                try:
                    planned = self._plan(signature, settings, weights, example)
                except PulsifyError as refusal:
                    self._blame_controls(refusal, args, given)
                    raise
            planned.confirm_example(example)
            if planned.is_reusable:
                self._plans[key] = planned, Surroundings(planned.signature.statics)
            if len(self._plans) > _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        return planned, weights, streamed

    def _plan(self, signature: Signature, settings: Settings, weights: list[Array], example: int) -> Planned:
        try:
            with stage("tracing the function at many lengths"):
                return Planned(signature, settings, weights, example, *self._limits)
        except PulsifyError as error:
            if error.lines or error.reason is Reason.INPUT:
                raise
            # The function is all library code, so the user's line is the one that handed it over.
            raise PulsifyError(error.problem, error.reason, [calling_line()], error.advice) from error.__cause__

    def _blame_controls(self, refusal: PulsifyError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise if the function streams once the controls are ordinary arguments."""
        if not self._controls:
            return
        try:
            Pulsed(self._fn, self._pulse, self._in_axes, *self._limits, self._lead)._planned(args, kwargs)
        except PulsifyError:
            return
        raise PulsifyError(
            f"a control ({', '.join(self._controls)}) shapes the plan, which all streams share: {refusal.problem}",
            Reason.INPUT,
            refusal.lines,
            "Take it out of controls and bind a model for each value, or clip it to a fixed range with jnp.clip.",
        ) from None

    @waiting()
    def bind(self, *args: Any, **kwargs: Any) -> Model:
        """Trace, plan, and prepare the weights. Streamed arguments are only examples, of any length."""
        planned, weights, _ = self._planned(args, kwargs)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in weights):
            raise PulsifyError("only streamed arguments may be ShapeDtypeStructs: bind needs the others' values.")
        with stage("preparing the weights"), planned.compiling, planned.settings.kept():
            model = Model._of(planned, list(map(_own, weights)))
        model._get_ready()
        return model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The function's result on whole sequences, computed in pieces of bounded size."""
        planned, weights, streamed = self._planned(args, kwargs)
        planned.check_recalled()
        return run_whole(planned, weights, streamed)


def _own(x: Any) -> Any:
    """The caller may overwrite or donate its arrays, and the model needs them for as long as it lives."""
    if isinstance(x, jax.core.Tracer):
        return x
    is_plain = isinstance(x, jax.Array) and x.ndim > 1 and x.dtype == np.float32 and not x.weak_type
    if is_plain and len(x.devices()) == 1 and next(iter(x.devices())).platform == "cpu":
        with jax.core.eval_context():  # XLA writes into no memory that NumPy has a view of, so this needs no copy
            return jax.device_put(np.asarray(x), x.sharding if x.committed else None)
    return jnp.array(x)


def _still_holds(planned: Planned, before: Surroundings, weights: list[Array]) -> bool:
    """Whether a plan may be used again. The function is traced only if something that it can read has changed."""
    now = Surroundings(planned.signature.statics)
    if now.was_overwritten(before) or not planned.suits(weights):
        return False
    return now.is_same(before) or planned.confirm_afresh()


@overload
def pulsify(
    fn: Callable[..., Any],
    pulse: Any = ...,
    *,
    in_axes: Any = ...,
    max_length: int | None = ...,
    length_multiple: int = ...,
    lead: int = ...,
    controls: Sequence[str] = ...,
) -> Pulsed: ...


@overload
def pulsify(
    *,
    pulse: Any = ...,
    in_axes: Any = ...,
    max_length: int | None = ...,
    length_multiple: int = ...,
    lead: int = ...,
    controls: Sequence[str] = ...,
) -> Callable[[Callable[..., Any]], Pulsed]: ...


def pulsify(
    fn: Callable[..., Any] | None = None,
    pulse: Any = 8,
    *,
    in_axes: Any = 0,
    max_length: int | None = None,
    length_multiple: int = 1,
    lead: int = 0,
    controls: Sequence[str] = (),
) -> Any:
    """Turn a function of whole sequences into one that streams. Also a decorator.

    Args:
        fn: Any callable that runs under `jax.jit`, an Equinox or Flax NNX module included.
        pulse: Frames per step. A prefix tree, like `in_axes`, for inputs at different rates.
        in_axes: As in `jax.vmap`: each argument's time axis, or None if it is not streamed.
        max_length: A bound on the length, for full causal attention and position tables.
        length_multiple: A promise that the length is a multiple of this, checked when the stream ends.
        lead: The frames that the first step takes, if not a pulse. `length_multiple` counts from there.
        controls: The keyword arguments that each stream has its own value of. Those given to `bind` are the defaults.

    Lengths count frames of the first streamed array.

    >>> import jax.numpy as jnp
    >>> stream = pulsify(jnp.cumsum, pulse=2).bind(jnp.ones(2)).stream()
    >>> stream.push([1.0, 2.0, 3.0]).tolist(), stream.close().tolist()
    ([1.0, 3.0], [6.0])
    """
    if fn is None:
        return lambda fn: Pulsed(fn, pulse, in_axes, max_length, length_multiple, lead, controls)
    return Pulsed(fn, pulse, in_axes, max_length, length_multiple, lead, controls)
