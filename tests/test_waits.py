"""Progress on a terminal, and what a second start finds on disk."""

import io
import os
import sys
import threading
import time

import jax.numpy as jnp
import numpy as np
import pytest

from pulsejax import PulsifyError, _cache, pulsify
from pulsejax._lower.native import machine
from pulsejax._runtime import progress
from pulsejax._trace.traces import Tracer

X = np.arange(8, dtype="f")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("kind", "patience"), [(Terminal, 0), (Terminal, 600), (io.StringIO, 0)])
def test_only_a_long_wait_on_a_terminal_shows_its_stages(kind, patience, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    monkeypatch.setattr(progress, "_REFRESH", 0.001)
    monkeypatch.setattr(sys, "stderr", screen := kind())
    threads = set(threading.enumerate())
    pulsify(lambda x: time.sleep(0.002) or x[1:] + x[:-1], 2).bind(X).stream(engine="xla")
    if (kind, patience) == (Terminal, 0):
        assert "pulsejax: tracing" in screen.getvalue() and "pulsejax: compiling" in screen.getvalue()
        assert not screen.getvalue().split("\r")[-2].strip()  # the line is wiped
    else:
        assert not screen.getvalue()
    assert set(threading.enumerate()) <= threads


def test_code_comes_from_a_private_cache_unless_that_is_damaged(tmp_path, monkeypatch):
    compiled, compile_, folder = [], machine.object_code, tmp_path / "cache"
    monkeypatch.setattr(machine, "object_code", lambda *args: compiled.append(1) or compile_(*args))

    def compilations(place=folder, scale=3):
        monkeypatch.setenv("PULSEJAX_CACHE", str(place))
        machine.load.cache_clear(), compiled.clear()
        stream = pulsify(lambda x: scale * x[1:] - x[:-1], 2).bind(X).stream(engine="native")
        np.testing.assert_array_equal(stream.push(X), scale * X[1:] - X[:-1])
        return len(compiled)

    assert (compilations(), compilations(), compilations("off"), folder.stat().st_mode & 0o777) == (2, 0, 2, 0o700)
    first, second, third = folder.iterdir()
    first.write_bytes(second.read_bytes()), second.write_bytes(third.read_bytes()[:-1]), third.write_bytes(b"")
    assert (compilations(), compilations(), compilations(first / "below a file")) == (2, 0, 2)
    folder.chmod(0o777)
    assert compilations() == 2
    folder.chmod(0o700), (folder / "notes.txt").write_text("kept"), monkeypatch.setattr(_cache, "_MOST_BYTES", 1)
    assert compilations(scale=5) == 2 and [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """The lengths that are traced, with a cache of the test's own."""
    lengths, trace = [], Tracer.__call__
    monkeypatch.setattr(Tracer, "__call__", lambda self, n: lengths.append(n) or trace(self, n))
    monkeypatch.setenv("PULSEJAX_CACHE", str(tmp_path / "cache"))
    return lengths


def test_a_second_bind_traces_few_lengths_until_the_pure_functions_need_the_rest(traced):
    fn = lambda x: (x[2:] + x[:-2])[::2]
    first, all_lengths = pulsify(fn, 2).bind(X), set(traced)
    traced.clear()
    second = pulsify(fn, 2).bind(X)
    assert len(traced) == 7 < len(all_lengths) / 2
    assert (second.delay, second.min_length, second.max_length) == (first.delay, first.min_length, None)
    stream = second.stream()
    np.testing.assert_array_equal(np.concatenate([stream.push(X), stream.close()]), fn(X))
    assert len(traced) == 7
    second.init()
    assert set(traced) == all_lengths


@pytest.mark.parametrize("kind", [int, np.array, np.int64, lambda n: {"limit": [n]}])
def test_a_value_that_only_other_lengths_bring_out_is_part_of_the_key(traced, kind):
    def max_length(n):
        limit = kind(n)
        read = lambda: limit["limit"][0] if isinstance(limit, dict) else limit
        return pulsify(lambda x: 2 * x if len(x) <= read() else x, 2).bind(X).max_length

    assert (max_length(2**40), max_length(5000)) == (None, 5000)


@pytest.mark.parametrize("use", ["close", "step", "whole"])
def test_a_change_that_the_key_cannot_see_is_caught_before_a_result_counts(traced, monkeypatch, use):
    fn = lambda x: 2 * x if len(x) <= int(os.environ["LIMIT"]) else x
    monkeypatch.setenv("LIMIT", str(2**40)), pulsify(fn, 2).bind(X), monkeypatch.setenv("LIMIT", "5000")
    model, long = (pulsed := pulsify(fn, 2)).bind(X), np.ones(6000, "f")
    assert model.max_length is None
    (stream := model.stream()).push(long)
    with pytest.raises(PulsifyError, match=r"another program|has changed"):
        {"close": stream.close, "step": model.init, "whole": lambda: pulsed(long)}[use]()
    assert pulsify(fn, 2).bind(X).max_length == 5000


def test_a_model_from_a_recipe_outlives_a_change_of_its_closure(traced):
    for _ in "first start", "second start":
        models = []
        for scale in 2, 3:
            models.append(pulsify(lambda x: scale * x, 2).bind(X))  # noqa: B023
        assert [model.step(model.init(), X)[1][1] for model in models] == [2, 3]


def test_an_array_that_is_gone_only_keeps_a_function_out_of_the_cache(traced):
    held = {"gain": 2.0, "donated": jnp.ones(3)}
    held["donated"].delete()
    assert pulsify(lambda x: held["gain"] * x, 2).bind(X).stream().push(X)[1] == 2


def test_a_recipe_is_not_followed_for_other_traces(traced, monkeypatch):
    fn = lambda x: x[int(os.environ["SKIP"]) :]
    for skip in 1, 9:
        monkeypatch.setenv("SKIP", str(skip))
        assert pulsify(fn, 2).bind(X).min_length == pulsify(lambda x, n=skip: x[n:], 2).bind(X).min_length >= skip
