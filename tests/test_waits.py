"""Progress on a terminal, and machine code on disk."""

import io
import sys
import threading
import time

import numpy as np
import pytest

from pulsejax import pulsify
from pulsejax._lower.native import cache, machine
from pulsejax._runtime import progress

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

    assert (compilations(), compilations(), compilations("off"), folder.stat().st_mode & 0o777) == (3, 0, 3, 0o700)
    first, second, third = folder.iterdir()
    first.write_bytes(second.read_bytes()), second.write_bytes(third.read_bytes()[:-1])
    assert (compilations(), compilations(), compilations(first / "below a file")) == (2, 0, 3)
    folder.chmod(0o777)
    assert compilations() == 3
    folder.chmod(0o700), (folder / "notes.txt").write_text("kept"), monkeypatch.setattr(cache, "_MOST_BYTES", 1)
    assert compilations(scale=5) == 3 and [path.name for path in folder.iterdir()] == ["notes.txt"]
