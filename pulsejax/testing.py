"""Check that a function streams as it runs offline."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax._errors import PulsifyError, Reason
from pulsejax._events import Coordinates, Hits, Picked
from pulsejax._runtime.model import Model
from pulsejax._runtime.pulsed import pulsify


def assert_streams(
    fn: Callable[..., Any],
    *args: Any,
    pulse: Any = 8,
    in_axes: Any = 0,
    max_length: int | None = None,
    length_multiple: int = 1,
    lengths: Iterable[int] | None = None,
    tolerance: float | None = None,
    gradients: bool = True,
) -> Model:
    """Compare `Stream` on each engine, `step` and `end`, and `pulsed(...)` with `fn`, and return the bound model.

    The streamed arguments are cut, or repeated, to each of `lengths`: by default their own and a few awkward ones.
    Pushes have ragged sizes, and the frames after the end hold NaN. Integers must be equal. Floats may differ by
    `tolerance * (1 + abs(expected))`, where the default is 2e-4 for float32.

    With `gradients`, those of `pulsed(...)` in the float inputs and weights are compared too, at the longest length and
    relative to each one's largest element. That is skipped where `fn` has no finite gradient, or pulsejax refuses it.

    Raises `AssertionError` naming the first output and frame that differ, or `PulsifyError` if `fn` is refused.

    >>> assert_streams(lambda x: x[1:] - x[:-1], jnp.arange(10.0), pulse=4).delay
    1
    """
    transform = pulsify(pulse=pulse, in_axes=in_axes, max_length=max_length, length_multiple=length_multiple)
    pulsed = transform(fn)
    model = pulsed.bind(*args)
    check = _Check(model, *model._planned.signature.split(fn, args, {}), tolerance)
    given = check.signature.length(check.data)
    wanted = check.awkward(given) if lengths is None else [n // model._planned.unit for n in lengths]
    expected = {n: results for n in wanted if (results := check.offline(n, must_run=lengths is not None or n == given))}
    engines = model._engines.usable()
    for n, results in expected.items():
        for engine in engines:
            check.compare(f"Stream on {engine}", n, check.pushed(n, engine), results)
        if n * model._planned.unit >= model.min_length:
            check.compare("step and end", n, check.stepped(n), results)
    longest = max(expected)
    whole_args, _, _ = check.signature.arguments(*check.weights, *check.cut(0, longest))
    check.compare("pulsed(...)", longest, check.leaves(pulsed(*whole_args)), expected[longest])
    if gradients:
        check.compare_gradients(transform, longest)
    return model


class _Check:
    """Lengths are in the plan's units."""

    def __init__(self, model: Model, weights: Sequence[Any], data: Sequence[Any], tolerance: float | None) -> None:
        self.model, self.planned, self.signature = model, model._planned, model._planned.signature
        self.weights, self.tolerance, self.pulse = weights, tolerance, model._planned.plan.pulse
        self.data = [port.accept(x, on_host=True) for port, x in zip(self.signature.ports, data, strict=True)]
        if not self.signature.length(self.data):
            raise PulsifyError("assert_streams needs at least one frame of example data.")
        self.step = jax.jit(lambda model, state, chunks: model.step(state, *chunks))
        self.end = jax.jit(lambda model, state, chunks, n: model.end(state, *chunks, length=n, return_state=True))

    def awkward(self, given: int) -> list[int]:
        plan = self.planned.plan
        flush = max((-(-out.delay // out.rate) for out in self.planned.outputs if out.axis is not None), default=0)
        memory = max((-(-size // plan.delays.rate(kept.value)) for kept, size in plan.sizes.items()), default=0)
        settled = max(flush + min(memory, 64) + 2, -(-plan.domain.shortest // self.pulse)) * self.pulse
        wishes = [1, plan.domain.shortest, self.pulse + 1, settled, settled + 2 * self.pulse - 1, given]
        return sorted({n for wish in wishes if (n := plan.domain.nearest(wish, 1)) <= plan.longest})

    def cut(self, start: int, stop: int) -> list[np.ndarray]:
        pairs = zip(self.signature.ports, self.data, strict=True)
        return [np.take(x, np.arange(start * port.unit, stop * port.unit), port.axis, mode="wrap") for port, x in pairs]

    def chunks(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return self.signature.chunk_tree.unflatten(arrays)

    def leaves(self, tree: Any) -> list[Any]:
        """One array, or None, for each output."""
        items = self.planned.out_tree.flatten_up_to(tree)
        return [
            np.asarray(y[0][: y.count]) if isinstance(y, (Hits, Picked)) else None if y is None else np.asarray(y)
            for y in items
        ]

    def offline(self, n: int, must_run: bool) -> list[Any] | None:
        try:
            return self.leaves(jax.jit(lambda *arrays: self.signature.call(*arrays))(*self.weights, *self.cut(0, n)))
        except (TypeError, ValueError, IndexError, AssertionError):
            if must_run:
                raise
            return None

    def joined(self, pieces: list[list[Any]]) -> list[Any]:
        columns = zip(self.planned.outputs, zip(*pieces, strict=True), strict=True)
        return [
            ys[-1] if out.axis is None else np.concatenate(ys, 0 if out.listing else out.axis) for out, ys in columns
        ]

    def pushed(self, n: int, engine: str) -> list[Any]:
        stream, pieces, start, rng = self.model.stream(engine=engine), [], 0, np.random.default_rng(n)
        while start < n:
            stop = min(
                n, start + int(rng.choice([0, 1, self.pulse, self.pulse, int(rng.integers(3 * self.pulse + 2))]))
            )
            pieces.append(self.leaves(stream.push(*self.chunks(self.cut(start, stop)))))
            start = stop
        return self.joined([*pieces, self.leaves(stream.close())])

    def stepped(self, n: int) -> list[Any]:
        state, pieces, (count, rest) = self.model.init(), [], divmod(n, self.pulse)
        for k in range(count):
            state, ys = self.step(self.model, state, self.chunks(self.cut(k * self.pulse, (k + 1) * self.pulse)))
            pieces.append(self.leaves(ys))
        last = self.cut(n - rest, n - rest + self.pulse)
        for port, x in zip(self.signature.ports, last, strict=True):
            if _is_inexact(x):
                port.frames(x, rest, None)[...] = np.nan
        state, ys = self.end(self.model, state, self.chunks(last), rest * self.planned.unit)
        self.model.check(state)
        pieces.append(self.leaves(ys))
        for k, out in enumerate(self.planned.outputs):
            for index, piece in enumerate(pieces if out.listing == Coordinates() else ()):
                piece[k] = piece[k] + (index * out.rate - out.delay) * (np.arange(piece[k].shape[1]) == out.axis)
        return [
            y if out.axis is None or out.listing else np.take(y, out.delay + np.arange(out.length(n)), out.axis)
            for out, y in zip(self.planned.outputs, self.joined(pieces), strict=True)
        ]

    def compare(self, how: str, n: int, found: Sequence[Any], expected: Sequence[Any]) -> None:
        outputs = jax.tree.leaves_with_path(self.planned.out_tree.unflatten(range(len(expected))))
        for (path, k), y, wanted in zip(outputs, found, expected, strict=True):
            out = self.planned.outputs[k]
            what = f"{how}, at length {n * self.planned.unit}: output{jax.tree_util.keystr(path)}"
            if y.shape != wanted.shape or (y.dtype != wanted.dtype and out.listing != Coordinates()):
                raise AssertionError(f"{what} is {y.dtype}{list(y.shape)}, not {wanted.dtype}{list(wanted.shape)}")
            wrong = np.argwhere(np.atleast_1d(self.differ(y, wanted)))
            if len(wrong):
                axis = 0 if out.listing else out.axis
                first = tuple(wrong[0 if axis is None else wrong[:, axis].argmin()].tolist())[: y.ndim]
                place = f"index {first}" if axis is None else f"frame {first[axis]} (index {first})"
                raise AssertionError(f"{what} differs first at {place}: {y[first]}, but offline gives {wanted[first]}")

    def compare_gradients(self, transform: Callable[..., Any], n: int) -> None:
        arrays = [*self.weights, *self.cut(0, n)]
        # A stored mask is part of the plan, so it stays concrete.
        free = {k: x for k, x in enumerate(arrays) if _is_inexact(x) and k not in self.planned.plan.pinned}

        def gradient(transform: Callable[..., Any]) -> dict[int, Any]:
            def loss(free: dict[int, Any]) -> Any:
                args, _, fn = self.signature.arguments(*(free.get(k, x) for k, x in enumerate(arrays)))
                return _projected(transform(fn)(*args))

            return jax.jit(jax.grad(loss))(free)

        try:
            expected = gradient(lambda fn: fn)
        except (TypeError, ValueError, NotImplementedError):
            return
        try:
            found = gradient(transform)
        except PulsifyError as refusal:
            if refusal.reason is Reason.GRADIENT:
                return
            raise
        args, _, fn = self.signature.arguments(*(found.get(k) for k in range(len(arrays))))
        named = {**{f"argument {k}": arg for k, arg in enumerate(args)}, "fn": fn}
        names = {
            id(x): name + jax.tree_util.keystr(path)
            for name, tree in named.items()
            for path, x in jax.tree.leaves_with_path(tree)
        }
        for k in free:
            y, wanted = np.asarray(found[k]), np.asarray(expected[k])
            is_defined = np.isfinite(wanted)
            scale = max(1.0, float(abs(wanted[is_defined]).max(initial=0)))
            if len(wrong := np.argwhere(self.differ(y, wanted, scale) & is_defined)):
                first = tuple(wrong[0].tolist())
                what = f"pulsed(...), at length {n * self.planned.unit}: the gradient in {names[id(found[k])]}"
                raise AssertionError(
                    f"{what} differs first at index {first}: {y[first]}, but offline gives {wanted[first]}"
                )

    def differ(self, y: np.ndarray, wanted: np.ndarray, scale: float = 1.0) -> np.ndarray:
        if not _is_inexact(wanted):
            return y != wanted
        tolerance = self.tolerance or max(
            2e-4 if jnp.finfo(y.dtype).bits <= 32 else 1e-9, 8 * float(jnp.finfo(y.dtype).eps)
        )
        return ~np.isclose(y.astype(complex), wanted.astype(complex), tolerance, tolerance * scale, equal_nan=True)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _projected(outputs: Any) -> jax.Array:
    """One number in which every float of the outputs has a weight of its own."""
    total, rng = jnp.zeros(()), np.random.default_rng(0)
    for y in filter(_is_inexact, map(jnp.asarray, jax.tree.leaves(outputs))):
        direction = rng.normal(size=y.shape)
        if jnp.iscomplexobj(y):
            direction = direction + 1j * rng.normal(size=y.shape)
        total += (y * np.asarray(direction).astype(y.dtype)).real.astype(total.dtype).sum()
    return total
