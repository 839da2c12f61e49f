"""Attention, as two matmuls around a softmax. The planner fuses them over blocks of queries."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from spotweld.frontend.lowerings.products import contract, require_generated
from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Operand, Value
from spotweld.graph.dtypes import float64
from spotweld.graph.nodes import Role
from spotweld.index.algebra import divide_exactly, minimum
from spotweld.index.expr import Index
from spotweld.index.shapes import get_axes

# Scores have five dimensions: the batch, the key heads, the query heads that share each key head,
# the queries and the keys. A matmul has a sixth, the reduction dimension.
_ROLES = (Role.BATCH, Role.BATCH, Role.ROW, Role.ROW, Role.COLUMN, Role.DEPTH)
_KEY_DIMENSION = 4


@lowers("_scaled_dot_product_flash_attention_for_cpu", is_product=True)
def attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: Operand | None = None,
) -> tuple[Value, Value]:
    """Returns the output, and each query's log-sum-exp for the backward pass."""
    if dropout_p != 0 or key.shape[0] != query.shape[0]:
        raise NotLoweredError
    # Eager does not check that `key` and `value` have the same length, so the two lengths may be
    # different symbols.
    key_count = minimum(key.shape[2], value.shape[2])
    key_count = minimum(key_count, query.shape[2]) if is_causal and attn_mask is None else key_count
    key, value = key.narrow(2, 0, key_count), value.narrow(2, 0, key_count)
    scores = _compute_scores(site, query, key, value)
    scores *= _compute_default_scale(site, query.shape[3]) if scale is None else scale
    if attn_mask is not None:
        scores += attn_mask.broadcast((*query.shape[:3], key.shape[2])).reshape(scores.shape)
    *_, row, column = get_axes(scores.shape)
    is_unmasked = scores.guard(row - column if is_causal else 0, scores.shape)
    result, shift, total = _compute_weighted_values(site, scores, is_unmasked, value)
    return result, (shift + total.eq(0).where(1, total).log()).reshape(site.shape[:3])


@lowers("higher_order::flex_attention", is_product=True)
def flex_attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    score_mod: Callable[..., Value],
    block_mask: Sequence[Any],
    scale: Operand,
    kernel_options: object,
    score_tables: Sequence[Any] = (),
    mask_tables: Sequence[Any] = (),
) -> list[Value]:
    """Returns the output, and each query's log-sum-exp and maximum score, both in base 2.

    As in eager, the mask function in `block_mask` decides what is masked, not its block table.
    """
    scores = _compute_scores(site, query, key, value) * scale
    shape, mask_mod = scores.shape, block_mask[-1]
    batch, key_head, member, row, column = get_axes(shape)
    indices = [
        scores.iota(axis, shape) for axis in (batch, key_head * shape[2] + member, row, column)
    ]
    is_unmasked = mask_mod(site, shape, *indices, *mask_tables)
    scores = score_mod(site, shape, scores, *indices, *score_tables).cast(scores.dtype)
    result, shift, total = _compute_weighted_values(site, scores, is_unmasked, value)
    max_score = is_unmasked.where(scores, -math.inf).reduce("maximum", [_KEY_DIMENSION])
    statistics = (statistic / math.log(2) for statistic in (shift + total.log(), max_score))
    results = [result, *(statistic.reshape(site.shape[:3]) for statistic in statistics)]
    return results[: len(site.results)]


def _compute_default_scale(site: Site, width: Index) -> Operand:
    if isinstance(width, int):
        return 1 / math.sqrt(max(width, 1))
    return 1 / Value.from_operand(site.builder, width).cast(float64).sqrt()


def _compute_scores(site: Site, query: Value, key: Value, value: Value) -> Value:
    batch, head_count, query_count, width = query.shape
    key_batch, key_head_count, key_count, _ = key.shape
    group = divide_exactly(head_count, key_head_count)
    if (
        group is None
        or value.shape[:3] != key.shape[:3]
        or len({query.dtype, key.dtype, value.dtype}) > 1
    ):
        raise NotLoweredError
    if query_count != 1:
        require_generated(site, query.dtype, width)
    left = query.reshape((batch, key_head_count, group, query_count, 1, width))
    return contract(
        site, left, key.reshape((key_batch, key_head_count, 1, 1, key_count, width)), _ROLES
    )


def _compute_weighted_values(
    site: Site, scores: Value, is_unmasked: Value, value: Value
) -> tuple[Value, Value, Value]:
    """Returns the output, the shift subtracted from each row of `scores`, and the weight sums.

    A query whose keys are all masked gets zeros.
    """
    # A NaN in `scores` propagates to the sum, whatever `quick_maximum` returns for it.
    max_score = is_unmasked.where(scores, -math.inf).reduce("quick_maximum", [_KEY_DIMENSION])
    shift = max_score.eq(-math.inf).where(0, max_score)
    weights = is_unmasked.where((scores - shift).apply("softmax_weight"), 0)
    batch, head_count, key_count, width = value.shape
    left = weights.reshape((*scores.shape[:_KEY_DIMENSION], 1, key_count))
    right = value.transpose().reshape((batch, head_count, 1, 1, width, key_count)).cast(left.dtype)
    sums, total = (
        contract(site, left, right, _ROLES, skips_zeros=True),
        weights.sum([_KEY_DIMENSION]),
    )
    return (sums * (1 / total.eq(0).where(1, total))).reshape(site.shape), shift, total
