"""The table of pointwise ops. A row has all the properties of its op that the compiler uses.

Operands have one dtype, apart from conditions. Arithmetic is never done on 16-bit floats:
lowerings widen, compute and round, as eager does.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from spotweld.graph.dtypes import Number


@dataclass(frozen=True)
class Pointwise:
    name: str
    arity: int
    # "data" is any dtype, "number" any but the 16-bit floats, "integer" includes bool.
    accepts: Literal["data", "number", "float", "integer"]
    # LLVM's instruction for float, signed and unsigned operands, or one for all. With none,
    # it is emitted by the function of the same name in codegen/pointwise.py or codegen/math.
    instructions: tuple[str, ...] = ()
    cost: int = 1
    # How it treats NaN. "keeps": a NaN operand gives NaN. "mirrors": the result is NaN exactly if
    # the operand is. "compares": a NaN operand decides the result. "drops": nothing can be said.
    nan: Literal["keeps", "mirrors", "compares", "drops"] = "keeps"
    result: Literal["operand", "bool", "given"] = "operand"
    conditions: int = 0  # How many leading operands are bool.
    # Evaluates the op on constants. Set only where Python is exact, or rounds only once.
    fold: Callable[..., Number] | None = None


def _comparison(name: str, *instructions: str) -> Pointwise:
    fold = getattr(operator, name)
    return Pointwise(name, 2, "data", instructions, nan="compares", result="bool", fold=fold)


def _bitwise(name: str, fold: Callable[[int, int], int]) -> Pointwise:
    return Pointwise(name, 2, "integer", (name,), fold=fold)


_UNARY_FUNCTIONS = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfc sigmoid"""

_ROWS = [
    Pointwise("add", 2, "number", ("fadd", "add", "add"), fold=operator.add),
    Pointwise("sub", 2, "number", ("fsub", "sub", "sub"), fold=operator.sub),
    Pointwise("mul", 2, "number", ("fmul", "mul", "mul"), fold=operator.mul),
    Pointwise("div", 2, "float", ("fdiv",), cost=6, fold=operator.truediv),
    Pointwise("fma", 3, "float", ("llvm.fma",)),
    Pointwise("sqrt", 1, "float", ("llvm.sqrt",), cost=9),
    Pointwise("neg", 1, "number", nan="mirrors", fold=operator.neg),
    Pointwise("abs", 1, "number", nan="mirrors", fold=abs),
    Pointwise("floor", 1, "float", ("llvm.floor",), nan="mirrors"),
    Pointwise("ceil", 1, "float", ("llvm.ceil",), nan="mirrors"),
    Pointwise("trunc", 1, "float", ("llvm.trunc",), nan="mirrors"),
    Pointwise("round", 1, "float", ("llvm.roundeven",), nan="mirrors"),
    Pointwise("copysign", 2, "float", ("llvm.copysign",), nan="drops"),
    Pointwise("maximum", 2, "data", cost=2),
    Pointwise("minimum", 2, "data", cost=2),
    # A maximum or minimum in one instruction, which gives the second operand if either is NaN.
    Pointwise("quick_maximum", 2, "data", nan="drops"),
    Pointwise("quick_minimum", 2, "data", nan="drops"),
    # C's / and % on integers. They never trap; a zero divisor gives an unspecified value.
    Pointwise("quotient", 2, "integer", cost=30),
    Pointwise("remainder", 2, "integer", cost=30),
    _comparison("lt", "olt", "slt", "ult"),
    _comparison("le", "ole", "sle", "ule"),
    _comparison("eq", "oeq", "eq", "eq"),
    _comparison("ne", "une", "ne", "ne"),
    # Whether the first is in range(second), which is not negative.
    Pointwise("within", 2, "integer", ("ult",), result="bool", fold=lambda at, end: 0 <= at < end),
    _bitwise("and", operator.and_),
    _bitwise("or", operator.or_),
    _bitwise("xor", operator.xor),
    # A count outside the type's width shifts every bit out.
    Pointwise("shift_left", 2, "integer", cost=2),
    Pointwise("shift_right", 2, "integer", cost=2),
    Pointwise("where", 3, "data", nan="drops", conditions=1),
    # Like where, but the call also fails if the condition is false for any element computed.
    Pointwise("require", 3, "data", cost=3, nan="drops", conditions=1),
    # Takes a condition, an index and a size. Like require(condition, index, 0), but a failure
    # reports the index and the size.
    Pointwise("require_index", 3, "integer", cost=3, nan="drops", conditions=1),
    Pointwise("copy", 1, "data", cost=0, nan="mirrors"),
    Pointwise("cast", 1, "data", nan="mirrors", result="given", fold=lambda number: number),
    Pointwise("bitcast", 1, "data", cost=0, nan="drops", result="given"),
    *(Pointwise(name, 1, "float", cost=18) for name in _UNARY_FUNCTIONS.split()),
    Pointwise("normal_cdf", 1, "float", cost=18),
    Pointwise("one_plus_exp", 1, "float", cost=16),
    Pointwise("nonpositive_exp", 1, "float", cost=15),
    # exp of a number that is not positive, or zero where that would be subnormal.
    Pointwise("softmax_weight", 1, "float", cost=12),
    Pointwise("logaddexp", 2, "float", cost=42),
    Pointwise("atan2", 2, "float", cost=30),
    Pointwise("fmod", 2, "float", cost=30),
    Pointwise("pow", 2, "float", cost=60, nan="drops"),
]

POINTWISE = {row.name: row for row in _ROWS}
