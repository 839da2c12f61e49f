"""Prepacks matmul and convolution weights in the order in which kernels read them."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spotweld.codegen.cpu.products.microkernel import STORED_GROUP, STORED_LANES
from spotweld.codegen.cpu.tuning import Tuning
from spotweld.codegen.cpu.vectors import LINE_BYTES
from spotweld.frontend.export.weights import get_memory_key
from spotweld.index.shapes import get_dense_strides

aten = torch.ops.aten
# Padding between panels, so that those that a tile reads together use different cache sets.
_GAP_BYTES = 5 * LINE_BYTES


class _Use(NamedTuple):
    op: fx.Node
    columns: int | None  # The weight's output dimension, if the op is a matmul.


class _Layout(NamedTuple):
    weight: Tensor  # Held so that its address is not reused.
    order: list[int] | None = None  # Of its dimensions, slowest first, if that changes.
    panel_dimension: int | None = None  # The dimension that is cut into panels, if any is.


def pack_weights(stored: dict[fx.Node, Tensor], layouts: dict[object, Any]) -> None:
    """Prepacks the weights in `stored` that only matmuls and convolutions use.

    Tied weights stay one copy. The first graph to use a weight chooses its entry of `layouts`, so
    all graphs share one copy.
    """
    storage_use_counts = collections.Counter(
        weight.untyped_storage().data_ptr() for weight in stored.values()
    )
    for node, value in stored.items():
        if (key := get_memory_key(value)) not in layouts:
            is_unshared = (
                value.numel() > 0 and storage_use_counts[value.untyped_storage().data_ptr()] == 1
            )
            layouts[key] = _choose_layout(node, value, is_unshared)
        _, order, panel_dimension = layouts[key]
        is_filter = value.dim() > 2 and value.is_floating_point() and value.numel() > 0
        node.meta["is_finite"] = (is_filter or panel_dimension is not None) and _is_finite(value)
        if order is not None:
            _store_in_order(node, order)
        elif panel_dimension is not None:
            stored[node] = _pack_into_panels(node, value, panel_dimension)


def _choose_layout(node: fx.Node, value: Tensor, is_unshared: bool) -> _Layout:
    if value.dim() > 2 and all(
        _get_convolution_groups(user, node) == len(value) > 1 for user in node.users
    ):
        # Depthwise kernels load a tap for a whole vector of channels at once.
        return _Layout(value, [*range(1, value.dim()), 0])
    uses = [use for user in node.users for use in _list_weight_uses(node, user)]
    dimensions = {use.columns for use in uses}
    if len(dimensions) != 1 or (columns := dimensions.pop()) is None:
        return _Layout(value)
    has_full_groups = value.size(columns) % STORED_GROUP == 0
    if (
        is_unshared
        and has_full_groups
        and _is_prepacking_profitable(value, columns, [use.op for use in uses])
    ):
        return _Layout(value, panel_dimension=columns)
    # With the reduction dimension last, matmuls read the weight sequentially and need no copy.
    return _Layout(value, [1, 0] if columns == 1 else None)


def _is_finite(value: Tensor) -> bool:
    """Tests the extremes of `value`, which propagate NaN and need no temporary tensor."""
    return all(extreme.isfinite() for extreme in value.aminmax())


def _store_in_order(node: fx.Node, slowest_first: list[int]) -> None:
    fake = node.meta["val"]
    strides = get_dense_strides(tuple(fake.shape), slowest_first)
    node.meta["val"] = fake.new_empty_strided(fake.shape, strides)


def _get_convolution_groups(user: fx.Node, weight: fx.Node) -> object:
    """Returns `groups` if `user` is a non-transposed convolution with filter `weight`, or None."""
    if user.target is not aten.convolution.default or user.args.index(weight) != 1:
        return None
    *_, is_transposed, _, groups = user.args
    return None if is_transposed else groups


def _list_weight_uses(weight: fx.Node, user: fx.Node) -> list[_Use]:
    if user.target is aten.t.default:
        uses = (use for next_user in user.users for use in _list_weight_uses(user, next_user))
        return [_Use(op, 0 if columns == 1 else None) for op, columns in uses]
    if user.target in (aten.mm.default, aten.addmm.default):
        return [_Use(user, 1 if user.args.index(weight) == len(user.args) - 1 else None)]
    return [_Use(user, 0 if _get_convolution_groups(user, weight) == 1 else None)]


def _is_prepacking_profitable(value: Tensor, columns: int, matmuls: list[fx.Node]) -> bool:
    """Returns whether `matmuls` use register tiles, which benefit from panels of `value`.

    Dot-product kernels need the reduction dimension last. They handle one row, or a few rows if the
    weight's dtype is narrow.
    """
    row_counts = [matmul.meta["val"].numel() // matmul.meta["val"].size(1) for matmul in matmuls]
    if value.dtype is torch.bfloat16 and value.dim() == 2 and value.size(1 - columns) % 2 == 0:
        return all(isinstance(count, int) and count > Tuning.max_dot_rows for count in row_counts)
    return value.dtype is torch.float32 and any(
        not isinstance(count, int) or count > 1 for count in row_counts
    )


def _pack_into_panels(node: fx.Node, value: Tensor, columns: int) -> Tensor:
    """Returns `value` as panels, and updates `node` to that layout.

    The dimensions are the panel, any taps, the reduction, the lane and the elements in 32 bits.
    Users of `node` get a view with the old shape, so no later stage depends on the layout.
    """
    rank, fake, users = value.dim(), node.meta["val"], list(node.users)
    order = [columns, *range(2, rank), 1 - columns]
    permuted = value.permute(order)
    split = permuted.unflatten(0, (-1, STORED_LANES)).unflatten(-1, (-1, 4 // value.element_size()))
    panels: Tensor = split.movedim(1, -2)
    panel_stride, *strides = fake.new_empty(panels.shape).stride()
    panel_stride += _GAP_BYTES // value.element_size()
    node.meta["val"] = fake.new_empty_strided(panels.shape, (panel_stride, *strides))
    views: list[tuple[Any, list[int], torch.Size]] = [
        (aten.permute.default, [0, rank, *range(1, rank), rank + 1], split.shape),
        (aten._unsafe_view.default, [*permuted.shape], permuted.shape),
        (aten.permute.default, [order.index(dimension) for dimension in range(rank)], value.shape),
    ]
    view = node
    with node.graph.inserting_before(min(users)):
        for target, argument, shape in views:
            view = node.graph.call_function(target, (view, argument))
            view.meta["val"] = fake.new_empty(shape)
    for user in users:
        user.replace_input_with(node, view)
    return panels
