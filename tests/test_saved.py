"""Saved streams and exported models."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import denoise
import jax
import jax.numpy as jnp
import layers
import numpy as np
import pytest
from layers import attentive, conv, convolutional, normal

from pulsejax import PulsifyError, pulsify

TESTS = Path(__file__).parent
X = normal(41, 4)
NAMES = ["convolutional", "recurrent", "attentive"]


@pytest.fixture(scope="module")
def model():
    return pulsify(attentive, 4).bind(X)


@pytest.fixture
def saved(model, tmp_path):
    stream = model.stream()
    stream.push(X[:18])
    stream.save(tmp_path / "state")
    return tmp_path / "state"


def python(code, cwd, **env):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    result = subprocess.run([sys.executable, "-c", code], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("name", NAMES)
def test_version_1_files_resume_to_the_offline_result(name):
    """Each was saved after `push(X[:18])` at pulse 4. They are never written again."""
    fn = getattr(layers, name)
    stream = pulsify(fn, 4).bind(X).stream(resume=TESTS / "saved" / f"v1_{name}.npz")
    middle, last, expected = stream.push(X[18:]), stream.close(), fn(X)
    if name == "recurrent":
        np.testing.assert_allclose(last[1], expected[1], atol=1e-5)
        middle, last, expected = middle[0], last[0], expected[0]
    emitted = {"convolutional": 7, "recurrent": 15, "attentive": 14}[name]
    np.testing.assert_allclose(np.concatenate([middle, last]), expected[emitted:], atol=1e-5)


RESUME = """
import jax, numpy as np, pulsejax
from layers import attentive, normal
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
model = pulsejax.pulsify(lambda x: attentive(x), 4).bind(normal(9, 4))
stream, _ = model.stream(resume="state"), model.stream(engine="xla")
np.save("rest.npy", np.concatenate([stream.push(normal(41, 4)[18:]), stream.close()]))
print(sum("cache_hits" in event for event in hits), sum("cache_misses" in event for event in hits))
"""


def test_another_process_resumes_bit_for_bit_and_a_restart_compiles_nothing(model, saved):
    stream = model.stream()
    stream.push(X[:18])
    expected = np.concatenate([stream.push(X[18:]), stream.close()])
    cache = {"JAX_COMPILATION_CACHE_DIR": "cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    counts = [python(RESUME, saved.parent, PYTHONHASHSEED=seed, **cache).stdout.split() for seed in "12"]
    np.testing.assert_array_equal(np.load(saved.parent / "rest.npy"), expected)
    assert int(counts[0][1]) >= 3
    assert int(counts[1][0]) >= 3
    assert counts[1][1] == "0"


@pytest.mark.parametrize(
    ("fn", "pulse", "cause"),
    [
        (attentive, 8, "another pulse"),
        (convolutional, 4, "other outputs or delays"),
        (lambda x: x + layers.windowed(conv(x, seed=9), 5, 1), 4, "other weights"),
        (lambda x: jnp.tanh(attentive(x)), 4, "other results"),
        (lambda x: 1.01 * attentive(x), 4, "other results"),
    ],
)
def test_state_of_another_model_is_refused(saved, fn, pulse, cause):
    with pytest.raises(PulsifyError, match=f"another model, with .*{cause}"):
        pulsify(fn, pulse).bind(X).stream(resume=saved)


def test_a_file_that_is_not_whole_state_is_refused_with_its_cause(model, saved):
    data, arrays = saved.read_bytes(), dict(np.load(saved))
    flipped = bytearray(data)
    flipped[data.index(arrays["buffer_1"].tobytes()) + 5] ^= 1
    newer = np.array(json.dumps(json.loads(arrays["about"].item()) | {"version": 3}))
    writers = [
        (lambda file: file.write(data[:-30]), "truncated"),
        (lambda file: file.write(b""), "truncated"),
        (lambda file: file.write(flipped), "damaged"),
        (lambda file: file.write(b"RIFF and so on"), "not a saved stream"),
        (lambda file: np.savez(file, weights=X), "not a saved stream"),
        (lambda file: np.savez(file, **arrays | {"about": newer}), "format version 3"),
        (lambda file: np.savez(file, **arrays | {"buffer_0": np.array([print])}), "damaged"),
        (lambda file: np.savez_compressed(file, **arrays | {"buffer_0": np.zeros(10**7)}), "larger than"),
    ]
    for write, cause in writers:
        with saved.open("wb") as file:
            write(file)
        with pytest.raises(PulsifyError, match=cause):
            model.stream(resume=saved)
    with pytest.raises(PulsifyError, match="no such file"):
        model.stream(resume=saved.with_name("missing"))


def test_a_crash_while_saving_leaves_the_earlier_file(model, saved, monkeypatch):
    before = saved.read_bytes()

    def crash(file, **_):
        file.write(b"PK half")
        raise OSError("disk full")

    monkeypatch.setattr(np, "savez", crash)
    with pytest.raises(OSError, match="disk full"):
        model.stream().save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_flags_and_held_back_bfloat16_input_are_saved(tmp_path):
    def fn(x, valid):
        i, j = layers.positions(x)
        return layers.attend(x - x[:6].mean(0), valid[None] & (abs(i - j) < 2), -1e9)

    x, valid = jnp.asarray(X, jnp.bfloat16), np.arange(41) < 30
    model = pulsify(fn, 2).bind(x, valid)
    stream = model.stream()
    stream.push(x[:5], valid[:5])
    stream.save(tmp_path / "state")
    resumed = model.stream(resume=tmp_path / "state")
    np.testing.assert_array_equal(resumed.push(x[5:20], valid[5:20]), stream.push(x[5:20], valid[5:20]))
    with pytest.raises(PulsifyError, match="saw no key"):
        stream.push(x[20:], valid[20:])
    stream.save(tmp_path / "state")
    with pytest.raises(PulsifyError, match="saw no key"):
        model.stream(resume=tmp_path / "state").close()


def test_the_exported_denoiser_runs_by_the_manuals_loop_without_pulsejax(tmp_path):
    wave = normal(4321) / 10
    fn = functools.partial(denoise.denoise, hop=80)
    pulsify(fn, 80).bind(wave).export(tmp_path / "model.npz", "cuda" if jax.default_backend() == "gpu" else "cpu")
    np.save(tmp_path / "wave.npy", wave)
    manual = (TESTS.parent / "docs" / "export.md").read_text()
    (loop,) = (block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "deserialize" in block)
    bare = "import sys; sys.modules.update(dict.fromkeys(['pulsejax', 'equinox', 'denoise']))\n"
    python(f"{bare}{loop}\nnp.save('out.npy', run_exported('model.npz', np.load('wave.npy')))", tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), fn(wave), atol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", NAMES)
def test_lowers_for_accelerators(name, platform, tmp_path):
    pulsify(getattr(layers, name), 4).bind(X).export(tmp_path / "model.npz", platform)
    with np.load(tmp_path / "model.npz") as file:
        programs = [jax.export.deserialize(bytearray(file[part])) for part in ("init", "step", "end")]
    assert [program.platforms for program in programs] == [(platform,)] * 3


def save_after(fn, *args, path, **options):
    stream = pulsify(fn, 4, **options).bind(*args).stream()
    stream.push(args[-1][:18])
    stream.save(path)
    return stream


def test_a_model_that_keeps_its_buffers_in_another_order_resumes(tmp_path):
    def respelled(x):
        b = jnp.cumsum(x + x, 0)
        return jnp.cumsum(jnp.sin(x), 0) - b

    stream = save_after(lambda x: jnp.cumsum(jnp.sin(x), 0) - jnp.cumsum(2 * x, 0), X, path=tmp_path / "state")
    other = pulsify(respelled, 4).bind(X)
    pool = other.pool(1)
    key = pool.open(stream)
    for y in (other.stream(resume=tmp_path / "state").push(X[18:]), pool.push({key: X[18:]})[key]):
        np.testing.assert_allclose(y, respelled(X)[16:40], atol=1e-5)
    with pytest.raises(PulsifyError, match="other buffers"):  # the same results, from other state
        pulsify(lambda x: jnp.cumsum(jnp.sin(x), 0) - 2 * jnp.cumsum(x, 0), 4).bind(X).stream(resume=tmp_path / "state")


TABLE, TOKENS = normal(500, 4), np.arange(41)
RARE_ROW = np.where(np.arange(500)[:, None] == 499, np.float32(1.01) * TABLE, TABLE)


def halved_until_small(limit):
    return lambda x: jnp.cumsum(jax.vmap(lambda v: jax.lax.while_loop(lambda v: v > limit, lambda v: v / 2, v))(x))


@pytest.mark.parametrize(
    ("make", "ours", "theirs", "x", "cause"),
    [
        (lambda w: lambda t: jnp.cumsum(jnp.asarray(w)[t], 0), TABLE, RARE_ROW, TOKENS, "other weights"),
        (lambda gain: lambda x: x + gain * jnp.pad(x, (900, 0))[:-900], 0.5, 0.6, X[:, 0], "other results"),
        (lambda k: lambda t: (t % k).sum(), 5, 6, TOKENS, "other results"),
        (lambda most: lambda x: jnp.cumsum(x.clip(max=most) / 2), 100, 200, X[:, 0], "other numbers"),
        (halved_until_small, 1.0, 2.0, X[:, 0], "another program"),
    ],
)
def test_a_difference_that_is_hard_to_reach_is_found(make, ours, theirs, x, cause, tmp_path):
    stream = save_after(make(ours), x, path=tmp_path / "state")
    with pytest.raises(PulsifyError, match=cause):
        pulsify(make(theirs), 4).bind(x).stream(resume=tmp_path / "state")
    resumed = pulsify(make(ours), 4).bind(x).stream(resume=tmp_path / "state")
    np.testing.assert_array_equal(resumed.close(), stream.close())


def test_a_version_1_file_of_other_weights_is_refused():
    with pytest.raises(PulsifyError, match="other weights"):
        model = pulsify(lambda x: x + layers.windowed(conv(x, seed=9), 5, 1), 4).bind(X)
        model.stream(resume=TESTS / "saved" / "v1_attentive.npz")


def test_saving_keeps_a_files_permissions_and_names_a_bad_path(model, saved):
    saved.chmod(0o640)
    model.stream().save(saved)
    assert saved.stat().st_mode & 0o777 == 0o640
    for path, cause in ((saved.parent / "missing" / "state", "state: no such file"), (saved.parent, "regular file")):
        with pytest.raises(PulsifyError, match=cause):
            model.stream().save(path)


def test_a_random_key_is_exported_as_its_bits(tmp_path):
    def noisy(key, x):
        return jax.lax.scan(lambda k, v: (jax.random.split(k)[0], v + jax.random.normal(k)), key, x)[1]

    key, x = jax.random.key(3), X[:4, 0]
    pulsify(noisy, 4, in_axes=(None, 0)).bind(key, x).export(
        tmp_path / "model.npz", jax.export.default_export_platform()
    )
    with np.load(tmp_path / "model.npz") as file:
        init, step = (jax.export.deserialize(bytearray(file[part])) for part in ("init", "step"))
        weights = [file["weight_0"]]
    np.testing.assert_allclose(step.call(weights, init.call(weights), [x])[1][0], noisy(key, x), atol=1e-6)
