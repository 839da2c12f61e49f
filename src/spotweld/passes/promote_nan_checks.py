"""Removes the NaN check of a max or min reduction where no result depends on it.

Suppose that one reduced row holds a NaN. Two facts about it are followed through the graph: where a
value *may differ* once the check is gone, and where it *is NaN* with or without the check. A NaN in
both programs is no difference, so the second fact clears the first.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import TypeAlias

from spotweld.graph.analysis import find_users, is_plain_view, map_to_source_index
from spotweld.graph.builder import Builder
from spotweld.graph.folds import FOLDS
from spotweld.graph.nodes import Graph, Map, Node, Reduce, Reindex
from spotweld.graph.pointwise import POINTWISE
from spotweld.index.algebra import memoize, substitute
from spotweld.index.expr import Axis, Index, Indices, Variable, get_lower_bound, multiply_indices
from spotweld.index.shapes import (
    compute_offset,
    drop_dimensions,
    get_axes,
    get_contiguous_strides,
    get_extents,
    get_free_axes,
    make_fresh_position,
    unflatten,
)
from spotweld.passes.rewrite import rewrite

# A set of elements: each dimension is at one position, or at all of them (None). Positions are in
# terms of the coordinates of the NaN.
Pattern: TypeAlias = "tuple[Index | None, ...]"

_MAX_VISITS = 200
_MAX_PATTERNS = 4


def promote_nan_checks(graph: Graph) -> Graph:
    candidates = [
        node
        for node in graph.nodes
        if isinstance(node.op, Reduce)
        and FOLDS[node.op.name].without_nan_check
        and node.dtype.is_float
    ]
    if not candidates:
        return graph
    position = {node: index for index, node in enumerate(graph.nodes)}
    context = _Context(graph.nodes, position, find_users(graph), promoted=set())
    for candidate in candidates:
        # Each is analyzed with the earlier ones applied, so two cannot justify each other.
        context.promoted.add(candidate)
        if not _NanAnalysis(context, candidate).is_unobservable():
            context.promoted.remove(candidate)

    def promote(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node in context.promoted and isinstance(node.op, Reduce):
            return builder.reduce(
                FOLDS[node.op.name].without_nan_check, operands[0], node.op.dimensions
            )
        return None

    return rewrite(graph, promote) if context.promoted else graph


@dataclass
class _Context:
    nodes: list[Node]
    position: dict[Node, int]
    users: dict[Node, list[Node]]
    promoted: set[Node]


class _NanAnalysis:
    """Propagates the NaN of `candidate` through its users, in program order, within a budget."""

    def __init__(self, context: _Context, candidate: Node):
        assert isinstance(candidate.op, Reduce)
        self._context, self._candidate = context, candidate
        self._is_nan: dict[Node, list[Pattern]] = {}
        self._queue: list[int] = []
        self._queued: set[Node] = set()
        self._exposed = {candidate}  # Nodes not yet visited that have an operand which may differ.
        self._differs: dict[Node, list[Pattern]] = {}
        nan_index = _make_symbolic_index(candidate.operands[0].shape)
        self._row = drop_dimensions(nan_index, candidate.op.dimensions)
        self._seed(candidate.operands[0], nan_index)

    def _seed(self, node: Node, nan_index: Indices) -> None:
        """Marks a NaN at `nan_index` of `node`, and in the sources that must have been NaN too."""
        for _ in range(_MAX_VISITS // 8):
            self._is_nan[node] = [nan_index]
            self._enqueue_users(node)
            op = node.op
            if is_plain_view(node):
                nan_index = map_to_source_index(node, nan_index)
            elif not (isinstance(op, Map) and POINTWISE[op.name].nan == "mirrors"):
                return
            node = node.operands[0]

    def _enqueue_users(self, node: Node) -> None:
        # Users past the limit are not visited, which loses NaN facts or rejects the candidate.
        for user in (self._candidate, *self._context.users[node][:_MAX_VISITS]):
            if user not in self._queued:
                self._queued.add(user)
                heapq.heappush(self._queue, self._context.position[user])

    def is_unobservable(self) -> bool:
        for _ in range(_MAX_VISITS):
            if not (self._queue and self._exposed):
                break
            if not self._visit(self._context.nodes[heapq.heappop(self._queue)]):
                return False
        return not self._exposed

    def _visit(self, node: Node) -> bool:
        """Computes the facts of `node`. Returns False if it makes a difference observable."""
        op = node.op
        if not isinstance(op, Map | Reduce | Reindex) or (isinstance(op, Map) and op.failure):
            return node not in self._exposed
        self._exposed.discard(node)
        nans = self._find_nan_patterns(node)
        decided = nans
        if isinstance(op, Map) and POINTWISE[op.name].nan == "compares":
            decided = self._collect_operand_patterns(self._is_nan, node)
        differs = [
            pattern
            for pattern in self._find_difference_patterns(node)
            if not any(_is_superset(known, pattern) for known in decided)
        ]
        if nans:
            self._is_nan[node] = nans[:_MAX_PATTERNS]
        if differs:
            self._differs[node] = differs
            self._exposed.update(self._context.users[node][: _MAX_VISITS + 1])
        if nans or differs:
            self._enqueue_users(node)
        return not (differs and len(self._context.users[node]) > _MAX_VISITS)

    def _collect_operand_patterns(
        self, facts: dict[Node, list[Pattern]], node: Node
    ) -> list[Pattern]:
        patterns = (pattern for operand in node.operands for pattern in facts.get(operand, ()))
        return list(dict.fromkeys(patterns))

    def _find_nan_patterns(self, node: Node) -> list[Pattern]:
        """Returns an under-approximation of the elements of `node` that are NaN."""
        op = node.op
        patterns = self._collect_operand_patterns(self._is_nan, node) if node.dtype.is_float else []
        if isinstance(op, Reindex):
            images = [
                _map_through_view(pattern, node) for pattern in patterns if is_plain_view(node)
            ]
            patterns = [image for image, exact in images if exact]
        elif isinstance(op, Reduce):
            is_nonempty = all(
                get_lower_bound(node.operands[0].shape[dimension]) > 0
                for dimension in op.dimensions
            )
            keeps = FOLDS[op.name].keeps_nan and node not in self._context.promoted
            patterns = [
                drop_dimensions(pattern, op.dimensions)
                for pattern in patterns
                if keeps
                and (is_nonempty or None not in [pattern[dimension] for dimension in op.dimensions])
            ]
        elif isinstance(op, Map) and POINTWISE[op.name].nan not in ("keeps", "mirrors"):
            patterns = []
        unique_patterns = dict.fromkeys([*patterns, *self._is_nan.get(node, ())])
        return sorted(unique_patterns, key=lambda pattern: -pattern.count(None))

    def _find_difference_patterns(self, node: Node) -> list[Pattern]:
        """Over-approximates the elements of `node` that may differ without the check."""
        if node is self._candidate:
            return [self._row]
        patterns = self._collect_operand_patterns(self._differs, node)
        if isinstance(node.op, Reindex):
            if any(lookup in self._differs for lookup in node.operands[1:]):
                return [(None,) * len(node.shape)]
            return [_map_through_view(pattern, node)[0] for pattern in patterns]
        if isinstance(node.op, Reduce):
            return [drop_dimensions(pattern, node.op.dimensions) for pattern in patterns]
        return patterns


@memoize
def _make_symbolic_index(shape: Indices) -> Indices:
    return tuple(map(make_fresh_position, shape))


def _is_superset(outer: Pattern, inner: Pattern) -> bool:
    return all(a is None or a == b for a, b in zip(outer, inner, strict=True))


def _map_through_view(pattern: Pattern, view: Node) -> tuple[Pattern, bool]:
    """Returns the elements of `view` that read `pattern`, and False if that is a superset."""
    assert isinstance(view.op, Reindex)
    if view.op.guarded:
        return (None,) * len(view.shape), False
    return _compute_preimage(pattern, view.op.source_index, view.operands[0].shape, view.shape)


@memoize
def _compute_preimage(
    pattern: Pattern, index: Indices, source_shape: Indices, shape: Indices
) -> tuple[Pattern, bool]:
    solved: dict[Variable, Index] = {}
    for position, expression, size in zip(pattern, index, source_shape, strict=True):
        if position is not None:
            solved = _solve(expression, position, size) | solved
    exact = all(
        position is None or substitute(expression, solved) == position
        for position, expression in zip(pattern, index, strict=True)
    )
    image = tuple(solved.get(axis) if isinstance(axis, Axis) else 0 for axis in get_axes(shape))
    return image, exact


def _solve(expression: Index, position: Index, size: Index) -> dict[Variable, Index]:
    """Solves `expression == position` for its axes, if it enumerates range(`size`) row-major."""
    axes = get_free_axes((expression,))
    shape = get_extents(axes)
    if (
        not axes
        or multiply_indices(shape) != size
        or compute_offset(axes, get_contiguous_strides(shape)) != expression
    ):
        return {}
    return dict(zip(axes, unflatten(position, shape), strict=True))
