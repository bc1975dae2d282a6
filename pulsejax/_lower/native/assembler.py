"""LLVM functions as text. That is much quicker to write than llvmlite's own objects."""

import contextlib
import dataclasses
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pulsejax._lower.flat import arithmetic
from pulsejax._lower.flat.expressions import BOOL, COMPARISONS, FLOAT16, FLOAT32, HALVES, Apply, Const, Expr
from pulsejax._lower.native.target import Target

_FLOAT_OPS = {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "quotient": "fdiv"}
_SIGNED_OPS = {"quotient": "sdiv", "remainder": "srem", "shr": "ashr"}
_UNSIGNED_OPS = {"quotient": "udiv", "remainder": "urem", "shr": "lshr"}
_INTRINSICS = ("sqrt", "floor", "ceil", "roundeven", "fabs", "ctpop", "ctlz")


@dataclasses.dataclass(eq=False, slots=True)
class Value(Expr):
    """A register. One of width 1 is a scalar, and stands for the same number in every lane."""

    name: str
    width: int


Operand = Value | Const


def type_of(dtype: np.dtype, width: int = 1) -> str:
    if dtype.kind == "f" and dtype.itemsize > 2:
        scalar = "float" if dtype.itemsize == 4 else "double"
    else:
        scalar = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return scalar if width == 1 else f"<{width} x {scalar}>"


def _literal(x: Const) -> str:
    if x.dtype in HALVES:
        return str(np.array(x.value, x.dtype).view(np.int16))
    if x.dtype.kind == "f":
        return "0x" + struct.pack(">d", np.nan if np.isnan(x.value) else x.dtype.type(x.value)).hex()
    if x.dtype.kind == "b":
        return "true" if x.value else "false"
    return str(int(x.value) % 2 ** (8 * x.dtype.itemsize))


def width_of(x: Operand) -> int:
    return x.width if isinstance(x, Value) else 1


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.texts: list[str] = []
        self.declarations: dict[str, None] = {}
        self.names: dict[object, str] = {}  # of the functions that are shared, by what they compute

    def text(self) -> str:
        return "\n".join([f'target triple = "{self.target.triple}"', *self.declarations, *self.texts])


