"""Activation functions, softmax, dropout's scaling, and their gradients."""

from __future__ import annotations

import math

from spotweld.frontend.lowerings.reductions import normalize_dims
from spotweld.frontend.lowerings.registry import Site, lowers, pointwise
from spotweld.frontend.lowerings.values import Operand, Value, concatenate
from spotweld.index.expr import Indices

# tanh-gelu is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715

pointwise("relu")(lambda x: x.maximum(0))
pointwise("silu")(lambda x: x / (-x).apply("one_plus_exp"))
pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * (-y).fma(y, 1))
pointwise("threshold")(lambda x, threshold, value: (x <= threshold).where(value, x))
pointwise("threshold_backward")(lambda grad, x, threshold: (x <= threshold).where(0, grad))
pointwise("_prelu_kernel")(lambda x, weight: (x > 0).where(x, x * weight))
pointwise("hardshrink", rounds_scalars=True)(lambda x, lambd=0.5: (abs(x) <= lambd).where(0, x))
pointwise("hardsigmoid")(lambda x: _compute_ramp(x) / 6)
pointwise("hardsigmoid_backward")(lambda grad, x: (abs(x) < 3).where(grad / 6, 0))
pointwise("hardswish")(lambda x: x * _compute_ramp(x) / 6)


def _compute_ramp(x: Value) -> Value:
    return (x + 3).maximum(0).minimum(6)


