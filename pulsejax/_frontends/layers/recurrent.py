"""Recurrent layers as scans over [time, batch, features]."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid

from pulsejax._frontends.layers.dense import linear

State = tuple[Array, ...]  # the output first


class Weights(NamedTuple):
    """One layer in one direction. Gates are stacked: reset, update, new; or input, forget, cell, output."""

    input: Array
    hidden: Array
    input_bias: Array | None = None
    hidden_bias: Array | None = None
    projection: Array | None = None
    peepholes: Array | None = None  # [3, hidden]: input, forget, output


Cell = Callable[[Weights, State, Array], State]


def run(cell: Cell, weights: Weights, x: Array, state: State, reverse: bool) -> tuple[Array, State]:
    def step(state: State, drive: Array) -> tuple[State, Array]:
        state = cell(weights, state, drive)
        return state, state[0]

    drives = linear(x, weights.input, weights.input_bias)
    with jax.disable_jit(False):  # or the scan would be unrolled
        state, y = lax.scan(step, state, drives, reverse=reverse)
    return y, state


def plain(activation: Callable[[Array], Array]) -> Cell:
    return lambda w, state, drive: (activation(drive + linear(state[0], w.hidden, w.hidden_bias)),)


def gru(w: Weights, state: State, drive: Array, reset_first: bool = False) -> State:
    """The reset gate applies after the hidden product, or with `reset_first` before it."""
    (h,) = state
    given, own = jnp.split(drive, 3, -1), jnp.split(linear(h, w.hidden, w.hidden_bias), 3, -1)
    reset, update = sigmoid(given[0] + own[0]), sigmoid(given[1] + own[1])
    recalled = jnp.split(linear(reset * h, w.hidden, w.hidden_bias), 3, -1)[2] if reset_first else reset * own[2]
    return ((1 - update) * jnp.tanh(given[2] + recalled) + update * h,)


def lstm(w: Weights, state: State, drive: Array) -> State:
    h, c = state
    admit, keep, new, emit = jnp.split(drive + linear(h, w.hidden, w.hidden_bias), 4, -1)
    if w.peepholes is not None:
        admit, keep = admit + w.peepholes[0] * c, keep + w.peepholes[1] * c
    c = sigmoid(keep) * c + sigmoid(admit) * jnp.tanh(new)
    h = sigmoid(emit if w.peepholes is None else emit + w.peepholes[2] * c) * jnp.tanh(c)
    return h if w.projection is None else linear(h, w.projection), c
