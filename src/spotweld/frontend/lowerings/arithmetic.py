"""Arithmetic, comparisons, logic and elementary functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from spotweld.frontend.lowerings.registry import Site, lowers, pointwise, promote_dtypes
from spotweld.frontend.lowerings.values import NotLoweredError, Operand, Value, is_scalar_operand
from spotweld.graph.dtypes import DType, bfloat16, bool_, float16, float32, float64, int32, int64
from spotweld.graph.nodes import Failure

_ZERO_DIVISION = Failure(RuntimeError, "ZeroDivisionError")


def _make_primitive_formula(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(name, *others)


def _make_rounding_formula(name: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(name) if x.dtype.is_float else x


_FUNCTIONS = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh erf erfc sigmoid sqrt neg atan2 copysign maximum minimum logaddexp"""
for _name in _FUNCTIONS.split():
    pointwise(_name, rounds_scalars=True)(_make_primitive_formula(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    pointwise(f"{_name}.default")(_make_rounding_formula(_name))
for _names, _name in {
    "bitwise_and __and__": "and",
    "bitwise_or __or__": "or",
    "bitwise_xor __xor__": "xor",
    "bitwise_left_shift __lshift__": "shift_left",
    "bitwise_right_shift __rshift__": "shift_right",
}.items():
    pointwise(_names, rounds_scalars=True)(_make_primitive_formula(_name))

pointwise("abs")(lambda x: x if x.dtype is bool_ else abs(x))
pointwise("bitwise_not")(operator.invert)
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("rsqrt")(lambda x: 1 / x.sqrt())
pointwise("frac")(lambda x: x - x.apply("trunc"))
pointwise("deg2rad")(lambda x: x * (math.pi / 180))
pointwise("rad2deg")(lambda x: x * (180 / math.pi))
pointwise("angle")(lambda x: x.is_nan().where(x, (x < 0).where(x.create_like(math.pi), 0)))
pointwise("fmax")(lambda x, y: (y.is_nan() | (x > y)).where(x, y))
pointwise("fmin")(lambda x, y: (y.is_nan() | (x < y)).where(x, y))
pointwise("heaviside")(lambda x, at_zero: x.eq(0).where(at_zero, (x > 0).cast(x.dtype)))
# Dynamo rewrites an in-place add or addcmul to this op if the scale is a tensor.
pointwise("prims::fma")(Value.fma)
pointwise("clamp_min")(Value.maximum)
pointwise("clamp_max")(Value.minimum)


def _convert_summand(site: Site, operand: Operand) -> Value:
    """Converts `operand`. A scalar is first rounded to the result dtype on the CPU only."""
    unrounded = is_scalar_operand(operand) and not site.on_cpu
    return site.convert_operand(operand, site.dtype.computed_as if unrounded else site.dtype)


def _is_scalar_factor(site: Site, operand: Operand) -> bool:
    """Whether eager passes `operand` as a scalar, as the CPU does for any one-element tensor."""
    is_single = isinstance(operand, Value) and all(size == 1 for size in operand.shape)
    return is_scalar_operand(operand) or (is_single and site.on_cpu)


def _convert_factor(site: Site, operand: Operand) -> Value:
    """Converts a factor or divisor. A scalar `operand` is not rounded to a 16-bit result dtype."""
    is_scalar = _is_scalar_factor(site, operand)
    return site.convert_operand(operand, site.dtype.computed_as if is_scalar else site.dtype)


@lowers("add", is_cheap=True)
def add(site: Site, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    x, y = _convert_summand(site, x), _convert_summand(site, y)
    return x + y if alpha == 1 else y.fma(_convert_summand(site, site.check_scalar_range(alpha)), x)


@lowers("sub", is_cheap=True)
def sub(site: Site, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return (
        _convert_summand(site, x) - _convert_summand(site, y)
        if alpha == 1
        else add(site, x, y, -alpha)
    )


@lowers("rsub", is_cheap=True)
def rsub(site: Site, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return sub(site, y, x, alpha)


@lowers("mul", is_cheap=True)
def mul(site: Site, x: Operand, y: Operand) -> Value:
    return _convert_summand(site, x) * _convert_factor(site, y)


@lowers("div", is_cheap=True)
def div(site: Site, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    # A GPU multiplies by a scalar's reciprocal, which is computed in float64 only for true
    # division.
    by_reciprocal, is_scalar = is_scalar_operand(y) and not site.on_cpu, _is_scalar_factor(site, y)
    if by_reciprocal and rounding_mode is None:
        return site.convert_operand(x) * (1 / site.convert_operand(y, float64))
    x, y = site.convert_operand(x), _convert_factor(site, y)
    if not x.dtype.is_float:
        y = _check_divisor(x, y)
        quotient = x.apply("quotient", y)
        if rounding_mode == "trunc":
            return quotient
        return quotient - _has_opposite_sign(x - quotient * y, y).cast(x.dtype)

    def round_intermediate(value: Value) -> Value:
        return value if is_scalar else site.convert_operand(value)

    if rounding_mode == "floor":
        return _compute_floor_quotient(x, y, round_intermediate)
    quotient = x * (1 / y) if by_reciprocal else x / y
    return round_intermediate(quotient).apply("trunc") if rounding_mode else quotient


def _check_divisor(x: Value, y: Value) -> Value:
    """Returns `y` with a check for zero, since eager's integer division raises only on the CPU."""
    on_cpu = {x.node.device, y.node.device} <= {"", "cpu"}
    return y.ne(0).require(y, 1, _ZERO_DIVISION) if on_cpu else y


def _has_opposite_sign(residue: Value, divisor: Value) -> Value:
    """Whether the truncated quotient that leaves `residue` exceeds the floored quotient by 1."""
    return residue.ne(0) & ((residue < 0) ^ (divisor < 0))


def _compute_floor_quotient(
    x: Value, y: Value, round_intermediate: Callable[[Value], Value]
) -> Value:
    """Python's algorithm: floor(x / y) is one too large where x / y rounds up to an integer."""
    residue = x.apply("fmod", y)
    quotient = round_intermediate(round_intermediate(x - residue) / y)
    quotient = _has_opposite_sign(residue, y).where(round_intermediate(quotient - 1), quotient)
    floored = quotient.apply("floor")
    nearest = (quotient - floored > 0.5).where(floored + 1, floored)
    signed = quotient.eq(0).where(x.create_like(0).apply("copysign", x / y), nearest)
    return y.eq(0).where(x / y, signed)


@lowers("floor_divide", is_cheap=True)
def floor_divide(site: Site, x: Operand, y: Operand) -> Value:
    return div(site, x, y, "floor")


@pointwise("fmod", rounds_scalars=True)
def fmod(x: Value, y: Value) -> Value:
    return x.apply("fmod", y) if x.dtype.is_float else x.apply("remainder", _check_divisor(x, y))


@pointwise("remainder", rounds_scalars=True)
def remainder(x: Value, y: Value) -> Value:
    residue = fmod(x, y)
    return _has_opposite_sign(residue, y).where(residue + y, residue)


@lowers("pow", is_cheap=True)
def power(site: Site, base: Operand, exponent: Operand) -> Value:
    x, exponent = site.convert_operand(base), site.check_scalar_range(exponent)
    if isinstance(exponent, int | float) and (exponent in (0, 1, 2) or not x.dtype.is_float):
        return compute_integer_power(x, int(exponent))
    if not x.dtype.is_float:
        raise NotLoweredError("an integer power whose exponent is a tensor")
    # Eager has the same special cases, which differ from pow at -0.0 and -inf.
    if exponent in (3, -2):
        square = site.convert_operand(x * x) if site.dtype is bfloat16 else x * x
        return square * x if exponent == 3 else 1 / square
    if exponent == -1:
        return 1 / x
    uses_sqrt = not (site.dtype is float16 and site.on_cpu)
    if uses_sqrt and exponent in (0.5, -0.5):
        return x.sqrt() if exponent == 0.5 else 1 / x.sqrt()
    general = x.apply("pow", _convert_summand(site, exponent))
    if uses_sqrt and isinstance(exponent, Value) and exponent.is_number and exponent.dtype.is_float:
        return exponent.eq(0.5).where(x.sqrt(), exponent.eq(-0.5).where(1 / x.sqrt(), general))
    return general


def compute_integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        raise NotLoweredError(f"an integer to a negative power: exponent={exponent}")
    if exponent < 2:
        return x if exponent else x.create_like(1)
    root = compute_integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@pointwise("addcmul")
def addcmul(x: Value, first: Value, second: Value, value: Operand = 1) -> Value:
    return (first * value).fma(second, x)


@pointwise("addcdiv")
def addcdiv(x: Value, first: Value, second: Value, value: Operand = 1) -> Value:
    return x + first * value / second


@pointwise("lerp")
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """Interpolates from the nearer of `start` and `end`, so that both endpoints are exact."""
    weight = start.create_like(weight, weight.shape if isinstance(weight, Value) else ())
    is_near_start = abs(weight) < 0.5
    return is_near_start.where(weight, weight - 1).fma(end - start, is_near_start.where(start, end))


@pointwise("clamp")
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@pointwise("sign sgn")
def sign(x: Value) -> Value:
    return x if x.dtype is bool_ else (x < 0).where(-1, (x > 0).cast(x.dtype))


@pointwise("round.decimals")
def round_to_decimals(x: Value, decimals: int) -> Value:
    if not x.dtype.is_float:
        raise NotLoweredError("rounding integers to decimals")
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).apply("round") * scale
    return (x * scale).apply("round") / scale


@lowers("nan_to_num", is_cheap=True)
def nan_to_num(
    site: Site, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Any:
    if not x.dtype.is_float:
        return x
    max_finite = torch.finfo(getattr(torch, x.dtype.name)).max
    x = x.widen()
    finite = x.eq(math.inf).where(max_finite if posinf is None else posinf, x)
    finite = x.eq(-math.inf).where(-max_finite if neginf is None else neginf, finite)
    return x.is_nan().where(0 if nan is None else nan, finite)


@pointwise("hypot")
def hypot(x: Value, y: Value) -> Value:
    if x.dtype is float32:
        wide, other = x.cast(float64), y.cast(float64)
        length = wide.fma(wide, other * other).sqrt().cast(float32)
    else:
        larger = abs(x).maximum(abs(y))
        ratio = abs(x).minimum(abs(y)) / larger
        length = larger.eq(0).where(0, larger * ratio.fma(ratio, 1).sqrt())
    return (x.is_infinite() | y.is_infinite()).where(math.inf, length)


@pointwise("logaddexp2")
def logaddexp2(x: Value, y: Value) -> Value:
    # The difference of equal infinities would be NaN.
    difference = x.eq(y).where(0, -abs(x - y))
    return difference.apply("exp2").apply("log1p").fma(1 / math.log(2), x.maximum(y))


def _make_xlog_formula(name: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: y.is_nan().where(y, x.eq(0).where(0, x * y.apply(name)))


pointwise("xlogy", rounds_scalars=True)(_make_xlog_formula("log"))
pointwise("special_xlog1py", rounds_scalars=True)(_make_xlog_formula("log1p"))


@pointwise("special_entr")
def entropy(x: Value) -> Value:
    return (x < 0).where(-math.inf, x.eq(0).where(0, -x * x.log()))


@pointwise("sinc")
def sinc(x: Value) -> Value:
    angle = x * math.pi
    return x.eq(0).where(1, angle.apply("sin") / angle)


@lowers("logit", is_cheap=True)
def logit(site: Site, x: Value, eps: Operand | None = None) -> Value:
    x = site.convert_operand(x)
    if eps is not None:
        # In 16 bits on the CPU, the upper bound may round to 1.
        lower_bound = _convert_summand(site, eps)
        upper_bound = site.convert_operand(1 - lower_bound) if site.on_cpu else 1 - lower_bound
        x = (lower_bound < 0).where(
            x, (x < lower_bound).where(lower_bound, (x > upper_bound).where(upper_bound, x))
        )
    return (x / (1 - x)).log()


@lowers("ldexp", is_cheap=True)
def ldexp(site: Site, x: Value, exponent: Value) -> Value:
    """Eager's 2**exponent may itself overflow, unless `x` is a float and `exponent` an int."""
    if exponent.dtype.is_float or not x.dtype.is_float:
        dtype = exponent.dtype if exponent.dtype.is_float else site.dtype
        return site.convert_operand(x) * site.convert_operand(
            site.convert_operand(exponent, dtype).apply("exp2"), dtype
        )
    # Three factors, each within float64's range, can scale any value to zero or to infinity.
    clamped_exponent = exponent.cast(float64).maximum(-3000).minimum(3000)
    third = (clamped_exponent / 3).apply("trunc")
    step = third.apply("exp2")
    return x.cast(float64) * step * step * (clamped_exponent - 2 * third).apply("exp2")


@lowers("frexp.Tensor", is_cheap=True)
def frexp(site: Site, x: Value) -> tuple[Value, Value]:
    x = x.widen()
    is_finite_nonzero, is_small, fraction_bits = (
        x.ne(0) & x.is_finite(),
        abs(x) < 1,
        x.dtype.digits - 1,
    )
    # Scaling by 2**64 makes a subnormal number normal.
    bits = as_integer(is_small.where(x * 2.0**64, x))
    exponent_mask, half = (as_integer(x.create_like(constant, ())) for constant in (math.inf, 0.5))
    exponent = ((bits & exponent_mask) - half).apply("shift_right", fraction_bits)
    exponent -= is_small.where(bits.create_like(64), 0)
    return is_finite_nonzero.where(
        bitcast((bits & ~exponent_mask) | half, x.dtype), x
    ), is_finite_nonzero.where(exponent, 0)


@lowers("nextafter", is_cheap=True)
def nextafter(site: Site, x: Value, toward: Value) -> Value:
    if site.dtype not in (float32, float64):
        raise NotLoweredError("nextafter on 16-bit floats")
    x, toward = site.convert_operand(x), site.convert_operand(toward)
    bits = as_integer(x)
    stepped = bitcast((x < toward).eq(x > 0).where(bits + 1, bits - 1), x.dtype)
    min_subnormal = bitcast(bits.create_like(1), x.dtype).apply("copysign", toward)
    result = x.eq(toward).where(toward, x.eq(0).where(min_subnormal, stepped))
    return (x.is_nan() | toward.is_nan()).where(math.nan, result)


def bitcast(x: Value, dtype: DType) -> Value:
    return x.wrap(x.builder.map("bitcast", x.node, dtype=dtype))


def as_integer(x: Value) -> Value:
    """Bitcasts `x`, a float32 or a float64, to the integer type of the same width."""
    return bitcast(x, int32 if x.dtype is float32 else int64)


def _make_comparison_lowering(compare: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lower(site: Site, x: Operand, y: Operand) -> Value:
        dtype = promote_dtypes(site, x, y)
        return compare(site.convert_operand(x, dtype), site.convert_operand(y, dtype))

    return lower


for _name in ("lt", "le", "gt", "ge"):
    lowers(_name, is_cheap=True)(_make_comparison_lowering(getattr(operator, _name)))
lowers("eq", is_cheap=True)(_make_comparison_lowering(Value.eq))
lowers("ne", is_cheap=True)(_make_comparison_lowering(Value.ne))

# The logical ops give bool, so `pointwise` converts their operands to bool.
pointwise("logical_and")(operator.and_)
pointwise("logical_or")(operator.or_)
pointwise("logical_xor")(operator.xor)
pointwise("logical_not")(operator.invert)


def _register_predicate(
    name: str, test: Callable[[Value], Value], applies_to_integers: bool = False
) -> None:
    def lower(site: Site, x: Value) -> Value:
        return test(x.widen()) if x.dtype.is_float or applies_to_integers else site.full(False)

    lowers(name, is_cheap=True)(lower)


_register_predicate("isnan", Value.is_nan)
_register_predicate("isinf", Value.is_infinite)
_register_predicate("isposinf", lambda x: x.eq(math.inf))
_register_predicate("isneginf", lambda x: x.eq(-math.inf))
_register_predicate(
    "signbit",
    lambda x: (x.create_like(1).apply("copysign", x) if x.dtype.is_float else x) < 0,
    True,
)


@lowers("where.self", is_cheap=True)
def where(site: Site, condition: Value, if_true: Value, if_false: Value) -> Value:
    return condition.cast(bool_).where(if_true.cast(site.dtype), if_false.cast(site.dtype))


@lowers("masked_fill", is_cheap=True)
def masked_fill(site: Site, x: Value, mask: Value, value: Operand) -> Value:
    return mask.cast(bool_).where(site.convert_fill_value(value), x)
