"""`assert_streams` catches a wrong gradient, and passes over one that does not exist."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from fuzz.vocabulary import with_jvp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from layers import normal

from pulsejax import Window, register_rule
from pulsejax.testing import assert_streams

X, W = normal(9, 2), normal(2, 2)


def test_a_rule_that_is_right_forwards_only_is_caught():
    copy = Primitive("copy_whose_tangent_reads_the_length")
    copy.def_abstract_eval(lambda x: x)
    mlir.register_lowering(copy, mlir.lower_fun(lambda x: x, multiple_results=False))
    ad.defjvp(copy, lambda dx, x: dx * len(x))
    register_rule(copy, lambda axes: Window())

    def fn(weights, x):
        return copy.bind(x @ weights["w"])

    options = {"pulse": 4, "in_axes": (None, 0), "lengths": [9]}
    assert_streams(fn, {"w": W}, X, gradients=False, **options)
    with pytest.raises(AssertionError, match=r"gradient in argument 0\['w'\] differs first at index \(0, 0\)"):
        assert_streams(fn, {"w": W}, X, **options)


CASES = {
    "a module": eqx.nn.Conv1d(9, 2, 1, key=jax.random.key(0)),
    "no reverse mode": jax.vmap(lambda v: lax.while_loop(lambda c: c[0] < 3, lambda c: c + 1, v), 1, 1),
    "refused": with_jvp(lambda x: jnp.cumsum(x, 1), lambda x, dx: -dx),
    "not finite, complex and whole": lambda x: (jnp.sqrt(jnp.maximum(x, 0)), jnp.exp(1j * x), x.argmax(0)),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_raise_no_false_alarm(name):
    assert assert_streams(CASES[name], X, pulse=4, in_axes=1, lengths=[6]).delay in (0, (0, 0, 0))
