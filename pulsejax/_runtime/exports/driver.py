"""A library's entry points, in LLVM's text. They gather frames into pulses, and hand out the real ones."""

from collections.abc import Callable

from pulsejax._ir.steps import Flag
from pulsejax._lower.native.assembler import Function, Module
from pulsejax._runtime.exports.layout import Array, Layout

WEIGHTS = "@weights"


def write_entries(module: Module, name: str, layout: Layout) -> None:
    def define(result: str, suffix: str, params: str, body: Callable[[_Entry], str]) -> None:
        entry, symbol = _Entry(module, layout), f"{name}_{suffix}"
        exported = f' "wasm-export-name"="{symbol}"' if module.target.is_wasm else ""
        entry.fn.finish(f"{result} @{symbol}({params}){exported}", f"{result} {body(entry)}")

    define("i32" if module.target.is_wasm else "i64", "size", "", lambda entry: str(layout.size))
    define("void", "reset", "ptr %s", _Entry.reset)
    define("i32", "push", "ptr %s, ptr %inputs, i32 %frames, ptr %outputs, ptr %counts", _Entry.push)
    define("i32", "close", "ptr %s, ptr %outputs, ptr %counts", _Entry.close)
    for control, array in layout.controls.items():
        define("i32", f"set_{control}", "ptr %s, ptr %value", lambda entry, x=array: entry.set(x))  # type: ignore[misc]


class _Entry:
    """Counts are i64 in registers and i32 in memory. Each method returns the function's result."""

    def __init__(self, module: Module, layout: Layout) -> None:
        self.fn, self._layout = Function(module), layout

    def _at(self, offset: int | str, base: str = "%s") -> str:
        return self.fn.new(f"getelementptr i8, ptr {base}, i64 {offset}")

    def _op(self, op: str, x: str | int, y: str | int) -> str:
        return self.fn.new(f"{op} i64 {x}, {y}")

    def _read(self, offset: int, base: str = "%s") -> str:
        return self.fn.new(f"sext i32 {self.fn.new(f'load i32, ptr {self._at(offset, base)}')} to i64")

    def _write(self, value: str | int, offset: int, base: str = "%s") -> None:
        self.fn.do(f"store i32 {self._as_int(value)}, ptr {self._at(offset, base)}")

    def _as_int(self, value: str | int) -> str:
        return self.fn.new(f"trunc i64 {value} to i32")

    def _callers(self, table: str, k: int) -> str:
        return self.fn.new(f"load ptr, ptr {self.fn.new(f'getelementptr ptr, ptr {table}, i64 {k}')}")

    def _copy(self, target: str, source: str, size: str | int) -> None:
        args = [("ptr", target), ("ptr", source), ("i64", str(size)), ("i1", "false")]
        self.fn.do(self.fn.intrinsic("memcpy.p0.p0.i64", "void", args))

    def _frames(self, base: str, count: str, size: int) -> str:
        return self._at(self._op("mul", count, size), base)

    def _branch(self, test: str, label: str) -> None:
        """To `label` if `test` holds, and else on."""
        rest = self.fn.unique("on")
        self.fn.do(f"br i1 {test}, label %{label}, label %{rest}")
        self.fn.enter(rest)

    def _return_if(self, test: str, result: str | int) -> None:
        rest = self.fn.unique("on")
        self._branch(self.fn.new(f"xor i1 {test}, true"), rest)
        self.fn.do(f"ret i32 {self._as_int(result)}")
        self.fn.enter(rest)

    def _return_flags(self, offset: int) -> None:
        flags = self._read(offset)
        self._return_if(self._op("icmp ne", flags, 0), flags)

    def _begin(self) -> None:
        for k in range(len(self._layout.outputs)):
            self._write(0, 4 * k, "%counts")
        self._return_flags(self._layout.flags)

    def _emit(self, is_end: bool) -> None:
        for k, y in enumerate(self._layout.outputs):
            if y.pulse or is_end:
                start, stop = (self._read(self._layout.ranges + 4 * place) for place in (2 * k, 2 * k + 1))
                done, count, size = self._read(4 * k, "%counts"), self._op("sub", stop, start), y.frame.nbytes
                target = self._frames(self._callers("%outputs", k), done, size)
                self._copy(target, self._frames(self._at(y.offset), start, size), self._op("mul", count, size))
                self._write(self._op("add", done, count), 4 * k, "%counts")

    def reset(self) -> str:
        for offset, source, copied, zeros in self._layout.starts:
            if copied:
                self._copy(self._at(offset), self._at(source, WEIGHTS), copied)
            if zeros:
                args = [("ptr", self._at(offset + copied)), ("i8", "0"), ("i64", str(zeros)), ("i1", "false")]
                self.fn.do(self.fn.intrinsic("memset.p0.i64", "void", args))
        return ""

    def push(self) -> str:
        fn, layout, op = self.fn, self._layout, self._op
        taken, frames, unit = (
            fn.new("alloca i64"),
            fn.new("zext i32 %frames to i64"),
            layout.inputs[0].pulse // layout.pulse,
        )
        self._begin()
        self._return_if(op("icmp ugt", frames, layout.most_frames), Flag.BAD_LENGTH.value)
        self._return_if(op("icmp ne", op("urem", frames, unit), 0), Flag.BAD_LENGTH.value)
        fn.do(f"store i64 0, ptr {taken}")
        fn.do("br label %next")

        fn.enter("next")
        done, waiting = fn.new(f"load i64, ptr {taken}"), self._read(layout.waiting)
        left = op("sub", op("udiv", frames, unit), done)
        self._return_if(op("icmp eq", left, 0), 0)
        is_backlog = op("icmp uge", op("add", waiting, left), layout.width * layout.pulse)
        missing = op(
            "sub", fn.new(f"select i1 {is_backlog}, i64 {layout.width * layout.pulse}, i64 {layout.pulse}"), waiting
        )
        is_short = op("icmp ult", left, missing)
        count = fn.new(f"select i1 {is_short}, i64 {left}, i64 {missing}")
        for k, x in enumerate(layout.inputs):
            size = x.pulse // layout.pulse * x.frame.nbytes
            source = self._frames(self._callers("%inputs", k), done, size)
            self._copy(self._frames(self._at(x.offset), waiting, size), source, op("mul", count, size))
        fn.do(f"store i64 {op('add', done, count)}, ptr {taken}")
        self._write(fn.new(f"select i1 {is_short}, i64 {op('add', waiting, count)}, i64 0"), layout.waiting)
        self._return_if(is_short, 0)
        fn.do(f"br i1 {is_backlog}, label %wide, label %narrow")
        for label, width in ("wide", layout.width), ("narrow", 1):
            fn.enter(label)
            fn.do(f"call void @step.{width}(ptr %s)")
            fn.do("br label %stepped")

        fn.enter("stepped")
        self._return_flags(layout.flags)
        self._emit(is_end=False)
        fn.do("br label %next")
        fn.enter("unreached")
        return "0"

    def close(self) -> str:
        """A stream that may not end here stays as it is."""
        layout = self._layout
        self._begin()
        self.fn.do("call void @end(ptr %s)")
        self._return_flags(layout.ranges + 8 * len(layout.outputs))
        self._emit(is_end=True)
        self._write(Flag.BAD_LENGTH.value, layout.flags)
        return "0"

    def set(self, control: Array) -> str:
        self._return_flags(self._layout.flags)
        self._copy(self._at(control.offset), "%value", control.frame.nbytes)
        self.fn.do("call void @steer(ptr %s)")
        return "0"
