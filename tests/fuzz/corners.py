"""Programs with rare parameters, loops and callbacks, custom derivatives, and Python that reads the length."""

from pulsejax import Reason

from .data import EXTREMES, Data, is_float
from .expressions import Expressions, real_dtype
from .program import Program


def _window(rng, program, constant):
    size = rng.randint(1, 4)
    shape = f"({size},), ({rng.choice([1, 2])},), [({rng.randint(-1, 3)}, {rng.randint(0, 2)})]"
    shape += f", ({rng.choice([1, 1, 2])},), ({rng.choice([1, 1, 2])},)"
    # Each is associative and commutative, so that the order in which XLA combines a window does not matter.
    combine = rng.choice(["lax.add", "lax.max", "lax.min", "lax.mul", "jnp.logaddexp", "lambda a, b: a + b + a * b"])
    program.refusals.add(Reason.NO_RULE)
    if rng.random() < 0.3:
        both = "lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1]))"
        return f"lax.reduce_window((v, u), ({program.x.dtype}(0), {constant}), {both}, {shape})"
    return f"lax.reduce_window(v, {constant}, {combine}, {shape})"


def _cumulative(rng, program, constant):
    frames = rng.choice(["v", "v[2:]", f"jnp.pad(v, (2, 1), constant_values={constant})", "v[1::2]"])
    return f"lax.cum{rng.choice(['sum', 'max', 'min', 'logsumexp', 'logsumexp'])}({frames})"


def _associative(rng, program, constant):
    program.lengths = (rng.choice([37, 1000]),)
    program.x = program.x._replace(kind=rng.choice(["normal", "positive", "constant", "offset"]))
    if rng.random() < 0.3:
        program.refusals |= {Reason.NO_RULE, Reason.FUTURE, Reason.TRACE}
        combined = rng.choice(["a / 2 + b", "b - a", "jnp.maximum(a, b) + 1", "b - a.sum() / 9"])
        return f"lax.associative_scan(lambda a, b: {combined}, v)"
    return f"lax.associative_scan({rng.choice(['jnp.add', 'jnp.add', 'jnp.maximum', 'lambda a, b: b'])}, v)"


def _scatter(rng, program, constant):
    place = rng.choice(["::2", "1:3", "-2:", "jnp.array([1, 2])", "jnp.arange(len(v) // 2) * 2", "3:"])
    applied = rng.choice(["jnp.real", "jnp.negative", "jnp.square", f"lambda _: {constant}"])
    program.refusals.add(Reason.NO_RULE)
    change = rng.choice([f"apply({applied})", f"{rng.choice(['set', 'add', 'multiply', 'min', 'max'])}({constant})"])
    return f"v.at[{place}].{change}"


def _product(rng, program, constant):
    kind = rng.choice(["None", "f32", "i32", "bf16", "f16"])
    if kind != "None":
        program.refusals.add(Reason.NO_RULE)
    operands = rng.choice(["x.T, x", "x, (4 * w).astype(x.dtype)", "v, u"])
    return f"lax.dot({operands}, preferred_element_type={kind})"


def _padding(rng, program, constant):
    padded = f"lax.pad(v, {constant}, [({rng.randint(-2, 3)}, {rng.randint(-2, 3)}, {rng.randint(0, 2)})])"
    return f"1 / {padded}" if is_float(program.x.dtype) else padded


def _reduction(rng, program, constant):
    program.may_stop = not program.x.is_ordinary
    wide = "(x[:, :, None] * jnp.linspace(1, 9, 32).astype(x.dtype)).reshape(len(x), -1)"
    if rng.random() < 0.3:
        program.settings["default_matmul_precision"] = rng.choice(["bfloat16", "F16_F16_F16"])
    return rng.choice(
        [f"{wide}.{name}(1)" for name in ("sum", "mean")]
        + [f"v.{name}(initial={constant})" for name in ("max", "min", "sum")]
        + ["(v.max(), v.argmin(), lax.cummax(v[1:]))", "(jnp.cumsum(v), v.sum(), lag(v, 2))"]
    )


