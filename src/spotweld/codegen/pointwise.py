"""Emits the ops of the `POINTWISE` table."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from spotweld.codegen.elements import bitcast, cast
from spotweld.codegen.llvm import Register, get_bit_width
from spotweld.codegen.math import FACTORS, FUNCTIONS
from spotweld.graph.dtypes import DType
from spotweld.graph.pointwise import POINTWISE


def emit_map(
    name: str, operands: Sequence[Register], dtype: DType, result: DType | None = None
) -> Register:
    """Emits the op `name` on `operands` of `dtype`. Only casts need the `result` dtype."""
    row, first = POINTWISE[name], operands[0]
    if row.conditions:
        return first.select(*operands[1:])
    if row.result == "given":
        return (cast if name == "cast" else bitcast)(first, dtype, result or dtype)
    operands = first.code.align(*operands)
    if name in FACTORS:
        return FACTORS[name](*operands)
    if not row.instructions:
        return (
            _COMPOSED[name](dtype, *operands) if name in _COMPOSED else FUNCTIONS[name](*operands)
        )
    choice = {"float": 0, "signed": 1}.get(dtype.kind, 2)
    instruction = row.instructions[min(choice, len(row.instructions) - 1)]
    if row.result == "bool":
        return operands[0].compare(instruction, operands[1])
    if instruction.startswith("llvm."):
        return operands[0].call_intrinsic(instruction.removeprefix("llvm."), *operands[1:])
    return operands[0].emit_binary(instruction, operands[1])


def _absolute(dtype: DType, value: Register) -> Register:
    if dtype.is_float:
        return value.call_intrinsic("fabs")
    return (value < 0).select(-value, value) if dtype.kind == "signed" else value


def _make_min_max_emitter(
    is_maximum: bool, keeps_nan: bool
) -> Callable[[DType, Register, Register], Register]:
    def emit(dtype: DType, first: Register, second: Register) -> Register:
        if first.element == "float" and "max.NaN" in first.code.module.features:
            return first.call_intrinsic("maximum" if is_maximum else "minimum", second)
        lesser, greater = (second, first) if is_maximum else (first, second)
        unchecked = emit_map("lt", (lesser, greater), dtype).select(first, second)
        # The select already propagates a NaN in `second`. Both forms order signed zeros equally.
        return (
            first.ne(first).select(first, unchecked) if keeps_nan and dtype.is_float else unchecked
        )

    return emit


def _make_division_emitter(is_quotient: bool) -> Callable[[DType, Register, Register], Register]:
    def emit(dtype: DType, dividend: Register, divisor: Register) -> Register:
        opcode = "div" if is_quotient else "rem"
        if dtype.kind != "signed":
            return dividend.emit_binary(f"u{opcode}", divisor.eq(0).select(1, divisor))
        # The processor traps on a zero divisor, and on the minimum integer divided by -1.
        negates = divisor.eq(-1)
        result = dividend.emit_binary(f"s{opcode}", (divisor.eq(0) | negates).select(1, divisor))
        return negates.select(-dividend, result) if is_quotient else result

    return emit


def _shift_left(dtype: DType, value: Register, count: Register) -> Register:
    return count.compare("ult", get_bit_width(value.element)).select(value << count, 0)


def _shift_right(dtype: DType, value: Register, count: Register) -> Register:
    fits = count.compare("ult", get_bit_width(value.element))
    if dtype.kind == "signed":
        return value >> fits.select(count, get_bit_width(value.element) - 1)
    return fits.select(value.emit_binary("lshr", count), 0)


_COMPOSED: dict[str, Callable[..., Register]] = {
    "copy": lambda dtype, value: value,
    "neg": lambda dtype, value: -value,
    "abs": _absolute,
    "maximum": _make_min_max_emitter(is_maximum=True, keeps_nan=True),
    "minimum": _make_min_max_emitter(is_maximum=False, keeps_nan=True),
    "quick_maximum": _make_min_max_emitter(is_maximum=True, keeps_nan=False),
    "quick_minimum": _make_min_max_emitter(is_maximum=False, keeps_nan=False),
    "quotient": _make_division_emitter(is_quotient=True),
    "remainder": _make_division_emitter(is_quotient=False),
    "shift_left": _shift_left,
    "shift_right": _shift_right,
}
