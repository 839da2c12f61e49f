"""Moves concats below their consumers, so that each piece fuses on its own with no branching."""

from __future__ import annotations

import bisect
import itertools
from functools import reduce
from typing import NamedTuple

from spotweld.graph import views
from spotweld.graph.analysis import find_users, is_plain_view, is_read_in_overlapping_views
from spotweld.graph.builder import Builder, replace_dimension
from spotweld.graph.folds import FOLDS
from spotweld.graph.nodes import (
    Call,
    Concat,
    Graph,
    Map,
    Materialize,
    Node,
    Product,
    Reduce,
    Reindex,
)
from spotweld.index.algebra import (
    get_stride,
    is_in_range,
    is_nonnegative,
    maximum,
    minimum,
    substitute,
)
from spotweld.index.expr import Axis, Index, hint, is_size
from spotweld.index.shapes import bind_axes, get_axes, substitute_all
from spotweld.passes.rewrite import rewrite

# Each op that a concat sinks below is copied once for each piece. These limit how many ops one
# concat passes, and how many nodes the whole graph gains.
_MAX_OPS_PASSED = 48
_GROWTH_PER_NODE = 2
_FREE_GROWTH = 4000


class _Pieces(NamedTuple):
    dimension: int
    nodes: list[Node]


def sink_concats(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Concat) for node in graph.nodes):
        return graph
    return rewrite(graph, _Sinker(graph).rewrite_node)


