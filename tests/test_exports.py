"""The ONNX file and the C library keep the contract by themselves."""

import ctypes
import itertools
import os
import subprocess

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from fuzz.exported import Flagged, LibraryStream, OnnxStream, as_offline
from jax import lax
from layers import normal, windowed

import pulsejax
from pulsejax import Flag, PulsifyError, pulsify
from pulsejax._runtime.exports import contract, for_onnx

X = normal(75, 4)


@pytest.fixture(autouse=True)
def few_further_lengths(monkeypatch):
    monkeypatch.setattr(contract, "_FURTHER_LENGTHS", 2)


@pytest.fixture(params=["onnx", "library"])
def export(request, tmp_path):
    def to_onnx(model):
        model.export_onnx(tmp_path / "model.onnx")
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
        return OnnxStream(tmp_path / "model.onnx")

    def to_library(model):
        model.export_library(tmp_path / "new")
        return LibraryStream(tmp_path / "new")

    return to_onnx if request.param == "onnx" else to_library


def assert_exact(stream, model, fn, *xs, **controls):
    expected = jax.tree.leaves(fn(*xs, **controls))
    found = stream.whole(*xs, **controls)
    for y, wanted in zip(found if isinstance(stream, OnnxStream) else as_offline(model, found, expected), expected):
        np.testing.assert_allclose(y, np.asarray(wanted), 1e-5, 1e-5, strict=True)


def flags_of(call, *args):
    with pytest.raises(Flagged) as caught:
        call(*args)
    return caught.value.flags


def test_inputs_at_two_rates_with_delays_a_prefix_a_summary_and_controls(export):
    def fn(fast, slow, gain, start):
        y = windowed(gain * fast[::2] + slow[:, None], 5, 2)
        states = lax.scan(lambda h, frame: (0.5 * h + frame,) * 2, start, jnp.concatenate([start[None], y]))[1]
        return states.T, jnp.repeat(y > 0, 3, 0), y.max(0), y.sum()

    slow, start = np.arange(37, dtype=np.int16) % 3, normal(4, seed=1)
    model = pulsify(fn, (4, 2), controls=("gain", "start")).bind(X[:8], slow[:4], gain=1.0, start=0 * start)
    stream = export(model)
    for n in model.min_length // 2, 4, 37:
        assert_exact(stream, model, fn, X[: 2 * n], slow[:n], gain=np.float32(0.5), start=start)
    if isinstance(stream, OnnxStream):
        assert stream.about["pulse"] == [4, 2] and stream.about["delay"] == [*model.delay[:2], None, None]
        assert len(stream.state) == 2
        stream.reset()
        assert flags_of(lambda: stream.call(X[:4], slow[:1], gain=np.float32(1), start=start)) & Flag.BAD_LENGTH
    else:
        assert stream.number("OUTPUT_1_DELAY") == model.delay[1] > 0 and stream.number("SIZE") < 2**16
        assert_exact(stream, model, lambda *xs: fn(*xs, 1.0, 0 * start), X[:20], slow[:10])


def test_events_are_listed(export):
    def fn(x):
        rising = x[1:] > x[:-1] + 1
        return pulsejax.nonzero(rising), pulsejax.compress(rising[:, 0], x[1:])

    for y, wanted in zip(export(pulsify(fn, 4).bind(X)).whole(X), fn(X)):
        np.testing.assert_array_equal(y, np.asarray(wanted), strict=True)


def test_a_stream_that_is_too_short_too_long_or_ended_is_flagged(export):
    fn = lambda x: windowed(x, 100)[2:]
    model = pulsify(fn, 4, max_length=22, length_multiple=2).bind(X[:8])
    stream = export(model)
    assert flags_of(stream.whole, X[:0]) == Flag.TOO_SHORT
    assert flags_of(stream.whole, X[:24]) == flags_of(stream.whole, X[:60]) == Flag.TOO_LONG
    assert flags_of(stream.whole, X[:9]) == Flag.BAD_LENGTH
    if isinstance(stream, LibraryStream):  # it is still open
        assert sum(len(y) for (y,) in (stream.push(X[9:10]), stream.close())) == 2
    assert_exact(stream, model, fn, X[:22])
    push = stream.call if isinstance(stream, OnnxStream) else stream.push
    assert flags_of(push, X[:4]) & Flag.BAD_LENGTH
    if isinstance(stream, OnnxStream):
        assert stream.reset() or flags_of(push, X[:5]) & Flag.BAD_LENGTH
    else:
        stream.function("reset")(stream.memory)
        assert stream.function("push")(stream.memory, None, -1, None, np.ones(1, np.int32).ctypes) == Flag.BAD_LENGTH


