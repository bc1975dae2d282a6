"""The sizes that pulsejax accepts. Past them it refuses at once, rather than run out of time or memory."""

import math
import operator
import os
import reprlib
from collections.abc import Iterable
from typing import Any

import jax

from pulsejax._errors import PulsifyError

MOST_PULSE = 2**22  # a function is traced at many pulses, and JAX indexes with 32 bits
MOST_LENGTH = 2**31 - 1
MOST_SLOTS = 2**16


def brief(x: object) -> str:
    """`x` for a message, however large it is."""
    shape = getattr(x, "shape", ())
    return f"an array of shape {shape}" if shape and hasattr(x, "dtype") else reprlib.repr(x)


def integer(x: Any) -> int | None:
    try:
        return None if isinstance(x, bool) else operator.index(x)
    except TypeError:
        return None


def positive(name: str, given: object, most: int) -> int:
    number = integer(given)
    if number is None or number < 1:
        raise PulsifyError(f"{name} must be a positive integer, not {brief(given)}.")
    if number > most:
        raise PulsifyError(f"{name}={number} is past its limit of {most}.")
    return number


def size_in_bytes(arrays: Iterable[Any]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def check_room(what: str, size: int, device: jax.Device, advice: str) -> None:
    """State may take half of a device's memory: it is copied to be saved, and a step needs room as well."""
    memory = _memory(device)
    if 2 * size > memory:
        raise PulsifyError(
            f"{what} would take {size / 2**30:.1f} GiB, and the limit is half of the {device.platform.upper()}'s "
            f"{memory / 2**30:.1f} GiB of memory.",
            advice=advice,
        )


def _memory(device: jax.Device) -> float:
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
