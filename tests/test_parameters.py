"""A rule honours every parameter and dtype of its primitive, or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_pushes_equal
from jax import lax
from jax.extend.core import Primitive
from layers import normal

from pulsejax import PulsifyError, Reason, pulsify
from pulsejax._rules import movement

X = normal(13)

namesake = Primitive("sin")
namesake.def_abstract_eval(lambda x: x)


def window(start, combine):
    return lambda x: lax.reduce_window(x, start, combine, (3,), (1,), [(2, 0)])


def test_floats_without_infinity_and_logarithms_of_zero():
    def fn(x, logs):
        tiny = x.astype(jnp.float8_e4m3fn)
        return tiny.max().astype("f"), lax.cummax(tiny[1:]).astype("f"), lax.cumlogsumexp(logs[2:])

    with jax.numpy_dtype_promotion("strict"):
        assert_pushes_equal(fn, X, np.r_[[-np.inf] * 5, [np.finfo("f").min] * 2, X[7:]].astype("f"))


def test_windows_that_start_from_a_neutral_value():
    assert_pushes_equal(lambda x: (window(-np.inf, jnp.logaddexp)(x), window(0.3, jnp.maximum)(x)), X)


def test_a_sum_ignores_the_precision_of_products():
    with jax.default_matmul_precision("F16_F16_F16"):
        assert_pushes_equal(lambda x: (x * x).mean(-1), normal(13, 64) * 100)


@pytest.mark.parametrize(
    "fn",
    [
        window(0.0, jnp.logaddexp),
        window(0.0, lambda a, b: b),
        lambda x: window((0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] + b[1]))((x, x)),
        lambda x: x.at[::2].apply(jnp.real),
        lambda x: x.at[jnp.array([1, 2])].apply(lambda v: np.float32(5)),
        lambda x: lax.dot(x, x, preferred_element_type=jnp.int32),
        namesake.bind,
    ],
)
def test_what_a_rule_does_not_cover_is_refused(fn):
    with pytest.raises(PulsifyError, match=r"test_parameters\.py") as caught:
        pulsify(fn, 4).bind(X)
    assert caught.value.reason is Reason.NO_RULE


def test_a_parameter_that_a_rule_does_not_know_is_refused(monkeypatch):
    monkeypatch.setitem(
        movement.rule, "slice", movement.rule["slice"]._replace(knows=("start_indices", "limit_indices"))
    )
    with pytest.raises(PulsifyError, match="slice with strides"):
        pulsify(lambda x: x[::2][1:], 4).bind(X)


@pytest.mark.usefixtures("each_engine")
def test_a_product_with_booleans_drops_nan_wherever_it_does_offline():
    def fn(x, is_real):
        late = jnp.pad(x[2:], (0, 2)) + x
        return late * is_real, is_real * late, jnp.signbit(x * (jnp.arange(len(x)) > 3))

    assert_pushes_equal(fn, np.float32([-1, np.nan, -2, -3, -4, 5, 6, 7]), np.arange(8) > 1)
