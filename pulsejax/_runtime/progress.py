"""Say what a long wait is for: on a terminal or in a notebook, and never in a pipe."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm  # type: ignore[import-untyped]

_PATIENCE, _REFRESH = 2.0, 0.5  # seconds
_current = threading.local()


class _Line(tqdm):
    monitor_interval = 0  # tqdm would otherwise leave a thread behind, and make a lock between processes


_Line.set_lock(threading.RLock())


class _Wait:
    """Compilers do not report back, so a thread keeps the line moving."""

    def __init__(self) -> None:
        self.stage, self._began, self._is_over = "", time.monotonic(), threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self) -> None:
        if self._thread is None and _is_watched(sys.stderr):
            self._thread = threading.Thread(target=self._show, daemon=True)
            self._thread.start()

    def _show(self) -> None:
        if self._is_over.wait(self._began + _PATIENCE - time.monotonic()):
            return
        with _Line(desc=self._text(), bar_format="{desc}", leave=False) as line:
            while not self._is_over.wait(_REFRESH):
                line.set_description_str(self._text())

    def _text(self) -> str:
        return f"pulsejax: {self.stage} ({time.monotonic() - self._began:.0f} s)"

    def end(self) -> None:
        self._is_over.set()
        if self._thread is not None:
            self._thread.join()


def _is_watched(file: object) -> bool:
    return type(file).__module__.startswith("ipykernel") or getattr(file, "isatty", bool)()


@contextlib.contextmanager
def waiting() -> Iterator[_Wait]:
    """One call of the user's. Its stages share a line and a clock."""
    if wait := getattr(_current, "wait", None):
        yield wait
        return
    _current.wait = wait = _Wait()
    try:
        yield wait
    finally:
        _current.wait = None
        wait.end()


@contextlib.contextmanager
def stage(what: str) -> Iterator[None]:
    with waiting() as wait:
        outer, wait.stage = wait.stage, what
        wait.watch()
        yield
        wait.stage = outer or what
