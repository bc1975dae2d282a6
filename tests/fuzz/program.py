"""A drawn program: its source, its input, and the refusals that it has earned."""

import contextlib
import dataclasses
import linecache
import re

import jax
import jax.numpy as jnp
import numpy as np

from pulsejax import Reason

from . import structure, vocabulary
from .data import DTYPES, Data


@dataclasses.dataclass
class Program:
    """The body of `fn(w, x, d)`, for a weight `w[2, 2]` and streams `x[time, 2]` and, if it is used, `d[time]`."""

    lines: list[str]
    x: Data = dataclasses.field(default_factory=Data)
    d: Data | None = None
    pulse: int = 4
    lengths: tuple[int, ...] = ()
    max_length: int | None = None
    weight_scale: float = 1.0
    settings: dict = dataclasses.field(default_factory=dict)  # JAX context managers by name, and their arguments
    interface: str = ""
    clock: int = 0  # the frames that a late clock skips
    checks_dependence: bool = False
    is_differentiable: bool = False
    refusals: set[Reason] = dataclasses.field(default_factory=set)  # the reasons that bind may give
    may_stop: bool = False  # whether its data or its length may be refused as it runs
    may_limit: bool = False  # whether it may get a max_length that it did not ask for
    kind: str = ""
    seed: int = 0

    def __str__(self):
        shown = ["x", "d", "pulse", "lengths", "max_length", "settings", "interface", "clock"]
        facts = ", ".join(f"{name}={value}" for name in shown if (value := getattr(self, name)))
        return "\n    ".join([f"  {facts}", *self.lines])

    def function(self, first_position=0):
        """`fn`, in which `positions(x)` counts from `first_position`."""

        def positions(x):
            return jnp.arange(len(x)) + first_position if first_position else jnp.arange(len(x))

        source = "\n    ".join(["def fn(w, x, d=None):", *self.lines]) + "\n"
        file = f"program_{self.seed}.py"
        linecache.cache[file] = (len(source), None, source.splitlines(True), file)
        names = {**vars(structure), **vars(vocabulary), **DTYPES, "positions": positions, "__name__": "program"}
        exec(compile(source, file, "exec"), names)
        return names["fn"]

    def mentions(self, name):
        return any(re.search(rf"\b{name}\b", line) for line in self.lines)

    def arguments(self, length):
        rng = np.random.default_rng([self.seed, length])
        w = (self.weight_scale * np.random.default_rng(self.seed).uniform(-0.8, 0.8, (2, 2))).astype(np.float32)
        valid = rng.choice([rng.random(length) < 0.7, np.arange(length) < 0.8 * length, np.arange(length) > length / 4])
        x = self.x.sample(rng, (length, 2), valid)
        return (w, x) if self.d is None else (w, x, self.d.sample(rng, (length,), valid))

    @contextlib.contextmanager
    def configured(self):
        with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
            for name, value in self.settings.items():
                stack.enter_context(getattr(jax, name)(value))
            yield
