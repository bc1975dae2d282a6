"""Measure memory and compilation, in a process that has done nothing else."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import options, timing


def alone(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)` in a new process, on the same cores."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), options.configure) as executor:
        return executor.submit(fn, *args).result()


def resident() -> int:
    """This process's memory now, in bytes."""
    return _status("VmRSS")


def peak_resident() -> int:
    """The most that it has been. `getrusage` would count the parent's too."""
    return _status("VmHWM")


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def apart_from_xla(call: timing.Call) -> tuple[Any, float, float]:
    """The result of `call`, its seconds outside XLA's compiler, and its seconds inside."""
    compiling = []

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("/backend_compile_duration"):
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    result, seconds = timing.timed(lambda: jax.block_until_ready(call()))
    jax.monitoring.unregister_event_duration_listener(listen)
    return result, seconds - sum(compiling), sum(compiling)
