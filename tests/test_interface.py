"""The public interface: arguments, outputs, pure functions, and bad input."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from layers import attentive, conv, convolutional, normal, recurrent, run

from pulsejax import PulsifyError, Window, pulsify, register_rule
from pulsejax.testing import assert_streams

X = normal(27, 4)


@pytest.fixture(scope="module")
def model():
    return pulsify(convolutional, 4).bind(X)


def test_pytrees_rates_weights_and_static_arguments():
    @pulsify(pulse=(1, {"wave": 3, "mel": 1, "speaker": 1}), in_axes=(None, {"wave": 0, "mel": 1, "speaker": None}))
    def fn(w, inputs, *, name):
        frames = inputs["wave"].reshape(-1, 3) @ w + inputs["mel"].T + inputs["speaker"]
        return {name: conv(frames), "peak": frames.max(), "wave": inputs["wave"][2:]}

    w, inputs = normal(3, 4), {"wave": normal(81), "mel": X.T, "speaker": normal(4)}
    expected = fn.__wrapped__(w, inputs, name="y")
    chex.assert_trees_all_close(fn(w, inputs, name="y"), expected, atol=1e-5)
    model = fn.bind(w, inputs, name="y")
    assert model.out_pulse == {"y": 1, "peak": None, "wave": 3}
    assert model.delay == {"y": 1, "peak": None, "wave": 2}
    stream = model.stream()
    with pytest.raises(PulsifyError, match="ratio 1:3"):
        stream.push({"wave": inputs["wave"][:80], "mel": X.T, "speaker": None})
    first, last = stream.push(inputs | {"speaker": None}), stream.close()
    assert first["peak"] is None
    np.testing.assert_allclose(last["peak"], expected["peak"], rtol=1e-6)
    np.testing.assert_allclose(np.concatenate([first["y"], last["y"]]), expected["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ((X[:, :3],), r"shape \(27, 3\).*\(frames, 4\)"),
        ((X[0],), "shape"),
        ((X.astype(int),), "dtype int64"),
        ((X.astype(complex),), "dtype complex"),
        ((X.astype(str),), "dtype"),
        (([[1.0], [1.0, 2.0]],), "not an array"),
        ((None,), "shape"),
        ((X, X), "streamed arguments only"),
        ((), "streamed arguments only"),
    ],
)
def test_a_bad_piece_leaves_the_stream_as_it_was(model, pieces, message):
    stream = model.stream()
    first = stream.push(X[:10].astype(np.float64))
    with pytest.raises(PulsifyError, match=message):
        stream.push(*pieces)
    joined = np.concatenate([first, stream.push(jnp.asarray(X[10:])), stream.close()])
    np.testing.assert_allclose(joined, convolutional(X), atol=1e-5)
    for call in (lambda: stream.push(X), stream.close):
        with pytest.raises(PulsifyError, match="closed"):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: pulsify(conv, 0),
        lambda: pulsify(conv, 2.0),
        lambda: pulsify(conv, max_length=-1),
        lambda: pulsify("conv"),
        lambda: pulsify(conv, in_axes=2).bind(X),
        lambda: pulsify(conv, in_axes=None).bind(X),
        lambda: pulsify(conv, in_axes=(0, 0)).bind(X),
        lambda: pulsify(jnp.add).bind(X, X[1:]),
    ],
)
def test_bad_options(call):
    with pytest.raises(PulsifyError):
        call()


def test_bad_steps(model):
    for call in (
        lambda: model.step(model.init(), X[:3]),
        lambda: model.step(pulsify(conv).bind(X).init(), X[:4]),
        lambda: model.end(model.init(), X[:4], length=5),
        lambda: model.end(model.init(), X[:4], length=1.0),
    ):
        with pytest.raises(PulsifyError):
            call()


@pytest.mark.parametrize("size", [3, 4])
def test_the_caller_may_reuse_its_buffer_and_overwrite_results(model, size):
    stream, buffer, pieces = model.stream(), np.empty((size, 4), np.float32), []
    for t in range(0, 24, size):
        buffer[:] = X[t : t + size]
        y = stream.push(buffer)
        pieces.append(y.copy())
        buffer[:], y[:] = np.nan, np.nan
    np.testing.assert_allclose(np.concatenate([*pieces, stream.close()]), convolutional(X[:24]), atol=1e-5)


@pytest.mark.parametrize("fn", [convolutional, recurrent, attentive])
def test_state_is_the_same_for_narrow_and_wide_steps(fn):
    model = pulsify(fn, 4).bind(X)
    narrow, _ = jax.lax.scan(model.step, model.init(), X[:24].reshape(6, 4, 4))
    wide, _ = jax.jit(model.step)(model.init(), X[:24])
    chex.assert_trees_all_close(narrow, wide, atol=1e-5)


def test_nothing_compiles_after_the_stream_starts(model, caplog):
    stream, long = model.stream(), normal(1001, 4)
    with jax.log_compiles():
        pieces = [stream.push(piece) for piece in np.split(long, [1, 5, 9, 90, 700])] + [stream.close()]
    assert [record for record in caplog.records if "tracing" not in record.getMessage()] == []
    np.testing.assert_allclose(np.concatenate(pieces), convolutional(long), atol=1e-5)


def test_long_inputs_go_through_a_scan():
    x = normal(70_001, 4)
    np.testing.assert_allclose(pulsify(convolutional, 4)(x), convolutional(x), atol=1e-5)


def test_the_plan_is_reused_with_other_weights_and_under_transformations():
    traces = []

    def fn(w, x):
        traces.append(len(x))
        return conv(x @ w)

    pulsed, ws = pulsify(fn, 4, in_axes=(None, 0)), normal(2, 4, 4)
    pulsed.bind(ws[0], X)
    planning = len(traces)

    def first_step(w):
        model = pulsed.bind(w, X)
        return model.step(model.init(), X[:4])[1][1:]

    ys = jax.jit(jax.vmap(first_step))(ws)
    assert len(traces) == planning
    np.testing.assert_allclose(ys[1], fn(ws[1], X)[:3], atol=1e-5)


def test_a_stored_mask_that_changes_is_planned_again():
    pulsed = pulsify(lambda mask, x: (x @ x.T * mask[: len(x), : len(x)]) @ x, 4, in_axes=(None, 0))
    for ahead in (0, 2):
        mask = np.triu(np.tril(np.ones((64, 64), np.float32), ahead), -3)
        assert pulsed.bind(mask, X).delay == ahead
        np.testing.assert_allclose(pulsed(mask, X), pulsed.__wrapped__(mask, X), atol=1e-4)


def test_weights_are_laid_out_for_xla_when_it_first_needs_them(monkeypatch):
    w, x = normal(8, 3), normal(4, 8)
    model = pulsify(lambda w, x: x @ jnp.tanh(w), 4, in_axes=(None, 0)).bind(w, x)
    found = [model.stream(engine="native").push(x)]
    assert model._prepared.cache_info().currsize == 0
    found += [jax.jit(lambda x: model.step(model.init(), x)[1])(x), model.stream(engine="xla").push(x)]
    np.testing.assert_allclose(found, [x @ np.tanh(w)] * 3, atol=1e-5)


def test_large_weights_stay_out_of_the_program():
    layer = eqx.nn.Linear(1600, 1600, key=jax.random.key(0))
    model = pulsify(jax.vmap(layer), 2).bind(normal(2, 1600))
    assert len(jax.jit(lambda m, s, x: m.step(s, x)).lower(model, model.init(), normal(2, 1600)).as_text()) < 20_000
    assert sum(x.size for x in model._engines.named("xla").passed) >= 1600 * 1600
    x = normal(5, 1600)
    np.testing.assert_allclose(run(model.stream(), x, 2), jax.vmap(layer)(x), atol=1e-4)


def primitive(name, function):
    p = Primitive(name)
    p.def_impl(function)
    p.def_abstract_eval(lambda x: x.update(shape=jax.eval_shape(function, x).shape))
    mlir.register_lowering(p, mlir.lower_fun(function, multiple_results=False))
    return p


def test_a_rule_for_ones_own_primitive():
    median = primitive("median_of_three", lambda x: jnp.median(jnp.stack([x[:-2], x[1:-1], x[2:]]), 0))
    with pytest.raises(PulsifyError, match=r"(?s)no rule yet.*median_of_three.*register_rule"):
        pulsify(median.bind).bind(X)
    register_rule(median, lambda axes: Window(size=3) if axes == (0,) else None)
    assert assert_streams(median.bind, X, pulse=4, lengths=[3, 27]).delay == 2
    with pytest.raises(PulsifyError, match="does not cover"):
        pulsify(median.bind, in_axes=1).bind(X)


def test_the_checker_catches_a_wrong_rule():
    running = primitive("running_sum", lambda x: jnp.cumsum(x, 0))
    register_rule(running, lambda axes: Window())
    with pytest.raises(AssertionError, match=r"output\['sum'\] differs first at frame 4 "):
        assert_streams(lambda x: {"copy": x, "sum": running.bind(x)}, X, pulse=4)


def test_messages_name_parameters_and_print_no_arrays(model):
    def fn(weights, inputs, *others):
        return inputs["wave"] * weights + others[0]

    large = np.zeros((300, 3), np.float32)
    bound = pulsify(fn, 4, in_axes=(None, 0, 0)).bind(1.0, {"wave": large}, large)
    assert "of inputs['wave'], 4 of argument 2" in str(bound.explain()).replace(" and ", ", ")
    for call, message in [
        (lambda: model.stream().push(large), "^x has shape"),
        (lambda: model.stream().push(large, large), r"only \(x\)"),
        (lambda: bound.step(bound.init(), large, large), r"\(inputs\['wave'\], argument 2\)"),
        (lambda: model.end(model.init(), X[:4], length=large), "an array of shape"),
        (lambda: pulsify(fn, large), "an array of shape"),
        (lambda: pulsify(fn, in_axes=(0, [0])).bind(large, large), "does not match"),
    ]:
        with pytest.raises(PulsifyError, match=message) as refusal:
            call()
        assert len(str(refusal.value)) < 200
        assert refusal.value.__cause__ is None


def test_sizes_past_their_limits_are_refused(model, monkeypatch):
    for call in (lambda: pulsify(conv, 10**9), lambda: pulsify(conv, max_length=2**31), lambda: model.pool(10**6)):
        with pytest.raises(PulsifyError, match="past its limit of"):
            call()
    model.stream()
    monkeypatch.setattr("pulsejax._runtime.limits._memory", lambda device: 2**14)
    for call in (
        lambda: model.pool(1000),
        lambda: pulsify(lambda x: x + jnp.pad(x, ((2000, 0), (0, 0)))[:-2000]).bind(X),
    ):
        with pytest.raises(PulsifyError, match="the limit is half of"):
            call()
