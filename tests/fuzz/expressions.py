"""Random typed arithmetic over positions and data, used as a value, a mask or an index."""

import jax.numpy as jnp
import numpy as np

from pulsejax import Reason

from .data import DTYPES, EXTREMES, FLOATS, INTEGERS, WIDE_FLOATS, WIDE_INTEGERS, Data, is_float, is_integer
from .program import Program

# `{a}` and `{b}` are operands, `{k}` is a constant, `{n}` is a small positive integer, and `{m}` is a condition.
_ANY_NUMBER = [
    *["({a} + {k})", "({a} - {k})", "({k} - {a})", "({a} * {k})", "({a} * {k})", "({a} + {b})", "({a} - {b})"],
    *["({a} * {b})", "(-{a})", "abs({a})", "jnp.minimum({a}, {k})", "jnp.maximum({a}, {k})", "jnp.maximum({a}, {b})"],
    *["jnp.where({m}, {a}, {k})", "jnp.where({m}, {k}, {a})", "jnp.where({m}, {a}, {b})", "jnp.sign({a})"],
    *["jnp.pad({a}, ({n}, 0), constant_values={k})[:-{n}]", "jnp.concatenate([{a}, jnp.full({n}, {k})])[{n}:]"],
    *["({a} % {n})", "jnp.take({a}, i + {n})"],
]
_INTEGER = [
    *["({a} // {n})", "({a} // {k})", "({a} % {k})", "lax.div({a}, {k})", "lax.rem({a}, {k})", "({a} << {n})"],
    *["({a} >> {n})", "({a} & {k})", "({a} ^ {b})", "(~{a})", "jnp.clip({a}, 0, {n})"],
]
_FLOAT = [
    *["({a} / {k})", "({a} * {k})", "({k} / {a})", "jnp.floor({a})", "jnp.ceil({a})", "jnp.round({a})", "jnp.sin({a})"],
    *["jnp.tanh({a})", "jnp.exp({a})", "jnp.sqrt({a})", "jnp.arctan2({a}, -1)", "({a} * {m}.astype({dtype}))"],
]
_COMPLEX = ["({a} * {b})", "({a} + {k})", "jnp.sin({a})", "jnp.tanh({a})", "jnp.conj({a})", "jnp.where({m}, {a}, {k})"]
_TABLES = ["np.eye(5)", "np.tri(5)", "np.arange(0, 500, 100)", "weight(5)"]
_SMALL_FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, 3.0, 0.1, 0.75, 1.5, 255 / 256, 257 / 256, 100.0]
_LARGE_FLOATS = [-1e4, 16000.0, 1e6, 1e7, 2.0**24, 1e9, -(2.0**31), 1e-3, 1e30, np.inf, -np.inf]


class Expressions:
    """Draws source text for vectors along time. `leaves` gives the dtype of each variable that they may read."""

    def __init__(self, rng, leaves, x64=False, extreme=False):
        self.rng, self.leaves, self.extreme = rng, leaves, extreme
        self.integers = INTEGERS + WIDE_INTEGERS if x64 else INTEGERS
        self.floats = FLOATS + WIDE_FLOATS if x64 else FLOATS
        # Planners know most about the default dtypes, so half of the extreme programs keep to those.
        if not extreme or rng.random() < 0.5:
            self.integers, self.floats = ["i64" if x64 else "i32"], ["f64" if x64 else "f32"]

    def dtype(self):
        return self.rng.choice(self.rng.choice([self.integers, self.floats]))

    def constant(self, dtype):
        is_large = self.extreme and self.rng.random() < 0.55
        if is_integer(dtype):
            info = np.iinfo(DTYPES[dtype])
            large = [
                info.min,
                info.min,
                info.max,
                info.max - 2,
                info.max // 2 + 1,
                100,
                1000,
                48000,
                10**6,
                2**30,
                2**40,
            ]
            choices = [k for k in (large if is_large else [-3, -1, 1, 2, 3, 5, 7]) if info.min <= k <= info.max]
        else:
            largest = float(jnp.finfo(DTYPES[dtype]).max)
            choices = [k for k in (_LARGE_FLOATS if is_large else _SMALL_FLOATS) if not largest < abs(k) < np.inf]
        return f"{dtype}({self.rng.choice(choices)})"

    def value(self, dtype, depth):
        if depth <= 0:
            leaf = self.rng.choice(list(self.leaves))
            return self._cast(leaf, self.leaves[leaf], dtype)
        if self.rng.random() < 0.2:
            has_complex = "c64" in self.leaves.values() and self.rng.random() < 0.7
            inner = "c64" if has_complex else self.rng.choice([self.dtype(), self.dtype(), "boolean"])
            source = self.condition(depth - 1) if inner == "boolean" else self.value(inner, depth)
            return self._cast(source, inner, dtype)
        own = _INTEGER if is_integer(dtype) else _FLOAT
        return self.rng.choice(_COMPLEX if dtype == "c64" else _ANY_NUMBER + own).format(
            a=self.value(dtype, depth - 1),
            b=self.value(dtype, depth - 2),
            m=self.condition(depth - 2) if depth > 1 else self._comparison(0),
            k=self.constant(dtype),
            n=self.rng.randint(1, 5),
            dtype=dtype,
        )

    def condition(self, depth):
        if depth > 1 and self.rng.random() < 0.25:
            return f"({self._comparison(depth - 1)} {self.rng.choice('&|^')} ~{self._comparison(depth - 2)})"
        return self._comparison(depth)

    def _comparison(self, depth):
        dtype = self.dtype()
        right = self.value(dtype, depth - 1) if depth > 0 and self.rng.random() < 0.3 else self.constant(dtype)
        return f"({self.value(dtype, depth)} {self.rng.choice(['<', '<=', '>', '>=', '==', '!='])} {right})"

    def _cast(self, source, given, wanted):
        if given == wanted:
            return source
        if given == "c64":
            return self._cast(self.rng.choice([f"abs({source})", f"{source}.real"]), "f32", wanted)
        return f"{source}.astype({wanted})"


