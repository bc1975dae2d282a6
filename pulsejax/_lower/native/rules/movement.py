"""Primitives that move elements. Most are views, and cost nothing."""

import itertools

from pulsejax._lower.flat.graphs import UNCHANGING, rule, shape_of
from pulsejax._lower.native.builder import Builder
from pulsejax._lower.native.translate import GENERAL, REAL, Parts
from pulsejax._lower.native.views import View, constant
from pulsejax._trace.graph import Eqn


@rule(GENERAL, UNCHANGING)
def _unchanged(b: Builder, eqn: Eqn, *args: Parts) -> tuple[Parts, ...]:
    return args


@rule(REAL, "reshape squeeze")
def _reshape(b: Builder, eqn: Eqn, x: View) -> View:
    order = eqn.params["dimensions"] if eqn.name == "reshape" else None
    return b.reshape(x if order is None else x.transposed(order), shape_of(eqn.outputs[0]))


@rule(REAL, "broadcast_in_dim")
def _broadcast(b: Builder, eqn: Eqn, x: View) -> View:
    return x.broadcast(shape_of(eqn.outputs[0]), eqn.params["broadcast_dimensions"])


@rule(REAL, "transpose")
def _transpose(b: Builder, eqn: Eqn, x: View) -> View:
    return x.transposed(eqn.params["permutation"])


@rule(REAL, "slice")
def _slice(b: Builder, eqn: Eqn, x: View) -> View:
    axes = zip(shape_of(eqn.outputs[0]), itertools.count(), eqn.params["strides"], strict=False)
    return x.walked(list(axes), eqn.params["start_indices"])


@rule(REAL, "rev")
def _rev(b: Builder, eqn: Eqn, x: View) -> View:
    for axis in eqn.params["dimensions"]:
        x = x.flipped(axis)
    return x


@rule(REAL, "split")
def _split(b: Builder, eqn: Eqn, x: View) -> list[View]:
    sizes = eqn.params["sizes"]
    starts = itertools.accumulate(sizes, initial=0)
    return [x.sliced(eqn.params["axis"], start, size) for start, size in zip(starts, sizes, strict=False)]


@rule(REAL, "unstack")
def _unstack(b: Builder, eqn: Eqn, x: View) -> list[View]:
    return [x.at(eqn.params["axis"], k) for k in range(len(eqn.outputs))]


@rule(REAL, "concatenate")
def _concatenate(b: Builder, eqn: Eqn, *parts: View) -> View:
    return b.concatenate(parts, eqn.params["dimension"])


@rule(REAL, "stack")
def _stack(b: Builder, eqn: Eqn, *parts: View) -> View:
    axis = eqn.params["axis"]
    return b.concatenate([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@rule(REAL, "tile")
def _tile(b: Builder, eqn: Eqn, x: View) -> View:
    shape = [n for pair in zip(eqn.params["reps"], x.shape, strict=True) for n in pair]
    return b.reshape(x.broadcast(shape, range(1, len(shape), 2)), shape_of(eqn.outputs[0]))


@rule(REAL, "pad")
def _pad(b: Builder, eqn: Eqn, x: View, fill: View) -> View:
    return b.pad(x, fill, eqn.params["padding_config"])


@rule(REAL, "iota")
def _iota(b: Builder, eqn: Eqn) -> View:
    shape, axis = shape_of(eqn.outputs[0]), eqn.params["dimension"]
    return b.convert(constant(range(shape[axis]), "int32"), eqn.outputs[0].dtype).broadcast(shape, [axis])


@rule(REAL, "empty empty2")
def _empty(b: Builder, eqn: Eqn) -> View:
    return constant(0, eqn.outputs[0].dtype).broadcast(shape_of(eqn.outputs[0]))
