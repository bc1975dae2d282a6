"""Living in another program: its JAX settings, its changing objects, its memory and its threads."""

import copy
import dataclasses
import gc
import pickle
import threading
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import normal, rnn, run

from pulsejax import PulsifyError, _compat, pulsify

X = normal(13, 2)
GAIN = 1.0


def mesh():
    return jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")))


SETTINGS = {
    "mesh": mesh,
    "disable_jit": jax.disable_jit,
    "x64": lambda: jax.enable_x64(True),
    "debug_nans": lambda: jax.debug_nans(True),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "strict": lambda: jax.numpy_dtype_promotion("strict"),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_streams_and_pools_work_under_the_hosts_settings(setting, tmp_path):
    x = np.where(np.arange(13)[:, None] == 11, np.float32(np.nan), X)
    expected, model = np.asarray(rnn(x)), pulsify(rnn, 4).bind(x)
    with SETTINGS[setting]():
        pool, stream = model.pool(1), model.stream()
        first = stream.push(x[:5])
        stream.save(tmp_path / "state")
        key = pool.open(tmp_path / "state")
        pooled = np.concatenate([first, pool.push({key: x[5:]})[key], pool.close(key)])
        np.testing.assert_allclose(pooled, expected, atol=1e-5)
        np.testing.assert_allclose(run(model.stream(), x, 4), expected, atol=1e-5)


@pytest.mark.parametrize("setting", ["mesh", "disable_jit", "transfer_guard"])
def test_a_model_bound_under_a_setting_streams_without_it(setting):
    with SETTINGS[setting]():
        model = pulsify(rnn, 4).bind(X)
    np.testing.assert_allclose(run(model.stream(), X, 4), rnn(X), atol=1e-5)


def test_where_a_live_stream_cannot_start():
    model = pulsify(rnn, 4).bind(X)
    with pytest.raises(PulsifyError, match="under jit"):
        jax.jit(lambda: model.stream())()
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))):
        model = pulsify(rnn, 4).bind(X)
    with pytest.raises(PulsifyError, match="explicit axes"):
        model.pool(2)


def test_a_model_keeps_the_width_and_the_precision_of_bind():
    x = X.astype(np.float64) / 3
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        model = pulsify(lambda x: jnp.cumsum(x @ np.eye(2), 0), 4).bind(x)
    np.testing.assert_allclose(run(model.stream(), x, 4), np.cumsum(x, 0), rtol=1e-13)
    with pytest.raises(PulsifyError, match="64-bit"):
        model.init()


@dataclasses.dataclass
class Config:
    gain: float = 1.0


def test_a_plan_is_not_reused_after_what_the_function_reads_has_changed(monkeypatch):
    config, nested, taps = Config(), {"layers": [types.SimpleNamespace(gain=1.0)]}, np.ones(2, np.float32)

    def scaled(x):
        return x * GAIN

    def fn(x, config):
        return scaled(x) * config.gain * nested["layers"][0].gain * (taps + np.float32(0))

    pulsed = pulsify(fn, 4)
    for change in (
        lambda: None,
        lambda: setattr(config, "gain", 2.0),
        lambda: setattr(nested["layers"][0], "gain", 3.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 5.0),
        lambda: taps.fill(7.0),
    ):
        change()
        model = pulsed.bind(X, config=config)
        np.testing.assert_allclose(model.step(model.init(), X[:4])[1], fn(X[:4], config), rtol=1e-6)
    stream = model.stream()
    stream.push(X[:6])
    config.gain = 1.0
    with pytest.raises(PulsifyError, match="changed since bind"):
        stream.close()
    np.testing.assert_allclose(stream.close(check=False), 210 * X[4:6], rtol=1e-6)


def test_a_model_keeps_none_of_its_callers_arrays(tmp_path):
    w, buffer = jnp.ones(2), X[:4].copy()
    model = pulsify(lambda w, x: w * jnp.pad(x, ((4, 0), (0, 0)))[:-4] - x, 4, in_axes=(None, 0)).bind(w, X)
    w.delete()
    state, _ = model.step(model.init(), buffer)
    buffer[:] = 0
    np.testing.assert_array_equal(model.step(state, buffer)[1], X[:4])
    model.stream().save(tmp_path / "state")


def test_closed_over_weights_die_with_the_model():
    w = normal(2, 2).copy()
    pulsed, alive = pulsify(lambda x, w=w: jax.nn.relu(x[1:] @ (2 * jnp.asarray(w)) + x[:-1]), 4), weakref.ref(w)
    run(pulsed.bind(X).stream(), X, 4), pulsed(X)
    del w, pulsed
    gc.collect(), gc.collect()
    assert alive() is None


