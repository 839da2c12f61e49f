"""Converts between float32 and the bits of float16, rounding to nearest even.

An x86 processor without F16C has no instruction for it. LLVM would call functions that the process
may not have, a lane at a time, so there the conversion is done with integer arithmetic.
"""

from __future__ import annotations

import math

from spotweld.codegen.llvm import Register

# A float32 has 13 more bits of fraction, and its exponent's bias is greater by 112.
_EXTRA_BITS, _EXTRA_BIAS = 13, 112 << 23
_INFINITY, _QUIET_NAN, _SIGN = 0x7C00, 0x7E00, 0x8000
_MIN_NORMAL, _OVERFLOW_THRESHOLD = 2.0**-14, 65520.0


def _has_instructions(value: Register) -> bool:
    features = value.code.module.features
    return "f16c" in features or "sse2" not in features


def from_half(bits: Register) -> Register:
    if _has_instructions(bits):
        return bits.convert("bitcast", "half").convert("fpext", "float")
    bits = bits.convert("zext", "i32")
    magnitude = bits & _SIGN - 1
    normal = (magnitude << _EXTRA_BITS) + _EXTRA_BIAS
    # A second difference of biases takes the largest exponent, of infinities and NaNs, to 255.
    normal = (magnitude >= _INFINITY).select(normal + _EXTRA_BIAS, normal)
    subnormal = (magnitude.convert("sitofp", "float") * 2.0**-24).convert("bitcast", "i32")
    result = (magnitude < 0x400).select(subnormal, normal) | (bits & _SIGN) << 16
    return result.convert("bitcast", "float")


def to_half(value: Register) -> Register:
    if _has_instructions(value):
        return value.convert("fptrunc", "half").convert("bitcast", "i16")
    size = value.call_intrinsic("fabs")
    bits = size.convert("bitcast", "i32")
    # Round by adding just under half a float16 ULP, plus one if the last retained bit is odd.
    rounding = (bits >> _EXTRA_BITS & 1) + (1 << _EXTRA_BITS - 1) - 1
    normal = bits - _EXTRA_BIAS + rounding >> _EXTRA_BITS
    # The ULP of 0.5 equals the smallest float16 subnormal, so this sum rounds a subnormal.
    subnormal = (size + 0.5).convert("bitcast", "i32") & 0x7FF
    special = (size <= math.inf).select(bits.make_constant(_INFINITY), _QUIET_NAN)
    result = (size < _MIN_NORMAL).select(subnormal, normal)
    result = (size < _OVERFLOW_THRESHOLD).select(result, special)
    return (result | value.convert("bitcast", "i32") >> 16 & _SIGN).convert("trunc", "i16")