@pointwise("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x / (x * (x * x).fma(-_CUBIC, -_LINEAR)).apply("one_plus_exp")
    return x * x.apply("normal_cdf")


@pointwise("gelu_backward")
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    square = x * x
    if approximate == "tanh":
        gate = (x * square.fma(_CUBIC, _LINEAR)).apply("sigmoid")
        slope = x * square.fma(3 * _CUBIC, _LINEAR)
        return grad * ((-gate).fma(gate, gate)).fma(slope, gate)
    density = (square * -0.5).apply("nonpositive_exp") * (1 / math.sqrt(2 * math.pi))
    return grad * x.fma(density, x.apply("normal_cdf"))


@pointwise("silu_backward")
def silu_backward(grad: Value, x: Value) -> Value:
    gate = x.apply("sigmoid")
    return grad * gate * x.fma(1 - gate, 1)


@pointwise("softplus")
def softplus(x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    scaled = x * beta
    return (scaled > threshold).where(x, scaled.exp().apply("log1p") / beta)


@pointwise("softplus_backward")
def softplus_backward(grad: Value, x: Value, beta: Operand, threshold: Operand) -> Value:
    scaled = x * beta
    return (scaled > threshold).where(grad, grad * scaled.apply("sigmoid"))


def _compute_mish_gate(x: Value) -> Value:
    """Returns tanh(softplus(x)) from one exponential. For `x` > 20 it is 1 in every dtype."""
    power = x.minimum(20).exp()
    numerator = power * (power + 2)
    return numerator / (numerator + 2)


pointwise("mish")(lambda x: x * _compute_mish_gate(x))


@pointwise("mish_backward")
def mish_backward(grad: Value, x: Value) -> Value:
    gate = _compute_mish_gate(x)
    return grad * (x * x.apply("sigmoid")).fma((-gate).fma(gate, 1), gate)


@pointwise("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return (x < 0).where((x * input_scale).apply("expm1") * (alpha * scale), x * scale)


pointwise("celu")(lambda x, alpha=1: elu(x, alpha, 1, 1 / alpha))


@pointwise("elu_backward")
def elu_backward(
    grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return (x <= 0).where(grad * input_scale * slope, grad * scale)


@pointwise("leaky_relu")
def leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    return (x > 0).where(x, x * negative_slope)


@pointwise("leaky_relu_backward")
def leaky_relu_backward(grad: Value, x: Value, negative_slope: Operand, is_result: bool) -> Value:
    return (x > 0).where(grad, grad * negative_slope)


@pointwise("_prelu_kernel_backward")
def prelu_backward(grad: Value, x: Value, weight: Value) -> tuple[Value, Value]:
    return (x > 0).where(grad, grad * weight), (x > 0).where(0, grad * x)


@pointwise("hardtanh")
def hardtanh(x: Value, min_val: Operand = -1, max_val: Operand = 1) -> Value:
    if x.dtype.kind == "unsigned" and not isinstance(min_val, Value):
        min_val = min_val if isinstance(min_val, int | float) and min_val > 0 else 0
    return x.maximum(min_val).minimum(max_val)


@pointwise("hardtanh_backward")
def hardtanh_backward(grad: Value, x: Value, min_val: Operand, max_val: Operand) -> Value:
    return ((x <= min_val) | (x >= max_val)).where(0, grad)


@pointwise("hardswish_backward")
def hardswish_backward(grad: Value, x: Value) -> Value:
    return (x <= -3).where(0, (x < 3).where(grad * (x / 3 + 0.5), grad))


@pointwise("softshrink")
def softshrink(x: Value, lambd: float = 0.5) -> Value:
    return (x > lambd).where(x - lambd, (x < -lambd).where(x + lambd, x * 0))


@pointwise("hardshrink_backward softshrink_backward", rounds_scalars=True)
def shrink_backward(grad: Value, x: Value, lambd: Value) -> Value:
    return (abs(x) <= lambd).where(0, grad)


@pointwise("log_sigmoid_forward")
def log_sigmoid(x: Value) -> tuple[Value, Value]:
    power = (-abs(x)).exp()
    return x.minimum(0) - power.apply("log1p"), power


@pointwise("log_sigmoid_backward")
def log_sigmoid_backward(grad: Value, x: Value, buffer: Value) -> Value:
    return grad * (-x).apply("sigmoid")


@pointwise("logit_backward")
def logit_backward(grad: Value, x: Value, eps: float | None = None) -> Value:
    lower_bound, out_of_range_value = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return ((x < lower_bound) | (x > 1 - lower_bound)).where(
        out_of_range_value, grad / (x * (1 - x))
    )


def _split_glu_input(x: Value, dimension: int, shape: Indices) -> tuple[Value, Value]:
    half = shape[dimension]
    return x.narrow(dimension, 0, half), x.narrow(dimension, half, half).apply("sigmoid")


@lowers("glu", is_cheap=True)
def glu(site: Site, x: Value, dim: int = -1) -> Value:
    signal, gate = _split_glu_input(x.widen(), x.normalize_dim(dim), site.shape)
    return signal * gate


@pointwise("glu_backward")
def glu_backward(grad: Value, x: Value, dim: int) -> Value:
    signal, gate = _split_glu_input(x, x.normalize_dim(dim), grad.shape)
    return concatenate([grad * gate, (1 - gate) * gate * signal * grad], x.normalize_dim(dim))


@lowers("native_dropout_backward", is_cheap=True)
def dropout_backward(site: Site, grad: Value, mask: Value, scale: Operand) -> Value:
    # On the CPU, dropout multiplies by a tensor of scales in the input's own dtype.
    factor = site.convert_operand(scale, site.dtype if site.on_cpu else site.dtype.computed_as)
    return grad.widen() * (site.convert_operand(mask) * factor)


@lowers("_softmax")
def softmax(site: Site, x: Value, dim: int, half_to_float: bool = False) -> Value:
    x, row = site.convert_operand(x), normalize_dims(x, dim)
    powers = (x - x.reduce("maximum", row)).apply("nonpositive_exp")
    return powers * (1 / powers.sum(row))


@lowers("_safe_softmax")
def safe_softmax(site: Site, x: Value, dim: int, dtype: object = None) -> Value:
    all_masked = site.convert_operand(x).reduce("maximum", normalize_dims(x, dim)).eq(-math.inf)
    return all_masked.where(0, softmax(site, x, dim))


@lowers("_log_softmax")
def log_softmax(site: Site, x: Value, dim: int, half_to_float: bool) -> Value:
    x, row = site.convert_operand(x), normalize_dims(x, dim)
    shifted = x - x.reduce("maximum", row)
    return shifted - shifted.apply("nonpositive_exp").sum(row).log()


@lowers("_softmax_backward_data")
def softmax_backward(site: Site, grad: Value, y: Value, dim: int, input_dtype: object) -> Value:
    grad = grad.widen()
    return (grad - (grad * y).sum(normalize_dims(y, dim))) * y


@lowers("_log_softmax_backward_data")
def log_softmax_backward(site: Site, grad: Value, y: Value, dim: int, input_dtype: object) -> Value:
    grad = grad.widen()
    return y.widen().exp().fma(-grad.sum(normalize_dims(y, dim)), grad)
