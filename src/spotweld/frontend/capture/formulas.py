"""Decompositions of rare ops for which PyTorch's own do not give eager's results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spotweld.frontend.lowerings.products import MAX_UNTILED_SIZE
from spotweld.torch_internals.tensors import get_suggested_format

_NONE, _MEAN = 0, 1


def promote_to_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mvlgamma(x: Tensor, p: int) -> Any:
    if x.dtype is not torch.float32:
        return NotImplemented
    halves = torch.arange(p, dtype=x.dtype, device=x.device) * -0.5
    total = (x.unsqueeze(-1) + halves).lgamma().sum(-1)
    return total + p * (p - 1) * math.log(math.pi) / 4


def channel_shuffle(x: Tensor, groups: int) -> Any:
    if not x.is_cpu or x.dim() < 3 or x.numel() == 0:
        return NotImplemented
    shuffled = x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    return shuffled.clone(memory_format=get_suggested_format(x))


def weight_norm(direction: Tensor, gain: Tensor, dim: int = 0) -> Any:
    if dim not in (0, direction.dim() - 1):
        return NotImplemented
    wide = promote_to_float32(direction)
    # The extra dimension keeps the list from being empty, which would name all dimensions.
    others = [axis for axis in range(wide.dim() + 1) if axis != dim]
    norm = wide.square().unsqueeze(-1).sum(others, keepdim=True).squeeze(-1).sqrt()
    weight = wide * (gain.reshape(norm.shape) / norm)
    return weight.to(direction.dtype).contiguous(), norm.reshape(gain.shape)


def masked_index(x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: Any) -> Any:
    if x.numel() == 0:
        return NotImplemented
    pairs = zip(indices, x.shape, strict=False)
    clamped = [None if index is None else index.clamp(-size, size - 1) for index, size in pairs]
    return torch.ops.aten.index(x, clamped).masked_fill(~mask, fill)


def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    count = labels.max().item() + 1 if num_classes == -1 else num_classes
    classes = torch.arange(count, device=labels.device)
    # The gather checks that each label is in range.
    checked = classes.gather(0, labels.flatten()).view(*labels.shape, 1)
    return (checked == classes).long()


def _reduce_losses(losses: Tensor, reduction: int, shape: Sequence[int]) -> Tensor:
    """Apply `reduction` to the per-sample `losses`. As in eager, the mean of no samples is zero."""
    if reduction == _NONE:
        return losses.reshape(shape)
    return losses.sum() / torch.sym_max(len(losses), 1) if reduction == _MEAN else losses.sum()


def multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    """A margin that is exactly met, or NaN, adds nothing to the loss or to its gradient."""
    scores, label = promote_to_float32(torch.atleast_2d(x)), target.reshape(-1, 1)
    excess = margin - scores.gather(1, label) + scores
    counts = (excess > 0) & (torch.arange(scores.size(1), device=x.device) != label)
    terms = excess.where(counts, 0) ** p
    if weight is not None:
        terms = (terms * weight.detach().reshape(-1)[label]).where(counts, 0)
    return _reduce_losses(terms.mean(1), reduction, target.shape).to(x.dtype)


def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """Each row of `target` lists classes up to its first -1."""
    scores, labels = promote_to_float32(torch.atleast_2d(x)), torch.atleast_2d(target)
    is_listed = (labels == -1).cumsum(1) == 0
    classes = torch.arange(scores.size(1), device=x.device)
    is_target = (labels.where(is_listed, -1)[..., None] == classes).any(1)
    excess = 1 - scores.gather(1, labels.where(labels != -1, 0))[..., None] + scores[:, None]
    counts = (excess > 0) & is_listed[..., None] & ~is_target[:, None]
    losses = excess.where(counts, 0).sum((1, 2)) / scores.size(1)
    loss = _reduce_losses(losses, reduction, x.shape[:-1])
    return loss.to(x.dtype), is_target.to(x.dtype).reshape(target.shape)


def decompose_rnn(original: Callable[..., Any], is_packed: bool, *args: Any) -> Any:
    """Call `original` once per layer if there is dropout, which PyTorch's decompositions omit."""
    x, *lengths = args[: 1 + is_packed]
    state, weights, has_biases, layers, dropout, train, is_bidirectional, *order = args[
        1 + is_packed :
    ]
    is_batch_first, is_lstm = any(order), not isinstance(state, Tensor)
    states = state if is_lstm else [state]
    if not (dropout and train and layers > 1):
        x, *finals = original(*args)
        return x, *map(_reshape_like, finals, states)
    x, finals, count = x.transpose(0, 1) if is_batch_first else x, [], len(weights) // layers
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer else x
        layer_states = [tensor.chunk(layers)[layer] for tensor in states]
        settings = [has_biases, 1, 0.0, train, is_bidirectional, *[False] * len(order)]
        layer_weights = weights[layer * count : (layer + 1) * count]
        x, *final = original(
            x, *lengths, layer_states if is_lstm else layer_states[0], layer_weights, *settings
        )
        finals.append([*map(_reshape_like, final, layer_states)])
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _reshape_like(final: Tensor, initial: Tensor) -> Tensor:
    """Reshape `final` like `initial`. In torch 2.11 an LSTM's last state has an extra dimension."""
    return final if final.dim() == initial.dim() else final.reshape(initial.shape)


def factorize_with_check(extended: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call the `extended` op with `check_errors=True`, if `x` is tiny or needs a gradient.

    Eager's separate check is an op with an effect. No kernel can fuse it, and a graph that has one
    gets no second derivative.
    """
    is_tiny = all(isinstance(size, int) and size <= MAX_UNTILED_SIZE for size in x.shape[-2:])
    is_tracked = any(isinstance(value, Tensor) and value.requires_grad for value in (x, *args))
    if not (is_tracked or (is_tiny and x.is_cpu and x.is_floating_point())):
        return NotImplemented
    *results, _info = extended(x, *args, **kwargs, check_errors=True)
    return tuple(results) if results[1:] else results[0]


def tensor_inverse(x: Tensor, ind: int = 2) -> Tensor:
    square = x.reshape(math.prod(x.shape[:ind]), math.prod(x.shape[ind:]))
    return torch.linalg.inv(square).reshape(*x.shape[ind:], *x.shape[:ind])  # type: ignore[no-any-return]
