"""Programs that reduce over time: summaries of the whole stream, and softmax under a mask."""

from pulsejax import Reason

from .data import EXTREMES, FINITE_EXTREMES, Data, is_integer
from .expressions import as_float, real_dtype
from .program import Program

_PLAIN = [
    *["{}.sum()", "{}.mean()", "{}.max()", "{}.min()", "{}.var()", "{}.argmax()", "{}.sum(where=d)", "({} @ u)"],
    *["jnp.where(d, {}, 0).sum()", "({} > 0).all()", "jnp.bincount(jnp.clip({}, 0, 3).astype(i32), length=4)"],
]
_POOLED = [
    *["jax.nn.logsumexp({})", "jax.nn.logsumexp({}, where=d)", "jax.nn.logsumexp({}, b=abs(u))", "{}.var(where=d)"],
    *["jax.nn.logsumexp(jnp.where(d, {}, -inf))", "jax.nn.softmax({}) @ u", "jax.nn.softmax({}, where=d) @ u"],
    *["jax.nn.softmax(jnp.where(d, {}, -1e9)) @ u", "jnp.linalg.norm({})", "{}.std()"],
]
_CENTRES = ["v.mean()", "v.max()", "v.min()", "v[-1]", "v.mean(where=d)"]
_SCALES = ["v.sum()", "abs(v).max()", "v.std()", "v.min()", "jnp.linalg.norm(v)"]
_PEAKS = ["v.max()", "v.max(where=d, initial=-inf)", "jnp.where(d, v, -inf).max()", "u.max()"]
_WEIGHTINGS = ["{}", "{}", "({} * u)", "({} * jnp.arange(len(x)))", "jnp.where(d, {}, 0)", "({} * d)"]


def _normalised(rng, dtype):
    """Frames that read a statistic of the whole stream."""
    centred, scale, peak = f"(v - {rng.choice(_CENTRES)})", rng.choice(_SCALES), rng.choice(_PEAKS)
    forms = [centred, f"({rng.choice(_CENTRES)} - v)", f"(v / {scale})", f"({centred} / {scale})", f"(v * {scale})"]
    if is_integer(dtype):
        forms.append("lax.div(v, v.max())")
    elif rng.random() < 0.3:
        return rng.choice([f"jnp.exp(v - {peak})", f"jnp.where(d, jnp.exp(v - {peak}), 0)"])
    return rng.choice(["{}", "{}", "({} ** 2)", "({} ** 3)", "({} ** 4)"]).format(rng.choice(forms))


def summaries(rng):
    dtype, settings = real_dtype(rng)
    x = Data(dtype, rng.choice(["normal"] * 4 + ["positive", "masked", "masked", "offset", *EXTREMES]))
    program = Program(["v, u = x[:, 0], x[:, 1]"], x, settings=settings, may_stop=not x.is_ordinary)
    form = rng.choice(["plain", "pooled", "normalised", "normalised"])
    if form == "pooled" and rng.random() < 0.4:
        program.x = Data(dtype, rng.choice(["masked", "offset"]))
        program.may_stop = True
    if form == "plain":
        frames = rng.choice(["v", "v[2:]", "(v * u)", "lag(v, 2)", "abs(v)"])
        result = ", ".join(reduction.format(frames) for reduction in rng.sample(_PLAIN, 3))
        program.may_stop &= "var" in result
    elif form == "pooled":
        result = rng.choice(_POOLED).format(as_float("v", dtype))
    else:
        frames, is_cast = _normalised(rng, dtype), rng.random() < 0.25
        if is_cast:
            frames += f".astype({rng.choice(['f32', 'f16', 'bf16', 'i32', 'i8'])})"
        result = f"{rng.choice(_WEIGHTINGS).format(frames)}.{rng.choice(['sum', 'mean'])}()"
        if is_cast or "v[-1]" in frames or dtype not in ("f32", "f64"):
            program.refusals.add(Reason.FUTURE)
        # A single frame has no spread to divide by, a sum may be near zero, and a mask may leave nothing.
        program.may_stop |= is_cast or "/" in frames or "where" in frames
    program.lines.append(f"return {result}")
    program.d = Data("boolean") if program.mentions("d") else None
    program.is_differentiable = program.x.is_ordinary and "astype" not in result and form != "plain"
    return program


