"""Loss functions and their gradients."""

from __future__ import annotations

from typing import Any

from spotweld.frontend.lowerings.indexing import check_indices
from spotweld.frontend.lowerings.registry import Site, lowers, pointwise
from spotweld.frontend.lowerings.values import Value
from spotweld.graph.builder import replace_dimension
from spotweld.graph.dtypes import int64
from spotweld.graph.nodes import Failure
from spotweld.index.expr import Index, multiply_indices
from spotweld.index.shapes import get_axes

_NONE, _MEAN = 0, 1


def _reduce_losses(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    return (losses.mean if reduction == _MEAN else losses.sum)(range(losses.rank))


def _compute_element_gradient(grad: Value, x: Value, reduction: int) -> Value:
    """Returns the gradient of each element's loss, from the gradient `grad` of the reduced loss."""
    return grad / multiply_indices(x.shape) if reduction == _MEAN else grad


def _apply_weight(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * weight


@pointwise("mse_loss")
def mse(x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduce_losses((x - target) * (x - target), reduction)


@pointwise("mse_loss_backward")
def mse_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    return (x - target) * 2 * _compute_element_gradient(grad, x, reduction)


@pointwise("huber_loss")
def huber(x: Value, target: Value, reduction: int = _MEAN, delta: float = 1) -> Value:
    error = abs(x - target)
    return _reduce_losses(
        (error < delta).where(0.5 * error * error, (error - 0.5 * delta) * delta), reduction
    )


@pointwise("huber_loss_backward")
def huber_backward(grad: Value, x: Value, target: Value, reduction: int, delta: float) -> Value:
    return (x - target).maximum(-delta).minimum(delta) * _compute_element_gradient(
        grad, x, reduction
    )


@pointwise("smooth_l1_loss")
def smooth_l1(x: Value, target: Value, reduction: int = _MEAN, beta: float = 1) -> Value:
    error = abs(x - target)
    return _reduce_losses(
        (error < beta).where(0.5 * error * error / beta, error - 0.5 * beta), reduction
    )


@pointwise("smooth_l1_loss_backward")
def smooth_l1_backward(grad: Value, x: Value, target: Value, reduction: int, beta: float) -> Value:
    error = x - target
    slope = (error <= -beta).where(-1, (error >= beta).where(1, error / beta))
    return slope * _compute_element_gradient(grad, x, reduction)


@pointwise("soft_margin_loss")
def soft_margin(x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduce_losses((-x * target).exp().apply("log1p"), reduction)


@pointwise("soft_margin_loss_backward")
def soft_margin_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    power = (-x * target).exp()
    return -target * power / (1 + power) * _compute_element_gradient(grad, x, reduction)


@pointwise("binary_cross_entropy")
def binary_cross_entropy(
    x: Value, target: Value, weight: Any = None, reduction: int = _MEAN
) -> Any:
    x, target = (
        _check_probability(x, "input"),
        _check_probability(target.reshape(x.shape), "target"),
    )
    losses = (target - 1) * (-x).apply("log1p").maximum(-100) - target * x.log().maximum(-100)
    return _reduce_losses(_apply_weight(losses, weight), reduction)


def _check_probability(x: Value, role: str) -> Value:
    failure = Failure(RuntimeError, f"all elements of {role} should be between 0 and 1")
    return ((x >= 0) & (x <= 1)).require(x, 0, failure)


@pointwise("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Value, x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    error = (x - target.reshape(x.shape)) * _compute_element_gradient(grad, x, reduction)
    return _apply_weight(error / ((1 - x) * x).maximum(1e-12), weight)


@pointwise("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Value:
    log_sigmoid = x.minimum(0) - (-abs(x)).exp().apply("log1p")
    if pos_weight is not None:
        log_sigmoid = log_sigmoid * (pos_weight - 1).fma(target, 1)
    return _reduce_losses(_apply_weight((1 - target) * x - log_sigmoid, weight), reduction)


def _resolve_targets(x: Value, target: Value, weight: Value | None, ignored: Index) -> list[Value]:
    """Returns, per sample, whether `target` is not `ignored`, its class and the class weight."""
    target = target.cast(int64).reshape(x.shape[:1] + x.shape[2:] if x.rank > 1 else ())
    is_included = target.ne(ignored)
    label, _ = check_indices(is_included.where(target, 0), x.shape[min(1, x.rank - 1)])
    one = x.widen().create_like(1, ())
    class_weight = one if weight is None else weight.read_at(label.shape, [label]).widen()
    return [is_included, label, is_included.where(class_weight, 0)]


@lowers("nll_loss_forward nll_loss2d_forward")
def nll(
    site: Site, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Index
) -> tuple[Value, Value]:
    is_included, label, class_weight = _resolve_targets(x, target, weight, ignored)
    axes, samples = get_axes(label.shape), range(label.rank)
    losses = is_included.where(
        -x.read_at(label.shape, (*axes[:1], label, *axes[1:])).widen() * class_weight, 0
    )
    total_weight = class_weight.sum(samples)
    if reduction == _NONE and x.rank > 1:
        return losses, total_weight.create_like(0)
    total = losses.sum(samples)
    return total / total_weight if reduction == _MEAN else total, total_weight


@lowers("nll_loss_backward nll_loss2d_backward")
def nll_backward(site: Site, grad: Value, x: Value, *args: Any) -> Value:
    target, weight, reduction, ignored, total_weight = args
    is_included, label, class_weight = _resolve_targets(x, target, weight, ignored)
    grad = grad.widen() / total_weight if reduction == _MEAN else grad.widen()
    dimension = min(1, x.rank - 1)
    per_sample = replace_dimension(x.shape, dimension, 1)
    slope = is_included.where(-grad * class_weight, 0).cast(site.dtype).reshape(per_sample)
    classes = x.iota(get_axes(x.shape)[dimension], x.shape)
    return classes.eq(label.reshape(per_sample)).where(slope, 0)
