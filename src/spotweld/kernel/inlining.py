"""Expands the nodes of a group's tasks into terms."""

from __future__ import annotations

from collections.abc import Callable, Container

from spotweld.fusion.tasks import get_source_access
from spotweld.graph.dtypes import int64
from spotweld.graph.nodes import Constant, Iota, Map, Node, Reindex
from spotweld.index.algebra import substitute
from spotweld.index.expr import Index, Indices
from spotweld.index.shapes import (
    bind_axes,
    compute_offset,
    get_lookups,
    get_margins,
    renumber_lookups,
)
from spotweld.kernel.sorting import SortedRow
from spotweld.kernel.terms import Buffer, Load, Term, Terms

# A node, an index, and whether that may be out of bounds.
_Element = tuple[Node, Indices, bool]


class Inliner:
    def __init__(
        self,
        terms: Terms,
        has_task: Container[Node],
        storage_of: Callable[[Node], tuple[Buffer, Indices]],
    ):
        self._terms, self._has_task, self._storage_of = terms, has_task, storage_of
        # The terms of this group's own nodes. Grouping has proven that each is read only at the
        # element that the same iteration computes.
        self.computed: dict[Node, Term] = {}
        self.sorted: dict[Node, SortedRow] = {}  # Likewise, but for any element of the same row.
        self.ops: dict[str, None] = {}  # The ATen ops visited, consumers first.
        self._elements: dict[_Element, Term] = {}
        self._lookups: list[Term] = []
        self._lookup_ids: dict[Term, int] = {}

    def inline_element(self, node: Node, index: Indices, root: Node) -> Term:
        """Returns the term for `node` at `index`, within the task that computes `root`."""
        requested = (node, index, False)
        pending = [requested]
        while pending:
            element = pending[-1]
            if element not in self._elements:
                result = self._try_inline(*element, root)
                if isinstance(result, list):
                    pending += result
                    continue
                self._elements[element] = result
            pending.pop()
        return self._elements[requested]

    def register_lookups(self, index: Indices, lookups: list[Term]) -> Indices:
        """Returns `index` with `lookups` renumbered to ids that are unique across nodes."""
        for lookup in lookups:
            if lookup not in self._lookup_ids:
                self._lookup_ids[lookup] = len(self._lookups)
                self._lookups.append(lookup)
        return renumber_lookups(index, [self._lookup_ids[lookup] for lookup in lookups])

    def load_element(
        self, node: Node, index: Indices, guarded: bool = False, during: Indices = ()
    ) -> Term:
        """Returns the load of `node` at `index`, which may be out of bounds if `guarded`."""
        buffer, strides = self._storage_of(node)
        margins = get_margins(index, node.shape) if guarded else ()
        return self._load(Load(buffer, compute_offset(index, strides), margins, during))

    def load_sorted_element(self, node: Node, rank: Index, guarded: bool = False) -> Term:
        """Returns the load of element `rank` of `node`, a row that this group has sorted."""
        row, margins = self.sorted[node], get_margins((rank,), node.shape[-1:]) if guarded else ()
        return self._load(row.get_access(rank)._replace(margins=margins), row.fold)

    def _load(self, access: Load, *dependencies: Term) -> Term:
        (local_offset, *margins), lookups = self._localise((access.offset, *access.margins))
        access = access._replace(offset=local_offset, margins=tuple(margins))
        return self._terms.load(access, [*lookups, *dependencies])

    def _try_inline(
        self, node: Node, index: Indices, guarded: bool, root: Node
    ) -> Term | list[_Element]:
        """Returns the term for `node` at `index`, or the elements that must be inlined first."""
        op = node.op
        if isinstance(op, Constant):
            return self._terms.make_constant(op.value, node.dtype)
        if isinstance(op, Iota):
            expression = substitute(op.expression, bind_axes(node.shape, index))
            (expression,), lookups = self._localise((expression,))
            return self._terms.make_iota(expression, node.dtype, lookups)
        if node in self.sorted:
            return self.load_sorted_element(node, index[-1], guarded)
        if not isinstance(op, Map | Reindex) or (node in self._has_task and node is not root):
            return self.computed.get(node) or self.load_element(node, index, guarded)
        if isinstance(op, Map) or node.operands[1:]:
            self.ops[node.origin.op] = None
        needed = [(operand, index, guarded) for operand in node.operands[isinstance(op, Reindex) :]]
        if missing := [
            dependency for dependency in reversed(needed) if dependency not in self._elements
        ]:
            return missing
        operands = [self._elements[dependency] for dependency in needed]
        if isinstance(op, Map):
            return self._terms.map(op.name, *operands, dtype=node.dtype, failure=op.failure)
        if operands:
            operands = self._clamp_lookups(op, operands) if guarded else operands
            op = op._replace(source_index=self.register_lookups(op.source_index, operands))
        source = node.operands[0]
        element = (source, *get_source_access(op, node.shape, source.shape, index, guarded))
        return self._elements.get(element) or [element]

    def _clamp_lookups(self, op: Reindex, lookups: list[Term]) -> list[Term]:
        """Clamps `lookups` to their extents, since an out-of-bounds load gives any value."""
        terms, clamped = self._terms, list(lookups)
        for lookup in get_lookups(op.source_index):
            lower_bounded = terms.map(
                "maximum", clamped[lookup.number], terms.make_constant(0, int64)
            )
            clamped[lookup.number] = terms.map(
                "minimum", lower_bounded, terms.make_iota(lookup.extent - 1, int64)
            )
        return clamped

    def _localise(self, indices: Indices) -> tuple[Indices, list[Term]]:
        """Renumbers the lookups in `indices` from zero, and also returns their terms."""
        lookup_ids = list(dict.fromkeys(lookup.number for lookup in get_lookups(indices)))
        if not lookup_ids:
            return indices, []
        local = {lookup_id: position for position, lookup_id in enumerate(lookup_ids)}
        return renumber_lookups(indices, local), [
            self._lookups[lookup_id] for lookup_id in lookup_ids
        ]
