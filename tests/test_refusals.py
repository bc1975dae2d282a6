"""Each refusal has a reason, names the user's line and gives a way forward."""

import copy
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz import structure
from jax import lax
from layers import normal

from pulsejax import PulsifyError, Reason, compress, diag_gather, pulsify

X, KEY = normal(24, 4), jax.random.key(0)


def near(x):
    return abs(jnp.arange(len(x))[:, None] - jnp.arange(len(x))) < 3


def printing(x):
    jax.debug.print("{}", x)
    return x


def filling(x):
    return lax.fori_loop(0, len(x), lambda t, y: y.at[t].add(y[t - 1]), x)


# name: (function, reason, text of the line that must be named)
CASES = {
    "utterance mean": (lambda x: x - x.mean(0), Reason.FUTURE, "x.mean(0)"),
    "unmasked attention": (lambda x: jax.nn.softmax(x @ x.T) @ x, Reason.FUTURE, "softmax"),
    "mask after softmax": (lambda x: (jax.nn.softmax(x @ x.T) * near(x)) @ x, Reason.FUTURE, "softmax"),
    "weak fill": (lambda x: jax.nn.softmax(jnp.where(near(x), x @ x.T, -10)) @ x, Reason.FUTURE, "softmax"),
    "reverse scan": (lambda x: lax.cumsum(x, 0, reverse=True), Reason.FUTURE, "lax.cumsum"),
    "fft": (lambda x: jnp.fft.fft(x, axis=0), Reason.FUTURE, "fft"),
    "sort": (lambda x: jnp.sort(x, 0), Reason.FUTURE, "sort"),
    "length": (lambda x: x / len(x), Reason.FUTURE, "x / len"),
    "root of the length": (lambda x: x / len(x) ** 0.5, Reason.FUTURE, "** 0.5"),
    "roll": (lambda x: jnp.roll(x, 1, 0), Reason.FUTURE, "roll"),
    "unbounded index": (lambda x: x[x[:, 0].astype(int)], Reason.FUTURE, "astype"),
    "channels before time": (lambda x: x.T.ravel(), Reason.FUTURE, "ravel"),
    "first half": (lambda x: x[: len(x) // 2], Reason.MEMORY, "// 2"),
    "twice over": (lambda x: jnp.concatenate([x, x]), Reason.FUTURE, "concatenate"),
    "square output": (lambda x: x @ x.T, Reason.MEMORY, "x @ x.T"),
    "stride": (lambda x: jnp.tanh(x[::3]), Reason.PULSE, "::3"),
    "reshape": (lambda x: x.reshape(-1, 12), Reason.PULSE, "reshape"),
    "noise by rows": (lambda x: x + jax.random.normal(KEY, x.T.shape).T, Reason.FUTURE, "random.normal"),
    "other generator": (lambda x: x + jax.random.normal(jax.random.key(0, impl="rbg"), x.shape), Reason.NO_RULE, "rbg"),
    "keys from data": (lambda x: jax.vmap(jax.random.key)(x[:, 0].astype(int)), Reason.NO_RULE, "random.key"),
    "stream of keys": (lambda x: jax.random.split(KEY, len(x)), Reason.NO_RULE, "random.split"),
    "ctc": (lambda x: x[jnp.nonzero(x[:, 0] > 0, size=len(x))[0]], Reason.FUTURE, "jnp.nonzero"),
    "irregular grid": (lambda x: jnp.interp(x[:, 0], jnp.arange(len(x)), x[:, 1]), Reason.NO_RULE, "jnp.interp"),
    "ratio of lengths": (lambda x: jax.image.resize(x[1:], (len(x) * 2, 4), "linear"), Reason.FUTURE, "resize"),
    "size by a root": (lambda x: jnp.pad(x, ((0, int(len(x) ** 0.9)), (0, 0))), Reason.NO_RULE, "** 0.9"),
    "filling an array": (filling, Reason.NO_RULE, "fori_loop"),
    "branch on the length": (lambda x: jnp.sin(x) if len(x) % 7 < 3 else jnp.cos(x), Reason.TRACE, "% 7"),
    "callback": (lambda x: jax.pure_callback(np.sin, x, x), Reason.NO_RULE, "pure_callback"),
    "printing": (printing, Reason.EFFECT, "debug.print"),
    "branch on data": (lambda x: x if x[0, 0] > 0 else -x, Reason.TRACE, "x[0, 0] > 0"),
    "boolean index": (lambda x: x[x[:, 0] > 0], Reason.TRACE, "> 0]"),
    "python loop": (lambda x: jnp.stack([x[t] * 2 for t in range(len(x))]), Reason.TRACE, "range(len"),
    "wrong width": (lambda x: x @ jnp.ones((5, 2)), Reason.TRACE, "(5, 2)"),
}


def masked_first(x):
    return jax.nn.softmax(jnp.where(near(x), x @ x.T, -1e4)) @ x


def framed(x):
    return x[: len(x) // 4 * 4].reshape(-1, 4, 4)


def counts(x):
    return jnp.arange(1, len(x) + 1)[:, None]


def scanned_noise(x):
    def step(key, frame):
        key, now = jax.random.split(key)
        return key, frame + jax.random.normal(now, frame.shape)

    return lax.scan(step, jax.random.key(0), x)[1]


# name: (words of the advice, the function as they say to write it)
FOLLOWED = {
    "utterance mean": ("running statistic", lambda x: x - jnp.cumsum(x, 0) / counts(x)),
    "unmasked attention": ("mask attention before its softmax", masked_first),
    "mask after softmax": ("mask attention before its softmax", masked_first),
    "weak fill": ("-1e4 or lower", masked_first),
    "reverse scan": ("backwards within fixed chunks", lambda x: lax.cumsum(framed(x), 1, reverse=True)),
    "fft": ("into frames", lambda x: jnp.fft.fft(framed(x), axis=1)),
    "sort": ("sort within each", lambda x: jnp.sort(framed(x), 1)),
    "length": ("jnp.arange(1, T + 1)", lambda x: x / counts(x)),
    "root of the length": ("jnp.arange(1, T + 1)", lambda x: x / counts(x) ** 0.5),
    "roll": ("pad with zeros", lambda x: jnp.pad(x, ((1, 0), (0, 0)))[:-1]),
    "unbounded index": ("clip an index", lambda x: x[jnp.clip(x[:, 0].astype(int), 0, 3)]),
    "channels before time": ("put time first", lambda x: x.ravel()),
    "first half": ("limit how far back", lambda x: x[:-3]),
    "twice over": ("concatenations off the time axis", lambda x: jnp.concatenate([x, x], 1)),
    "square output": ("pulsejax.diag_gather", lambda x: diag_gather(x @ x.T, -2, 3)),
    "noise by rows": ("time as the first axis", lambda x: x + jax.random.normal(KEY, x.shape)),
    "other generator": ("split a key inside a lax.scan", scanned_noise),
    "keys from data": ("split a key inside a lax.scan", scanned_noise),
    "stream of keys": ("key_data", lambda x: jax.random.key_data(jax.random.split(KEY, len(x)))),
    "ctc": ("pulsejax.compress(mask, x)", lambda x: compress(x[:, 0] > 0, x)),
    "irregular grid": ("minus a clipped delay", lambda x: structure.delay_line(x, back=3, ahead=0)),
    "ratio of lengths": ("Use a constant", lambda x: jax.image.resize(x, (len(x) * 2, 4), "linear")),
    "size by a root": ("// with constants", lambda x: jnp.pad(x, ((0, -len(x) % 3), (0, 0)))),
    "filling an array": ("return frames as its ys", lambda x: lax.scan(lambda h, v: (h + v,) * 2, x[0], x)[1]),
    "branch on the length": ("Remove the branch", jnp.sin),
    "callback": ("Write it in JAX", jnp.sin),
    "printing": ("Return the value", lambda x: x),
    "branch on data": ("jnp.where", lambda x: jnp.where(x[0, 0] > 0, x, -x)),
    "boolean index": ("pulsejax.compress(mask, x)", lambda x: compress(x[:, 0] > 0, x)),
    "python loop": ("lax.scan", lambda x: lax.scan(lambda _, frame: (None, frame * 2), None, x)[1]),
    "wrong width": ("must run under jax.jit", lambda x: x @ jnp.ones((4, 2))),
}


@pytest.mark.parametrize("name", CASES)
def test_refused_at_bind_with_advice_that_works(name):
    fn, reason, text = CASES[name]
    with pytest.raises(PulsifyError) as caught:
        pulsify(fn, 4).bind(X)
    error = caught.value
    assert error.reason is reason
    assert any(line.file == __file__ and text in line.text for line in error.lines)
    assert all(part in str(error) for part in (reason.value, "test_refusals.py:", error.advice))
    assert str(copy.copy(error)) == str(error)
    if reason is Reason.PULSE:
        pulses = [int(size) for size in re.findall(r"pulse=(\d+)", error.advice)]
        assert [pulsify(fn, pulse).bind(X).out_pulse for pulse in pulses] == [1, 2]
    else:
        words, mended = FOLLOWED[name]
        assert words in " ".join(error.advice.split())
        assert pulsify(mended, 4).bind(X).out_axes == 0
        assert ("attention" in error.advice) == (mended is masked_first)
        assert ("Python loop" in str(error)) == (name == "python loop")


@pytest.mark.parametrize(
    "fn", [lambda x: jax.image.resize(x, (len(x) // 2, 4), "linear"), lambda x: jnp.sin(x) if len(x) % 2 else x + 1]
)
def test_the_least_multiple_that_helps_is_advised(fn):
    with pytest.raises(PulsifyError, match="Pass length_multiple=2,"):
        pulsify(fn, 4).bind(X)
    assert pulsify(fn, 4, length_multiple=2).bind(X).out_axes == 0


def test_a_bad_pulse_names_the_sizes_that_work():
    with pytest.raises(PulsifyError, match="multiple of 6, such as pulse=6 or pulse=12"):
        pulsify(lambda x: (x[::2], x[::3]), 8).bind(X)
    with pytest.raises(PulsifyError, match="multiple of 512"):
        pulsify(lambda x: x[::512], 8).bind(X)


def test_the_line_is_the_callers_when_a_cached_library_function_is_at_fault():
    def first(x):
        return jnp.sort(x, 0)

    def second(x):
        return jnp.sort(x, 0)

    for fn in (first, second):
        with pytest.raises(PulsifyError, match=f"in {fn.__name__}:"):
            pulsify(fn).bind(X)


def test_a_model_that_is_all_library_code_names_the_line_that_bound_it():
    with pytest.raises(PulsifyError, match=r"test_refusals.py:\d+ .*GroupNorm"):
        pulsify(eqx.nn.GroupNorm(2, 4), in_axes=1).bind(X.T)


def test_dead_code_is_not_refused():
    assert pulsify(lambda x: (jnp.sort(x, 0), 2 * x)[1]).bind(X).delay == 0
