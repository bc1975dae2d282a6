"""A whole program as one LLVM module, whose entry is `void run(void **table)`.

The table holds the addresses of the caller's arrays, then of the scratch, then of the constants.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from pulsejax._lower.flat.expressions import Apply, Const, Expr, nodes
from pulsejax._lower.native import scratch
from pulsejax._lower.native.assembler import Function, Module, Value
from pulsejax._lower.native.kernels import ORIGIN, Kernel, Memory
from pulsejax._lower.native.loads import Load, Reduce
from pulsejax._lower.native.schedule import Schedule, schedule
from pulsejax._lower.native.steps import Control, Nest, Repeat, Step, Switch, While
from pulsejax._lower.native.stock import Weight
from pulsejax._lower.native.views import Buffer, View
from pulsejax._lower.native.weights import Weights

ENTRY = "run"
_INLINE_COST = 400  # in a loop, a cheaper nest is written out in place
_REGISTER_BYTES = 128  # and a smaller buffer is left to LLVM to keep in registers
_X86_MODE = 0x9FC0  # round to nearest, no traps, and denormals count as zero
_ARM_MODE = 1 << 24


class Part(NamedTuple):
    """One step at the top of the program, for reports. `cost` is the schedule's estimate, in issue slots."""

    description: str
    cost: float
    weight_bytes: int
    is_transform: bool = False
    rounds: int = 1


class Code(NamedTuple):
    text: str
    scratch_bytes: int
    constants: list[np.ndarray | Weight]
    parts: list[Part]


def _from_table(fn: Function, slot: int, buffer: Buffer) -> str:
    return fn.pure(f"load ptr, ptr {fn.pure(f'getelementptr ptr, ptr %table, i64 {slot}')}")


class Site(NamedTuple):
    """Where a program goes; only `ENTRY` is seen outside. `locate` gives the address for a slot of the table."""

    module: Module
    name: str = ENTRY
    locate: Callable[[Function, int, Buffer], str] = _from_table


def generate(steps: list[Step], externals: Sequence[Buffer], site: Site, weights: Weights, is_timed: bool) -> Code:
    """If `is_timed`, the last of `externals` is an int64 for each step, to which its ticks are added."""
    return _Generator(site, weights).program(steps, externals, is_timed)


