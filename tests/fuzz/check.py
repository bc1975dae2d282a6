"""The verdict on one program."""

import functools
import itertools
import pathlib
import tempfile
import traceback

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax import Flag, PulsifyError, Reason, pulsify

from .exported import Flagged, LibraryStream, OnnxStream, as_offline
from .interfaces import pushed, stepped
from .rounding import difference
from .verdicts import Verdict

_EXPORTS, _EXPORTED_SEEDS = ("onnx", "library"), 4  # one live stream in so many is exported too
_DIFFERENTIATED = (0, 1), (0,), (0, 1), (0,), (1,)  # the weight, the input, or both
_JUMP_FRAME, _SETTLED_FRAME = 20, 40  # where a late clock jumps, and where nothing remembers the jump


def _arrays(tree):
    return [np.asarray(y) for y in jax.tree.leaves(tree)]


def _loss(outputs):
    floats = [y for y in jax.tree.leaves(outputs) if jnp.issubdtype(y.dtype, jnp.floating)]
    return sum(((y * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in floats), 0.0)


class Trial:
    """Building one runs the program offline. `verdict` streams it."""

    def __init__(self, program, offline, engine=None):
        self.program, self.offline, self.engine = program, offline, engine
        self.unexported = []
        if engine == "exports" and program.interface != "late clock":
            program.interface, program.checks_dependence = "stream", False
        self.is_gradient = program.interface.startswith("grad")
        self.moved = _DIFFERENTIATED[program.seed % len(_DIFFERENTIATED)]
        self.reference = jax.grad(lambda *args: _loss(offline(*args)), self.moved) if self.is_gradient else offline
        with program.configured():
            self.inputs = [program.arguments(n) for n in program.lengths]
            self.compiled = jax.jit(lambda inputs: [self.reference(*args) for args in inputs])
            self.expected = [_arrays(ys) for ys in self.compiled(self.inputs)]

    def verdict(self):
        """A `Verdict`, and its details."""
        program, self.model = self.program, None
        try:
            with program.configured():
                in_axes = (None, 0) if program.d is None else (None, 0, 0)
                self.pulsed = pulsify(program.function(), program.pulse, in_axes=in_axes, max_length=program.max_length)
                w, *xs = self.inputs[-1]
                self.model = self.pulsed.bind(w, *(x[:24] for x in xs))
                wrong = self._difference()
        except PulsifyError as refusal:
            verdict = Verdict.REFUSED if self._predicts(refusal) else Verdict.NEEDLESSLY_REFUSED
            return verdict, f"{refusal.reason.name}: {refusal.problem}"
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return Verdict.EXCEPTION, f"{type(error).__name__} at {place.filename}:{place.lineno}: {str(error)[:300]}"
        if wrong:
            return Verdict.WRONG, wrong
        return Verdict.NOT_EXPORTED if self.unexported else Verdict.EXACT, " ".join(self.unexported)

    def _predicts(self, refusal):
        program = self.program
        if self.model is None or refusal.reason is Reason.GRADIENT:
            return refusal.reason in program.refusals
        is_limited = self.model.max_length is not None and self.model.max_length < program.lengths[-1]
        return program.may_stop or (program.may_limit and is_limited)

    def _difference(self):
        if self.program.interface == "late clock":
            return self._late_difference()
        for (args, expected), engine in itertools.product(list(zip(self.inputs, self.expected))[::-1], self._engines()):
            found = self._exported(engine, args[1:], expected) if engine in _EXPORTS else self._run(engine, *args)
            if found is None:
                continue
            found = _arrays(found)
            if self.is_gradient:  # where offline has no derivative there is nothing to match
                found = [np.where(np.isfinite(wanted), y, wanted) for y, wanted in zip(found, expected)]
            if wrong := difference(found, expected, self.reference, args):
                return f"at length {len(args[1])}{f' on {engine}' if engine else ''}, {wrong}"
        return self._missed_dependence() if self.program.checks_dependence and not self.is_gradient else None

    def _engines(self):
        if self.engine == "exports":
            return _EXPORTS
        if self.program.interface != "stream":
            return [None]
        exports = _EXPORTS if self.program.seed % _EXPORTED_SEEDS == 0 else ()
        return [self.engine] if self.engine else [*self.model._engines.usable(), *exports]

    @functools.cached_property
    def _exports(self):
        """By kind, those that are not refused."""
        streams = {}
        with tempfile.TemporaryDirectory() as name:
            folder = pathlib.Path(name)
            for kind, export, load, path in (
                ("onnx", self.model.export_onnx, OnnxStream, folder / "model.onnx"),
                ("library", self.model.export_library, LibraryStream, folder),
            ):
                try:
                    export(path)
                except PulsifyError as refusal:
                    self.unexported.append(refusal.problem)
                else:
                    streams[kind] = load(path)
        return streams

    def _exported(self, kind, xs, expected):
        if kind not in self._exports:
            return None
        try:
            outputs = self._exports[kind].whole(*xs)
        except Flagged as flagged:
            if len(xs[0]) < self.model.min_length and flagged.flags & Flag.TOO_SHORT:
                return None
            self.model._planned.raise_for(flagged.flags)
        assert len(xs[0]) >= self.model.min_length, "a short stream was not flagged"
        return outputs if kind == "onnx" else as_offline(self.model, outputs, expected)

    def _run(self, engine, w, *xs):
        interface, pulse = self.program.interface, self.program.pulse
        # `end` leaves inputs below min_length to the caller.
        can_step = len(xs[0]) >= self.model.min_length
        if interface == "stream":
            return pushed(self.model, xs, engine=engine)
        if interface == "steps" and can_step:
            return self._checked(*jax.jit(lambda model, xs: stepped(model, pulse, xs))(self.model, xs))
        if interface == "grad of steps" and can_step:

            def loss(w, *xs):
                state, outputs = stepped(self.pulsed.bind(w, *xs), pulse, xs)
                return _loss(outputs), state

            gradients, state = jax.jit(jax.grad(loss, self.moved, has_aux=True))(w, *xs)
            return self._checked(state, gradients)
        if not self.is_gradient:
            return self.pulsed(w, *xs)
        try:
            return _arrays(jax.jit(jax.grad(lambda *args: _loss(self.pulsed(*args)), self.moved))(w, *xs))
        except RuntimeError:
            self.pulsed(w, *xs)  # under jit a refusal of the data comes as XLA's error; this raises it as itself
            raise

    def _checked(self, state, results):
        self.model.check(state)
        return results

    def _late_difference(self):
        """A stream whose clock jumps must go on like an input whose positions were that much later all along."""
        program, (w, *xs) = self.program, self.inputs[-1]
        room = program.clock if self.model.max_length is None else self.model.max_length - len(xs[0])
        pulses = max(min(program.clock, room), 0) // program.pulse
        later = program.function(pulses * program.pulse)

        def reference(*args):
            return [y[_SETTLED_FRAME:] for y in jax.tree.leaves(later(*args))]

        if pulses * program.pulse == program.clock:
            expected = [y[_SETTLED_FRAME:] for y in self.expected[-1]]
        else:
            expected = _arrays(jax.jit(reference)(w, *xs))
        jump = _JUMP_FRAME // program.pulse, pulses
        found = self._checked(*jax.jit(lambda model, xs: stepped(model, program.pulse, xs, jump))(self.model, xs))
        wrong = difference([y[_SETTLED_FRAME:] for y in _arrays(found)], expected, reference, (w, *xs))
        return wrong and f"from frame {pulses * program.pulse + _SETTLED_FRAME}, {wrong}"

    def _missed_dependence(self):
        """An output frame that moves with an input frame on which the report says that it cannot depend."""
        (w, x), (before,) = self.inputs[-1], self.expected[-1]
        if len(x) < self.model.min_length:
            return None
        declared = self.model.explain().dependence(len(x))
        for frame in range(len(x)):
            moved = x.copy()
            moved[frame] += (1.5, -2.5)
            after = np.asarray(self.compiled([*self.inputs[:-1], (w, moved)])[-1])
            changed = ~np.isclose(after, before, 1e-4, 1e-4, equal_nan=True).all(1)
            if (missed := np.flatnonzero(changed & ~declared[:, frame])).size:
                return f"output frame {missed[0]} depends on input frame {frame}, which dependence() leaves out"
        return None
