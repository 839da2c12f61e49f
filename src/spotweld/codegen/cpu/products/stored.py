"""Recognises a weight that is prepacked into panels, as those of a saved program are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from spotweld.codegen.cpu.products.microkernel import STORED_GROUP, STORED_LANES
from spotweld.graph.dtypes import float32
from spotweld.graph.nodes import Map
from spotweld.index.algebra import divide_exactly, get_stride
from spotweld.index.expr import Axis, Index, get_lower_bound
from spotweld.index.shapes import compute_row_major_offset
from spotweld.kernel.loops import MemoryOrder
from spotweld.kernel.regions import get_trip_count
from spotweld.kernel.terms import Load, Term

GROUP_PANELS = STORED_GROUP // STORED_LANES


class PrepackedWeight(NamedTuple):
    groups: dict[Axis, Index]  # The sizes of blocks that hold one group of panels each.
    depth: tuple[Axis, ...]
    stride: Index  # From one panel to the next.


def find_prepacked_weights(
    products: Sequence[Term], side_of: Callable[[Term, int], Sequence[Axis]], outer: Sequence[Axis]
) -> dict[Term, PrepackedWeight]:
    """Returns the layouts of all `products` or of none: they share the blocks along `outer`."""
    candidates = {product: _find_panels(product, side_of(product, 1)) for product in products}
    stored = {product: layout for product, layout in candidates.items() if layout}
    cuts = {tuple(map(layout.groups.get, outer)) for layout in stored.values()}
    return stored if len(stored) == len(candidates) and len(cuts) == 1 else {}


def _find_panels(product: Term, columns: Sequence[Axis]) -> PrepackedWeight | None:
    """Returns the prepacked layout of `product`'s weight, or None.

    `columns` are the result axes that only the weight has, slowest first.
    """
    weight, depth = strip_widening_cast(product.operands[1]), tuple(product.fold.over)
    if not isinstance(weight.op, Load) or weight.operands or weight.op.margins:
        return None
    if (
        product.dtype is not float32
        or product.fold.skips_zeros
        or get_lower_bound(get_trip_count(depth)) < 1
    ):
        return None
    splits = (n for n in range(len(columns)) if get_trip_count(columns[n:]) == STORED_LANES)
    if (split := next(splits, None)) is None:
        return None
    panels, depth = tuple(columns[:split]), MemoryOrder([weight]).sort(depth)
    if not panels or (stride := get_stride(weight.op.offset, panels[-1])) is None:
        return None
    # A lane of 16-bit floats has a pair of terms.
    is_paired = weight.dtype is not float32
    slow, fast = (depth[:-1], depth[-1:]) if is_paired else (depth, ())
    if get_trip_count(fast) * weight.dtype.bytes != float32.bytes:
        return None
    start = (
        weight.op.offset
        - stride * compute_row_major_offset(panels)
        - compute_row_major_offset((*slow, *columns[split:], *fast))
    )
    is_exact = all(get_stride(start, axis) == 0 for axis in (*columns, *depth))
    groups = _cut_into_groups(panels)
    return PrepackedWeight(groups, depth, stride) if is_exact and groups is not None else None


def _cut_into_groups(panels: Sequence[Axis]) -> dict[Axis, Index] | None:
    """Returns block sizes for the axes `panels` that give one group per block, or None."""
    panel_count = GROUP_PANELS
    for index, axis in reversed(list(enumerate(panels))):
        if axis.extent == panel_count:
            return dict.fromkeys(panels[:index], 1)
        if divide_exactly(axis.extent, panel_count) is not None:
            return {
                panel_axis: panel_count if panel_axis is axis else 1
                for panel_axis in panels[: index + 1]
            }
        if not isinstance(axis.extent, int) or panel_count % axis.extent:
            break
        panel_count //= axis.extent
    return None


def strip_widening_cast(operand: Term) -> Term:
    """Returns the 16-bit float that `operand` was cast from, or else `operand`."""
    source = operand.operands[0] if operand.op == Map("cast") else operand
    return source if source.dtype.computed_as is operand.dtype else operand
