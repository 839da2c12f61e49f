"""Layer, RMS, group and batch normalisation, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import Operand, Value
from spotweld.graph.dtypes import float64
from spotweld.index.algebra import floor_divide
from spotweld.index.expr import Index, Indices

Results = Sequence[Value | None]


def _apply_affine(x: Value, weight: Value | None, bias: Value | None = None) -> Value:
    if weight is None:
        return x if bias is None else x + bias
    return x * weight if bias is None else x.fma(weight, bias)


def _get_trailing_dims(x: Value, shape: Indices) -> range:
    return range(x.rank - len(shape), x.rank)


def _mask_gradients(mask: Sequence[bool], *gradients: Value) -> Results:
    return [
        gradient if needs_grad else None
        for needs_grad, gradient in zip(mask, gradients, strict=True)
    ]


@lowers("native_layer_norm")
def layer_norm(
    site: Site, x: Value, shape: Indices, weight: Value | None, bias: Value | None, eps: Operand
) -> Results:
    x, row = x.widen(), _get_trailing_dims(x, shape)
    initial_mean = x.mean(row)
    centred = x - initial_mean
    # `mean_error` is the rounding error of the mean, which matters when a row is nearly constant.
    mean_error = centred.mean(row)
    variance = (-mean_error).fma(mean_error, (centred * centred).mean(row)).maximum(0)
    rstd = 1 / (variance + eps).sqrt()
    return (
        _apply_affine(centred.fma(rstd, -mean_error * rstd), weight, bias),
        initial_mean + mean_error,
        rstd,
    )


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    site: Site,
    grad: Value,
    x: Value,
    shape: Indices,
    mean: Value,
    rstd: Value,
    weight: Value | None,
    bias: Value | None,
    mask: Sequence[bool],
) -> Results:
    grad, row, columns = grad.widen(), _get_trailing_dims(x, shape), range(x.rank - len(shape))
    normalized, scaled = (x.widen() - mean) * rstd, _apply_affine(grad, weight)
    grad_x = normalized.fma(-(scaled * normalized).mean(row), scaled - scaled.mean(row)) * rstd
    return _mask_gradients(mask, grad_x, (grad * normalized).sum(columns), grad.sum(columns))


@lowers("_fused_rms_norm")
def rms_norm(site: Site, x: Value, shape: Indices, weight: Value | None, eps: Any) -> Results:
    x = x.widen()
    eps = torch.finfo(getattr(torch, x.dtype.name)).eps if eps is None else eps
    rstd = 1 / ((x * x).mean(_get_trailing_dims(x, shape)) + eps).sqrt()
    return _apply_affine(x * rstd, weight), rstd


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    site: Site, grad: Value, x: Value, shape: Indices, rstd: Value, weight: Any, mask: Any
) -> Results:
    grad, normalized = grad.widen(), x.widen() * rstd
    scaled = _apply_affine(grad, weight)
    grad_x = (
        normalized.fma(-(scaled * normalized).mean(_get_trailing_dims(x, shape)), scaled) * rstd
    )
    return _mask_gradients(mask, grad_x, (grad * normalized).sum(range(x.rank - len(shape))))


def _compute_statistics(
    x: Value, compute_mean: Callable[[Value], Value], origin: Value | None = None
) -> tuple[Value, Value]:
    """Returns the mean and variance of `x` in float64, which takes one pass for narrower dtypes."""
    if x.dtype is float64:
        mean = compute_mean(x)
        return mean, compute_mean((x - mean) * (x - mean))
    wide = x.cast(float64) if origin is None else x.cast(float64) - origin
    mean = compute_mean(wide)
    variance = (-mean).fma(mean, compute_mean(wide * wide)).maximum(0)
    return mean if origin is None else mean + origin, variance


def _normalize_input(x: Value, mean: Value, rstd: Value, weight: Any, bias: Any) -> Value:
    """Subtracts `mean` before scaling, to avoid cancellation when `x` is far from zero."""
    return _apply_affine(x - mean, _apply_affine(rstd, weight).cast(x.dtype), bias)


def _reshape_to_groups(x: Value, groups: int) -> Value:
    """Reshapes `x` to [batch, group, channel, *space], or a parameter to [1, group, channel]."""
    batch, channels, *space = x.shape if x.rank > 1 else (1, *x.shape)
    return x.widen().reshape((batch, groups, floor_divide(channels, groups), *space))


def _group_parameter(parameter: Value | None, groups: int, rank: int) -> Value | None:
    return None if parameter is None else _reshape_to_groups(parameter, groups).expand_rank(0, rank)


@lowers("native_group_norm")
def group_norm(
    site: Site, x: Value, weight: Any, bias: Any, n: Any, c: Any, hw: Any, groups: int, eps: Any
) -> Results:
    x = _reshape_to_groups(x, groups)
    group_dims, is_channels_last = range(2, x.rank), site.result.strides[1] == 1 and x.rank > 3

    def compute_mean(value: Value) -> Value:
        if not is_channels_last:
            return value.mean(group_dims)
        # Channels are adjacent in memory, so each is summed in a separate vector lane.
        return value.sum(group_dims[1:]).sum([2]) / x.count(group_dims)

    mean, variance = _compute_statistics(x, compute_mean)
    rstd = 1 / (variance + eps).sqrt()
    parameters = [_group_parameter(parameter, groups, x.rank) for parameter in (weight, bias)]
    if is_channels_last:
        return _normalize_input(x, mean, rstd, *parameters), mean, rstd
    # Weights are applied separately, so that one kernel can sum and scale a group while it is
    # cached.
    return _apply_affine(_normalize_input(x, mean, rstd, None, None), *parameters), mean, rstd


@lowers("native_group_norm_backward")
def group_norm_backward(
    site: Site, grad: Value, x: Value, mean: Value, rstd: Value, weight: Any, *sizes_and_mask: Any
) -> Results:
    groups, mask = sizes_and_mask[-2:]
    grad, x = _reshape_to_groups(grad, groups), _reshape_to_groups(x, groups)
    rstd, weight = rstd.widen().expand_rank(0, x.rank), _group_parameter(weight, groups, x.rank)
    centred, space = x - mean.expand_rank(0, x.rank), range(3, x.rank)
    grad_bias, grad_weight = grad.sum(space), (grad * centred).sum(space) * rstd
    count = x.count(range(2, x.rank))
    shift, slope = (
        _apply_affine(gradient, weight).sum([2]) / count for gradient in (grad_bias, grad_weight)
    )
    grad_x = grad.fma(_apply_affine(rstd, weight), centred.fma(-slope * rstd * rstd, -shift * rstd))
    return _mask_gradients(mask, grad_x, grad_weight.sum([0]), grad_bias.sum([0]))


def _reshape_per_channel(x: Value, *vectors: Value | None) -> list[Any]:
    """Reshapes `vectors` to broadcast with `x`. Eager checks only their element counts."""
    shape = (1, x.shape[1], *[1] * (x.rank - 2))
    return [None if vector is None else vector.widen().reshape(shape) for vector in vectors]


def _get_non_channel_dims(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@lowers("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    site: Site, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, momentum: Any, eps: Any
) -> Results:
    weight, bias, mean, variance = _reshape_per_channel(x, weight, bias, mean, variance)
    rstd = 1 / (variance + eps).sqrt()
    # As in eager, each element takes one fma, whose scale and shift are computed once per channel.
    x = x.widen()
    scale = _apply_affine(rstd, weight).cast(x.dtype)
    return x.fma(scale, _apply_affine(-mean, scale, bias)), mean, rstd


def _compute_training_batch_norm(x: Value, weight: Any, bias: Any, eps: Operand) -> list[Value]:
    x, reduced_dims = x.widen(), _get_non_channel_dims(x)
    # Eager's variance has float64 precision, so the data is shifted by one of its elements.
    first = x.take_first(reduced_dims)
    origin = first.is_finite().where(first, 0)
    mean, variance = _compute_statistics(x, lambda value: value.mean(reduced_dims), origin)
    rstd = 1 / (variance + eps).sqrt()
    if eps == 0:
        rstd = variance.eq(0).where(0, rstd)
    return [
        _normalize_input(x, mean, rstd, *_reshape_per_channel(x, weight, bias)),
        mean,
        rstd,
        variance,
    ]


@lowers("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(
    site: Site, x: Value, weight: Any, bias: Any, training: bool, momentum: Any, eps: Operand
) -> Results:
    return _compute_training_batch_norm(x, weight, bias, eps)[:3]


@lowers("_native_batch_norm_legit_functional")
def batch_norm(site: Site, x: Value, weight: Any, bias: Any, *args: Any) -> Results:
    *running, training, momentum, eps = args
    if not training:
        return *frozen_batch_norm(site, x, weight, bias, *args[:2], *args[3:]), *running
    y, mean, rstd, variance = _compute_training_batch_norm(x, weight, bias, eps)
    count: Index = x.count(_get_non_channel_dims(x))
    pairs = zip(
        (mean, variance * count / (count - 1)), _reshape_per_channel(x, *running), strict=True
    )
    # An empty batch leaves the running statistics as they are.
    has_data = x.guard(count - 1, ())
    updated = (has_data.where(new.fma(momentum, old * (1 - momentum)), old) for new, old in pairs)
    return y, mean, rstd, *updated


@lowers("_batch_norm_with_update_functional")
def batch_norm_with_update(site: Site, *args: Any) -> Results:
    y, mean, rstd, *running = batch_norm(site, *args[:5], True, *args[5:])
    return y, mean, rstd, None, *running


@lowers("native_batch_norm_backward batch_norm_backward")
def batch_norm_backward(site: Site, grad: Value, x: Value, *args: Any) -> Results:
    *vectors, training, eps, mask = args[:8]
    weight, running_mean, running_variance, mean, rstd = _reshape_per_channel(x, *vectors)
    if not training:
        mean, rstd = running_mean, 1 / (running_variance + eps).sqrt()
    grad, centred, reduced_dims = grad.widen(), x.widen() - mean, _get_non_channel_dims(x)
    grad_bias, grad_weight = grad.sum(reduced_dims), (grad * centred).sum(reduced_dims) * rstd
    if training:
        count = x.count(reduced_dims)
        grad = centred.fma(-grad_weight * rstd / count, grad - grad_bias / count)
    return _mask_gradients(mask, grad * _apply_affine(rstd, weight), grad_weight, grad_bias)