class Function:
    """An instruction that was already written, in a block that leads here, is not written again."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._lines, self._block, self._count = ["entry:"], "entry", 0
        self._known: dict[str, str] = {}

    def finish(self, head: str, result: str = "void") -> None:
        self.module.texts.append("\n".join([f"define {head} nounwind {{", *self._lines, f"ret {result}", "}"]))

    def unique(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, text: str) -> None:
        self._lines.append(text)

    def new(self, text: str) -> str:
        self._lines.append(f"{(name := self.unique('%v'))} = {text}")
        return name

    def pure(self, text: str) -> str:
        if (name := self._known.get(text)) is None:
            name = self._known[text] = self.new(text)
        return name

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside is forgotten after it."""
        before = len(self._known)
        yield
        while len(self._known) > before:
            self._known.popitem()

    def enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def intrinsic(self, name: str, result: str, args: Sequence[tuple[str, str]] = ()) -> str:
        """The text of a call. Each argument is a type and a value."""
        self.module.declarations[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in args)})"] = None
        return f"call {result} @llvm.{name}({', '.join(f'{kind} {value}' for kind, value in args)})"

    def loop(
        self, stop: int, step: int, body: Callable[[str, list[Value]], list[Value]], carried: Sequence[Value] = ()
    ) -> list[Value]:
        """Runs at least once. `body` takes the counter and the carried values, and returns their next ones."""
        before, label, counter = self._block, self.unique("loop"), self.unique("%i")
        self.do(f"br label %{label}")
        self.enter(label)
        top, inner = len(self._lines), [Value(x.dtype, self.unique("%v"), x.width) for x in carried]
        self.do("")
        with self.scope():
            results = body(counter, inner)
        following = self.new(f"add nuw nsw i64 {counter}, {step}")
        joins = [f"{counter} = phi i64 [0, %{before}], [{following}, %{self._block}]"]
        for x, first, last in zip(inner, carried, results, strict=True):
            kind = type_of(x.dtype, x.width)
            joins.append(f"{x.name} = phi {kind} [{first.name}, %{before}], [{last.name}, %{self._block}]")
        self._lines[top] = "\n".join(joins)
        self.do(f"br i1 {self.new(f'icmp ult i64 {following}, {stop}')}, label %{label}, label %{label}.end")
        self.enter(f"{label}.end")
        return results

    def spread(self, x: Operand, width: int) -> Value:
        if isinstance(x, Const):
            return Value(x.dtype, _literal(x) if width == 1 else f"splat ({type_of(x.dtype)} {_literal(x)})", width)
        if x.width == width:
            return x
        kind = type_of(x.dtype, width)
        first = self.pure(f"insertelement {kind} poison, {type_of(x.dtype)} {x.name}, i32 0")
        name = self.pure(f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer")
        return Value(x.dtype, name, width)

    def typed(self, x: Operand, width: int) -> str:
        return f"{type_of(x.dtype, width)} {self.spread(x, width).name}"

    def lane(self, x: Value, index: int) -> Value:
        if x.width == 1:
            return x
        return Value(x.dtype, self.pure(f"extractelement {self.typed(x, x.width)}, i32 {index}"), 1)

    def vector(self, scalars: Sequence[Value]) -> Value:
        dtype, name = scalars[0].dtype, "poison"
        for index, x in enumerate(scalars):
            name = self.pure(f"insertelement {type_of(dtype, len(scalars))} {name}, {self.typed(x, 1)}, i32 {index}")
        return Value(dtype, name, len(scalars))

    def shuffle(self, x: Operand, y: Operand, picks: Sequence[int]) -> Value:
        """Lanes of `x` and then `y`, by number."""
        width = max(width_of(x), width_of(y))
        if len(picks) == 1 or width == 1:
            scalars = [self.lane(self.spread(x if pick < width else y, width), pick % width) for pick in picks]
            return scalars[0] if len(picks) == 1 else self.vector(scalars)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        name = self.pure(f"shufflevector {self.typed(x, width)}, {self.typed(y, width)}, {mask}")
        return Value(x.dtype, name, len(picks))

    def evaluate(self, x: Expr, known: dict[Expr, Operand], leaf: Callable[[Expr], Value] | None = None) -> Operand:
        if isinstance(x, (Value, Const)):
            return x
        if (result := known.get(x)) is None:
            if not isinstance(x, Apply):
                assert leaf is not None
                result = leaf(x)
            elif x.op == "seldom":
                result = self._seldom(x, known)
            else:
                result = self._apply(x.op, x.dtype, tuple(self.evaluate(arg, known, leaf) for arg in x.args))
            known[x] = result
        return result

    def _seldom(self, x: Apply, known: dict[Expr, Operand]) -> Value:
        test, usual = self.evaluate(x.args[0], known), self.evaluate(x.args[2], known)
        lanes, width, label = width_of(test), width_of(usual), self.unique("seldom")
        mask = self.pure(f"bitcast {self.typed(test, lanes)} to i{lanes}")
        before, usual = self._block, self.spread(usual, width)
        self.do(f"br i1 {self.pure(f'icmp ne i{lanes} {mask}, 0')}, label %{label}, label %{label}.end")
        self.enter(label)
        with self.scope():
            general = self.spread(self.evaluate(x.args[1], dict(known)), width)
        self.do(f"br label %{label}.end")
        joined = f"phi {type_of(x.dtype, width)} [{usual.name}, %{before}], [{general.name}, %{self._block}]"
        self.enter(f"{label}.end")
        return Value(x.dtype, self.new(joined), width)

    def _apply(self, op: str, dtype: np.dtype, args: tuple[Operand, ...]) -> Operand:
        width = max(map(width_of, args))
        if op == "convert" and args[0].dtype == FLOAT16 and self.module.target.widens_float16:
            halves = "half" if width == 1 else f"<{width} x half>"
            bits = self.pure(f"bitcast {self.typed(args[0], width)} to {halves}")
            wide = Value(FLOAT32, self.pure(f"fpext {halves} {bits} to {type_of(FLOAT32, width)}"), width)
            return self.evaluate(wide.to(dtype), {})
        if arithmetic.is_long(op):
            return self._call(op, dtype, args, width)
        if (definition := arithmetic.definition(op, dtype, args)) is not None:
            return self.evaluate(definition, {})
        return Value(dtype, self.pure(self._instruction(op, dtype, args, width)), width)

    def _call(self, op: str, dtype: np.dtype, args: tuple[Operand, ...], width: int) -> Value:
        kind, key = type_of(dtype, width), (op, dtype, width)
        if (name := self.module.names.get(key)) is None:
            name = self.module.names[key] = f"@{op}.{dtype.name}.{width}"
            fn, params = Function(self.module), tuple(Value(dtype, f"%x{k}", width) for k in range(len(args)))
            definition = arithmetic.definition(op, dtype, params)
            assert definition is not None
            result = fn.typed(fn.evaluate(definition, {}), width)
            fn.finish(f"internal fastcc {kind} {name}({', '.join(fn.typed(x, width) for x in params)})", result)
        call = f"call fastcc {kind} {name}({', '.join(self.typed(x, width) for x in args)})"
        return Value(dtype, self.pure(call), width)

    def _instruction(self, op: str, dtype: np.dtype, args: tuple[Operand, ...], width: int) -> str:
        source, kind = args[0].dtype, type_of(dtype, width)
        if op == "select":
            test = self.typed(args[0], width_of(args[0]))
            return f"select {test}, {self.typed(args[1], width)}, {self.typed(args[2], width)}"
        if op in _INTRINSICS:
            element = f"{'f' if source.kind == 'f' else 'i'}{8 * source.itemsize}"
            operands = [(kind, self.spread(args[0], width).name), *([("i1", "false")] if op == "ctlz" else [])]
            return self.intrinsic(f"{op}.{element if width == 1 else f'v{width}{element}'}", kind, operands)
        first = self.typed(args[0], width)
        if op in ("cast", "bitcast"):
            return f"{_cast(source, dtype) if op == 'cast' else op} {first} to {kind}"
        if op == "fneg":
            return f"fneg {first}"
        return f"{_binary(op, source)} {first}, {self.spread(args[1], width).name}"


def _binary(op: str, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return _FLOAT_OPS.get(op) or ("fcmp une" if op == "ne" else f"fcmp o{op}")
    if op in COMPARISONS:
        return f"icmp {op}" if op in ("eq", "ne") else f"icmp {'s' if dtype.kind == 'i' else 'u'}{op}"
    if op == "add" and dtype == BOOL:
        return "or"
    return (_SIGNED_OPS if dtype.kind == "i" else _UNSIGNED_OPS).get(op, op)


def _cast(source: np.dtype, dtype: np.dtype) -> str:
    grows = dtype.itemsize > source.itemsize or source == BOOL
    if source.kind == "f":
        return {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
    if dtype.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if grows:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if dtype.itemsize < source.itemsize else "bitcast"