def parameters(rng):
    dtype, settings = real_dtype(rng)
    x = Data(dtype, rng.choice(["normal"] * 8 + ["opens low"] * 2 + EXTREMES))
    program = Program(["v, u = x[:, 0], x[:, 1]"], x, settings=settings)
    if rng.random() < 0.15:
        program.settings |= {"numpy_dtype_promotion": "strict", "numpy_rank_promotion": "raise"}
    form = rng.choice([_window, _cumulative, _associative, _scatter, _product, _padding, _reduction])
    constant = Expressions(rng, {}, extreme=rng.random() < 0.3).constant(dtype)
    program.lines.append(f"return {form(rng, program, constant)}")
    return program


def absent(rng):
    """Work that hangs or raises on anything but a real frame, all of which are positive."""
    fragile = rng.choice(["doublings", "doublings", "host_log", "checked_root"])
    frames = rng.choice(["v", "v[2:]", "(v[1:] + v[:-1])", "jnp.pad(v, (2, 1), constant_values=1)", "v[::2]"])
    mapped = rng.choice([f"jax.vmap({fragile})", f"(lambda v: lax.map({fragile}, v))"])
    uses = [
        f"{mapped}({frames})",
        f"lag({mapped}({frames}), 2)",
        f"v * {fragile}({frames}[{rng.choice([0, 3, 6])}])",
        f"{fragile}({frames}{rng.choice(['[-1]', '.sum()', '.min()'])})",
        f"lax.scan(lambda h, a: (h / 2 + {fragile}(a),) * 2, f32(0), {frames})[1]",
        f"lax.cond({rng.choice(['v[0]', 'v[5]', 'abs(w[0, 0])'])} < 0, lambda: lag({mapped}(-v)), lambda: v)",
        f"lax.map(lambda a: lax.cond(a > 1, lambda: {fragile}(a - 1), lambda: a), {frames})",
    ]
    use = rng.choice(uses)
    may_refuse = fragile != "doublings" or use.startswith("lax.cond")
    refusals = {Reason.NO_RULE, Reason.EFFECT} if may_refuse else set()
    return Program(["v = x[:, 0]", f"return {use}"], Data("f32", "positive"), refusals=refusals)


