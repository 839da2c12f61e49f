"""Finds regions that differ only in buffers, sizes and constants, so that they compile once."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from spotweld.graph.dtypes import Number, float64, int64
from spotweld.graph.nodes import Constant, Iota
from spotweld.index.algebra import memoize, substitute
from spotweld.index.expr import (
    Axis,
    Index,
    Symbol,
    Variable,
    get_constant_part,
    get_variables,
    make_symbol,
)
from spotweld.index.shapes import get_lookups
from spotweld.kernel.regions import Region
from spotweld.kernel.rewriting import Rewriter, renumber_axes
from spotweld.kernel.terms import Buffer, Fold, Load, Term, Terms

# Regions with up to this many distinct sets of scalars get a specialized body for each set. With
# more, the scalars become parameters of one body.
_MAX_SPECIALIZATIONS = 3
# The ids of placeholder symbols start here, above those of size symbols.
_FIRST_PLACEHOLDER_ID = 1 << 19


@dataclass(eq=False)
class Body:
    """A region whose buffers and symbols are parameters."""

    region: Region
    buffers: list[Buffer]
    symbols: list[Symbol]


class Instance(NamedTuple):
    """A use of a body: a buffer and an offset in elements for each buffer, then the symbols."""

    body: Body
    buffers: list[tuple[Buffer, int]]
    scalars: list[Index]


def share_bodies(regions: Iterable[Region]) -> dict[Region, Instance]:
    families: dict[object, dict[tuple[object, ...], list[_Canonical]]] = {}
    for member in map(_Canonical, regions):
        families.setdefault(member.skeleton, {}).setdefault(member.scalars, []).append(member)
    instances: dict[Region, Instance] = {}
    for variants in families.values():
        groups = list(variants.values())
        if len(groups) > _MAX_SPECIALIZATIONS:
            groups = [[member for group in groups for member in group]]
        for group in groups:
            instances |= _share(group)
    return instances


@memoize
def _format_index_key(index: Index, *lookup_extents: Index) -> str:
    """Returns a key for `index`. It includes `lookup_extents`, which determine integer widths."""
    return repr((index, lookup_extents))


def _collect_symbols(region: Region) -> list[Symbol]:
    scratch = (buffer.count for buffer in region.collect_buffers() if buffer.is_scratch)
    used = {
        variable
        for index in (*region.collect_indices(), *scratch)
        for variable in get_variables(index)
    }
    return sorted(
        (variable for variable in used if isinstance(variable, Symbol)),
        key=lambda variable: variable.number,
    )


def _classify_extent(extent: Index) -> object:
    """Returns a key that is equal for extents that are close enough to share a schedule."""
    if not isinstance(extent, int):
        return _format_index_key(extent)
    return extent if extent <= 4 else -(extent > 16) - (extent > 256)


def _to_bits(number: Number) -> int:
    is_float = isinstance(number, float)
    return int(struct.unpack("q", struct.pack("d", number))[0] if is_float else number)


class _Canonical:
    """A region split into a structural key, and the scalars and buffers that instantiate it."""

    def __init__(self, region: Region):
        self.region, self.axes = region, region.axes
        # Each layer's cache may have a symbol of its own, so symbols count only by their ranges.
        self.symbols = _collect_symbols(region)
        ranges = tuple((size.low, size.high, size.hint) for size in self.symbols)
        placeholders: dict[Variable, Index] = {
            size: make_symbol(_FIRST_PLACEHOLDER_ID + index, *ranges[index])
            for index, size in enumerate(self.symbols)
        }
        self._values = renumber_axes(self.axes, sizes=placeholders)
        self.starts: dict[Buffer, int] = {}
        self._buffer_indices: dict[Buffer, int] = {}
        self._names: dict[Term, int] = {}
        self.constants: list[Term] = []
        lines = tuple(map(self._encode_term, region.collect_terms()))
        names = self._names
        sweeps = tuple(
            (
                self._get_axis_indices(sweep.axes),
                tuple(names[fold] for fold in sweep.folds),
                tuple((names[w.target], names[w.value], names[w.mask]) for w in sweep.writes),
            )
            for sweep in region.sweeps
        )
        classes = tuple(
            _classify_extent(substitute(axis.extent, self._values)) for axis in self.axes
        )
        self.skeleton = (len(region.outer), len(region.serial), classes, lines, sweeps, ranges)
        extents = [axis.extent if isinstance(axis.extent, int) else 0 for axis in self.axes]
        constants = [
            _to_bits(term.op.value) for term in self.constants if isinstance(term.op, Constant)
        ]
        self.scalars = (*extents, *constants)

    def _get_axis_indices(self, axes: Iterable[Axis]) -> tuple[int, ...]:
        return tuple(map(self.axes.index, axes))

    def _format_index_keys(self, *indices: Index) -> tuple[str, ...]:
        extents = [substitute(lookup.extent, self._values) for lookup in get_lookups(indices)]
        return tuple(
            _format_index_key(substitute(index, self._values), *extents) for index in indices
        )

    def _encode_term(self, term: Term) -> tuple[object, ...]:
        op = term.op
        detail: object = op
        if isinstance(op, Load):
            start = self.starts.setdefault(
                op.buffer, 0 if op.buffer.is_scratch else get_constant_part(op.offset)
            )
            buffer_index = self._buffer_indices.setdefault(op.buffer, len(self._buffer_indices))
            detail = (
                buffer_index,
                op.buffer.is_scratch,
                self._format_index_keys(op.offset - start, *op.margins),
            )
            detail = (
                detail,
                op.buffer.is_finite,
                self._format_index_keys(*op.during, op.buffer.count * op.buffer.is_scratch),
            )
        elif isinstance(op, Constant):
            self.constants.append(term)
            detail = None
        elif isinstance(op, Iota):
            detail = self._format_index_keys(op.expression)
        elif isinstance(op, Fold):
            axes = (
                frozenset(self._get_axis_indices(axis_set)) for axis_set in (op.over, term.axes)
            )
            detail = op._replace(over=frozenset()), *axes
        self._names[term] = len(self._names)
        return type(op), detail, term.dtype, *[self._names[operand] for operand in term.operands]


def _share(members: list[_Canonical]) -> dict[Region, Instance]:
    """Builds one body for all `members`, with a symbol for each scalar on which they differ."""
    first, terms = members[0], Terms()
    columns = zip(*(member.scalars for member in members), strict=True)
    lifted = {
        index: make_symbol(-1 - index, min(column), max(column), max(column))
        for index, column in enumerate(columns)
        if min(column) < max(column)
    }
    constants = {
        term: _lift_constant(term, lifted[index], terms)
        for index, term in enumerate(first.constants, len(first.axes))
        if index in lifted
    }
    moved = {
        buffer: (
            buffer if buffer.is_scratch else Buffer(buffer.dtype, is_finite=buffer.is_finite),
            start,
        )
        for buffer, start in first.starts.items()
    }
    region = Rewriter(terms, renumber_axes(first.axes, lifted), constants, moved).rewrite_region(
        first.region
    )
    buffers = [buffer for buffer, _ in moved.values() if not buffer.is_scratch]
    body = Body(region, buffers, [*first.symbols, *lifted.values()])
    return {
        member.region: Instance(
            body,
            [entry for entry in member.starts.items() if not entry[0].is_scratch],
            [*member.symbols, *(member.scalars[index] for index in lifted)],
        )
        for member in members
    }


def _lift_constant(constant: Term, bits: Symbol, terms: Terms) -> Term:
    """Returns the term that replaces `constant`, whose 64 bits are passed as the symbol `bits`."""
    value = terms.make_iota(bits, int64)
    if constant.dtype.is_float:
        value = terms.map("bitcast", value, dtype=float64)
    return terms.map("cast", value, dtype=constant.dtype)
