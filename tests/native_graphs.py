"""Run functions on the native compiler between guard pages, and draw random ones for both back ends.

python tests/native_graphs.py START STOP
"""

import ctypes
import mmap
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from onnx_graphs import in_onnx

from pulsejax._lower.native import executable, machine
from pulsejax._lower.native.target import Target
from pulsejax._lower.native.weights import Weights


def tiled_for(vector_bytes, registers):
    """This machine, with the tiles of another. LLVM splits vectors that are too wide."""
    return type("Tiled", (Target,), {"vector_bytes": vector_bytes, "registers": registers})(*machine.host())


TARGETS = [tiled_for(32, 16), tiled_for(64, 32), tiled_for(16, 32)]


def guarded(x, at_end):
    """A copy that touches a page on which any access is fatal."""
    x, page = np.asarray(x), mmap.PAGESIZE
    size = -(-x.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in 0, page + size:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    start = page + size - x.nbytes if at_end else page
    copy = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def native(fn, *args, updates=0, target=None):
    """The leaves of `fn(*args)`, of which the first `updates` are written over the first arguments."""
    graph = executable.trace(lambda *xs: jax.tree.leaves(fn(*xs)), [], args)
    built = executable.build(graph, Weights(), (), updates, target)
    constants, runs = built.code.constants, []
    for at_end in True, False:
        garbage = [np.full(x.nbytes, 0xFF, np.uint8).view(x.dtype).reshape(x.shape) for x in built.types[len(args) :]]
        arrays = [guarded(x, at_end) for x in (*args, *garbage)]
        code = built.code._replace(constants=[guarded(x, at_end) for x in constants])
        scratch = guarded(np.full(-(-code.scratch_bytes // 8), -1, np.int64), at_end)
        moved = executable.Executable(executable.Lowered(code, built.types, built.inputs), target or machine.host())
        moved.bound(arrays, scratch)()
        assert [x.tobytes() for x in arrays[updates : len(args)]] == [x.tobytes() for x in args[updates:]]
        runs.append([np.array(x) for x in (*arrays[:updates], *arrays[len(args) :])])
    assert [x.tobytes() for x in runs[0]] == [x.tobytes() for x in runs[1]]
    return runs[0]


def assert_matches(fn, *args, tolerance=1e-5, run=native, **options):
    with jax.default_device(jax.devices("cpu")[0]):  # a GPU orders NaN in its own way
        expected = jax.tree.leaves(jax.jit(fn)(*args))
    for k, (found, wanted) in enumerate(zip(run(fn, *args, **options), map(np.asarray, expected), strict=True)):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"output {k}"
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(found, wanted, f"output {k}")
        else:
            found, wanted = (x.astype(complex if x.dtype.kind == "c" else float) for x in (found, wanted))
            scale = abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(found, wanted, 0, tolerance * scale, err_msg=f"output {k}")


class Draw:
    """Each method takes an array and the others so far, and applies one random operation."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def size(self):
        return self.pick([1, 2, 3, 4, 5, 8, 9, 16, 19, 33])

    def weights(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def like(self, shape, arrays):
        """An earlier array made to fit, or a constant."""
        fitting = [y for y in arrays if y.size == np.prod(shape)]
        return self.pick(fitting).reshape(shape) if fitting and self.number(0, 3) else self.weights(*shape)

    def index(self, arrays, *shape):
        return self.pick([self.rng.integers(-3, 12, shape, np.int32), jnp.resize(self.indices, shape)])

    def unary(self, x, arrays):
        return self.pick([jnp.tanh, jax.nn.sigmoid, jnp.abs, jnp.sin, jax.nn.relu, lambda x: 0.5 - x])(x)

    def binary(self, x, arrays):
        y = self.like([self.pick([n, n, n, 1]) for n in x.shape], arrays)
        return self.pick([jnp.add, jnp.subtract, jnp.maximum, lambda x, y: x * jnp.tanh(y)])(x, y)

    def transpose(self, x, arrays):
        return x.transpose(self.rng.permutation(x.ndim))

    def reshape(self, x, arrays):
        shape, rest = [], x.size
        for _ in range(self.number(0, 2)):
            shape.append(self.pick([k for k in range(1, rest + 1) if rest % k == 0]))
            rest //= shape[-1]
        return x.reshape(*shape, rest)

    def cut(self, x, arrays):
        return x[tuple(slice(self.number(0, n // 2), None, self.pick([1, 1, 1, 2, 3, 5, -1])) for n in x.shape)]

    def pad(self, x, arrays):
        config = [(self.number(-(n // 3), 2), self.number(-(n // 3), 2), self.pick([0, 0, 0, 1, 2])) for n in x.shape]
        return lax.pad(x, np.float32(0.5), config)

    def join(self, x, arrays):
        return self.pick([jnp.concatenate, jnp.stack])([x, self.like(x.shape, arrays)], self.number(0, x.ndim - 1))

    def reduce(self, x, arrays):
        axes = tuple(axis for axis in range(x.ndim) if self.number(0, 1))
        return self.pick([jnp.mean, jnp.max, jnp.min])(x, axes, keepdims=True)

    def dot(self, x, arrays):
        summed, batch = np.split(self.rng.permutation(x.ndim)[: self.number(1, 3)], [self.number(1, 2)])
        shape = [*(x.shape[axis] for axis in (*summed, *batch)), self.size()]
        order = self.rng.permutation(len(shape))
        places = np.argsort(order).tolist()
        y = self.like([shape[axis] for axis in order], arrays)
        numbers = (summed.tolist(), places[: len(summed)]), (batch.tolist(), places[len(summed) : -1])
        return lax.dot_general(x, y, numbers) / np.prod(shape[: len(summed)]) ** 0.5

    def convolve(self, x, arrays):
        x = x.reshape((1,) * (3 - x.ndim) + x.shape)
        order, spatial = tuple(self.rng.permutation(x.ndim).tolist()), x.ndim - 2
        channels = x.shape[order[1]]
        groups = self.pick([k for k in range(1, channels + 1) if channels % k == 0])
        taps = [self.number(1, 5) for _ in range(spatial)]
        kernel = self.like([groups * self.pick([1, 2, 9]), channels // groups, *taps], arrays)
        strides, spreads, dilations = ([self.pick([1, 1, 2, 3]) for _ in taps] for _ in range(3))
        padding = [(self.number(0, 6), self.number(0, 6)) for _ in taps]
        numbers = lax.ConvDimensionNumbers(order, tuple(range(x.ndim)), tuple(self.rng.permutation(x.ndim).tolist()))
        return lax.conv_general_dilated(x, kernel, strides, padding, spreads, dilations, numbers, groups) / 4

    def pool(self, x, arrays):
        sizes, strides = ([self.pick([1, 1, 2, 3]) for _ in x.shape] for _ in range(2))
        return lax.reduce_window(x, *self.pick([(0.0, lax.add), (-np.inf, lax.max)]), sizes, strides, "SAME")

    def window(self, x, arrays):
        return lax.dynamic_slice(x, list(self.index(arrays, x.ndim)), [self.number(1, n) for n in x.shape])

    def update(self, x, arrays):
        piece = self.like([self.number(1, n) for n in x.shape], arrays)
        return lax.dynamic_update_slice(x, piece, list(self.index(arrays, x.ndim)))

    def take(self, x, arrays):
        axis, mode = self.number(0, x.ndim - 1), self.pick(["clip", "fill"])
        if self.number(0, 1):
            return jnp.take(x, self.index(arrays, self.size()), axis, mode=mode, fill_value=2)
        return jnp.take_along_axis(x, self.index(arrays, *x.shape), axis, mode=mode, fill_value=2)

    def put(self, x, arrays):
        at = (slice(None),) * self.number(0, x.ndim - 1) + (self.index(arrays, self.size()),)
        change = getattr(jnp.asarray(x).at[at], self.pick(["add", "max"]))
        return change(self.like(x[at].shape, arrays), mode=self.pick(["clip", "drop"]))

    def along(self, x, arrays):
        fns = [jnp.sort, jax.nn.softmax, lambda x, axis: lax.cumsum(x, axis, reverse=True) / 4, lax.cummax]
        return self.pick(fns)(x, axis=self.number(0, x.ndim - 1))

    def body(self, x, arrays):
        """A few more operations, the same at every call, that give back an array like `x`."""
        seed = self.number(0, 2**31)

        def fn(y, *more):
            inner = Draw(seed)
            inner.indices = self.indices
            return inner.like(x.shape, inner.grow([*arrays[-2:], *more, y], 3, has_control=False)[-3:]) + 0 * x

        return fn

    def scan(self, x, arrays):
        first, second = self.body(x[0], arrays), self.body(x[0], arrays)

        def step(carry, row):
            new = jnp.tanh(first(carry[1], row, carry[0]))
            return (new, carry[0]), second(carry[0], new)

        carry, rows = lax.scan(step, (x[0], x[-1]), x, reverse=bool(self.number(0, 1)))
        return rows + carry[1]

    def branch(self, x, arrays):
        return lax.switch(self.index(arrays) % 3, [self.body(x, arrays), self.body(x, arrays), lambda y: y], x)

    def loop(self, x, arrays):
        fn = self.body(x, arrays)
        return lax.fori_loop(0, self.indices[0] % 4, lambda _, y: jnp.tanh(fn(y)), x)

    def grow(self, arrays, count, has_control=True):
        kinds = [self.unary, self.binary, self.binary, self.binary, self.transpose, self.reshape, self.cut, self.pad]
        kinds += [self.join, self.reduce, self.dot, self.dot, self.convolve, self.pool, self.window, self.update]
        kinds += [self.update, self.take, self.put, self.along]
        kinds += [self.scan, self.branch, self.loop] if has_control else []
        for _ in range(count):
            x = jnp.atleast_1d(self.pick(self.pick([arrays[-1:], arrays[-3:], arrays])))
            y = jnp.asarray(self.pick(kinds)(x, arrays))
            arrays = [*arrays, y] if 0 < y.size < 6000 and y.ndim < 5 else arrays
        return arrays


def check_random(seed, run=native):
    draw = Draw(seed)
    shapes = [[draw.size() for _ in range(draw.number(1, 3))] for _ in range(2)]
    inputs = [draw.weights(*shape) for shape in (shapes[0], *shapes)]

    def fn(first, second, x, indices):
        draw = Draw((seed, 1))
        draw.indices = indices
        arrays = draw.grow([first, second, x], 14)
        states = [draw.like(shapes[0], arrays) for _ in range(2)]
        return *states, draw.pick(arrays), *arrays[-2:]

    indices = draw.rng.integers(-3, 12, 7, np.int32)
    assert_matches(fn, *inputs, indices, tolerance=1e-4, run=run, updates=2, target=TARGETS[seed % len(TARGETS)])


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        for run in native, in_onnx:
            try:
                check_random(seed, run)
            except Exception as error:
                print(f"seed {seed}, {run.__name__}: {error!r:.300}", flush=True)
        jax.clear_caches()
    print("done")
