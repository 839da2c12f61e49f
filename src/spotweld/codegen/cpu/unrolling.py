"""Unrolls tiny axes, so that a longer one fills the vectors, and jams rows that share loads."""

from __future__ import annotations

from spotweld.codegen.cpu.tuning import Tuning
from spotweld.graph.folds import unroll_fold
from spotweld.index.algebra import ceiling_divide, minimum, modulo, substitute
from spotweld.index.expr import Axis, Index, get_lower_bound, get_variables, hint
from spotweld.index.shapes import estimate_stride, get_extents, iterate_positions, make_fresh_axis
from spotweld.kernel.loops import MemoryOrder, find_vectorizable_axes, is_scan
from spotweld.kernel.regions import Region, Sweep, estimate_trip_count, get_trip_count
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Load, Term, Terms, sort_by_first_use

# For each term of a row in turn, its copies in the rows that are computed together.
Order = tuple[tuple[Term, ...], ...]


def unroll_tiny_axes(region: Region, tuning: Tuning) -> Region:
    cost = sum(term.cost for term in region.collect_terms())
    if not region.outer or region.serial or cost > tuning.cost_unrolled_fully:
        return region
    if any(buffer.is_scratch for buffer in region.collect_buffers()):
        return region
    folds = [fold for sweep in region.sweeps for fold in sweep.folds]
    are_plain = all(fold.fold.row.is_pointwise and not is_scan(fold) for fold in folds)
    if are_plain and all(_is_tiny(sweep.axes, tuning) for sweep in region.sweeps):
        region = _unroll_sweeps(region)
    *outer, last = region.outer
    if not (
        outer and _is_tiny((last,), tuning) and estimate_trip_count(outer[-1:]) > hint(last.extent)
    ):
        return region
    is_fastest = MemoryOrder.from_region(region).sort(region.axes)[-1] is last
    if not (is_fastest and last in find_vectorizable_axes(region)):
        return region
    terms = Terms()
    copies = [Rewriter(terms, {last: position}) for position in range(hint(last.extent))]
    sweeps = [
        _merge_sweeps(sweep.axes, [copy.rewrite_sweep(sweep) for copy in copies])
        for sweep in region.sweeps
    ]
    return Region(tuple(outer), (), tuple(sweeps))


def jam_rows(region: Region, tuning: Tuning, may_repeat: bool) -> tuple[Region, Order]:
    """Unrolls and jams rows of the stencil `region`, if they read mostly the same elements.

    Also returns the evaluation order of the terms: all rows advance together, so that loads have
    short live ranges. With `may_repeat`, the last rows may be computed twice.
    """
    (sweep, *others), cost = region.sweeps, sum(term.cost for term in region.collect_terms())
    if others or len(region.outer) < 2 or cost > tuning.cost_unrolled_fully:
        return region, ()
    *slower, across, along = region.outer
    original, rows = sort_by_first_use(list(sweep.iterate_terms())), across.extent
    heights = [
        height
        for height in tuning.jammed_rows
        if get_lower_bound(rows) >= height and (may_repeat or modulo(rows, height) == 0)
    ]
    if (
        not heights
        or _estimate_shared_load_cost(original, across, along, tuning) < tuning.min_jammed_loads
    ):
        return region, ()
    # The loads that a group's rows do not share cost about as much as one more row.
    height = min(heights, key=lambda height: hint(ceiling_divide(rows, height)) * (height + 1))
    terms, group = Terms(), make_fresh_axis(ceiling_divide(across.extent, height))
    top = minimum(group * height, across.extent - height)
    copies = [Rewriter(terms, {across: top + row}) for row in range(height)]
    jammed = Region(
        (*slower, group, along),
        (),
        (_merge_sweeps((), [copy.rewrite_sweep(sweep) for copy in copies]),),
    )
    return jammed, tuple(tuple(copy.rewrite_term(term) for copy in copies) for term in original)


def _estimate_shared_load_cost(terms: list[Term], across: Axis, along: Axis, tuning: Tuning) -> int:
    """Estimates the cost of the loads in `terms` that the next row along `across` repeats.

    A load that all rows share is cheap unless it is strided. Pairs, which one shuffle splits, count
    as contiguous.
    """
    loads = (
        term.op
        for term in terms
        if isinstance(term.op, Load) and along in term.axes and not term.operands
    )
    accesses = {(load.buffer, load.offset) for load in loads if not load.margins}
    shared = [
        offset
        for buffer, offset in accesses
        if (buffer, substitute(offset, {across: across + 1})) in accesses
    ]

    def estimate_load_cost(offset: Index) -> int:
        stride, moves = estimate_stride(offset, along), across in get_variables(offset)
        is_pair = stride == 2 and not moves and (offset + 1 in shared or offset - 1 in shared)
        return tuning.shuffled_access_cost if stride > 1 and not is_pair else moves

    return sum(map(estimate_load_cost, shared))


def _is_tiny(axes: tuple[Axis, ...], tuning: Tuning) -> bool:
    is_fixed = all(isinstance(axis.extent, int) for axis in axes)
    return is_fixed and hint(get_trip_count(axes)) <= tuning.tiny_axis


def _unroll_sweeps(region: Region) -> Region:
    """Returns `region` as a pointwise region, with each of its tiny sweeps unrolled."""
    terms, results, copies = Terms(), dict[Term, Term](), list[Sweep]()
    for sweep in region.sweeps:
        positions = iterate_positions(get_extents(sweep.axes))
        steps = [
            Rewriter(terms, dict(zip(sweep.axes, position, strict=True)), results)
            for position in positions
        ]
        copies += [Sweep((), (), tuple(map(step.rewrite_write, sweep.writes))) for step in steps]
        for fold in sweep.folds:
            elements = [step.rewrite_term(fold.operands[0]) for step in steps]
            results[fold] = unroll_fold(
                fold.fold.name, elements, fold.dtype, terms.map, terms.make_constant
            )
    return Region(region.outer, (), (_merge_sweeps((), copies),))


def _merge_sweeps(axes: tuple[Axis, ...], sweeps: list[Sweep]) -> Sweep:
    folds = dict.fromkeys(fold for sweep in sweeps for fold in sweep.folds)
    return Sweep(axes, tuple(folds), tuple(write for sweep in sweeps for write in sweep.writes))