def fills(rng):
    fill = rng.choice(["-1e4", "-1e4", "-1e4", "-3e4", "-1e9", "-1e30", "jnp.finfo(s.dtype).min", "-inf"])
    masked = rng.choice(
        [f"jnp.where(seen, s, {fill})", f"s + jnp.where(seen, 0, {fill})", f"jnp.where(seen, s, {fill}) + bias"]
        + ([] if fill == "-inf" else [f"s + (1 - seen) * {fill}", f"s * seen + ~seen * {fill}"])
    )
    window = rng.choice(["(gap >= 0) & (gap < 5)", "abs(gap) <= 2", "t[:, None] // 4 == t // 4"])
    slope, scale = rng.choice([0, 0.05, 0.05, 8, 400]), rng.choice([1, 1, 1, 1, 1e3, 1e-3])
    x = Data(rng.choice(["f32"] * 5 + ["bf16", "f16"]), rng.choice(["normal"] * 12 + ["large"] * 9 + FINITE_EXTREMES))
    is_padded, is_extreme = rng.random() < 0.25, not x.is_ordinary or slope > 1 or scale != 1
    lines = [
        "t = jnp.arange(len(x))",
        "gap = t[:, None] - t",
        f"seen = ({window})" + (" & (d | (gap == 0))" if is_padded else ""),
        f"bias = ({-slope} * {rng.choice(['gap', 'abs(gap)'])}).astype(x.dtype)",
        f"s = x @ w.astype(x.dtype) @ x.T{'' if 'bias' in masked else ' + bias'}",
        f"s = ({masked}){'' if scale == 1 else f' * {scale}'}",
        rng.choice(["return jax.nn.softmax(s) @ x"] * 3 + ["return jax.nn.logsumexp(s, 1)", "return s.max(1)"]),
    ]
    program = Program(lines, x, Data("boolean") if is_padded else None, is_differentiable=not is_extreme)
    is_finite = fill != "-inf"
    # A bias that rises without end outweighs any finite fill in time.
    is_outgrown = is_finite and slope > 0 and "abs" not in lines[3]
    program.may_stop, program.may_limit = is_finite and is_extreme, is_outgrown
    if is_outgrown or program.may_stop or (is_finite and "max(1)" in lines[-1]):
        program.refusals.add(Reason.FUTURE)
    return program


def rankings(rng):
    """Scores are whole numbers, so they tie often, and rounding decides nothing."""
    fill, count = rng.choice(["inf", "inf", "1e4", "1e9"]), rng.choice([1, 2, 3, 6])
    window = rng.choice(
        [
            *["(gap >= 0) & (gap < 5)", "abs(gap) <= 2", "t[:, None] // 4 == t // 4", "(gap > 0) & (gap < 3)"],
            *["(gap >= 0) & ((gap < 3) | (t < 2))", "(gap >= -1) & (gap < 7) & (gap % 2 == 0)"],
        ]
    )
    top = f"lax.top_k(s, {count})"
    result = rng.choice(["s.argmax(1)", "(-s).argmin(1)", "s.T.argmax(0)", "x[s.argmax(1)]", top, top, f"x[{top}[1]]"])
    x = Data(rng.choice(["f32"] * 4 + ["bf16", "f16"]), rng.choice(["normal"] * 8 + ["masked", "large", *EXTREMES]))
    is_padded = rng.random() < 0.3
    lines = [
        "t = jnp.arange(len(x))",
        "gap = t[:, None] - t",
        f"seen = ({window})" + (" & d" if is_padded else ""),
        "v, u = jnp.round(2 * x[:, 0]), jnp.round(2 * x[:, 1])",
        f"s = jnp.where(seen, {rng.choice(['u', 'jnp.where(v[:, None] > 0, u, v)'])}, -{fill})",
        f"return {result}",
    ]
    return Program(lines, x, Data("boolean") if is_padded else None, may_stop=not x.is_ordinary)
