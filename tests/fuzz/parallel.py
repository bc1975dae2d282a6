"""Programs in the parallel form of a recurrence: sums over the whole past, and convolutions by FFT."""

from pulsejax import Reason

from .data import EXTREMES, Data
from .program import Program

_SCORES = ["q @ k.T", "q @ k.T", "(q @ k.T) ** 2", "1 + q @ k.T / 4", "q[:, :1] * k[:, 1]", "jnp.exp(q) @ jnp.exp(k).T"]
_EXPONENTS = [
    *[
        "-0.3 * gap",
        "-abs(w[0, 0]) * abs(gap)",
        "c[:, None] - c",
        "(c - a)[:, None] - c",
        "between",
        "k[:, 0] - gap / 8",
    ],
    "c[:, None] - c + k[:, 0] - q[:, :1]",
]
_DECAYS = [
    *["1", "0.9 ** gap", "w[0, 1] ** abs(gap)", "jnp.cos(0.7 * gap)", "0.8 ** (t[:, None] // 2 - t // 2)"],
    *["jnp.cumprod(jnp.where(gap > 0, jnp.tanh(q[:, :1]), 1), 0)", "jnp.where(gap < 2, 3, 0.5)"],
]
_MASKS = [*["gap >= 0"] * 4, "gap > 0", "gap >= -2", "gap >= 3", "(gap >= 0) & d", "t[:, None] // 4 >= t // 4"]


def sums_over_the_past(rng):
    x = Data(rng.choice(["f32"] * 8 + ["bf16", "f16"]), rng.choice(["normal"] * 12 + ["positive", *EXTREMES]))
    scores, exponent, mask = rng.choice(_SCORES), rng.choice(_EXPONENTS), rng.choice(_MASKS)
    logits = f"jnp.where(seen, {exponent}, {rng.choice(['-inf', '-inf', '-1e4', '-1e30'])})"
    result = rng.choice(
        [
            f"jnp.where(seen, ({scores}) * {rng.choice(_DECAYS)}, 0) @ x",
            f"((({scores}) * jnp.where(seen, {rng.choice(_DECAYS)}, 0))[..., None] * x).sum(1)",
            f"(({scores}) * jnp.exp({logits})) @ x",
            f"jax.nn.softmax({logits}) @ x",
            f"{logits}.max(1)",
        ]
    )
    lines = [
        "t, q, k = jnp.arange(len(x)), x @ w.astype(x.dtype), x[:, ::-1]",
        "gap, a = t[:, None] - t, jax.nn.log_sigmoid(q[:, 1])",
        "c, between = jnp.cumsum(a), jnp.cumsum(jnp.where(gap > 0, a[:, None], 0), 0)",
        f"seen = {mask}",
        f"return {result}",
    ]
    has_empty_rows = "softmax" in result and mask in ("gap > 0", "gap >= 3", "(gap >= 0) & d")
    program = Program(lines, x, Data("boolean") if mask.endswith("d") else None, pulse=rng.choice([1, 4]))
    is_filled = "-1e" in result
    program.may_stop = not x.is_ordinary or has_empty_rows or (is_filled and "max" in result)
    if is_filled and mask != "gap >= 0":
        program.refusals |= {Reason.FUTURE, Reason.MEMORY}
    program.is_differentiable = not has_empty_rows and not ("**" in result and "gap" in result) and "max" not in result
    if x.dtype != "f32":
        program.refusals |= {Reason.MEMORY, Reason.NO_RULE}
    if ("between" in result or "cumprod" in result) and ("-2" in mask or "//" in mask):
        program.refusals |= {Reason.MEMORY, Reason.NO_RULE}  # a window of segment sums is never computed
    if "//" in mask:
        program.pulse = 4
    return program


_SEQUENCES = ["v", "u", "jnp.tanh(u)", "jnp.cumprod(jnp.exp(a / 4))", "jnp.exp(c / 4)", "0.9 ** t", "(t % 3)"]
_DRIFTS = ["c", "c", "c", "(t / -8)", "(t // 2 * -0.2)", "jnp.cumsum(a * (t % 2))", "a"]
_PLACES = [
    *["{}[:, None]"] * 4,
    *["{}[None]"] * 4,
    *["lag({}, 2)[:, None]", "lag({})[None]", "{}[t // 2 * 2][None]", "{}[t // 2][None]", "{}[:1, None]"],
    *["{}[jnp.maximum(gap, 0)]", "{}[i]", "{}[j]", "{}[jnp.minimum(i, j)]", "{}[(i + j) // 2]", "{}[i - j % 2]"],
]
_SPLITS = ["gap < 2", "gap % 2 == 0", "j % 2 == 0", "i % 4 < 2", "j < 3", "i // 4 == j // 4", "v > 0", "i > 2 * j"]