class _Sinker:
    def __init__(self, graph: Graph):
        self._budget = _FREE_GROWTH + _GROWTH_PER_NODE * len(graph.nodes)
        self._stored = {
            node.operands[0] for node in graph.nodes if isinstance(node.op, Materialize)
        }
        # The number of fallback calls and matmuls on the longest path to each node of the old
        # graph.
        self._depth: dict[Node, int] = {}
        self._passed: dict[Node, int] = {}
        self._bounds: dict[Node, list[Index]] = {}
        self._users = find_users(graph)
        # The results of stencils' steps. The next step reads across their pieces, from memory.
        self._stencil_results: set[Node] = set()

    def rewrite_node(self, builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        op = node.op
        depth = max((self._depth[operand] for operand in node.operands), default=0)
        self._depth[node] = depth + isinstance(op, Call | Product)
        if isinstance(op, Reindex):
            return self._narrow_to_piece(builder, builder.rebuild(node, operands))
        if not isinstance(op, Map | Reduce | Materialize):
            return None
        # A concat that is stored anyway, as a KV cache is, is converted as it is read back.
        if op == Map("cast") and _find_concat(node.operands[0]) in self._stored:
            return None
        for old, new in zip(node.operands, operands, strict=True):
            # A concat from before a fallback call is materialized once and loaded, not recomputed.
            pieces = self._split_into_pieces(builder, new) if self._depth[old] == depth else None
            result = pieces and self._apply(builder, node, operands, new, pieces)
            if result:
                self._passed[result] = self._passed.get(_find_concat(new) or new, 0) + 1
                if is_read_in_overlapping_views(node, self._users[node]):
                    self._stencil_results.add(result)
                return result
        return None

    def _apply(
        self,
        builder: Builder,
        node: Node,
        operands: list[Node],
        split_operand: Node,
        pieces: _Pieces,
    ) -> Node | None:
        op, dimension = node.op, pieces.dimension
        if isinstance(op, Materialize):
            if isinstance(split_operand.op, Concat):
                return None
            return builder.rebuild(node, [builder.concat(pieces.nodes, dimension)])
        if isinstance(op, Reduce):
            return _reduce_pieces(builder, op, pieces)
        assert isinstance(op, Map)
        results = []
        for piece, start in zip(pieces.nodes, _compute_bounds(pieces), strict=False):
            length = piece.shape[dimension]
            parts = [
                piece
                if operand is split_operand
                else self._narrow_to_piece(
                    builder, views.narrow(builder, operand, dimension, start, length)
                )
                for operand in operands
            ]
            results.append(builder.map(op.name, *parts, dtype=node.dtype, failure=op.failure))
        return builder.concat(results, dimension)

    def _get_concat_bounds(self, concat: Node) -> list[Index]:
        assert isinstance(concat.op, Concat)
        if concat not in self._bounds:
            self._bounds[concat] = _compute_bounds(
                _Pieces(concat.op.dimension, list(concat.operands))
            )
        return self._bounds[concat]

    def _narrow_to_piece(self, builder: Builder, view: Node) -> Node:
        """Rewrites `view` to read one operand of its concat, if it stays inside that operand."""
        concat = _find_concat(view)
        if not (concat and isinstance(concat.op, Concat) and isinstance(view.op, Reindex)):
            return view
        if concat in self._stencil_results:
            return view
        dimension, index = concat.op.dimension, view.op.source_index
        bounds = self._get_concat_bounds(concat)
        piece_index = bisect.bisect_right(bounds[:-1], hint(index[dimension]), key=hint) - 1
        piece, position = concat.operands[piece_index], index[dimension] - bounds[piece_index]
        if not is_in_range(position, piece.shape[dimension]):
            return view
        return builder.reindex(piece, view.shape, replace_dimension(index, dimension, position))

    def _split_into_pieces(self, builder: Builder, node: Node) -> _Pieces | None:
        """Splits `node` into pieces, if it is a concat or a unit-stride view along one."""
        concat = _find_concat(node)
        if not (concat and isinstance(concat.op, Concat)) or concat in self._stencil_results:
            return None
        if self._passed.get(concat, 0) >= _MAX_OPS_PASSED or self._budget < len(concat.operands):
            return None
        self._budget -= len(concat.operands)
        if node is concat:
            return _Pieces(concat.op.dimension, list(concat.operands))
        return _split_view(builder, node, concat.op.dimension, self._get_concat_bounds(concat))


def _find_concat(node: Node) -> Node | None:
    if is_plain_view(node):
        node = node.operands[0]
    return node if isinstance(node.op, Concat) else None


def _compute_bounds(pieces: _Pieces) -> list[Index]:
    lengths = [piece.shape[pieces.dimension] for piece in pieces.nodes]
    return list(itertools.accumulate(lengths, initial=0))


def _split_view(
    builder: Builder, view: Node, concat_dimension: int, bounds: list[Index]
) -> _Pieces | None:
    assert isinstance(view.op, Reindex)
    index = view.op.source_index
    for dimension, axis in enumerate(get_axes(view.shape)):
        if not isinstance(axis, Axis) or get_stride(index[concat_dimension], axis) != 1:
            continue
        shift = substitute(index[concat_dimension], {axis: 0})
        if not is_size(shift):
            return None
        cuts = [minimum(maximum(bound - shift, 0), axis.extent) for bound in bounds]
        pieces = []
        for piece, bound, (start, stop) in zip(
            view.operands[0].operands, bounds, itertools.pairwise(cuts), strict=False
        ):
            if not is_nonnegative(start - stop):
                shape = replace_dimension(view.shape, dimension, stop - start)
                axes = get_axes(shape)
                shifted_axes = bind_axes(
                    view.shape, replace_dimension(axes, dimension, axes[dimension] + start)
                )
                piece_index = substitute_all(
                    replace_dimension(index, concat_dimension, index[concat_dimension] - bound),
                    shifted_axes,
                )
                pieces.append(builder.reindex(piece, shape, piece_index))
        return _Pieces(dimension, pieces)
    return None


def _reduce_pieces(builder: Builder, op: Reduce, pieces: _Pieces) -> Node | None:
    is_reduced = pieces.dimension in op.dimensions
    if is_reduced and not FOLDS[op.name].is_pointwise:
        return None
    parts = [builder.reduce(op.name, piece, op.dimensions) for piece in pieces.nodes]
    if is_reduced:
        return reduce(lambda left, right: builder.map(op.name, left, right), parts)
    dropped = sum(dimension < pieces.dimension for dimension in op.dimensions)
    return builder.concat(parts, pieces.dimension - dropped)
