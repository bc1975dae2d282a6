"""Input of every dtype, from ordinary to extreme."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

DTYPES = {
    "boolean": np.bool_,
    **{f"{sign[0]}{bits}": np.dtype(f"{sign}{bits}").type for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
    "f8": np.dtype(jnp.float8_e4m3fn).type,
    "f8e5": np.dtype(jnp.float8_e5m2).type,
    "bf16": np.dtype(jnp.bfloat16).type,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "c64": np.complex64,
}
INTEGERS = ["i32"] * 4 + ["i8", "i16", "u8", "u16", "u32"]
FLOATS = ["f32"] * 8 + ["f16", "f16", "bf16", "bf16", "f8", "f8e5"]
WIDE_INTEGERS, WIDE_FLOATS = ["i64"] * 6 + ["u64"] * 2, ["f64"] * 8

ORDINARY = ["normal", "positive", "negative"]
FINITE_EXTREMES = ["offset", "large", "huge", "tiny", "zeros", "silence", "constant", "limits", "masked"]
EXTREMES = [*FINITE_EXTREMES, "not finite", "masked not finite", "opens low"]


def is_integer(dtype):
    return dtype[0] in "iu"


def is_float(dtype):
    return dtype.startswith(("f", "bf"))


class Data(NamedTuple):
    dtype: str = "f32"
    kind: str = "normal"

    def __str__(self):
        return f"{self.kind} {self.dtype}"

    @property
    def is_ordinary(self):
        return self.kind in ORDINARY and self.dtype in ("f32", "f64", "boolean")

    def sample(self, rng, shape, valid):
        """An array whose masked frames, for the kinds that have them, are those outside `valid`."""
        dtype = DTYPES[self.dtype]
        if self.dtype == "boolean":
            return valid if shape == valid.shape else rng.random(shape) < 0.5
        if is_integer(self.dtype):
            return _integers(rng, shape, dtype, self.kind)
        x = _floats(rng, shape, jnp.finfo(dtype), self.kind, valid)
        if self.dtype == "c64":
            x = x + 1j * rng.normal(size=shape)
        return x.astype(dtype)


def _integers(rng, shape, dtype, kind):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    small = rng.integers(1 if kind == "positive" else max(low, -4), 7, shape).astype(dtype)
    if kind in ORDINARY:
        return small
    if kind in ("offset", "large", "huge"):
        return rng.integers(low, high, shape, dtype, endpoint=True)
    limits = np.array([low, low + 1, high // 2 + 1, high - 1, high], dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(limits, shape), small)


def _floats(rng, shape, info, kind, valid):
    x, largest = rng.normal(size=shape), float(info.max)
    some, masked = rng.random(shape) < 0.1, ~valid.reshape(-1, *[1] * (len(shape) - 1))
    opening = np.arange(shape[0]).reshape(masked.shape) < rng.integers(1, 10)
    kinds = {
        "normal": lambda: x,
        "positive": lambda: abs(x) + 0.1,
        "negative": lambda: -abs(x) - 0.1,
        "offset": lambda: x + rng.choice([-200, 200, -1e4, 1e6]),
        "large": lambda: x * rng.choice([60, 500, 1e5]),
        "huge": lambda: x * largest ** rng.choice([0.26, 0.55, 0.8]),
        "tiny": lambda: x * largest ** -rng.choice([0.3, 0.6]),
        "zeros": lambda: np.where(rng.random(shape) < 0.5, x * 0, x),
        "silence": lambda: x * rng.choice([0 * opening, ~opening]),
        "constant": lambda: np.full(shape, rng.choice([1, 0.0275, -3.3])),
        "limits": lambda: np.where(some, rng.choice([-1e20, 3e9, 2.0**24 + 2, -70000], shape), x),
        "masked": lambda: np.where(masked, rng.choice([0, 120, 1e4, -1e9]), x + rng.choice([0, -200])),
        "not finite": lambda: np.where(some, rng.choice([np.inf, -np.inf, np.nan]), x),
        "masked not finite": lambda: np.where(masked, rng.choice([np.inf, -np.inf, np.nan]), x),
        "opens low": lambda: np.where(opening, rng.choice([-np.inf, -largest]), x),
    }
    x = kinds[kind]()
    return np.where(np.isfinite(x), x.clip(-largest, largest), x)
