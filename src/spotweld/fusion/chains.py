"""Decides whether groups that contain matmuls may merge, and over which outer axes.

With only an epilogue, all result axes of a matmul are outer axes. In a *chain* the outer axes are
only its batch and row axes, so that a block of rows can pass through a softmax or another matmul
while it is in cache.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from spotweld.fusion.tasks import Task
from spotweld.graph.nodes import Product, Role
from spotweld.index.expr import Axis, Index, Variable, multiply_indices
from spotweld.index.shapes import estimate_volume, get_extents, get_free_axes, substitute_all

# A matmul whose N and K both exceed this is compute-bound, so the memory traffic of its operand and
# its result does not matter.
_MAX_CHAIN_WIDTH = 256
# The same limit where all rows share one second operand, and the intermediates fit in cache.
_MAX_CACHED_CHAIN_WIDTH, _MAX_CACHED_ELEMENTS = 96, 1 << 21
# Each thread of a chain packs the whole second operand. Above this element count, that is
# profitable only if the intermediates that the chain avoids are larger, as attention's scores are.
_MAX_PACKED_ELEMENTS = 1 << 16
# A chain is divided among threads only by its batch and by blocks of about this many rows.
_BLOCK_ROWS, _MIN_BLOCKS = 24, 8
_MIN_ROWS = 16
# A matmul with at most this many multiplications runs on one thread anyway.
_SERIAL_WORK = 1 << 19


class MatmulAxes(NamedTuple):
    batch: frozenset[Axis]
    rows: frozenset[Axis]
    columns: frozenset[Axis]
    depth: frozenset[Axis]
    has_windows: bool


def get_matmul_axes(task: Task, values: Mapping[Variable, Index]) -> MatmulAxes:
    """Returns the axes of the matmul `task` by role, after substituting `values`."""
    assert isinstance(task.node.op, Product)
    pairs = list(zip(task.node.op.roles, substitute_all(task.index, values), strict=True))
    parts = (
        get_free_axes(component for dimension_role, component in pairs if dimension_role is role)
        for role in Role
    )
    batch, rows, columns, depth = map(frozenset, parts)
    return MatmulAxes(batch, rows, columns, depth, task.node.op.has_windows)


def can_share(
    products: list[MatmulAxes], outer: frozenset[Axis], result_axes: frozenset[Axis]
) -> bool:
    """Returns whether all `products` can share one loop nest with the `outer` axes.

    `result_axes` are the axes of the values that the nest computes.
    """
    if all(outer == matmul.batch | matmul.rows | matmul.columns for matmul in products):
        return len({(matmul.rows, matmul.columns) for matmul in products}) == 1
    if any(matmul.has_windows for matmul in products):
        return False
    return all(
        outer == matmul.batch | matmul.rows and _is_chain_profitable(matmul, result_axes)
        for matmul in products
    )


def _is_chain_profitable(matmul_axes: MatmulAxes, result_axes: frozenset[Axis]) -> bool:
    batch, rows, columns, depth = (estimate_volume(get_extents(axes)) for axes in matmul_axes[:4])
    min_extent, max_extent = sorted((columns, depth))
    # Dynamic sizes may grow, and memory use must not then grow quadratically.
    is_dynamic = not isinstance(
        multiply_indices(get_extents(matmul_axes.batch | matmul_axes.rows)), int
    )
    saves_more = rows >= 2 * min_extent and (
        depth == min_extent or matmul_axes.depth <= result_axes
    )
    is_packable = min_extent * max_extent <= _MAX_PACKED_ELEMENTS or saves_more
    is_parallel = batch * math.ceil(rows / _BLOCK_ROWS) >= _MIN_BLOCKS
    is_serial = batch * rows * columns * depth <= _SERIAL_WORK
    has_rows = batch * rows >= _MIN_ROWS and (is_parallel or is_serial)
    may_grow = is_dynamic and bool(matmul_axes.rows) and bool(matmul_axes.batch)
    is_cached = not (matmul_axes.batch or is_dynamic) and rows * max_extent <= _MAX_CACHED_ELEMENTS
    return min_extent <= (_MAX_CACHED_CHAIN_WIDTH if is_cached else _MAX_CHAIN_WIDTH) and (
        may_grow or (is_packable and (has_rows or is_dynamic))
    )
