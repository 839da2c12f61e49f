"""Element types. Their names are PyTorch's."""

from __future__ import annotations

import math
import platform
import struct
from dataclasses import dataclass
from typing import Literal

Number = bool | int | float

# Whether eager converts float64 straight to float16, rather than by way of float32.
_ROUNDS_TO_HALF_ONCE = platform.machine() in ("aarch64", "arm64")


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    bytes: int
    kind: Literal["bool", "unsigned", "signed", "float"]
    digits: int  # Binary digits of magnitude that it holds exactly.

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def lowest(self) -> Number:
        if self.is_float:
            return -math.inf
        return self.round(-(1 << self.digits) if self.kind == "signed" else 0)

    @property
    def highest(self) -> Number:
        return math.inf if self.is_float else self.round((1 << self.digits) - 1)

    @property
    def computed_as(self) -> DType:
        """The dtype in which arithmetic on this dtype is performed."""
        return float32 if self.is_float and self.bytes == 2 else self

    def can_represent(self, other: DType) -> bool:
        """Whether every value of `other` converts exactly."""
        if other is self or other is bool_:
            return True
        if other.is_float:
            return self.is_float and self.bytes > other.bytes
        return self.digits >= other.digits and (other.kind, self.kind) != ("signed", "unsigned")

    def round(self, number: Number) -> Number:
        """Converts `number` as eager does: integers wrap, most 16-bit floats go via float32."""
        if self is bool_:
            return bool(number)
        if not self.is_float:
            lowest = -(1 << self.digits) if self.kind == "signed" else 0
            return (int(number) - lowest) % (1 << 8 * self.bytes) + lowest
        if self is float64:
            return float(number)
        if self is float16 and _ROUNDS_TO_HALF_ONCE and isinstance(number, float):
            return _round_to("e", number)
        single = _round_to(
            "f", _round_to_float32_precision(number) if isinstance(number, int) else number
        )
        if self is float32 or not math.isfinite(single):
            return single
        return _round_to("e", single) if self is float16 else _round_to_bfloat16(single)


def _round_to_float32_precision(number: int) -> int:
    """Rounds `number` directly to 24 bits. Converting via float64 would round twice."""
    unit = 1 << max(abs(number).bit_length() - 24, 0)
    quotient, remainder = divmod(number, unit)
    return (quotient + (2 * remainder + quotient % 2 > unit)) * unit


def _round_to(code: str, number: float) -> float:
    try:
        return float(struct.unpack(code, struct.pack(code, number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def _round_to_bfloat16(single: float) -> float:
    (bits,) = struct.unpack("I", struct.pack("f", single))
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return float(struct.unpack("f", struct.pack("I", rounded))[0])


bool_ = DType("bool", 1, "bool", 1)
uint8 = DType("uint8", 1, "unsigned", 8)
int8 = DType("int8", 1, "signed", 7)
int16 = DType("int16", 2, "signed", 15)
int32 = DType("int32", 4, "signed", 31)
int64 = DType("int64", 8, "signed", 63)
float16 = DType("float16", 2, "float", 11)
bfloat16 = DType("bfloat16", 2, "float", 8)
float32 = DType("float32", 4, "float", 24)
float64 = DType("float64", 8, "float", 53)
# Values that only fallback calls can use: other dtypes and layouts, tuples, Python objects.
opaque = DType("opaque", 0, "bool", 0)

DTYPES = {
    dtype.name: dtype
    for dtype in (bool_, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)
}
