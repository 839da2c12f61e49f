"""Builds native functions in which every value is a 64-bit word, whether integer or address."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

WORD, INT, POINTER = ir.IntType(64), ir.IntType(32), ir.PointerType()
Value = Any  # An `ir.Value`, or an `int` for a constant word.
# The fixed parameter count of each variadic libc function that is used.
_VARIADIC_FUNCTIONS = {"fcntl": 2, "mremap": 4, "syscall": 1}


def to_word(value: Value) -> Value:
    return WORD(int(value)) if isinstance(value, int) else value


class FunctionBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Defines the function `name` in `module`, with `parameter_count` words and a word result."""

    def __init__(self, module: ir.Module, name: str, parameter_count: int):
        function = ir.Function(module, ir.FunctionType(WORD, [WORD] * parameter_count), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.parameters = function.args

    def call_word(self, callee: str | Value, *arguments: Value, result: ir.Type = WORD) -> Value:
        """Calls an address or a name, which is declared unless the module defines it."""
        fixed_count = _VARIADIC_FUNCTIONS.get(callee) if isinstance(callee, str) else None
        parameters = [WORD] * (fixed_count or len(arguments))
        signature = ir.FunctionType(result, parameters, var_arg=bool(fixed_count))
        if isinstance(callee, str):
            function = self.module.globals.get(callee) or ir.Function(
                self.module, signature, callee
            )
        else:
            function = self.inttoptr(callee, signature.as_pointer())
        return self.call(function, [*map(to_word, arguments)])

    def call_int(self, callee: str, *arguments: Value) -> Value:
        """Calls a C function that returns `int`, and sign-extends the result."""
        return self.sext(self.call_word(callee, *arguments, result=INT), WORD)

    def call_void(self, callee: str | Value, *arguments: Value) -> None:
        self.call_word(callee, *arguments, result=ir.VoidType())

    def return_word(self, value: Value = 0) -> None:
        self.ret(to_word(value))

    def allocate_words(self, count: int) -> Value:
        return self.ptrtoint(self.alloca(WORD, count), WORD)

    def get_address(self, record: Value, index: int) -> Value:
        return self.add(record, to_word(8 * index)) if index else record

    def load_word(self, record: Value, index: int = 0) -> Value:
        return self.load(self.inttoptr(self.get_address(record, index), POINTER), typ=WORD)

    def store_word(self, record: Value, index: int, value: Value) -> None:
        self.store(to_word(value), self.inttoptr(self.get_address(record, index), POINTER))

    def compare(self, left: Value, operator: str, right: Value) -> Value:
        return self.icmp_signed(operator, to_word(left), to_word(right))

    def emit_if(self, left: Value, operator: str, right: Value) -> Any:
        return self.if_then(self.compare(left, operator, right))

    @contextlib.contextmanager
    def emit_loop(self) -> Iterator[None]:
        """Repeats the body until it returns from the function."""
        body = self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        yield
        self.branch(body)
