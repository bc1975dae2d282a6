"""Controls for each stream, and new weights under live streams."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from layers import normal

from pulsejax import PulsifyError, Reason, pulsify
from pulsejax._lower.native import machine

X = normal(41, 4)
CONTROLS = "speaker", "gain", "start"


def voice(w, x, speaker, start, gain=1.0):
    """A prefix that needs no input, a look-ahead, a memory to attend to, a recurrence and a summary."""
    style = jnp.tanh(speaker @ w["style"] + 0.2)
    h = jnp.concatenate([style, style, x]) @ w["mix"] * w["scale"]
    h = gain * (h[1:] + h[:-1]) + jax.nn.softmax(h[1:] @ style.T) @ style
    return lax.scan(lambda h, frame: (0.5 * h + frame,) * 2, start["h"], h)[1], jnp.sin(h).mean(0)


def weights(seed):
    return {"style": normal(3, 4, seed=seed), "mix": normal(4, 4, seed=seed + 9) / 2, "scale": np.float32(1 + seed / 9)}


def caller(seed):
    return {"speaker": normal(2, 3, seed=seed), "start": {"h": normal(4, seed=seed)}, "gain": 1 + seed / 50}


PULSED = pulsify(voice, 2, in_axes=(None, 0), controls=CONTROLS)


def bound(seed, pulsed=PULSED):
    return pulsed.bind(weights(seed), X, speaker=caller(0)["speaker"], start=caller(0)["start"])


def assert_close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5, strict=True), found, wanted)


def joined(parts):
    return np.concatenate([frames for frames, _ in parts]), parts[-1][1]


def offline(seed, x, controls):
    return jax.tree.map(np.asarray, voice(weights(seed), x, **controls))


@pytest.fixture(scope="module")
def models():
    return [bound(seed) for seed in range(3)]


@pytest.mark.parametrize("engine", ["native", "xla"])
def test_fixed_controls_give_the_function_with_those_values(models, engine, tmp_path):
    stream = models[0].stream(engine=engine, controls=caller(5))
    parts = [stream.push(X[:7])]
    stream.save(tmp_path / "state")
    other_defaults = PULSED.bind(weights(0), X, **caller(8))
    stream = other_defaults.stream(tmp_path / "state", engine)
    assert_close(joined([*parts, stream.push(X[7:]), stream.close()]), offline(0, X, caller(5)))

    stream = models[0].stream(engine=engine)  # before the first step, every change is as if from the start
    parts = [stream.push(X[:1])]
    stream.update(**caller(6)), stream.switch(models[1])
    assert_close(joined([*parts, stream.push(X[1:]), stream.close()]), offline(1, X, caller(6)))
    with pytest.raises(PulsifyError, match="other weights"):
        models[1].stream(tmp_path / "state", engine)


@pytest.mark.parametrize("engine", ["native", "xla"])
def test_changes_take_effect_at_the_next_step_and_keep_the_history(engine):
    pulsed = pulsify(lambda w, x, gain: jnp.cumsum(x * (w * gain)), 2, in_axes=(None, 0), controls="gain")
    stream = pulsed.bind(np.float32(1), X[:, 0], gain=1.0).stream(engine=engine)
    assert stream.push(np.ones(3)).tolist() == [1, 2]
    stream.update(gain=10)
    assert stream.push(np.ones(1)).tolist() == [12, 22]
    stream.switch(pulsed.bind(np.float32(3), X[:, 0], gain=0.0))
    assert stream.push(np.ones(2)).tolist() == [52, 82]


@pytest.mark.parametrize("engine", ["native", "xla"])
def test_a_pool_of_callers_equals_solo_streams_and_compiles_nothing(models, engine, tmp_path, caplog, monkeypatch):
    rng, model, solos, done = np.random.default_rng(0), models[0], {}, set()
    pool = model.pool(16, engine=engine)
    model.stream(engine=engine).save(tmp_path / "state")
    monkeypatch.setattr(machine, "load", None)
    with jax.log_compiles():
        model = bound(7)
        pool.switch(model), model.pool(16, engine=engine)
        for turn in range(300):
            action = rng.choice(["open", "open", "push", "push", "push", "update", "switch", "save", "close"])
            key = rng.choice(list(solos)) if solos else None
            if action == "open" and len(solos) < 16:
                solos[pool.open(controls=caller(turn))] = model.stream(engine=engine, controls=caller(turn))
            elif action == "push":
                sizes = rng.choice([0, 1, 2, 2, 2, 5, 70, 700], len(solos)) if turn % 2 else [2] * len(solos)
                pieces = {key: normal(n, 4, seed=turn + key) for key, n in zip(solos, sizes) if rng.random() < 0.7}
                assert_close(pool.push(pieces), {key: solos[key].push(x) for key, x in pieces.items()})
            elif action == "switch":
                model = models[rng.integers(3)]
                for target in pool, *solos.values():
                    target.switch(model)
            elif key is None:
                continue
            elif action == "update":
                change = dict([list(caller(turn).items())[rng.integers(3)]])
                pool.update(key, **change), solos[key].update(**change)
            elif action == "save":
                pool.save(key, tmp_path / "state"), pool.detach(key)
                solos[pool.open(tmp_path / "state")] = solos.pop(key)
            elif action == "close":
                assert_close(pool.push({key: X})[key], solos[key].push(X))
                assert_close(pool.close(key, check=False), solos.pop(key).close(check=False))
            done.add((action, len(solos) == 16))
    assert len({action for action, is_full in done if is_full}) >= 4 and len({action for action, _ in done}) == 6
    assert "Compiling" not in caplog.text


def test_controls_live_in_the_state_and_have_gradients(models):
    def streamed(w, controls):
        model = PULSED.bind(w, X, **caller(0))
        state = model.update(
            model.init({"gain": controls["gain"]}), speaker=controls["speaker"], start=controls["start"]
        )
        state, (first, _) = model.step(state, X[:40])
        last, peak = model.end(state, X[38:40], length=0)
        return jnp.concatenate([first, last])[model.delay[0] :][: model.out_length(40)[0]], peak

    def slope(fn):
        return jax.jit(jax.grad(lambda *args: sum(jnp.sin(y).sum() for y in fn(*args)), (0, 1)))(weights(1), caller(3))

    wanted = slope(lambda w, controls: voice(w, X[:40], **controls))
    for fn in streamed, lambda w, controls: PULSED(w, X[:40], **controls):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-3), slope(fn), wanted)
    step = str(jax.make_jaxpr(models[0].step)(models[0].init(), X[:2]))
    assert "tanh" not in step and "exp" in step  # the style is made once


def test_a_refused_change_changes_nothing(models):
    stream = models[0].stream(controls=caller(2))
    parts, twin = [stream.push(X[:9])], copy.copy(stream)
    for message, change in [
        ("'pitch' is no control", {"gain": 3.0, "pitch": 1.0}),
        (r"speaker has shape \(3,\)", {"gain": 3.0, "speaker": np.ones(3)}),
        ("cannot hold 1j", {"gain": 1j}),
        ("cannot hold 'loud'", {"gain": "loud"}),
        ("structure", {"start": np.ones(4)}),
    ]:
        with pytest.raises(PulsifyError, match=message):
            stream.update(**change)
    for message, model in ("another plan", pulsify(jnp.cumsum, 2).bind(X)), ("takes a model", PULSED):
        with pytest.raises(PulsifyError, match=message):
            stream.switch(model)
    twin.switch(bound(0, pulsify(voice, 2, in_axes=(None, 0), controls=CONTROLS)))  # the same plan, made again
    for own in stream, twin:
        assert_close(joined([*parts, own.push(X[9:]), own.close()]), offline(0, X, caller(2)))


def test_weights_in_a_closure_cannot_be_switched():
    def scaled(w):
        return pulsify(lambda x: x * w, 2).bind(X)

    with pytest.raises(PulsifyError, match="weights as arguments"):
        scaled(X[0]).stream().switch(scaled(X[1]))


def test_a_switch_from_weights_that_16_bits_hold_keeps_every_bit():
    w, x = normal(512, 512), normal(4, 512)
    coarse, pulsed = w.astype(jnp.bfloat16).astype(np.float32), pulsify(lambda w, x: x @ w, 2, in_axes=(None, 0))
    stream = pulsed.bind(coarse, x).stream(engine="native")
    assert stream._engine.weight_bytes == w.nbytes // 2
    stream.switch(pulsed.bind(w, x))
    np.testing.assert_allclose(stream.push(x), x @ w, atol=1e-3)


def test_a_control_that_shapes_the_plan_is_refused():
    def windowed(x, size):
        gap = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
        return jax.nn.softmax(jnp.where((gap >= 0) & (gap < size), x @ x.T, -jnp.inf)) @ x

    for fn in windowed, lambda x, size: x[size:]:
        with pytest.raises(PulsifyError, match=r"(?s)control \(size\) shapes the plan.*test_controls\.py") as refusal:
            pulsify(fn, 2, controls="size").bind(X, size=3)
        assert refusal.value.reason is Reason.INPUT
    model = pulsify(lambda x, size: windowed(x, jnp.clip(size, 1, 8)), 2, controls="size").bind(X, size=3)
    np.testing.assert_allclose(model.stream(controls={"size": 6}).push(X[:40]), windowed(X[:40], 6), atol=1e-5)
    with pytest.raises(PulsifyError, match=r"cannot hold 2\.5"):
        model.stream(controls={"size": 2.5})
    with pytest.raises(PulsifyError, match="by keyword"):
        pulsify(windowed, 2, in_axes=(0, None), controls="size").bind(X, 3)


def test_a_short_stream_and_a_seed():
    def fn(x, gain, seed):
        noise = jax.random.normal(jax.random.key(seed), x.shape).astype(x.dtype)
        return gain * jnp.pad(x + noise, ((5, 0), (0, 0)), "reflect")

    x = X.astype(jnp.bfloat16)
    model = pulsify(fn, 2, controls=("gain", "seed")).bind(x, gain=1.0, seed=0)
    for length in 3, 41:
        stream = model.stream(controls={"gain": 2, "seed": 7})
        found = np.concatenate([stream.push(x[:length]), stream.close()])
        assert found.dtype == x.dtype and model.min_length > 3
        np.testing.assert_allclose(found.astype("f"), fn(x[:length], 2.0, 7).astype("f"), 2e-2, 2e-2)


@pytest.mark.parametrize("engine", ["native", "xla"])
def test_a_long_filter_may_be_a_control(engine):
    x, room = normal(5000), normal(4200, seed=1) / 60
    model = pulsify(lambda x, room: jnp.convolve(jnp.pad(x, (4199, 0)), room, "valid"), 256, controls="room")
    stream = model.bind(x, room=np.zeros(4200, "f")).stream(engine=engine, controls={"room": room})
    np.testing.assert_allclose(np.concatenate([stream.push(x), stream.close()]), np.convolve(x, room)[:5000], atol=1e-4)
