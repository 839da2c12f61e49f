"""Copies terms and regions with some axes or terms replaced."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from spotweld.graph.nodes import Constant, Iota, Map
from spotweld.index.algebra import substitute
from spotweld.index.expr import Axis, Index, Variable, make_axis
from spotweld.index.shapes import get_free_axes, substitute_all
from spotweld.kernel.regions import Region, Sweep, Write
from spotweld.kernel.terms import Buffer, Load, Term, Terms, walk


class Rewriter:
    def __init__(
        self,
        terms: Terms,
        values: Mapping[Variable, Index] = {},
        replaced: Mapping[Term, Term] = {},
        moved: Mapping[Buffer, tuple[Buffer, int]] = {},
    ):
        """`moved` maps a buffer to its replacement and the offset at which that starts."""
        self._terms, self._values, self._moved = terms, values, moved
        self._rewritten = dict(replaced)

    def rewrite_axes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return get_free_axes([self._values.get(old_axis, old_axis) for old_axis in axes])

    def rewrite_term(self, root: Term) -> Term:
        for term in walk((root,), self._rewritten):
            self._rewritten[term] = self._copy(
                term, [self._rewritten[operand] for operand in term.operands]
            )
        return self._rewritten[root]

    def _copy(self, term: Term, operands: list[Term]) -> Term:
        op, values = term.op, self._values
        if isinstance(op, Map):
            return self._terms.map(op.name, *operands, dtype=term.dtype, failure=op.failure)
        if isinstance(op, Load):
            buffer, start = self._moved.get(op.buffer, (op.buffer, 0))
            margins, during = (
                substitute_all(indices, values) for indices in (op.margins, op.during)
            )
            access = Load(buffer, substitute(op.offset, values) - start, margins, during)
            return self._terms.load(access, operands)
        if isinstance(op, Constant):
            return self._terms.make_constant(op.value, term.dtype)
        if isinstance(op, Iota):
            return self._terms.make_iota(substitute(op.expression, values), term.dtype, operands)
        fold = op._replace(over=frozenset(self.rewrite_axes(op.over)))
        return self._terms.fold(fold, operands, self.rewrite_axes(term.axes))

    def rewrite_write(self, write: Write) -> Write:
        target, value, mask = map(self.rewrite_term, (write.target, write.value, write.mask))
        return Write(target, value, mask, write.across_rows)

    def rewrite_sweep(self, sweep: Sweep) -> Sweep:
        folds = tuple(dict.fromkeys(map(self.rewrite_term, sweep.folds)))
        return Sweep(
            self.rewrite_axes(sweep.axes), folds, tuple(map(self.rewrite_write, sweep.writes))
        )

    def rewrite_region(self, region: Region) -> Region:
        sweeps = tuple(map(self.rewrite_sweep, region.sweeps))
        return Region(self.rewrite_axes(region.outer), self.rewrite_axes(region.serial), sweeps)


def renumber_axes(
    axes: Iterable[Axis], extents: Mapping[int, Index] = {}, sizes: Mapping[Variable, Index] = {}
) -> dict[Variable, Index]:
    """Returns a substitution that renumbers `axes` from zero, in order, and applies `sizes`.

    `extents` overrides the extents of some axes, by their new indices.
    """
    values = dict(sizes)
    for index, old_axis in enumerate(axes):
        values[old_axis] = make_axis(index, extents.get(index, substitute(old_axis.extent, values)))
    return values
