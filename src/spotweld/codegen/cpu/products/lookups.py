"""Finds the operands that a gather selects as a whole, such as an expert's weights.

Their lookups are invariant within a block. With a symbol for each, they are read in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from spotweld.codegen.cpu.products.blocking import has_fold
from spotweld.index.algebra import substitute
from spotweld.index.expr import Axis, Index, Symbol, Variable, get_upper_bound, make_symbol
from spotweld.index.shapes import get_lookups
from spotweld.kernel.regions import get_same_sweep_operands
from spotweld.kernel.terms import Load, Term, Terms, walk

# The first symbol id for lookups, above those of sizes and of blocks.
_FIRST_SYMBOL = 1 << 21


class FixedLookups(NamedTuple):
    values: dict[Symbol, Term]
    loads: dict[Term, Term]  # For each gather, the plain load that it has become.


def fix_lookups(products: Sequence[Term], batch: Sequence[Axis], terms: Terms) -> FixedLookups:
    fixed = FixedLookups({}, {})
    operands = [operand for product in products for operand in product.operands]
    for term in walk(operands, below=get_same_sweep_operands):
        if not isinstance(term.op, Load) or not term.operands or term.op.margins:
            continue
        if all(
            index_term.axes <= set(batch) and not has_fold(index_term)
            for index_term in term.operands
        ):
            symbols: dict[Variable, Index] = {}
            for lookup in get_lookups((term.op.offset,)):
                symbols[lookup] = lookup_symbol = make_symbol(
                    _FIRST_SYMBOL + len(fixed.values), 0, get_upper_bound(lookup), 0
                )
                fixed.values[lookup_symbol] = term.operands[lookup.number]
            access = term.op._replace(offset=substitute(term.op.offset, symbols))
            fixed.loads[term] = terms.load(access)
    return fixed
