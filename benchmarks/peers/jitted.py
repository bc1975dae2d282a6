"""A pure JAX step under `jit`, with its state donated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers import jax_steps
from benchmarks.workloads import Push, Workload, nbytes

_LARGEST_CONSTANTS = 2**24  # bytes; more only lengthens compilation


def by_hand(workload: Workload) -> dict[str, Push]:
    step, weights, state = jax_steps.STEPS[workload.name](workload.weights)
    if workload.batch:
        step, state = jax.vmap(step, (None, 0, 0)), jax.tree.map(lambda x: np.stack([x] * workload.batch), state)
    return configurations(step, weights, state)


def configurations(step: Callable[[Any, Any, Any], tuple[Any, Any]], weights: Any, state: Any) -> dict[str, Push]:
    weights = jax.device_put(weights)
    pushes = {"weights passed": carrying(functools.partial(jax.jit(step, donate_argnums=1), weights), state)}
    if nbytes(weights) <= _LARGEST_CONSTANTS:
        pushes["weights constant"] = carrying(jax.jit(functools.partial(step, weights), donate_argnums=0), state)
    return pushes


def carrying(step: Callable[[Any, Any], tuple[Any, Any]], state: Any) -> Push:
    state = jax.tree.map(jnp.array, state)

    def push(x: np.ndarray) -> np.ndarray:
        nonlocal state
        state, y = step(state, x)
        return np.asarray(y)

    return push
