"""How each dtype is held in registers and in memory, and conversions between dtypes.

In registers a bool is one bit, and a 16-bit float is the float32 of the same value.
"""

from __future__ import annotations

import math

from spotweld.codegen.halves import from_half, to_half
from spotweld.codegen.llvm import Register, get_bit_width
from spotweld.graph.dtypes import DType, bfloat16, bool_, float16, float32, float64, int64


def get_register_type(dtype: DType) -> str:
    if dtype.is_float:
        return "double" if dtype is float64 else "float"
    return "i1" if dtype is bool_ else f"i{8 * dtype.bytes}"


def get_memory_type(dtype: DType) -> str:
    return get_register_type(dtype) if dtype in (float32, float64) else f"i{8 * dtype.bytes}"


def from_memory(value: Register, dtype: DType) -> Register:
    if dtype is bool_:
        return value.ne(0)
    if dtype is bfloat16:
        return (value.convert("zext", "i32") << 16).convert("bitcast", "float")
    if dtype is float16:
        return from_half(value)
    return value


def to_memory(value: Register, dtype: DType) -> Register:
    if dtype is bool_:
        return value.convert("zext", "i8")
    if dtype is bfloat16:
        lanes = 2 * value.lanes
        halves = value.code.assign(f"bitcast {value} to <{lanes} x i16>", "i16", lanes)
        return halves.shuffle(range(1, lanes, 2))
    if dtype is float16:
        return to_half(value)
    return value


def bitcast(value: Register, source: DType, target: DType) -> Register:
    return from_memory(to_memory(value, source).convert("bitcast", get_memory_type(target)), target)


def cast(value: Register, source: DType, target: DType) -> Register:
    if target is bool_:
        return value.ne(0)
    if (source, target) == (float64, float16) and "neon" in value.code.module.features:
        # On Arm eager rounds once. Elsewhere it converts through float32, as the code below does.
        return from_half(to_half(value))
    element = get_register_type(target)
    if target.is_float:
        opcode = {"float": "fpext" if target is float64 else "fptrunc", "signed": "sitofp"}
        converted = value.convert(opcode.get(source.kind, "uitofp"), element)
        return converted if target.can_represent(source) else _round_to_dtype(converted, target)
    if source.is_float:
        is_wide = target is int64 or (target.kind == "unsigned" and source is float64)
        value = _truncate_to_integer(value, "i64" if is_wide else "i32")
    if get_bit_width(element) < get_bit_width(value.element):
        return value.convert("trunc", element)
    return value.convert("zext" if source.kind in ("bool", "unsigned") else "sext", element)


def _truncate_to_integer(value: Register, element: str) -> Register:
    """Converts the float `value` to the integer type `element`.

    Out of range, LLVM's result is poison. Freezing gives the hardware's result, as eager does.
    """
    integer = value.convert("fptosi", element)
    return value.code.assign(f"freeze {integer}", element, value.lanes)


def _round_to_dtype(value: Register, dtype: DType) -> Register:
    if dtype is float16:
        return from_memory(to_memory(value, dtype), dtype)
    if dtype is not bfloat16:
        return value
    return value.ne(value).select(math.nan, round_to_bfloat16(value))


def round_to_bfloat16(value: Register) -> Register:
    """Rounds a float32 to the nearest bfloat16. A NaN survives only if its low 16 bits are zero.

    Native conversion instructions are not used, since they flush subnormals.
    """
    bits = value.convert("bitcast", "i32")
    rounded = (bits & 0x10000).ne(0).select(bits + 0x8000, bits + 0x7FFF) & 0xFFFF0000
    return rounded.convert("bitcast", "float")
