"""Python's scalar arithmetic in native code: integers and bools as i64, floats as double."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from spotweld.codegen.llvm import Function, Register
from spotweld.codegen.math import FUNCTIONS

# A number, the index of a size among the arguments as a one-element list, or an operation's name
# followed by its operands.
Formula: TypeAlias = "int | float | list[int] | tuple[Any, ...]"
Operation = Callable[..., Register]


def as_register(code: Function, number: Register | int | float) -> Register:
    if isinstance(number, Register):
        return number
    return code.make_constant(number, "double" if isinstance(number, float) else "i64")


def as_word(number: Register) -> Register:
    return number.convert("ptrtoint" if number.element == "ptr" else "bitcast", "i64")


def _wrap_with_promotion(operation: Operation) -> Operation:
    def apply(*operands: Register) -> Register:
        is_real = any(operand.is_float for operand in operands)
        result = functools.reduce(
            operation, map(Register.as_double, operands) if is_real else operands
        )
        return result.convert("zext", "i64") if result.element == "i1" else result

    return apply


def _make_rounding(name: str) -> Operation:
    return lambda x: x.call_intrinsic(name).convert("fptosi", "i64") if x.is_float else x


def _emit_floor_divide(left: Register, right: Register) -> Register:
    """An integer divisor of zero counts as one, as it does in the sizes of kernels."""
    if left.is_float:
        # The quotient itself may round up to a whole number, as that of 1.0 and 0.1 does.
        return ((left - _emit_modulo(left, right)) / right).call_intrinsic("roundeven")
    right = right.eq(0).select(1, right)
    quotient = left.emit_binary("sdiv", right)
    return quotient - ((quotient * right).ne(left) & ((left ^ right) < 0)).convert("zext", "i64")


def _emit_modulo(left: Register, right: Register) -> Register:
    if not left.is_float:
        return left - right * _emit_floor_divide(left, right)
    remainder = FUNCTIONS["fmod"](left, right)
    return (remainder.ne(0) & ((remainder < 0) ^ (right < 0))).select(remainder + right, remainder)


def _emit_power(base: Register, exponent: Register) -> Register:
    """Emits `base ** exponent`. Integers use repeated squaring, since a double loses low bits."""
    if base.is_float or exponent.is_float:
        return FUNCTIONS["pow"](base.as_double(), exponent.as_double())
    with base.code.emit_loop(0, 63, 1, [base.make_constant(1), base]) as loop:
        result, square = loop.carried
        is_set = (exponent >> loop.counter & 1).ne(0)
        loop.carried = [is_set.select(result * square, result), square * square]
    return loop.carried[0]


_ARITHMETIC: dict[str, Operation] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "lt", "le", "gt", "ge", "and_", "or_"]
    },
    "eq": Register.eq,
    "ne": Register.ne,
    "floordiv": _emit_floor_divide,
    "mod": _emit_modulo,
    "sym_max": lambda left, right: (left < right).select(right, left),
    "sym_min": lambda left, right: (right < left).select(right, left),
}
# By the name of a `ScalarOp`, which a `Formula` uses too.
OPERATIONS: dict[str, Operation] = {
    **{name: _wrap_with_promotion(operation) for name, operation in _ARITHMETIC.items()},
    **{name: _make_rounding(name) for name in ("floor", "ceil", "trunc")},
    "sym_int": _make_rounding("trunc"),
    "sym_float": Register.as_double,
    "sym_not": lambda number: number.eq(0).convert("zext", "i64"),
    "sym_ite": lambda condition, if_true, if_false: condition.ne(0).select(if_true, if_false),
    "neg": operator.neg,
    "truediv": lambda left, right: left.as_double() / right.as_double(),
    "sym_sqrt": lambda number: number.as_double().call_intrinsic("sqrt"),
    "pow": _emit_power,
    "bits_of": as_word,
}


def make_evaluator(code: Function, sizes: Sequence[Register]) -> Callable[[Formula], Register]:
    """Returns a formula emitter for straight-line code, which emits each subexpression once."""
    emitted: dict[tuple[str, ...], Register] = {}

    def evaluate(formula: Formula) -> Register:
        if not isinstance(formula, tuple):
            return sizes[formula[0]] if isinstance(formula, list) else as_register(code, formula)
        operands = [*map(evaluate, formula[1:])]
        if (key := (formula[0], *map(str, operands))) not in emitted:
            emitted[key] = OPERATIONS[formula[0]](*operands)
        return emitted[key]

    return evaluate
