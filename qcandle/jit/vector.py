"""Typed scalars and vectors with operators. Using them writes the lines of an LLVM function."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32}


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def of(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell this type."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + self.element.replace("float", "f32")


BOOL, I8, I16, I32, I64, HALF, F32 = map(Type, _BITS)


def _literal(kind: Type, number: float) -> str:
    if kind.element == "float":  # LLVM wants the double that is exactly the float
        return "0x" + struct.pack(">d", struct.unpack("f", struct.pack("f", number))[0]).hex()
    return str((int(number) + (1 << kind.bits - 1)) % (1 << kind.bits) - (1 << kind.bits - 1))


def _operator(integer: str, real: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = self.code.unify(self, other)[:: -1 if swap else 1]
        opcode = real if a.type.element == "float" else integer
        return self.code.emit(BOOL.of(a.type.lanes) if "cmp" in opcode else a.type, f"{opcode} {a}, {b.name}")

    return apply


class Value:
    """Integers are signed, except that `>>` shifts zeros in. A number or a scalar spreads over a vector's lanes."""

    def __init__(self, code: Code, type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is only known when the kernel runs: use `when` or `where`")

    __add__ = _operator("add", "fadd")
    __radd__ = _operator("add", "fadd", swap=True)
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swap=True)
    __mul__ = _operator("mul", "fmul")
    __rmul__ = _operator("mul", "fmul", swap=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", swap=True)
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")
    shift_signed = _operator("ashr")

    def __neg__(self) -> Value:
        return self.code.emit(self.type, f"fneg {self}") if self.type.element == "float" else 0 - self

    def __abs__(self) -> Value:
        if self.type.element == "float":
            return (self.view(I32) & 0x7FFFFFFF).view(F32)
        return self.code.call(f"llvm.abs.{self.type.suffix}", self.type, self, self.code.constant(BOOL, 0))

    def __getitem__(self, lane: int) -> Value:
        return self.code.emit(self.type.of(1), f"extractelement {self}, i32 {lane}") if self.type.lanes > 1 else self

    def where(self, yes: Operand, no: Operand) -> Value:
        a, b = self.code.unify(yes, no)
        if a.type.lanes < self.type.lanes:
            a, b = a.spread(self.type.lanes), b.spread(self.type.lanes)
        return self.code.emit(a.type, f"select {self}, {a}, {b}")

    def min(self, other: Operand) -> Value:
        """`other` if either is NaN; so does `max`."""
        a, b = self.code.unify(self, other)
        return (a < b).where(a, b)

    def max(self, other: Operand) -> Value:
        a, b = self.code.unify(self, other)
        return (a > b).where(a, b)

    def sqrt(self) -> Value:
        return self.code.call(f"llvm.sqrt.{self.type.suffix}", self.type, self)

    def view(self, element: Type) -> Value:
        """The same bits as lanes of another type."""
        kind = element.of(self.type.lanes * self.type.bits // element.bits)
        return self if kind == self.type else self.code.emit(kind, f"bitcast {self} to {kind}")

    def to(self, element: Type, unsigned: bool = False) -> Value:
        """Converts each lane. Floats become integers by truncation."""
        kind, real = element.of(self.type.lanes), (self.type.element[0] != "i", element.element[0] != "i")
        if kind == self.type:
            return self
        wider, narrower = {
            (False, False): ("zext" if unsigned else "sext", "trunc"),
            (False, True): ("sitofp", "sitofp"),
            (True, False): ("fptosi", "fptosi"),
            (True, True): ("fpext", "fptrunc"),
        }[real]
        return self.code.emit(kind, f"{wider if kind.bits > self.type.bits else narrower} {self} to {kind}")

    def pick(self, lanes: Iterable[int]) -> Value:
        """A vector of the given lanes."""
        chosen = list(lanes)
        if len(chosen) == 1:
            return self[chosen[0]]
        mask = self.code.constant(I32.of(len(chosen)), chosen)
        return self.code.emit(self.type.of(len(chosen)), f"shufflevector {self}, {self.type} poison, {mask}")

    def spread(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        kind = self.type.of(lanes)
        return self.code.emit(kind, f"insertelement {kind} poison, {self}, i32 0").pick([0] * lanes)

    def fold(self, combine: Callable[[Value, Value], Value] = __add__, lanes: int = 1) -> Value:
        """Combines halves, in a fixed order, until `lanes` are left."""
        value = self
        while (half := value.type.lanes // 2) >= lanes:
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value


Operand = Value | float


class Variable:
    """A value that changes in loops and branches. It lives in a register."""

    def __init__(self, code: Code, first: Value) -> None:
        self._code, self._type, self._name = code, first.type, code.fresh()
        code.variables.append(f"{self._name} = alloca {first.type}")
        self.value = first

    @property
    def value(self) -> Value:
        return self._code.emit(self._type, f"load {self._type}, ptr {self._name}")

    @value.setter
    def value(self, new: Operand) -> None:
        self._code.lines.append(f"store {self._code.typed(self._type, new)}, ptr {self._name}")


class Cell:
    """A variable that is kept in memory, to leave the registers to others."""

    def __init__(self, address: Value, kind: Type) -> None:
        self._address, self._type = address, kind

    @property
    def value(self) -> Value:
        return self._address.code.load(self._address, self._type)

    @value.setter
    def value(self, new: Value) -> None:
        self._address.code.store(self._address, new)


class Code:
    """One function. Its parameters, and all addresses, are 64-bit integers."""

    def __init__(self, parameters: int) -> None:
        self.parameters = [Value(self, I64, f"%p{index}") for index in range(parameters)]
        self.lines: list[str] = []
        self.variables: list[str] = []
        self._declarations: dict[str, str] = {}
        self._constants: dict[bytes, str] = {}
        self._names = 0

    def text(self, name: str) -> str:
        head = f"define void @{name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([head, *self.variables, *self.lines, "ret void", "}", *self._declarations.values()])

    def fresh(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def emit(self, kind: Type, instruction: str) -> Value:
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return Value(self, kind, name)

    def constant(self, kind: Type, numbers: float | Sequence[float]) -> Value:
        if kind.lanes == 1 and not isinstance(numbers, Sequence):
            return Value(self, kind, _literal(kind, numbers))
        literals = (
            [_literal(kind, n) for n in numbers]
            if isinstance(numbers, Sequence)
            else [_literal(kind, numbers)] * kind.lanes
        )
        return Value(self, kind, "<" + ", ".join(f"{kind.element} {literal}" for literal in literals) + ">")

    def typed(self, kind: Type, operand: Operand) -> Value:
        return operand.spread(kind.lanes) if isinstance(operand, Value) else self.constant(kind, operand)

    def unify(self, *operands: Operand) -> list[Value]:
        kinds = [operand.type for operand in operands if isinstance(operand, Value)]
        kind = max(kinds, key=lambda kind: kind.lanes, default=F32 if isinstance(operands[0], float) else I64)
        return [self.typed(kind, operand) for operand in operands]

    def variable(self, first: Operand) -> Variable:
        return Variable(self, self.unify(first)[0])

    def vector(self, scalars: Sequence[Value]) -> Value:
        result = Value(self, scalars[0].type.of(len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def join(self, low: Value, high: Value) -> Value:
        """Two vectors of one type as one."""
        lanes = 2 * low.type.lanes
        return self.emit(
            low.type.of(lanes), f"shufflevector {low}, {high}, {self.constant(I32.of(lanes), range(lanes))}"
        )

    def data(self, content: bytes) -> Value:
        """The address of a constant."""
        name = self._constants.setdefault(content, f"@data{len(self._constants)}")
        if name not in self._declarations:
            escaped = "".join(f"\\{byte:02x}" for byte in content)
            self._declarations[name] = f'{name} = private constant [{len(content)} x i8] c"{escaped}", align 64'
        return self.emit(I64, f'call i64 asm "", "=r,0"(ptr {name})')  # or each offset would be a 64-bit constant

    def call(self, name: str, result: Type | None, *arguments: Value) -> Value:
        """Calls an intrinsic."""
        kinds = ", ".join(str(argument.type) for argument in arguments)
        self._declarations[name] = f"declare {result or 'void'} @{name}({kinds})"
        instruction = f"call {result or 'void'} @{name}({', '.join(map(str, arguments))})"
        if result:
            return self.emit(result, instruction)
        self.lines.append(instruction)
        return Value(self, BOOL, "poison")

    def call_address(self, function: Value, *arguments: Operand) -> None:
        listed = ", ".join(str(self.typed(I64, argument)) for argument in arguments)
        self.lines.append(f"call void {self.pointer(function).name}({listed})")

    def pointer(self, address: Value) -> Value:
        return self.emit(Type("ptr"), f"inttoptr {address} to ptr")

    def load(self, address: Value, kind: Type = I64) -> Value:
        return self.emit(kind, f"load {kind}, {self.pointer(address)}, align 1")

    def load_row(self, table: Value, index: Operand, width: int) -> list[Value]:
        """Row `index` of an int64 [rows, width] array."""
        row = table + index * (8 * width)
        return [self.load(row + 8 * column) for column in range(width)]

    def store(self, address: Value, value: Operand) -> None:
        self.lines.append(f"store {self.unify(value)[0]}, {self.pointer(address)}, align 1")

    def prefetch(self, address: Value, level: int = 1) -> None:
        """Into the cache of that level."""
        settings = (self.constant(I32, n) for n in (0, 4 - level, 1))
        self.call("llvm.prefetch.p0", None, self.pointer(address), *settings)

    def load_atomic(self, address: Value) -> Value:
        return self.emit(I64, f"load atomic i64, {self.pointer(address)} acquire, align 8")

    def fence(self) -> None:
        """No later load comes before an earlier one."""
        self.lines.append("fence acquire")

    def add_atomic(self, address: Value, amount: Value) -> None:
        self.emit(I64, f"atomicrmw add {self.pointer(address)}, {amount} seq_cst")

    def swap_if(self, address: Value, expected: Value, new: Value) -> Value:
        """Atomically replaces `expected` with `new`, and says whether it did."""
        pair = self.emit(I64, f"cmpxchg {self.pointer(address)}, {expected}, {new} seq_cst seq_cst")
        return self.emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")

    def _label(self, name: str, jump: str | None = None) -> None:
        """Ends the current block with `jump`, or by falling through, and starts block `name`."""
        self.lines += [f"br {jump or 'label ' + name}", f"{name[1:]}:"]

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.fresh(), self.fresh()
        self._label(body, f"{condition}, label {body}, label {after}")
        yield
        self._label(after)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        body, after = self.fresh(), self.fresh()
        self._label(body, f"{condition()}, label {body}, label {after}")
        yield
        self._label(after, f"{condition()}, label {body}, label {after}")

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`"""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield self.constant(I64, start)
            return
        index = self.variable(start)
        with self.repeat(lambda: index.value < stop):
            current = index.value
            yield current
            index.value = current + step

    def each(self, count: int, unrolled: bool) -> Iterator[Value | int]:
        """`range(count)`, as a loop or unrolled."""
        if unrolled:
            yield from range(count)
            return
        with self.loop(0, count) as index:
            yield index
