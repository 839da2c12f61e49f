"""Gives a region a second schedule, for small values of its dynamic sizes.

Even the 3 of xyz may be a symbol, and the schedule for any length would leave most lanes idle.
"""

from __future__ import annotations

from typing import NamedTuple

from spotweld.codegen.cpu.schedule import Schedule, schedule_region
from spotweld.codegen.cpu.tuning import Tuning
from spotweld.index.algebra import substitute
from spotweld.index.expr import Index, Symbol, get_upper_bound, get_variables, make_symbol
from spotweld.kernel.loops import canonicalize_loops
from spotweld.kernel.regions import Region
from spotweld.kernel.rewriting import Rewriter, renumber_axes
from spotweld.kernel.terms import Terms


class Variant(NamedTuple):
    schedule: Schedule
    size: Symbol
    # Replaces `size` in the schedule: a constant, or a symbol with a narrower range.
    narrowed: Index


def build_single_row_variant(region: Region) -> tuple[list[Symbol], Region] | None:
    """Returns the symbolic row sizes of `region`'s matmuls, and `region` with all of them 1.

    That is the case in decoding.
    """
    columns = {axis for product in region.products for axis in product.operands[1].axes}
    used = {
        variable
        for axis in region.outer
        if axis not in columns
        for variable in get_variables(axis.extent)
    }
    sizes = sorted(
        (variable for variable in used if isinstance(variable, Symbol)),
        key=lambda size: size.number,
    )
    if not sizes or any(size.low > 1 for size in sizes):
        return None
    values = renumber_axes(region.axes, sizes=dict.fromkeys(sizes, 1))
    # An extent such as `size - 1` would leave no work, which only the general schedule handles.
    if any(get_upper_bound(substitute(axis.extent, values)) < 1 for axis in region.axes):
        return None
    unit_axes = [axis for axis in region.axes if substitute(axis.extent, values) == 1]
    if any(axis in columns or axis not in region.outer for axis in unit_axes):
        return None
    terms = Terms()
    return sizes, canonicalize_loops(
        Rewriter(terms, values | dict.fromkeys(unit_axes, 0)).rewrite_region(region), terms
    )


def build_short_variant(region: Region, tuning: Tuning) -> Variant | None:
    """Returns a variant of `region` for rows about as short as the example's, if it is faster."""
    fastest = [sweep.axes[-1] for sweep in region.sweeps if sweep.axes] or region.outer[1:][-1:]
    sizes = [axis.extent for axis in fastest if isinstance(axis.extent, Symbol)]
    size = min(sizes, key=lambda extent: extent.hint, default=None)
    if size is None or size.hint > tuning.max_variant_row_length or not region.outer:
        return None
    bound = max(1 << size.hint.bit_length(), tuning.min_variant_bound)
    if size.high <= bound:
        return None
    is_tiny = 1 < size.hint <= tuning.tiny_axis
    narrowed = size.hint if is_tiny else make_symbol(size.number, size.low, bound, size.hint)
    values = renumber_axes(region.axes, sizes={size: narrowed})
    schedule = schedule_region(Rewriter(Terms(), values).rewrite_region(region), tuning)
    is_better = is_tiny or (schedule.transposed and not schedule.tile_rows)
    return Variant(schedule, size, narrowed) if is_better else None