def gradients(rng):
    system = "(w @ w.T + jnp.eye(2))"
    solves = [
        f"jnp.linalg.solve({system}, x.T).T",
        f"jax.vmap(lambda v: jnp.linalg.solve({system} + jnp.outer(v, v), v + 1))(x)",
        f"jax.scipy.linalg.cho_solve((jnp.linalg.cholesky({system}), True), x.T).T",
        f"x @ jnp.linalg.inv({system})",
    ]
    forward = rng.choice(["x", "jnp.round(x)", "jnp.tanh(x)", "jnp.cumsum(x, 0)", "x + lag(x)"])
    backward = rng.choice(
        ["-g", "g * jnp.cos(x)", "g * jnp.cos(x)", "lag(g)", "g / len(g)", "g * (0.5 if len(g) > 30 else 1.0)"]
    )
    custom = f"{rng.choice(['with_jvp', 'with_vjp'])}(lambda x: {forward}, lambda x, g: {backward})"
    kink = rng.choice(["jax.nn.relu", "jax.nn.relu6", "abs", "jax.nn.softplus", "lax.stop_gradient", "jnp.sinc"])
    band = "(abs(jnp.arange(len(x))[:, None] - jnp.arange(len(x))) < 3)"
    singular = rng.choice(["jnp.log", "jnp.sqrt", "lax.rsqrt", "jnp.reciprocal"])
    customs = [f"{custom}(x @ w)", f"{custom}(x[1:] @ w)[1:]"]
    factor = rng.choice(["3", "len(x)", "(1 + (len(x) > 30))"])
    inner = f"{rng.choice(['with_jvp', 'with_vjp'])}(jnp.tanh, lambda v, g: g / {factor})"
    per_frame = [rng.choice([f"lax.map({inner}, x @ w)", f"x * {inner}(x[0] @ w)", f"{inner}((x @ w).sum(0))"])]
    extreme, tied = rng.choice(["max", "min"]), "with_jvp(jnp.sign, lambda x, g: g)(x - 0.8)"
    worst, taps = "-np.inf" if extreme == "max" else "np.inf", rng.choice([3, 16, 21])
    ties = [
        f"{tied}.{extreme}({rng.choice([0, None])})",
        f"jnp.ones((3, 2)).at[jnp.arange(len(x)) % 3].{extreme}({tied})",
        f"lax.reduce_window({tied}, {worst}, lax.{extreme}, ({taps}, 1), (1, 1), 'SAME')",
        f"jnp.where({band} | (jnp.arange(len(x)) < 2), {tied} @ {tied}.T, {worst}).{extreme}(1)",
    ]
    use = rng.choice(
        [
            rng.choice(solves),
            rng.choice(ties),
            *customs,
            *per_frame,
            f"({kink}(x @ w @ x.T) * {band}) @ x + 1",
            f"{singular}(x[2:] + x[:-2]) @ w",
            f"lax.map(lambda v: {singular}(abs(v - 1)) @ w, x[2:])",
            f"jnp.where({band} | (jnp.arange(len(x)) < 6), w[0, 0] * {singular}(x @ x.T), 0) @ x",
            f"lag({singular}(x[2:] * x[:-2] * (1 + w[0] ** 2)), 2)",
            f"lax.scan(lambda h, v: ({kink}(h @ w + {singular}(v)),) * 2, w[0], x[1:])[{rng.randint(0, 1)}]",
        ]
    )
    program = Program([f"return {use}"], Data("f32", "positive"), interface=rng.choice(["grad", "grad of steps"]))
    program.weight_scale = rng.choice([1, 1, 0])
    if "len" in use and use in per_frame:
        program.refusals.add(Reason.GRADIENT)
    if use in customs and any(word in forward + backward for word in ("cumsum", "lag", "len")):
        program.refusals.add(Reason.GRADIENT)
    return program


def lengths(rng):
    """Python that reads the length, run at a length where that matters."""
    length, pulse = rng.choice([6, 13, 37, 61, 100, 290, 1000, 4640]), 4
    near = length - rng.randint(1, 5)
    test = rng.choice([f"== {length}", f"> {near}", f"< {length + 2}", f"% {near} == {length % near}"])
    uses = [f"2 * x if len(x) {test} else x", f"lag(x, 2 if len(x) {test} else 1)", f"x[:{near}]", f"x[{near}:]"]
    uses.append(f"jnp.pad(x, ((0, max(0, {length + rng.choice([-3, 3])} - len(x))), (0, 0)))")
    uses.append(f"(lambda gain: lax.map(lambda v: on_host(lambda v: gain * v, v), x))(1 + (len(x) {test}))")
    if length <= 1000:
        seen = f"(lambda i, j: (j <= i) & (i - j < 3) & (i // {near} == j // {near}))(*np.ogrid[: len(x), : len(x)])"
        uses.append(f"jax.nn.softmax(jnp.where({seen}, x @ x.T, -inf)) @ x")
    use = rng.choice(uses)
    if rng.random() < 0.3:
        pulse, rate = rng.choice([(10, 100), (160, 100), (4, 49), (10, 44.1)])
        misrounded = [n for n in range(pulse, 300 * pulse, pulse) if int(n / (pulse * rate) * rate) != n // pulse]
        length = rng.choice([*misrounded[:5], 7 * pulse])
        use = f"x[: int(len(x) / {pulse * rate} * {rate}) * {pulse}].reshape(-1, {pulse}, 2).mean(1)"
    refusals = {Reason.TRACE, Reason.FUTURE, Reason.MEMORY, Reason.NO_RULE}
    interface = rng.choice(["stream", "stream", "stream", "whole"])
    return Program(
        [f"return {use}"], pulse=pulse, lengths=(length,), interface=interface, refusals=refusals, may_stop=True
    )
