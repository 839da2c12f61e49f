"""Writes LLVM IR as text, which is many times faster than building llvmlite.ir objects."""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field

FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}

# Integer ops that are constant-folded, so that loops see constant bounds.
_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_}


def get_bit_width(element: str) -> int:
    return FLOAT_BITS.get(element) or (64 if element == "ptr" else int(element[1:]))


def format_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def format_literal(value: float, element: str) -> str:
    if element not in FLOAT_BITS:
        bits = get_bit_width(element)
        return str((int(value) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
    if element == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return f"0x{struct.pack('>d', value).hex()}"


@dataclass(slots=True, eq=False)
class Register:
    """An SSA value. Operators also accept Python numbers, and broadcast a scalar to all lanes.

    Integer comparisons and `>>` are signed. Float comparisons are false for NaN, except `ne`.
    """

    code: Function
    text: str
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def type(self) -> str:
        return format_type(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in FLOAT_BITS

    @property
    def mangled(self) -> str:
        """The type's suffix in the name of an overloaded intrinsic."""
        element = f"f{FLOAT_BITS[self.element]}" if self.is_float else self.element
        return ("" if self.lanes == 1 else f"v{self.lanes}") + element.replace("ptr", "p0")

    @property
    def constant_value(self) -> int | None:
        """The value of a constant integer, otherwise None."""
        return int(self.text) if self.text[:1] in "-0123456789" and not self.is_float else None

    def make_constant(self, value: float) -> Register:
        return self.code.make_constant(value, self.element, self.lanes)

    def splat(self, lanes: int) -> Register:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"cannot splat vector {self} to {lanes} lanes"
        if not self.text.startswith(("%", "@")):
            return Register(self.code, f"splat ({self})", self.element, lanes)
        vector = format_type(self.element, lanes)
        first = self.code.assign(f"insertelement {vector} poison, {self}, i32 0", self.element)
        shuffle = f"shufflevector {vector} {first.text}, {vector} poison, <{lanes} x i32>"
        return self.code.assign(f"{shuffle} zeroinitializer", self.element, lanes)

    def extract_lane(self, position: int | Register) -> Register:
        if self.lanes == 1:
            return self
        index = f"i32 {position}" if isinstance(position, int) else position
        return self.code.assign(f"extractelement {self}, {index}", self.element)

    def shuffle(self, indices: Sequence[int], other: Register | None = None) -> Register:
        """Selects the lanes at `indices` from the concatenation of this vector and `other`."""
        if len(indices) == 1 and other is None:
            return self.extract_lane(indices[0])
        second = other or f"{self.type} poison"
        mask = self.code.make_vector(indices, "i32")
        return self.code.assign(
            f"shufflevector {self}, {second}, {mask}", self.element, len(indices)
        )

    def as_double(self) -> Register:
        """Converts a signed integer to double. A double is returned unchanged."""
        return self.convert("sitofp", "double")

    def convert(self, opcode: str, element: str) -> Register:
        """Applies one of LLVM's casts, such as `fpext`, `sitofp` or `bitcast`, to each lane."""
        if element == self.element:
            return self
        target = format_type(element, self.lanes)
        return self.code.assign(f"{opcode} {self} to {target}", element, self.lanes)

    def emit_binary(self, opcode: str, other: Operand) -> Register:
        left, right = self.code.align(self, other)
        if (
            opcode in _FOLDED
            and left.constant_value is not None
            and right.constant_value is not None
        ):
            return left.make_constant(_FOLDED[opcode](left.constant_value, right.constant_value))
        return self.code.assign(f"{opcode} {left}, {right.text}", left.element, left.lanes)

    def compare(self, predicate: str, other: Operand) -> Register:
        left, right = self.code.align(self, other)
        opcode = "fcmp" if self.is_float else "icmp"
        return self.code.assign(f"{opcode} {predicate} {left}, {right.text}", "i1", left.lanes)

    def select(self, if_true: Operand, if_false: Operand) -> Register:
        """Selects by this condition. At least one of `if_true` and `if_false` is a Register."""
        true_value, false_value = self.code.align(if_true, if_false)
        lanes = max(self.lanes, true_value.lanes)
        choice = f"select {self}, {true_value.splat(lanes)}, {false_value.splat(lanes)}"
        return self.code.assign(choice, true_value.element, lanes)

    def call_intrinsic(self, name: str, *others: Operand) -> Register:
        """Calls `llvm.<name>`, whose operands and result all have one type."""
        operands = self.code.align(self, *others)
        first = operands[0]
        return self.code.call(f"llvm.{name}.{first.mangled}", operands, first.element, first.lanes)

    def ceiling_divide(self, divisor: Register | int) -> Register:
        """Divides this nonnegative integer by `divisor`, rounding up."""
        return self if divisor == 1 else (self + (divisor - 1)).emit_binary("udiv", divisor)

    def any(self) -> Register:
        if self.lanes == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.mangled}", [self], "i1")

    def __add__(self, other: Operand) -> Register:
        return self.emit_binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Register:
        return self.emit_binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Register:
        return self.emit_binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Register:
        return self.emit_binary("fdiv", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Register:
        return self.make_constant(other) - self

    def __rtruediv__(self, other: float) -> Register:
        return self.make_constant(other) / self

    def __neg__(self) -> Register:
        if self.is_float:
            return self.code.assign(f"fneg {self}", self.element, self.lanes)
        return 0 - self

    def __and__(self, other: Operand) -> Register:
        return self.emit_binary("and", other)

    def __or__(self, other: Operand) -> Register:
        return self.emit_binary("or", other)

    def __xor__(self, other: Operand) -> Register:
        return self.emit_binary("xor", other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Register:
        return self.emit_binary("shl", other)

    def __rshift__(self, other: Operand) -> Register:
        return self.emit_binary("ashr", other)

    def __lt__(self, other: Operand) -> Register:
        return self.compare("olt" if self.is_float else "slt", other)

    def __le__(self, other: Operand) -> Register:
        return self.compare("ole" if self.is_float else "sle", other)

    def __gt__(self, other: Operand) -> Register:
        return self.compare("ogt" if self.is_float else "sgt", other)

    def __ge__(self, other: Operand) -> Register:
        return self.compare("oge" if self.is_float else "sge", other)

    def eq(self, other: Operand) -> Register:
        return self.compare("oeq" if self.is_float else "eq", other)

    def ne(self, other: Operand) -> Register:
        return self.compare("une" if self.is_float else "ne", other)


Operand = Register | float


@dataclass
class Loop:
    """A loop being written.

    Inside it, `carried` holds this iteration's values: assign the next ones to it. After the loop
    it holds the final values.
    """

    counter: Register
    carried: list[Register]
    step: Operand = 1  # The body may assign another for this iteration.


@dataclass
class WhileLoop:
    """A loop being written, with `carried` as in `Loop`. It repeats if `condition` holds."""

    carried: list[Register]
    condition: Register = field(init=False)


def flatten_groups(groups: Iterable[Sequence[Register]]) -> list[Register]:
    return [value for group in groups for value in group]


def unflatten_groups(flat: Sequence[Register], template: Iterable[Sized]) -> list[list[Register]]:
    """Splits `flat` into groups with the same lengths as those of `template`."""
    values = iter(flat)
    return [list(itertools.islice(values, len(group))) for group in template]


@dataclass
class Module:
    """Functions and data for one target, whose LLVM feature names are in `features`."""

    features: frozenset[str] = frozenset()
    definitions: dict[str, str] = field(default_factory=dict)
    # The sources of the modules that it calls, which programs share and which are compiled once.
    linked: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join(self.definitions.values()) + "\n"


class Function:
    """A function being written. `finish` adds it to its module."""

    def __init__(self, module: Module, name: str, parameters: Sequence[str], prefix: str = ""):
        """`parameters` are scalar types; `prefix` holds the linkage and calling convention."""
        self.module, self.name, self.prefix = module, name, prefix
        self.parameters = [
            Register(self, f"%a{n}", element) for n, element in enumerate(parameters)
        ]
        self.block, self.attributes = "entry", "nounwind"
        self._lines: list[str] = []
        self._allocations: list[str] = []
        self._count = 0

    def finish(self, result: Register | None = None) -> None:
        self.emit(f"ret {result or 'void'}")
        parameters = ", ".join(map(str, self.parameters))
        returned = result.type if result else "void"
        header = f"define {self.prefix} {returned} @{self.name}({parameters}) {self.attributes} {{"
        lines = [header, "entry:", *self._allocations, *self._lines, "}"]
        self.module.definitions[self.name] = "\n".join(lines)

    def generate_name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str, element: str, lanes: int = 1) -> Register:
        name = self.generate_name("%v")
        self._lines.append(f"  {name} = {instruction}")
        return Register(self, name, element, lanes)

    def make_constant(self, value: float, element: str = "i64", lanes: int = 1) -> Register:
        return Register(self, format_literal(value, element), element).splat(lanes)

    def make_vector(self, values: Sequence[float], element: str) -> Register:
        if len(values) == 1:
            return self.make_constant(values[0], element)
        lanes = ", ".join(f"{element} {format_literal(value, element)}" for value in values)
        return Register(self, f"<{lanes}>", element, len(values))

    def align(self, *operands: Operand) -> list[Register]:
        """Converts `operands` to registers with the same element type and lane count."""
        values = [operand for operand in operands if isinstance(operand, Register)]
        element, lanes = values[0].element, max(value.lanes for value in values)
        return [
            operand.splat(lanes)
            if isinstance(operand, Register)
            else self.make_constant(operand, element, lanes)
            for operand in operands
        ]

    def call(
        self,
        callee: str | Register,
        arguments: Sequence[Register],
        element: str = "void",
        lanes: int = 1,
    ) -> Register:
        """Calls `callee`, a pointer or a name. A name is declared unless the module defines it."""
        returned = format_type(element, lanes)
        if isinstance(callee, str) and callee not in self.module.definitions:
            types = ", ".join(argument.type for argument in arguments)
            self.module.definitions[callee] = f"declare {returned} @{callee}({types})"
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        instruction = f"call {returned} {target}({', '.join(map(str, arguments))})"
        if element != "void":
            return self.assign(instruction, element, lanes)
        self.emit(instruction)
        return Register(self, "", "void")

    def allocate_stack(self, element: str, count: int) -> Register:
        name = self.generate_name("%s")
        self._allocations.append(f"  {name} = alloca {element}, i64 {count}, align 64")
        return Register(self, name, "ptr")

    def compute_address(self, base: Register, element: str, offset: Register | int) -> Register:
        step = self.make_constant(offset) if isinstance(offset, int) else offset
        lanes = max(base.lanes, step.lanes)
        return self.assign(f"getelementptr {element}, {base}, {step}", base.element, lanes)

    def load(self, address: Register, element: str, lanes: int = 1, alignment: int = 0) -> Register:
        alignment = alignment or get_bit_width(element) // 8
        instruction = f"load {format_type(element, lanes)}, {address}, align {alignment}"
        return self.assign(instruction, element, lanes)

    def store(self, address: Register, value: Register, alignment: int = 0) -> None:
        self.emit(
            f"store {value}, {address}, align {alignment or get_bit_width(value.element) // 8}"
        )

    def _begin(self, block: str) -> None:
        self.block = block
        self._lines.append(f"{block}:")

    @contextmanager
    def emit_loop(
        self,
        start: Operand,
        stop: Operand,
        step: Operand | None = 1,
        carried: Sequence[Register] = (),
    ) -> Iterator[Loop]:
        """Counts from `start` while below `stop`. If `step` is None, the body assigns it."""
        bounds = (start, stop, step)
        counter_type = next(
            (bound.element for bound in bounds if isinstance(bound, Register)), "i64"
        )
        first, last = (
            bound if isinstance(bound, Register) else self.make_constant(bound, counter_type)
            for bound in (start, stop)
        )
        length = (last - first).constant_value if first.constant_value is not None else None
        if length is not None and isinstance(step, int) and 0 < length <= step:
            yield Loop(first, list(carried))
            return
        entry_condition = None if length is not None and length > 0 else first < last
        with self.do_while([first, *carried], entry_condition) as inner:
            loop = Loop(inner.carried[0], inner.carried[1:], 1 if step is None else step)
            yield loop
            inner.carried = [loop.counter + loop.step, *loop.carried]
            inner.condition = inner.carried[0] < last
        loop.carried = inner.carried[1:]

    @contextmanager
    def do_while(
        self, carried: Sequence[Register] = (), entry_condition: Register | None = None
    ) -> Iterator[WhileLoop]:
        """Runs the body, unless `entry_condition` is false, and again while its condition holds."""
        before, body, after = self.block, self.generate_name("loop"), self.generate_name("after")
        branch = "br" if entry_condition is None else f"br {entry_condition},"
        self.emit(f"{branch} label %{body}" + f", label %{after}" * (entry_condition is not None))
        self._begin(body)
        first_line = len(self._lines)
        phis = [self.assign("phi", value.element, value.lanes) for value in carried]
        loop = WhileLoop([*phis])
        yield loop
        merges = [
            f"phi {old.type} [{old.text}, %{before}], [{new.text}, %{self.block}]"
            for old, new in zip(carried, loop.carried, strict=True)
        ]
        for line, (phi, merge) in enumerate(zip(phis, merges, strict=True), first_line):
            self._lines[line] = f"  {phi.text} = {merge}"
        self.emit(f"br {loop.condition}, label %{body}, label %{after}")
        self._begin(after)
        if entry_condition is not None:
            finals = zip(merges, carried, strict=True)
            loop.carried = [self.assign(merge, old.element, old.lanes) for merge, old in finals]

    @contextmanager
    def emit_if(self, condition: Register, rare: bool = False) -> Iterator[None]:
        body, after = self.generate_name("then"), self.generate_name("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.emit(f"br {condition}, label %{body}, label %{after}{weights}")
        self._begin(body)
        yield
        self.emit(f"br label %{after}")
        self._begin(after)

    def emit_if_value(
        self,
        condition: Register,
        compute: Callable[[], Register],
        otherwise: Register,
        rare: bool = False,
    ) -> Register:
        """Returns the result of `compute` if the scalar `condition` holds, else `otherwise`."""
        before = self.block
        with self.emit_if(condition, rare):
            value, inside = compute(), self.block
        merge = f"phi {value.type} [{value.text}, %{inside}], [{otherwise.text}, %{before}]"
        return self.assign(merge, value.element, value.lanes)

    def emit_if_else_value(
        self,
        condition: Register,
        emit_true: Callable[[], Register],
        emit_false: Callable[[], Register],
    ) -> Register:
        """`emit_if_else` for one result."""
        return self.emit_if_else(condition, lambda: [emit_true()], lambda: [emit_false()])[0]

    def emit_if_else(
        self,
        condition: Register,
        emit_true: Callable[[], Sequence[Register]],
        emit_false: Callable[[], Sequence[Register]],
    ) -> list[Register]:
        """Returns the results of one of the two branches, by a scalar `condition`."""
        blocks, after, branches = (
            [self.generate_name("then"), self.generate_name("else")],
            self.generate_name("after"),
            [],
        )
        self.emit(f"br {condition}, label %{blocks[0]}, label %{blocks[1]}")
        for block, emit_branch in zip(blocks, (emit_true, emit_false), strict=True):
            self._begin(block)
            values = emit_branch()
            branches.append([f"[{value.text}, %{self.block}]" for value in values])
            self.emit(f"br label %{after}")
        self._begin(after)
        return [
            self.assign(f"phi {value.type} {first}, {second}", value.element, value.lanes)
            for value, first, second in zip(values, *branches, strict=True)
        ]
