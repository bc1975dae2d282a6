"""Callers of the two exports, as a user would write them. Each gives the joined outputs, or raises `Flagged`."""

import ctypes
import itertools
import json
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax import Flag


class Flagged(Exception):
    def __init__(self, flags):
        super().__init__(repr(Flag(flags)))
        self.flags = Flag(flags)


def _cut(xs, axes, pulses, start, stop):
    """`start` and `stop` count the first input's frames."""
    spans = [slice(start * pulse // pulses[0], stop * pulse // pulses[0]) for pulse in pulses]
    return [np.asarray(x)[(slice(None),) * axis + (span,)] for x, axis, span in zip(xs, axes, spans)]


class OnnxStream:
    def __init__(self, path):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.about = {key: json.loads(x) for key, x in self.session.get_modelmeta().custom_metadata_map.items()}
        self.reset()

    def reset(self):
        kinds = {"float": "float32", "double": "float64"}
        states = [x for x in self.session.get_inputs() if x.name.startswith("state_")]
        self.state = {x.name: np.zeros(x.shape, kinds.get(x.type[7:-1], x.type[7:-1])) for x in states}

    def call(self, *chunks, **controls):
        from onnxruntime import OrtValue

        def given(x):  # NumPy's own types have no bfloat16
            x = np.array(x, order="C")
            if x.dtype == jnp.bfloat16:
                return OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(np.uint16), 16)
            return OrtValue.ortvalue_from_numpy(x)

        def taken(y):
            if y.element_type() != 16:
                return y.numpy()
            content = ctypes.string_at(y.data_ptr(), y.tensor_size_in_bytes()) if all(y.shape()) else b""
            return np.frombuffer(content, jnp.bfloat16).reshape(y.shape())

        feed = {f"input_{k}": x for k, x in enumerate(chunks)} | self.state | controls
        values = {name: given(x) for name, x in feed.items()}
        *results, flags = map(taken, self.session.run_with_ort_values(None, values))
        outputs, self.state = results[: -len(self.state)], dict(zip(self.state, results[-len(self.state) :]))
        if flags:
            assert all(y.shape[axis] == 0 for y, axis in zip(outputs, self.about["out_axes"]) if axis is not None)
            raise Flagged(int(flags))
        return outputs

    def whole(self, *xs, **controls):
        self.reset()
        axes, pulses = self.about["in_axes"], self.about["pulse"]
        starts = range(0, np.shape(xs[0])[axes[0]] + 1, pulses[0])
        pieces = [self.call(*_cut(xs, axes, pulses, start, start + pulses[0]), **controls) for start in starts]
        columns = zip(self.about["out_axes"], *pieces)
        return [ys[-1] if axis is None else np.concatenate(ys, axis) for axis, *ys in columns]


class LibraryStream:
    """It knows only the header. Its memory starts as NaN, and each output is followed by bytes that must not change."""

    def __init__(self, folder, name="model"):
        subprocess.run(["cc", "-shared", "-o", folder / f"{name}.so", folder / f"{name}.o", "-lm"], check=True)
        library, text = ctypes.CDLL(folder / f"{name}.so"), (folder / f"{name}.h").read_text()
        self.macros = dict(re.findall(rf"#define {name.upper()}_(\w+)(?:\(frames\))? (.*)", text))
        self.function = lambda suffix: getattr(library, f"{name}_{suffix}")
        self._block = np.full(self.function("size")() + 64, 0xFF, np.uint8)
        self.memory = ctypes.c_void_p(self._block.ctypes.data + -self._block.ctypes.data % 64)
        self.function("reset")(self.memory)

    def number(self, macro):
        return int(self.macros[macro].split()[0])

    def _frame(self, what):
        dtype = jnp.dtype(self.macros[f"{what}_TYPE"].split()[2])
        shape = json.loads(f"[{re.search('{(.*)}', self.macros[f'{what}_SHAPE'])[1]}]")
        return shape[:-1] if dtype.kind == "c" else shape, dtype

    def _call(self, suffix, frames, *args):
        rooms, outputs = [], []
        for k in range(self.number("OUTPUTS")):
            formula = re.sub(r"\w+_PULSE", self.macros["PULSE"], self.macros[f"OUTPUT_{k}_ROOM"])
            rooms.append(eval(formula.replace("(size_t)", "").replace("/", "//"), {"frames": frames}))
            shape, dtype = self._frame(f"OUTPUT_{k}")
            outputs.append(np.ones((rooms[k] + 1, *shape), dtype))
        counts = np.full(len(outputs), -1, np.int32)
        flags = self.function(suffix)(self.memory, *args, _pointers(outputs), counts.ctypes)
        assert all(0 <= n <= room and (y[n:] == 1).all() for y, n, room in zip(outputs, counts, rooms))
        if flags:
            raise Flagged(flags)
        return [y[:n] for y, n in zip(outputs, counts)]

    def push(self, *pieces):
        pieces = [np.ascontiguousarray(x) for x in pieces]
        return self._call("push", len(pieces[0]), _pointers(pieces), len(pieces[0]))

    def close(self):
        return self._call("close", 0)

    def set(self, control, value):
        return self.function(f"set_{control}")(
            self.memory, np.array(value, self._frame(f"CONTROL_{control}")[1]).ctypes
        )

    def whole(self, *xs, **controls):
        """Time is first. Pieces are of uneven sizes, and some are empty."""
        self.function("reset")(self.memory)
        for control, value in controls.items():
            self.set(control, value)
        pulses = [self.number(f"INPUT_{k}_PULSE") for k in range(len(xs))]
        unit = pulses[0] // np.gcd.reduce(pulses)
        cuts = [0, *(min(n * unit, len(xs[0])) for n in (1, 1, 7, 8, 2 * pulses[0] + 9)), len(xs[0])]
        pieces = [self.push(*_cut(xs, [0] * len(xs), pulses, *span)) for span in itertools.pairwise(cuts)]
        return [np.concatenate(ys) for ys in zip(*pieces, self.close())]


def _pointers(arrays):
    return (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))


def as_offline(model, outputs, expected):
    """A library's outputs, with time moved back. Its header does not tell a scalar frame from one element."""
    axes = jax.tree.leaves(model.out_axes, is_leaf=lambda axis: axis is None)
    moved = []
    for y, axis, like in zip(outputs, axes, expected):
        shape = np.shape(like)
        moved.append(
            y.reshape(shape)
            if axis is None
            else np.moveaxis(y.reshape(len(y), *shape[:axis], *shape[axis + 1 :]), 0, axis)
        )
    return moved