def test_threads_compile_once_and_an_idle_stream_keeps_no_push():
    model = pulsify(lambda x: x[1:] + x[:-1], 1024).bind(X)
    with ThreadPoolExecutor(4) as threads:
        streams = list(threads.map(lambda _: model.stream(), range(4)))
    assert len({id(stream._engine.step(1)) for stream in streams}) == 1
    tracemalloc.start()
    streams[0].push(np.ones((2**17, 2), np.float32))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2**19


def odd_one_out(x):
    return 2 * x if len(x) == 1237 else x


def test_close_confirms_the_streams_own_length():
    model, x = pulsify(odd_one_out, 4).bind(X), np.ones((1237, 2), np.float32)
    stream, pool = model.stream(), model.pool(1)
    key = pool.open()
    stream.push(x), pool.push({key: x})
    for close in (stream.close, lambda: pool.close(key), lambda: pulsify(odd_one_out, 4).bind(x)):
        with pytest.raises(PulsifyError, match="runs another program"):
            close()
    stream.push(x[:1])
    assert (len(stream.close()), len(pool.close(key, check=False))) == (2, 1)


def test_a_push_that_slips_in_while_a_pool_confirms_is_confirmed_too():
    def fn(x):
        if len(x) == 1236:  # from another thread, which would wait for ever if the pool were locked
            pusher = threading.Thread(target=pool.push, args=({key: X[:1]},), daemon=True)
            pusher.start()
            pusher.join(60)
        return odd_one_out(x)

    pool = pulsify(fn, 4).bind(X).pool(1)
    key = pool.open()
    pool.push({key: np.ones((1236, 2))})
    with pytest.raises(PulsifyError, match="at length 1237"):
        pool.close(key)


@pytest.mark.parametrize("length", [2**30 + 4, 2**33])
def test_a_stream_too_long_to_trace_closes(length):
    stream = pulsify(lambda x: jnp.repeat(x, 4, 0)[1:], 4).bind(X).stream()
    stream.push(X[:8])
    stream._ledger.stepped = length
    stream.push(X[8:9])
    np.testing.assert_array_equal(stream.close(), X[[8] * 4])


def test_copies_and_pickles():
    pulsed = pickle.loads(pickle.dumps(pulsify(odd_one_out, 4)))
    stream = copy.deepcopy(pulsed.bind(X)).stream()
    stream.push(X[:6])
    for twin in (copy.copy(stream), copy.deepcopy(stream), stream):
        np.testing.assert_array_equal(twin.push(X[6:]), X[4:12])
    for thing in (stream, pulsed.bind(X)):
        with pytest.raises(PulsifyError, match="cannot be pickled"):
            pickle.dumps(thing)


def test_a_missing_private_name_is_not_blamed_on_the_function(monkeypatch):
    monkeypatch.delattr(jax.extend.core.Primitive, "get_bind_params")
    with pytest.raises(PulsifyError, match=r"(?s)does not work with JAX.*works with JAX 0\.10\.2"):
        _compat.bind(jax.lax.neg_p, [X], {})
    monkeypatch.undo()
    monkeypatch.setattr(jax, "jit", lambda fn: types.SimpleNamespace(trace=lambda *_: object()))
    with pytest.raises(PulsifyError, match=r"^pulsejax does not work with JAX"):
        pulsify(jnp.cumsum).bind(X)


def test_state_narrower_than_a_byte():
    def fn(x):
        return jnp.pad((3 * x).astype(jnp.int4), ((2, 0), (0, 0)))[:-2].astype(int) + x

    np.testing.assert_array_equal(run(pulsify(fn, 4).bind(X).stream(), X, 4), fn(jnp.asarray(X)))


def test_64_bits_that_are_on_only_inside_the_function_are_refused_with_a_way_forward():
    def fn(x):
        with jax.enable_x64(True):
            return (x.astype(np.float64) + 1e9 - x[:1] - 1e9).astype(np.float32)

    with pytest.raises(PulsifyError, match=r"(?s)64 bits.*test_host\.py.*bind under"):
        pulsify(fn, 4).bind(X)
    with jax.enable_x64(True):
        np.testing.assert_allclose(pulsify(fn, 4)(X), fn(jnp.asarray(X)), atol=1e-6)
