"""Reduces angles of any size by Payne and Hanek's method, out of line and a lane at a time."""

from __future__ import annotations

from spotweld.codegen.llvm import Function, Module, Register, format_literal
from spotweld.codegen.math import constants
from spotweld.codegen.math.arithmetic import FORMATS, absolute, add_exactly, fma, to_bits

_TABLE = "spotweld_turn_bits"


def reduce_huge(angles: Register, quarter_turns: int) -> Register:
    """Replaces each lane beyond SINE_LIMIT by a small angle with the same sine.

    `quarter_turns` times pi/2 is added to those lanes first, which makes a cosine of the sine.
    """
    code, name = angles.code, f"spotweld_reduce_{angles.element}"
    if name not in code.module.definitions:
        _define_reduction(code.module, name, angles.element)
    buffer = code.allocate_stack(angles.element, angles.lanes)
    code.store(buffer, angles)
    code.call(name, [buffer, code.make_constant(angles.lanes), code.make_constant(quarter_turns)])
    return code.load(buffer, angles.element, angles.lanes)


def _define_reduction(module: Module, name: str, element: str) -> None:
    words = ", ".join(f"i64 {format_literal(word, 'i64')}" for word in constants.TURN_BITS)
    array = f"[{len(constants.TURN_BITS)} x i64] [{words}]"
    module.definitions[_TABLE] = f"@{_TABLE} = internal constant {array}"
    code = Function(module, name, ["ptr", "i64", "i64"], "internal")
    buffer, count, quarter_turns = code.parameters
    with code.emit_loop(0, count) as loop:
        address = code.compute_address(buffer, element, loop.counter)
        angle = code.load(address, element)
        with code.emit_if(absolute(angle) > constants.SINE_LIMIT[element]):
            reduced = _reduce(angle.convert("fpext", "double"), quarter_turns)
            code.store(address, reduced.convert("fptrunc", element))
    code.finish()


def _reduce(angle: Register, quarter_turns: Register) -> Register:
    turn = _compute_turn_fraction(angle)
    turn = (angle < 0).select(-turn, turn) + (_widen(quarter_turns) << 126)
    # Dropping the top bit leaves the signed distance to the nearest half turn.
    radians = _multiply_by_pi(turn << 1)
    radians = ((turn + (1 << 126)) < 0).select(-radians, radians)
    # An infinite angle has no sine.
    return radians + (angle - angle)


def _compute_turn_fraction(angle: Register) -> Register:
    """The first 128 bits of |angle| / 2 pi after the binary point."""
    code, form = angle.code, FORMATS["double"]
    bits, leading_one = to_bits(absolute(angle)), 1 << form.fraction_bits
    digits = _widen((bits & (leading_one - 1)) | leading_one)
    # Earlier bits of 1 / 2 pi contribute only whole turns.
    position = (bits >> form.fraction_bits) + (64 - form.bias - form.fraction_bits)
    start = code.compute_address(Register(code, f"@{_TABLE}", "ptr"), "i64", position >> 6)
    words = [code.load(code.compute_address(start, "i64", n), "i64") for n in range(4)]
    high, middle, low = (
        digits * _widen(words[n].call_intrinsic("fshl", words[n + 1], position)) for n in range(3)
    )
    return (high << 64) + middle + low.emit_binary("lshr", 64)


def _multiply_by_pi(fraction: Register) -> Register:
    """Returns pi * fraction / 2^128, from three parts that each convert to double exactly."""

    def convert_part(bits: Register, shift: int) -> Register:
        return bits.convert("trunc", "i64").as_double() * 2.0 ** (shift - 128)

    mask = (1 << 43) - 1
    head, error = add_exactly(
        convert_part(fraction >> 86, 86), convert_part((fraction >> 43) & mask, 43)
    )
    head, tail = add_exactly(head, error + convert_part(fraction & mask, 0))
    pi, pi_low = constants.PI_NEAREST["double"]
    return fma(head, pi, fma(head, pi_low, tail * pi))


def _widen(word: Register) -> Register:
    return word.convert("zext", "i128")