class _Generator:
    def __init__(self, site: Site, weights: Weights) -> None:
        self._site, self._target, self._weights, self._module = site, site.module.target, weights, site.module
        self._fn = Function(self._module)
        self._plans: dict[Nest, Schedule] = {}
        self._slots: dict[Buffer, int] = {}
        self._offsets: dict[Buffer, int] = {}
        self._local: dict[Buffer, str] = {}
        self._scratch = Buffer(np.dtype("uint8"), 0)

    def program(self, steps: list[Step], externals: Sequence[Buffer], is_timed: bool) -> Code:
        fn, steps = self._fn, self._scheduled(steps)
        self._slots = {buffer: k for k, buffer in enumerate([*externals, self._scratch])}
        self._offsets, scratch_bytes = scratch.place(steps)
        looped = set().union(*(step.reads | step.writes for step in steps if isinstance(step, Control)))
        for buffer in self._offsets:
            if buffer in looped and buffer.nbytes <= _REGISTER_BYTES:
                self._local[buffer] = fn.new(f"alloca [{buffer.nbytes} x i8], align 16")
        for k, step in enumerate(steps):
            if is_timed:
                self._timed(step, externals[-1], k)
            else:
                self._block([step], is_looped=False)
        fn.finish(f"internal void @{self._site.name}.body(ptr noalias %table) noinline")
        _entry(self._site)
        constants = [buffer.values for buffer in self._slots if buffer.values is not None]
        return Code(self._module.text(), scratch_bytes, constants, [self._part(step) for step in steps])

    def _scheduled(self, steps: list[Step]) -> list[Step]:
        return [s.with_blocks(self._scheduled) if isinstance(s, Control) else self._packed(s) for s in steps]

    def _packed(self, nest: Nest) -> Nest:
        nest = nest.coalesced()
        assert all(part.is_in_bounds() for view in nest.views for part in (view, *view.positions()))
        plan = schedule(nest, self._target)
        self._plans[packed := self._weights.packed(nest, plan, self._target)] = plan
        return packed

    def _cost(self, step: Step) -> float:
        if isinstance(step, Nest):
            return self._plans[step].cost
        costs = [sum(map(self._cost, block)) for block in step.blocks]
        return step.count * costs[0] if isinstance(step, Repeat) else max(costs)

    def _part(self, step: Step) -> Part:
        if isinstance(step, Control):
            inner = [self._part(s) for block in step.blocks for s in block]
            rounds = f" {step.count} times" if isinstance(step, Repeat) else ""
            return Part(
                f"{type(step).__name__.lower()}{rounds}: {len(inner)} steps",
                self._cost(step),
                sum(part.weight_bytes for part in inner),
                rounds=step.count if isinstance(step, Repeat) else 1,
            )
        plan, origin = self._plans[step], step.origin
        sums = zip(step.reductions, plan.sweeps, strict=True)
        description = " ".join(
            [
                f"{origin.name if origin else 'copy'} {list(step.shape)}",
                *(f"{'across' if sweep.is_across else 'over'} {list(x.shape)}" for x, sweep in sums),
                f"tile {list(plan.tile)} lanes {plan.lane_axis} stores {len(step.stores)}",
            ]
        )
        # Constants of int32 are positions, such as those of a cache's keys.
        weights = {view for view in step.views if view.buffer.values is not None and view.dtype != np.int32}
        read = sum(min(view.footprint, view.buffer.size) * view.dtype.itemsize for view in weights)
        return Part(description, plan.cost, read, origin is not None and origin.name == "fft")

    def _pointer(self, buffer: Buffer, offset: int = 0) -> str:
        fn, start = self._fn, offset * buffer.dtype.itemsize
        if buffer in self._local:
            base = self._local[buffer]
        elif buffer in self._offsets:
            base, start = self._pointer(self._scratch), start + self._offsets[buffer]
        else:
            base = self._site.locate(fn, self._slots.setdefault(buffer, len(self._slots)), buffer)
        return fn.pure(f"getelementptr i8, ptr {base}, i64 {start}") if start else base

    def _scalar(self, view: View) -> Value:
        with self._fn.scope():
            pointers = {part.buffer: (self._pointer(part.buffer), 0) for part in (view, *view.positions())}
            return Memory(self._fn, pointers).read(view, ORIGIN)

    def _timed(self, step: Step, ticks: Buffer, index: int) -> None:
        fn, clock = self._fn, self._fn.intrinsic("readcyclecounter", "i64")
        start = fn.new(clock)
        self._block([step], is_looped=False)
        spent, pointer = fn.new(f"sub i64 {fn.new(clock)}, {start}"), self._pointer(ticks, index)
        total = fn.new(f"add i64 {fn.new(f'load i64, ptr {pointer}')}, {spent}")
        fn.do(f"store i64 {total}, ptr {pointer}")

    def _block(self, steps: list[Step], is_looped: bool) -> None:
        for step in steps:
            with self._fn.scope():
                if isinstance(step, Nest):
                    self._nest(step, is_looped)
                elif isinstance(step, Repeat):
                    self._repeat(step)
                elif isinstance(step, While):
                    self._while(step)
                else:
                    assert isinstance(step, Switch)
                    self._switch(step, is_looped)

    def _repeat(self, step: Repeat) -> None:
        fn = self._fn

        def body(counter: str, _: list[Value]) -> list[Value]:
            fn.do(f"store i32 {fn.new(f'trunc nsw i64 {counter} to i32')}, ptr {self._pointer(step.scalar.buffer)}")
            self._block(step.blocks[0], is_looped=True)
            return []

        fn.loop(step.count, 1, body)

    def _while(self, step: While) -> None:
        fn, label = self._fn, self._fn.unique("while")
        fn.do(f"br label %{label}")
        fn.enter(label)
        self._block(step.blocks[0], is_looped=True)
        fn.do(f"br i1 {self._scalar(step.scalar).name}, label %{label}.body, label %{label}.end")
        fn.enter(f"{label}.body")
        self._block(step.blocks[1], is_looped=True)
        fn.do(f"br label %{label}")
        fn.enter(f"{label}.end")

    def _switch(self, step: Switch, is_looped: bool) -> None:
        fn, label, last = self._fn, self._fn.unique("case"), len(step.blocks) - 1
        cases = " ".join(f"i32 {k}, label %{label}.{k}" for k in range(last))
        fn.do(f"switch i32 {self._scalar(step.scalar).name}, label %{label}.{last} [{cases}]")
        for k, block in enumerate(step.blocks):
            fn.enter(f"{label}.{k}")
            self._block(block, is_looped)
            fn.do(f"br label %{label}.end")
        fn.enter(f"{label}.end")

    def _nest(self, nest: Nest, is_looped: bool) -> None:
        plan, (key, starts) = self._plans[nest], _signature(nest)
        if is_looped and plan.cost < _INLINE_COST:
            Kernel(Memory(self._fn, {buffer: (self._pointer(buffer), 0) for buffer in starts}), nest, plan).emit()
            return
        if (name := self._module.names.get((key, plan))) is None:
            name = self._module.names[key, plan] = f"@kernel{len(self._module.names)}"
            fn, pointers = Function(self._module), {b: (f"%p{k}", at) for k, (b, at) in enumerate(starts.items())}
            Kernel(Memory(fn, pointers), nest, plan).emit()
            params = ", ".join(f"ptr noalias {pointer}" for pointer, _ in pointers.values())
            fn.finish(f"internal fastcc void {name}({params}) noinline")
        args = ", ".join(f"ptr {self._pointer(buffer, start)}" for buffer, start in starts.items())
        self._fn.do(f"call fastcc void {name}({args})")


