"""Finds the range of a chain's inner axis that a block needs, where a mask excludes the rest."""

from __future__ import annotations

from collections.abc import Mapping

from spotweld.codegen.cpu.products.steps import Block
from spotweld.graph.dtypes import bool_
from spotweld.graph.folds import get_identity
from spotweld.graph.identities import get_constant_value
from spotweld.graph.nodes import Iota
from spotweld.index.algebra import get_stride, maximum, minimum, substitute
from spotweld.index.expr import Axis, Index, Variable
from spotweld.index.shapes import get_free_axes
from spotweld.kernel.regions import Region, get_same_sweep_operands
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Fold, Term, Terms, walk


def compute_unmasked_ranges(
    region: Region, blocks: Mapping[Axis, Block]
) -> dict[Axis, tuple[Index, Index]]:
    """Returns the start and end of each axis that a mask shortens, in the symbols of `blocks`."""
    needed: dict[Axis, tuple[Index, Index]] = {}
    for product in region.products:
        if product.fold.skips_zeros and len(product.fold.over) == 1:
            (axis,) = product.fold.over
            for guard in walk(product.operands[:1], below=get_same_sweep_operands):
                bounds = _compute_guard_bounds(guard, axis, blocks)
                if bounds and _can_skip_masked_positions(guard, axis, region):
                    start, end = needed.get(axis, (0, axis.extent))
                    end = minimum(maximum(bounds[1], 0), end)
                    needed[axis] = minimum(maximum(bounds[0], start), end), end
    return needed


def _compute_guard_bounds(
    guard: Term, axis: Axis, blocks: Mapping[Axis, Block]
) -> tuple[Index, Index] | None:
    """Returns the range of `axis` outside which `guard` is false for every row of the block."""
    if not isinstance(guard.op, Iota) or guard.dtype is not bool_ or guard.operands:
        return None
    if (direction := get_stride(guard.op.expression, axis)) not in (1, -1):
        return None
    row_expression, best_rows = substitute(guard.op.expression, {axis: 0}), dict[Variable, Index]()
    for row in get_free_axes((row_expression,)):
        step = get_stride(row_expression, row)
        if row not in blocks or not isinstance(step, int):
            return None
        best_rows[row] = blocks[row].start + (blocks[row].length - 1) * (step > 0)
    max_value = substitute(row_expression, best_rows)
    return (-max_value, axis.extent) if direction == 1 else (0, max_value + 1)


def _can_skip_masked_positions(guard: Term, axis: Axis, region: Region) -> bool:
    """Returns whether positions of `axis` where `guard` is false affect no write or reduction."""
    terms = Terms()
    rewriter = Rewriter(terms, replaced={guard: terms.make_constant(False, bool_)})
    folds = [
        term
        for term in region.collect_terms()
        if isinstance(term.op, Fold) and axis in term.op.over
    ]
    return not any(axis in write.target.axes for write in region.writes) and all(
        (fold.fold.skips_zeros or len(fold.operands) == 1)
        and get_constant_value(rewriter.rewrite_term(fold.operands[0]))
        == get_identity(fold.fold.name, fold.dtype)
        for fold in folds
    )
