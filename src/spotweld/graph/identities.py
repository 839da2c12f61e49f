"""Pointwise identities that hold for every value, NaN and signed zeros included."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol, Self, TypeVar

from spotweld.graph.dtypes import DType, Number, bool_
from spotweld.graph.nodes import Constant, Map
from spotweld.graph.pointwise import POINTWISE


class Expression(Protocol):
    """A node of a graph, or a term of a kernel."""

    @property
    def op(self) -> object: ...
    @property
    def operands(self) -> tuple[Self, ...]: ...
    @property
    def dtype(self) -> DType: ...


Operand = TypeVar("Operand", bound=Expression)


def get_constant_value(operand: Expression) -> Number | None:
    return operand.op.value if isinstance(operand.op, Constant) else None


def infer_result_dtype(name: str, operands: Sequence[Expression]) -> DType:
    return bool_ if POINTWISE[name].result == "bool" else operands[-1].dtype


def strip_exact_casts(operand: Operand, dtype: DType) -> Operand:
    """Returns `operand` without the lossless casts that a cast to `dtype` can skip."""
    while isinstance(operand.op, Map) and operand.op.name == "cast":
        source = operand.operands[0]
        # A float that is out of an integer's range does not wrap as an integer would.
        same_family = source.dtype.is_float == operand.dtype.is_float or dtype.is_float
        if not (same_family and operand.dtype.can_represent(source.dtype)):
            break
        operand = source
    return operand


def try_fold_constants(name: str, operands: Sequence[Expression], dtype: DType) -> Number | None:
    """Evaluates op `name` if all `operands` are constants and Python's result equals eager's."""
    fold = POINTWISE[name].fold
    if fold is None or not all(isinstance(operand.op, Constant) for operand in operands):
        return None
    try:
        number = fold(*map(get_constant_value, operands))
    except ZeroDivisionError:
        return None
    overflows = not dtype.is_float and not dtype.lowest <= number <= dtype.highest
    return None if overflows and operands[0].dtype.is_float else number


def find_unchanged_operand(name: str, operands: Sequence[Operand], dtype: DType) -> Operand | None:
    """Returns the operand that always equals the result of op `name`, or None."""
    first, last = operands[0], operands[-1]
    if name in ("cast", "bitcast"):
        return first if first.dtype is dtype else None
    if name in ("where", "require", "require_index") and get_constant_value(first) is True:
        return operands[1]
    if name == "where" and (get_constant_value(first) is False or operands[1] is last):
        return last
    if len(operands) == 2 and _is_neutral(name, last):
        return first
    if name in ("add", "mul", "and", "or") and _is_neutral(name, first):
        return last
    if name == "and":
        return next((operand for operand in operands if get_constant_value(operand) is False), None)
    return None


def _is_neutral(name: str, operand: Expression) -> bool:
    """Returns whether `operand` is a right identity of op `name`."""
    value = get_constant_value(operand)
    if value is None:
        return False
    if name in ("add", "sub"):
        # x + 0.0 is not x when x is -0.0, but x + -0.0 and x - 0.0 always are.
        negative = math.copysign(1, value) < 0
        return value == 0 and (not operand.dtype.is_float or negative == (name == "add"))
    if name == "and":
        return value is True
    return value == {"mul": 1, "div": 1, "or": 0}.get(name)
