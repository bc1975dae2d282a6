"""Fourier transforms. Along time, a product of two that is transformed back is a convolution."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from pulsejax._errors import Reason
from pulsejax._facts import masks
from pulsejax._index.coords import Shape, coordinates, flat_index
from pulsejax._index.expr import Size, both, bounds, either, ge, lt, mentions, substitute, unbounded
from pulsejax._index.solve import greatest, possible
from pulsejax._ir import ops
from pulsejax._ir.monoids import Monoid, is_inexact
from pulsejax._ir.nodes import Contract, Convolution
from pulsejax._ir.ops import KEY, Literal, Spectrum, Taps, is_made_by
from pulsejax._ir.steps import UNBOUNDED, Check, Flag, frames_per_pulse
from pulsejax._ir.values import Need, Value, all_of, ancestors
from pulsejax._plan.builder import Builder, Table
from pulsejax._plan.maker import origin
from pulsejax._rules import separable
from pulsejax._rules.axes import off_time
from pulsejax._rules.decay import gathered
from pulsejax._rules.terms import Element, Expander, Inseparable, Term, Undecided, is_complex, only_moves
from pulsejax._trace.graph import Eqn

rule = Table()

_ADVICE = "Cut the signal into frames first (an STFT), or filter with a convolution."
_FORWARD = {"IRFFT": "RFFT", "IFFT": "FFT"}
_TAP = unbounded("tap", 0)
_LAYOUT = lax.ConvDimensionNumbers((0, 1, 2), (0, 1, 2), (0, 1, 2))
_EXACT = lax.Precision.HIGHEST  # as a transform is, on every device


@rule(
    "fft",
    "Streams within a frame. Along time it streams as a convolution: two padded transforms, multiplied and inverted.",
)
def _fft(b: Builder, eqn: Eqn, x: Value) -> list[Value]:
    lengths, kind, (out,) = eqn.params["fft_lengths"], eqn.params["fft_type"].name, eqn.outputs
    if len(lengths) != 1 or x.axes != (len(x.shape) - 1,):
        return off_time(b, eqn, [x], range(-len(lengths), 0), _ADVICE)
    refusal = b.refusal("fft along time makes every frame depend on all the others.", Reason.FUTURE, _ADVICE)
    if kind not in _FORWARD:
        spectrum = b.add(Spectrum((all_of(x),), kind), out.shape, out.dtype)
        b.uncomputed[spectrum] = 1, refusal
        return [spectrum]
    try:
        terms = _Spectra(b, x.coords[-1], b.given(x.shape)).terms(x, x.coords)
        parts = [_inverse(b, term, _FORWARD[kind], out.shape, out.dtype) for term in terms]
    except (Inseparable, Undecided):
        raise refusal from None
    y = parts.pop() if parts else b.zeros(out.shape, out.dtype)
    for part in parts:
        y = b.pointwise("add", y, part)
    return [_watched(b, y, x)]


def _watched(b: Builder, y: Value, spectrum: Value) -> Value:
    """Offline, one frame that is not finite spoils all of time, and a stream cannot take its frames back."""
    for source in ancestors([spectrum], through=lambda v: not isinstance(v.op, Spectrum)):
        for x in _unpadded(source.operands[0]) if isinstance(source.op, Spectrum) and source.data else ():
            if is_inexact(x.dtype):
                y, zero = b.pointwise("mul", y, b.scalar(1, y.dtype)), b.pointwise("sub", x, x)
                b.checks[y] = Check(b.pointwise("ne", zero, zero, dtype=bool), Flag.OUT_OF_RANGE)
    return y


def _unpadded(x: Value) -> list[Value]:
    """The streams in `x`, without padding that grows with the input."""
    slowest = min(filter(None, (frames_per_pulse(n, 1) for n in _lengths(x))), default=0)

    def is_padded(v: Value) -> bool:
        is_long = any(frames_per_pulse(v.shape[axis], 1) > slowest for axis in v.axes)
        return is_long and (v.op.moves or is_made_by(v, "convert_element_type"))

    return [v for v in ancestors([x], through=is_padded) if v.data and not is_padded(v)]


class _Spectra(Expander):
    """Writes out one frequency in terms of the transforms that it is made of."""

    def is_joint(self, value: Value, where: Shape) -> bool:
        return bool(value.axes) and not isinstance(value.op, Spectrum) and self.sides(*where) > 0

    def sum(self, left: list[Term], right: list[Term], sign: int) -> list[Term]:
        return [*left, *(term.times(Term(sign)) for term in right)]


def _inverse(b: Builder, term: Term, kind: str, shape: Shape, dtype: np.dtype) -> Value:
    frequency = coordinates(shape)[-1]
    spectra = [x for x in term.factors if isinstance(x.value.op, Spectrum)]
    scales = [x for x in term.factors if x not in spectra]
    if term.logs or term.powers or len(spectra) not in (1, 2) or (term.summed and len(spectra) == 1):
        raise Inseparable
    if kind == "RFFT" and term.number.imag:
        raise Inseparable
    signals = []
    for value, where, is_inverted in spectra:
        assert isinstance(value.op, Spectrum)
        (x,) = value.operands
        is_mixed = any(mentions(e, frequency) for e in where[:-1])
        if is_inverted or is_mixed or (value.op.kind, where[-1], x.shape[-1]) != (kind, frequency, shape[-1]):
            raise Inseparable
        signals.append(Element(b.cast(x, dtype), where))
    if len(signals) == 1:
        y = b.view(signals[0].value, shape, signals[0].where)
    else:
        y = _convolved(b, signals, term.summed, shape)
    if term.number != 1:
        y = b.pointwise("mul", y, b.scalar(term.number if kind == "FFT" else term.number.real, dtype))
    for value, where, is_inverted in scales:
        is_real = not (is_complex(value) and is_complex(origin(value)))
        if any(mentions(e, x) for e in where for x in (frequency, *term.summed)) or not (is_real or kind == "FFT"):
            raise Inseparable
        own = tuple(n if any(mentions(e, x) for e in where) else 1 for n, x in zip(shape, y.coords, strict=True))
        scale = gathered(b, value, own, where)
        scale = b.pointwise("real", scale, dtype=dtype) if is_complex(scale) and kind == "RFFT" else scale
        y = b.pointwise("div" if is_inverted else "mul", y, b.cast(scale, dtype))
    return y


def _is_zero(value: Value) -> bool:
    """A complex number has no facts."""
    op = origin(value).op
    is_number = isinstance(op, Literal) and isinstance(op.array, np.ndarray) and op.array.size == 1
    return masks.uniform(origin(value)) == 0 or (is_number and not op.array.any())  # type: ignore[attr-defined]


def _support(value: Value, where: Shape) -> Size:
    """A condition outside of which the element is padding."""
    if _is_zero(value):
        return 0
    if not value.axes or not (value.op.moves or is_made_by(value, "convert_element_type")):
        return 1
    return either(*(both(need.when, _support(need.value, need.where)) for need in value.needs_at(where)))


class _Channels(NamedTuple):
    """The variables of a convolution, by which of its arrays have them."""

    batch: list[Size]
    groups: list[Size]
    outputs: list[Size]
    inputs: list[Size]


def _sizes(variables: Sequence[Size]) -> list[int]:
    return [int(bounds(x)[1]) + 1 for x in variables]


def _count(variables: Sequence[Size]) -> int:
    return math.prod(_sizes(variables))


def _index(x: Element, axes: Sequence[Sequence[Size]], coords: Shape, position: Size) -> Shape:
    """Where `x` is at `position`, if each of `coords` counts through the variables of one of `axes`."""
    places: dict[Size, Size] = {}
    for variables, flat in zip(axes, coords, strict=False):
        for variable, size in reversed(list(zip(variables, _sizes(variables), strict=True))):
            places[variable], flat = flat % size, flat // size
    return (*(substitute(e, places) for e in x.where[:-1]), position)


def _convolved(b: Builder, pair: list[Element], summed: Sequence[Size], shape: Shape) -> Value:
    size, given = shape[-1], b.domain.condition
    reaches = [both(lt(_TAP, size), _support(x.value, (*x.value.coords[:-1], _TAP))) for x in pair]
    if possible(given, reaches[0], _elsewhere(reaches[1], pair[1].value), ge(_TAP + KEY, size)):
        raise b.refusal(
            "this convolution by fft is circular, so the first frames depend on the last.",
            Reason.FUTURE,
            "Pad both transforms to at least the signal's length plus the kernel's, less one.",
        )
    counts = [
        greatest(_TAP + 1, both(given, reach)) if not x.value.data else UNBOUNDED
        for x, reach in zip(pair, reaches, strict=True)
    ]
    which = min((1, 0), key=lambda k: (min(counts[k], UNBOUNDED), pair[k].value.data))
    kernel, x = pair[which], pair[1 - which]
    ours, theirs = ([v for v in coordinates(shape)[:-1] if any(mentions(e, v) for e in y.where)] for y in (x, kernel))
    shared = [v for v in ours if v in theirs]
    channels = _Channels(
        [v for v in ours if v not in shared], shared, [v for v in theirs if v not in shared], [*summed]
    )
    if 0 < counts[which] < UNBOUNDED and (taps := _fixed_taps(b, kernel, channels, int(counts[which]))):
        ends = [n for n in _lengths(x.value) if not possible(given, reaches[1 - which], ge(_TAP, n))]
        return _filtered(b, x, taps, channels, shape, min(ends, key=lambda n: frames_per_pulse(n, 1)))
    return _against_the_past(b, x, kernel, channels, shape, reaches[which])


def _lengths(padded: Value) -> list[Size]:
    """Its own length, and those that it had before each padding."""
    sources = ancestors([padded], lambda v: v.op.moves or is_made_by(v, "convert_element_type"))
    return [v.shape[axis] for v in reversed(sources) for axis in v.axes]


def _elsewhere(reach: Size, value: Value) -> Size:
    """The same condition for an element that has nothing in common with the first."""
    others = {x: unbounded(f"other{k}", 0) for k, x in enumerate(value.coords[:-1])}
    return substitute(reach, {_TAP: KEY, **others})


def _fixed_taps(b: Builder, kernel: Element, channels: _Channels, count: int) -> Value | None:
    """The kernel of a filter, last tap first, if it is a constant with zeros after it."""
    axes = [[*channels.groups, *channels.outputs], channels.inputs]
    shape = (*map(_count, axes), count)
    value, where = kernel.value, _index(kernel, axes, coordinates(shape), count - 1 - coordinates(shape)[2])
    expander, casts = Expander(b, 0, b.domain.condition), []
    try:
        while value.timed:
            if is_made_by(value, "convert_element_type"):
                casts.append(value.dtype)
                value = value.operands[0]
            elif only_moves(value) and (source := expander.copied(value, where)):
                value, where, _ = source
            else:
                return None
    except (Inseparable, Undecided):
        return None
    return functools.reduce(b.cast, reversed(casts), gathered(b, value, shape, where))


def _filtered(b: Builder, x: Element, taps: Value, channels: _Channels, shape: Shape, length: Size) -> Value:
    """`x` is zero from `length` on, so the filter need not run as far as the transform does."""
    count, axes = taps.sized()[2], [channels.batch, [*channels.groups, *channels.inputs]]
    padded = (*map(_count, axes), length + 2 * (count - 1))
    us = coordinates(padded)
    frames = b.view(x.value, padded, _index(x, axes, us, us[2] - (count - 1)), zeroed=True)
    node = Convolution((1,), ((0, 0),), (1,), (1,), _LAYOUT, _count(channels.groups), 1, _EXACT, None)
    result = (padded[0], taps.shape[0], length + count - 1)
    op = ops.sliding(node, [frames, taps], result, {0: Taps(0), 2: Taps(2, count)})
    where = [flat_index(axis, _sizes(axis)) for axis in (channels.batch, [*channels.groups, *channels.outputs])]
    return b.view(b.add(op, result, frames.dtype), shape, [*where, coordinates(shape)[-1]], zeroed=True)


def _against_the_past(b: Builder, x: Element, kernel: Element, channels: _Channels, shape: Shape, reach: Size) -> Value:
    """With a kernel as long as the input. The frames past the kernel's length are left uncomputed."""
    lengths = _lengths(kernel.value)
    length = next((n for n in lengths if not possible(b.domain.condition, lt(_TAP, n), 1 - reach)), None)
    if length is None:
        raise Inseparable
    batch, groups, outputs, inputs = channels
    band, stream = (
        (*map(_count, (groups, outputs, inputs)), length, length),
        (*map(_count, (groups, batch, inputs)), length),
    )
    us, vs = coordinates(band), coordinates(stream)
    weights = b.view(kernel.value, band, _index(kernel, (groups, outputs, inputs), us, us[3] - us[4]), zeroed=True)
    frames = b.view(x.value, stream, _index(x, (groups, batch, inputs), vs, vs[3]))
    result = (band[0], band[1], length, stream[1])
    (g, o, t, n), r = coordinates(result), coordinates(band, "r")[2]
    needs = [Need(weights, (g, o, r, t, KEY)), Need(frames, (g, n, r, KEY))]
    node = Contract(((2, 4), (2, 3)), ((0,), (0,)), _EXACT, None)
    op = ops.reduction(Monoid.SUM, node, needs, length, ge(t, KEY), None)
    head = separable.over_the_past(b, op, result, frames.dtype) or b.add(op, result, frames.dtype)
    group, output, row = (flat_index(axis, _sizes(axis)) for axis in (groups, outputs, batch))
    y = b.view(head, shape, [group, output, coordinates(shape)[-1], row], zeroed=True)
    b.uncomputed[y] = (
        ge(y.coords[-1], length),
        b.refusal(
            "this convolution by fft is read past the length of its kernel, which is as long as the input.",
            Reason.FUTURE,
            "Keep only as many of its first frames as the input has.",
        ),
    )
    return y