def _offset(rng, draw):
    """An int32 shift of bounded reach, clipped before or after its cast."""
    dtype = rng.choice([draw.dtype(), *(dtype for dtype in draw.leaves.values() if is_integer(dtype))])
    value, low = draw.value(dtype, rng.randint(0, 2)), 0 if dtype[0] == "u" else -2
    return rng.choice([f"jnp.clip({value}, {low}, 3).astype(i32)", f"jnp.clip({value}.astype(i32), -2, 3)"])


def _use(rng, draw):
    depth, dtype = rng.randint(1, 3), draw.dtype()
    uses = {
        "value": lambda: draw.value(dtype, depth),
        "mask": lambda: f"jnp.where({draw.condition(depth)}, x[:, 0], lag(x[:, 1], 2))",
        "gather": lambda: f"x[jnp.clip(i - {_offset(rng, draw)}, 0, len(x) - 1)]",
        "scatter": lambda: f"jnp.zeros((len(x) + 5, 2), x.dtype).at[i + 2 + {_offset(rng, draw)}].max(x)",
        "table": lambda: (
            f"jnp.asarray({rng.choice(_TABLES)}.astype({dtype}))"
            f"[{draw.value(rng.choice(draw.integers), depth)} {rng.choice(['% 5', '% 2', ''])}]"
        ),
        "band": lambda: (
            f"(lambda s: (abs(i[:, None] - i) < 4) & (s[:, None] - s {rng.choice(['<', '>=', '=='])} "
            f"{draw.constant(dtype)}))({draw.value(dtype, depth - 1)}).astype(f32) @ x"
        ),
    }
    return uses[rng.choice(["value", "value", "mask", "gather", *uses])]()


def _expression_program(rng, reads_data):
    x64, extreme = rng.random() < 0.25, rng.random() < 0.75
    draw = Expressions(rng, {"t": "i64" if x64 else "i32"}, x64, extreme)
    program = Program([], settings={"enable_x64": True} if x64 else {}, may_limit=extreme)
    if reads_data:
        dtype = rng.choice([draw.dtype()] * 12 + ["boolean", "c64", *INTEGERS[-5:]])
        program.d = Data(dtype, rng.choice(EXTREMES) if extreme else "normal")
        draw.leaves["d"] = dtype
    # Another output costs far less than another program.
    outputs = [_use(rng, draw), _use(rng, draw), draw.value(draw.dtype(), 2), draw.condition(1), draw.condition(2)]
    program.lines = ["i, t = jnp.arange(len(x)), positions(x)", *(f"y{k} = {y}" for k, y in enumerate(outputs))]
    program.lines.append("return y0, y1, y2, y3, y4")
    return program


def positions(rng):
    return _expression_program(rng, reads_data=rng.random() < 0.6)


def late_positions(rng):
    program = _expression_program(rng, reads_data=rng.random() < 0.2)
    program.interface, program.lengths, program.may_limit = "late clock", (61,), True
    program.clock = rng.choice([2**8, 2**15, 46341, 2**16, 2**21, 2**24, 2**24, 2**25 + 12345, 10**8, 2**30]) - 44
    return program


def far_positions(rng):
    """Arithmetic on positions whose reach along time the planner must find for itself."""
    draw = Expressions(rng, {"t": "i32"}, extreme=True)
    up, down = rng.choice([(1, 2), (3, 2), (2, 3), (255, 256), (257, 256), (160, 147)])
    dtype = rng.choice(["f32", "f32", "f16", "bf16"])
    clock = f"(t.astype({dtype}) / {rng.choice([1, 4, 100])} + {draw.constant(dtype)})"
    ramp = f"np.arange(len(x)).astype({rng.choice(['i8', 'u8', 'i16', 'f16'])})"
    column = rng.choice(["len(x) % 3", "t % 3", "(len(x) - t) % 3", "len(x) // 8 % 3"])
    program = Program([], refusals={Reason.FUTURE, Reason.MEMORY, Reason.TRACE}, may_limit=True, may_stop=True)
    use = rng.choice(["resample", "timestamps", "ramp", "column"])
    if use == "resample":
        index = f"jnp.arange(len(x) // {up} * {down}).astype({dtype}) * {dtype}({up / down})"
        result, program.pulse = f"x[({index}).astype(i32)]", up
        program.lengths = (up * (300 if up > 100 else 1200),)
    elif use == "timestamps":
        result = f"(lambda s: abs(s[:, None] - s) < {rng.choice([0.025, 0.6, 2.5])})({clock}) @ x"
    elif use == "ramp":
        result, program.pulse, program.lengths = f"x[:, 0] + jnp.asarray({ramp})", 256, (rng.choice([300, 40000]),)
    else:
        result = rng.choice([f"jnp.zeros((2 * len(x), 3)).at[2 * t, {column}].set(x[:, 0])", f"x[t, ({column}) // 2]"])
    program.lines = ["t = jnp.arange(len(x))", f"return {result}"]
    return program


def real_dtype(rng):
    """A dtype for data, and the JAX settings that it needs."""
    dtype = rng.choice(FLOATS * 2 + INTEGERS + ["f64", "f64", "i64"])
    return dtype, {"enable_x64": True} if dtype.endswith("64") else {}


def as_float(source, dtype):
    return source if is_float(dtype) else f"{source}.astype(f32)"
