"""Live streams and pools on the native engine, and how they meet those on XLA."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pulsejax import PulsifyError, pulsify

RNG = np.random.default_rng(0)
X, KERNEL = RNG.standard_normal((300, 9), np.float32), RNG.standard_normal((9, 9, 3), np.float32) / 5


def network(x):
    """A long history with time innermost, a short one, a look-ahead, a carry and a summary."""
    y = lax.conv_general_dilated(x.T[None], KERNEL, (1,), [(80, 0)], rhs_dilation=(40,))[0].T + 0.3
    y = jnp.tanh(y + jnp.pad(y[1:], ((0, 1), (0, 0))))
    return lax.scan(lambda h, frame: (0.5 * h + frame,) * 2, jnp.ones(9), y)[1], y.max(0)


@pytest.fixture(scope="module")
def model():
    return pulsify(network, 2).bind(X)


def assert_offline(parts, x):
    frames, peak = network(x)
    np.testing.assert_allclose(np.concatenate([y for y, _ in parts]), frames, atol=1e-5)
    np.testing.assert_allclose(parts[-1][1], peak, atol=1e-5)


def test_a_native_stream_and_pool_compile_nothing_with_xla(caplog):
    model = pulsify(lambda x: network(x * jnp.exp(KERNEL[0, :, 0])), 2).bind(X)
    with jax.log_compiles():
        stream, pool = model.stream(), model.pool(2)
        stream.push(X[:99]), pool.push({pool.open(): X[:9]}), stream.close(check=False)
        assert (stream.engine, pool.engine) == ("native", "native")
        assert "Compiling" not in caplog.text
        model.stream(engine="xla")
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(("first", "second"), [("native", "xla"), ("xla", "native")])
def test_a_stream_moves_between_engines(model, first, second, tmp_path):
    stream = model.stream(engine=first)
    parts = [stream.push(X[:131])]
    stream.save(tmp_path / "state")
    stream = model.stream(tmp_path / "state", engine=second)
    parts.append(stream.push(X[131:200]))
    pool = model.pool(1, engine=first)
    key = pool.open(stream)
    parts += [pool.push({key: X[200:]})[key], pool.close(key)]
    assert (stream.engine, pool.engine) == (second, first)
    assert_offline(parts, X)


def test_any_subset_of_a_pool_steps_as_it_would_alone(model):
    pool, rng = model.pool(7, engine="native"), np.random.default_rng(1)
    inputs = {pool.open(): np.roll(X, k, 0) for k in range(7)}
    parts, taken = {key: [] for key in inputs}, dict.fromkeys(inputs, 0)
    for _ in range(90):
        keys = rng.permutation(list(inputs))[: rng.integers(1, 9)].tolist()
        for key, y in pool.push({key: inputs[key][taken[key] :][:2] for key in keys}).items():
            parts[key].append(y)
            taken[key] += 2
    for key, x in inputs.items():
        assert_offline([*parts[key], pool.close(key, check=False)], x[: taken[key]])


def test_what_keeps_a_model_off_the_engine_is_named_with_its_line(model):
    special = pulsify(lambda x: lax.digamma(x[1:] + x[:-1]), 2).bind(X)
    assert special.stream().engine == "xla"
    with pytest.raises(PulsifyError, match=r"(?s)does not run digamma.*lax\.digamma\(x\[1:\]"):
        special.stream(engine="native")
    (note,) = special.explain().notes
    assert "digamma" in note.detail and "lax.digamma" in note.place.code
    assert "XLA only" in str(special.explain()) and "XLA only" not in str(model.explain())
    assert pulsify(lambda x: x * lax.digamma(KERNEL[0, :, 0]), 2).bind(X).stream().engine == "native"


def test_xla_takes_over_an_end_or_controls_that_cannot_run_natively():
    fn = lambda x, gain=2.0: (x * lax.digamma(gain), lax.digamma(abs(x).sum(0)))
    stream = pulsify(fn, 2, controls="gain").bind(X).stream(engine="native", controls={"gain": 3.0})
    np.testing.assert_allclose(stream.push(X[:31])[0], fn(X[:30], 3.0)[0], rtol=1e-6)
    np.testing.assert_allclose(stream.close()[1], fn(X[:31])[1], rtol=1e-5)


def test_a_stream_keeps_the_closed_over_arrays_of_bind():
    table, w = np.ones((50, 9), np.float32), np.ones((9, 9), np.float32)
    model = pulsify(lambda i: jnp.asarray(table)[i] @ w, 2).bind(np.ones(2, np.int32))
    w *= 2
    stream = model.stream(engine="native")
    table *= 3
    assert (stream.push([1, 7]) == 9).all() and (model.stream(engine="xla").push([1, 7]) == 9).all()


def test_bad_choices(model):
    with pytest.raises(PulsifyError, match="engine must be"):
        model.stream(engine="fast")
    with pytest.raises(PulsifyError, match="With a mesh"):
        model.pool(2, jax.sharding.Mesh(jax.devices(), ("streams",)), engine="native")


def test_auto_leaves_large_products_to_xla_where_it_has_cores():
    w = RNG.standard_normal((512, 512), np.float32)
    engine = pulsify(lambda x: x @ w, 2).bind(w).stream(engine="native")._engine
    assert [engine.is_outpaced(streams, cores) for streams, cores in [(1, 8), (256, 1), (256, 8)]] == [0, 0, 1]


def test_auto_does_not_take_a_long_cache_for_a_large_product():
    def causal(x):
        return jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), x @ x.T, -jnp.inf)) @ x

    model = pulsify(causal, 1, max_length=32768).bind(np.ones((1, 64), "f"))
    assert not model._engines.named("native").is_outpaced(1, cores=8)


def test_auto_leaves_hundreds_of_transforms_to_xla():
    model = pulsify(lambda x: abs(jnp.fft.rfft(x)), 1).bind(np.ones((1, 512), "f"))
    assert [model._engines.named("native").is_outpaced(streams, 1) for streams in (8, 256)] == [False, True]


def test_without_llvmlite_streams_run_on_xla():
    script = """
import sys; sys.modules["llvmlite"] = None
import numpy as np, pulsejax
model = pulsejax.pulsify(lambda x: 2 * x, 2).bind(np.ones(2, "f"))
print(model.stream().engine, model.stream().push([1.0, 2.0]), model.explain().notes[0].detail)"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("xla [2. 4.]") and "without llvmlite" in printed