def _exponent(rng):
    drift = rng.choice(_DRIFTS)
    forms = [
        *[f"({drift}[:, None] - {drift})"] * 2,
        *[f"({rng.choice(_PLACES).format(drift)} - {rng.choice(_PLACES).format(drift)})"] * 3,
        *[rng.choice(_PLACES).format(drift), "(-0.2 * gap)", "(w[j % 2, i % 2] * gap / 8)", "(a * gap)", "between"],
        "(cs[i, i % 2] - cs[j, i % 2])",
    ]
    if rng.random() < 0.3:
        return f"({_exponent(rng)} {rng.choice('+-')} {rng.choice(forms)} / 2)"
    return rng.choice(forms)


def _weight(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        curve = rng.choice(["jnp.exp", "jnp.exp", "jnp.exp2", "1.5 ** ", "jnp.cos", "jnp.sin"])
        leaves = [rng.choice(_PLACES).format(rng.choice(_SEQUENCES)), f"{curve}({_exponent(rng)})"] * 3
        return rng.choice([*leaves, "(x @ w @ x.T)", "w[0, 0] ** abs(gap)", "w[0, gap % 2]"])
    a, b = _weight(rng, depth - 1), _weight(rng, depth - 1)
    forms = [*[f"({a} * {b})"] * 4, f"({a} - {b})", f"({a} + 0.5)", f"({a} ** 2)", f"({a} / jnp.exp({_exponent(rng)}))"]
    return rng.choice([*forms, f"jnp.where({rng.choice(_SPLITS)}, {a}, {b})", f"jnp.exp(1j * {_exponent(rng)}).imag"])


def any_weights(rng):
    """Arithmetic on queries, keys and distances, whether it factors or not."""
    mask = rng.choice(["gap >= 0"] * 4 + ["gap > 0", "gap >= -1", "gap >= 2", "i // 4 >= j // 4"])
    summed = f"jnp.where({mask}, {_weight(rng, rng.randint(0, 2))}, 0) @ x"
    lines = [
        "t, (i, j), (v, u) = jnp.arange(len(x)), jnp.indices((len(x), len(x))), (x @ w).T",
        "gap, a, cs = i - j, jax.nn.log_sigmoid(u + 1), jnp.cumsum(-abs(x) / 4, 0)",
        "c, between = jnp.cumsum(a), jnp.cumsum(jnp.where(gap > 0, a[:, None], 0), 0)",
        "return " + rng.choice([*[summed] * 5, f"jnp.where({mask}, {_exponent(rng)} + v, -inf).max(1)"]),
    ]
    refusals = {Reason.MEMORY, Reason.FUTURE, Reason.NO_RULE}
    return Program(lines, refusals=refusals, may_stop=True, is_differentiable="max(1)" not in lines[-1])


def convolutions_by_fft(rng):
    kernel, is_any = rng.choice(
        [
            ("jnp.tile(w, (3, 1))[:5]", False),
            (f"jnp.pad(9 * w, ((0, n), (0, 0))).astype({rng.choice(['f16', 'f8e5', 'i8'])}).astype(f32)[:n]", False),
            ("w[0] * jnp.exp(-abs(w[1]) * t)", False),
            ("w[0] ** t + jnp.cos(t) * 0.9 ** t", False),
            ("(w[0] * jnp.exp((1j * w[1] - 0.1) * t)).imag", False),
            ("jnp.tanh(w[0] * t) / (1 + t)", True),
        ]
    )
    size = rng.choice(["2 * n + 4", "2 * n + 5", "3 * n + 4", "n + len(h) - 1", "n + len(h) - 2"])
    forward, inverse = rng.choice([("rfft", "irfft"), ("fft", "ifft")])
    lines = [
        "n, t = len(x), jnp.arange(len(x))[:, None]",
        f"h = {kernel}",
        f"size = {size}",
        f"spectrum = jnp.fft.{forward}(x, size, 0) * (jnp.fft.{forward}(h, size, 0){rng.choice(['', ' + w[1]'])})",
        f"return jnp.fft.{inverse}(spectrum, size, 0)[:n].real",
    ]
    # A transform spreads the rounding of one large frame over all of time, so no data here has such a frame.
    x = Data("f32", rng.choice(["normal"] * 4 + ["offset", "large", "tiny", "constant"]))
    program = Program(lines, x, max_length=64 if is_any else None, is_differentiable="**" not in kernel)
    program.lengths = (rng.choice([23, 37]),)
    if size.endswith("- 2"):
        program.refusals.add(Reason.FUTURE)
    return program