def test_the_data_sets_its_flags(export):
    model = pulsify(lambda x: windowed(x, fill=-1e4), 4).bind(X)
    expected = model.step(model.init(), 1e3 * X[:4])[0].flags
    assert flags_of(export(model).whole, 1e3 * X) == expected != 0


def test_the_end_counts_its_frames_however_late_it_comes(export):
    model = pulsify(lambda x: jnp.repeat(x[1:] + x[:-1], 64, 0), 2).bind(X)
    stream, late = export(model), model._planned.plan.clock.horizon - 3
    if isinstance(stream, OnnxStream):
        stream.state["state_0"][0] = late
        counts = [len(stream.call(X[:n])[0]) for n in (2, 2, 2, 2, 1)]
    else:
        ctypes.c_int32.from_address(stream.memory.value).value = late
        counts = [*(len(stream.push(X[:n])[0]) for n in (2, 2, 2, 3)), len(stream.close()[0])]
    assert counts == [128, 128, 128, 128, 64]


def duration(x):
    frames = int(len(x) / 16000 * 100)
    return jnp.pad(x, (0, 160))[: frames * 160].reshape(frames, 160).mean(1)


@pytest.mark.parametrize(
    ("fn", "pulse", "message"),
    [
        (lambda x: lax.digamma(x), 4, r"(?s)cannot hold digamma.*lax\.digamma\(x\)"),
        (lambda x: jax.pure_callback(np.sin, x[0], x[0]) + x, 4, r"(?s)calls back.*pure_callback"),
        (lambda x: 2 * x if len(x) < 5000 else x, 4, "another program past 4999 frames"),
        (duration, 160, "another program at 4640 frames"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_no_file(export, fn, pulse, message, tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "_FURTHER_LENGTHS", 32 if fn is duration else 2)
    with pytest.raises(PulsifyError, match=message):
        export(pulsify(fn, pulse).bind(np.ones(pulse, "f")))
    assert not list(tmp_path.iterdir())


def test_a_length_that_a_close_found_odd_stops_an_export(tmp_path):
    model = pulsify(lambda x: 2 * x if len(x) == 71 else x, 4).bind(X)
    (stream := model.stream()).push(X[:71])
    for call in stream.close, lambda: model.export_library(tmp_path):
        with pytest.raises(PulsifyError, match=r"another program.* 71|71.* another program"):
            call()


def equinox_gru(x):
    cell = eqx.nn.GRUCell(4, 3, key=jax.random.key(0))
    return lax.scan(lambda h, frame: (cell(frame, h),) * 2, jnp.ones(3), x)[1]


def flax_gru_within_a_frame(x):
    rnn, x, seeds = nn.RNN(nn.GRUCell(3), reverse=True), x.reshape(-1, 2, 2), itertools.count()
    shapes = jax.eval_shape(lambda: rnn.init(jax.random.key(0), np.ones((1, 2, 2), "f")))
    return rnn.apply(jax.tree.map(lambda w: normal(*w.shape, seed=next(seeds)), shapes), x)


def cell(mix):
    w, u = normal(4, 9), normal(3, 9, seed=1)

    def step(h, frame):
        (xz, xr, xn), (hz, hr, hn) = jnp.split(frame @ w + 0.3, 3), jnp.split(h @ u - 0.2, 3)
        return (mix(jax.nn.sigmoid(xz + hz), h, jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)),) * 2

    return lambda x: lax.scan(step, jnp.zeros(3), x)[1]


@pytest.mark.parametrize(
    ("fn", "is_gru"),
    [
        (equinox_gru, True),
        (flax_gru_within_a_frame, True),
        (cell(lambda z, h, n: h + z * (n - h)), True),
        (cell(lambda z, h, n: z * h + (1 - z) * n + 1e-7 * h * h * n), False),
    ],
)
def test_a_gru_and_only_a_gru_becomes_the_operator_and_keeps_its_nan(fn, is_gru, tmp_path):
    (model := pulsify(fn, 2).bind(X)).export_onnx(path := tmp_path / "model.onnx")
    assert (b'"\x03GRU' in path.read_bytes()) == is_gru
    x = X[:13].copy()
    x[4, 0], x[9, 3] = np.inf, np.nan
    assert_exact(OnnxStream(path), model, jax.jit(fn), x)


def test_large_weights_go_beside_the_graph_once(tmp_path, monkeypatch):
    monkeypatch.setattr(for_onnx, "_MOST_INSIDE", 1000)
    w = normal(4, 3000)
    (model := pulsify(lambda x: x @ w, 2).bind(X)).export_onnx(path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert os.path.getsize(f"{path}.data") == w.nbytes > os.path.getsize(path)
    assert_exact(OnnxStream(path), model, lambda x: x @ w, X[:5])


def test_names_and_paths_are_checked(tmp_path):
    model, file = pulsify(jnp.sin, 2).bind(X), tmp_path / "file"
    file.write_text("kept")
    calls = [lambda name=name: model.export_library(tmp_path, name) for name in ("../a", "a()", "é", "", "9", "a\n", 3)]
    calls += [lambda t=t: model.export_library(tmp_path, target=t) for t in ("mips-linux", 'arm64-linux"', "x86_64", 7)]
    calls += [lambda: model.export_library(file), lambda: model.export_onnx(tmp_path), lambda: model.export_onnx(3)]
    calls += [lambda: model.export_onnx(tmp_path / "no" / "model.onnx"), lambda: model.export_library(file / "below")]
    odd = pulsify(lambda x, flags: x * flags["a b"], 2, controls="flags").bind(X, flags={"a b": 1.0})
    taken = pulsify(lambda x, flags: x * flags, 2, controls="flags").bind(X, flags=1.0)
    calls += [lambda: odd.export_library(tmp_path), lambda: taken.export_onnx(file)]
    calls += [lambda: pulsify(lambda x: 1j * x, 2).bind(X).export_onnx(file)]
    for call in calls:
        with pytest.raises(PulsifyError):
            call()
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "kept"


def test_two_models_link_into_one_program_that_needs_only_memcpy(tmp_path):
    for name, scale in ("twice", 2), ("thrice", 3):
        pulsify(lambda x, scale=scale: scale * jnp.round(jnp.exp(x[1:] - x[:-1])), 2).bind(X[:, 0]).export_library(
            tmp_path, name
        )
    (tmp_path / "main.c").write_text("""
        #include "twice.h"
        #include "thrice.h"
        _Alignas(64) char a[TWICE_SIZE], b[THRICE_SIZE], copy[TWICE_SIZE];
        int main(void) {
            float x[] = {0, 1, 1, 3}, y[TWICE_OUTPUT_0_ROOM(4)], z[THRICE_OUTPUT_0_ROOM(3)];
            const void *in[] = {x}; void *first[] = {y}, *second[] = {z}; int n, m;
            twice_reset(a); thrice_reset(b);
            for (int k = 0; k < TWICE_SIZE; k++) copy[k] = a[k], a[k] = -1;
            if (twice_push(copy, in, 4, first, &n) || thrice_push(b, in, 3, second, &m)) return 1;
            return n == 3 && m == 1 && twice_size() == TWICE_SIZE ? (int)(y[2] + z[0]) : 2;
        }""")
    subprocess.run("cc main.c *.o -lm -o main", shell=True, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 2 * 7 + 3 * 3
    needed = subprocess.run(["nm", "-uj", tmp_path / "twice.o"], capture_output=True, text=True, check=True).stdout
    assert set(needed.split()) <= {"memcpy", "memset", "_GLOBAL_OFFSET_TABLE_"}


def test_every_target_gets_its_own_kind_of_object(tmp_path):
    model = pulsify(lambda x: jnp.tanh(x @ normal(4, 9)), 2).bind(X)
    starts = {
        "x86_64_v4-unknown-linux-gnu": b"\x7fELF",
        "aarch64-linux-android21": b"\x7fELF",
        "arm64-apple-macos": b"\xcf\xfa\xed\xfe\x0c",
        "x86_64-macos": b"\xcf\xfa\xed\xfe\x07",
        "x86_64-pc-windows-msvc": b"\x64\x86",
        "aarch64-windows": b"\x64\xaa",
        "wasm32": b"\0asm",
    }
    for target, start in starts.items():
        model.export_library(tmp_path, target=target)
        assert (tmp_path / "model.o").read_bytes().startswith(start), target
