"""AVX-512 instructions for any lane count.

Narrow values use them too, so that a result has the same bits at every width.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from spotweld.codegen.llvm import Register, get_bit_width

_CURRENT_ROUNDING = 4
_FROM_ONE_TO_TWO_OR_NAN_IF_NEGATIVE = 0b1100
_SMALLER_MAGNITUDE_WITH_FIRST_SIGN = 0b0010


def is_available(x: Register) -> bool:
    return {"avx512f", "avx512dq"} <= x.code.module.features


def has_tables(x: Register) -> bool:
    return x.element == "float" and is_available(x)


def look_up(table: Sequence[float], index: Register) -> Register:
    """Returns the entry of the 16-float `table` selected by the low four bits of `index`."""
    entries = index.code.make_vector(table, "float")
    name = "llvm.x86.avx512.permvar.sf.512"
    return _apply_per_register(
        lambda part: index.code.call(name, [entries, part], "float", 16), index
    )


def scale(x: Register, exponent: Register) -> Register:
    """x * 2^floor(exponent), rounded once."""
    return _call_unmasked("scalef", [x, exponent])


def exponent(x: Register) -> Register:
    """floor(log2 |x|), which is infinite for zero and infinity."""
    return _call_unmasked("getexp", [x])


def significand(x: Register) -> Register:
    """x scaled into [1, 2). Zero and infinity give 1, and a negative number NaN."""
    return _call_unmasked("getmant", [x], _FROM_ONE_TO_TWO_OR_NAN_IF_NEGATIVE)


def clamp_magnitude(x: Register, limit: float) -> Register:
    """Clamps `x` to [-limit, limit]. A quiet NaN becomes one of the two bounds."""
    return _call_unmasked("range", [x, x.make_constant(limit)], _SMALLER_MAGNITUDE_WITH_FIRST_SIGN)


def _call_unmasked(instruction: str, operands: Sequence[Register], *immediates: int) -> Register:
    code, element = operands[0].code, operands[0].element
    name = f"llvm.x86.avx512.mask.{instruction}.{'ps' if element == 'float' else 'pd'}.512"

    def call(*parts: Register) -> Register:
        lanes = parts[0].lanes
        options = [code.make_constant(immediate, "i32") for immediate in immediates]
        all_lanes = [parts[0].make_constant(0), code.make_constant(-1, f"i{lanes}")]
        rounding = code.make_constant(_CURRENT_ROUNDING, "i32")
        return code.call(name, [*parts, *options, *all_lanes, rounding], element, lanes)

    return _apply_per_register(call, *operands)


def _apply_per_register(operation: Callable[..., Register], *operands: Register) -> Register:
    """Applies a 512-bit `operation` to `operands` of any width, by padding or splitting them."""
    lanes, full = operands[0].lanes, 512 // get_bit_width(operands[0].element)
    if lanes == full:
        return operation(*operands)
    if lanes < full:
        repeated = [n % lanes for n in range(full)]
        padded = (x.splat(full) if lanes == 1 else x.shuffle(repeated) for x in operands)
        return operation(*padded).shuffle(range(lanes))
    low, high = (
        _apply_per_register(operation, *(x.shuffle(half) for x in operands))
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    )
    return low.shuffle(range(lanes), high)