def _signature(nest: Nest) -> tuple[Hashable, dict[Buffer, int]]:
    """What a nest computes, whichever its buffers, so that layers share code; and where it starts in each buffer."""
    starts: dict[Buffer, int] = {}

    def of_view(view: View) -> Hashable:
        offset = view.offset - starts.setdefault(view.buffer, view.offset)
        lookups = tuple((of_view(position), stride) for position, stride, _ in view.lookups)
        return list(starts).index(view.buffer), view.dtype, view.shape, view.strides, offset, lookups

    def of_nodes(roots: Sequence[Expr]) -> Hashable:
        numbers = {x: k for k, x in enumerate(nodes(roots))}

        def of_node(x: Expr) -> Hashable:
            if isinstance(x, Apply):
                return x.op, x.dtype, *(numbers[arg] for arg in x.args)
            if isinstance(x, Load):
                return of_view(x.view), x.panel, x.is_far
            if isinstance(x, Reduce):
                return x.op, x.shape, of_nodes([x.term])
            assert isinstance(x, Const)
            return x.dtype, repr(x.value)

        return tuple(map(of_node, numbers)), tuple(numbers[root] for root in roots)

    return (tuple(of_view(view) for view, _ in nest.stores), of_nodes([value for _, value in nest.stores])), starts


def _entry(site: Site) -> None:
    """Denormals would slow a decaying filter a hundredfold, so they are flushed, as XLA does. The mode is restored."""
    fn, target, body = Function(site.module), site.module.target, f"call void @{site.name}.body(ptr %table)"
    if target.is_x86:
        theirs, ours = fn.new("alloca i32"), fn.new("alloca i32")
        fn.do(fn.intrinsic("x86.sse.stmxcsr", "void", [("ptr", theirs)]))
        fn.do(f"store i32 {_X86_MODE}, ptr {ours}")
        fn.do(fn.intrinsic("x86.sse.ldmxcsr", "void", [("ptr", ours)]))
        fn.do(body)
        fn.do(fn.intrinsic("x86.sse.ldmxcsr", "void", [("ptr", theirs)]))
    elif target.is_arm:
        theirs = fn.new(fn.intrinsic("aarch64.get.fpcr", "i64"))
        fn.do(fn.intrinsic("aarch64.set.fpcr", "void", [("i64", str(_ARM_MODE))]))
        fn.do(body)
        fn.do(fn.intrinsic("aarch64.set.fpcr", "void", [("i64", theirs)]))
    else:
        fn.do(body)
    fn.finish(f"{'' if site.name == ENTRY else 'internal '}void @{site.name}(ptr %table)")
