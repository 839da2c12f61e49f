"""Builds graphs, sharing equal nodes and simplifying as it goes. No rule changes any result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from spotweld.graph.analysis import is_plain_view, map_to_source_index
from spotweld.graph.dtypes import DType, Number, bool_, int64, opaque
from spotweld.graph.folds import FOLDS, unroll_fold
from spotweld.graph.identities import (
    find_unchanged_operand,
    infer_result_dtype,
    strip_exact_casts,
    try_fold_constants,
)
from spotweld.graph.nodes import (
    Bind,
    Call,
    Concat,
    Constant,
    Failure,
    Graph,
    Input,
    Iota,
    Map,
    Materialize,
    Node,
    Origin,
    Primitive,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Store,
    Update,
)
from spotweld.index.algebra import (
    get_coefficients,
    get_operations,
    has_known_sign,
    is_nonnegative,
    substitute,
)
from spotweld.index.expr import Index, Indices, sum_indices
from spotweld.index.shapes import (
    bind_axes,
    drop_dimensions,
    get_axes,
    get_nesting_depth,
    get_unproven_margins,
    is_in_bounds,
    iterate_positions,
    substitute_all,
)

# Each node of these ops is a distinct tensor or effect, so equal ones are not deduplicated.
_NEVER_SHARED = (Input, Materialize, Update, Store, Call, Bind)
# Views compose only while the index has at most this many nested divisions. Each reshape of a chain
# would double the size of the expression.
_MAX_INDEX_DEPTH = 4
# A concat with more operands is not flattened into another. Otherwise a concat that grows in a loop
# would take quadratic time.
_MAX_FLATTENED_OPERANDS = 64


class Builder:
    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        self.origin = Origin()
        self._interned_nodes: dict[object, Node] = {}

    def finish(self, outputs: Sequence[Any]) -> Graph:
        return Graph(self.inputs, self.nodes, list(outputs))

    def add(
        self,
        op: Primitive,
        operands: Sequence[Node],
        shape: Indices,
        dtype: DType,
        device: str = "",
    ) -> Node:
        """Adds a node for `op` without simplification, or returns an equal existing node."""
        for operand in () if device else operands:
            if device in ("", "cpu"):
                device = operand.device or device
        return self.keep(Node(op, tuple(operands), shape, dtype, device, self.origin))

    def keep(self, node: Node) -> Node:
        """Appends `node` to the graph, or returns an equal existing node."""
        op = node.op
        if isinstance(op, Input):
            self.inputs.append(node)
        elif not isinstance(op, _NEVER_SHARED):
            payload = op.literal_text if isinstance(op, Constant) else op
            key = (type(op), payload, node.operands, node.shape, node.dtype, node.device)
            existing = self._interned_nodes.setdefault(key, node)
            if existing is not node:
                return existing
        self.nodes.append(node)
        return node

    def rebuild(self, node: Node, operands: Sequence[Node]) -> Node:
        """Returns a node that applies the op of `node` to `operands`."""
        op = node.op
        if node.operands == tuple(operands):
            return self.keep(node)
        if isinstance(op, Map):
            return self.map(op.name, *operands, dtype=node.dtype, failure=op.failure)
        if isinstance(op, Reindex):
            return self.reindex(operands[0], node.shape, op.source_index, op.guarded, operands[1:])
        if isinstance(op, Concat):
            return self.concat(operands, op.dimension)
        return self.add(op, operands, node.shape, node.dtype, node.device)

    def input(
        self,
        shape: Indices,
        strides: Indices,
        dtype: DType,
        device: str = "cpu",
        *,
        is_finite: bool = False,
    ) -> Node:
        return self.add(Input(len(self.inputs), strides, is_finite), (), shape, dtype, device)

    def constant(self, number: Number, dtype: DType, shape: Indices = ()) -> Node:
        value = dtype.round(number)
        return self.add(Constant(value, repr(value)), (), shape, dtype)

    def iota(self, expression: Index, shape: Indices = ()) -> Node:
        if isinstance(expression, int):
            return self.constant(expression, int64, shape)
        return self.add(Iota(expression), (), shape, int64)

    def guard(self, expression: Index, shape: Indices = ()) -> Node:
        """Returns a bool node for `expression >= 0`, in terms of the axes of `shape`."""
        if has_known_sign(expression):
            return self.constant(is_nonnegative(expression), bool_, shape)
        return self.add(Iota(expression), (), shape, bool_)

    def map(
        self, name: str, *operands: Node, dtype: DType | None = None, failure: Failure | None = None
    ) -> Node:
        """`operands` have one shape. Only casts need `dtype`, and only checks need `failure`."""
        shape, dtype = operands[0].shape, dtype or infer_result_dtype(name, operands)
        if name == "cast":
            operands = (strip_exact_casts(operands[0], dtype),)
        if (number := try_fold_constants(name, operands, dtype)) is not None:
            return self.constant(number, dtype, shape)
        equal_operand = find_unchanged_operand(name, operands, dtype)
        return equal_operand or self.add(Map(name, failure), operands, shape, dtype)

    def cast(self, node: Node, dtype: DType) -> Node:
        return self.map("cast", node, dtype=dtype)

    def reduce(self, name: str, node: Node, dimensions: Sequence[int]) -> Node:
        dropped = tuple(sorted(dimensions))
        shape = drop_dimensions(node.shape, dropped)
        reducer, sizes = FOLDS[name], [node.shape[dimension] for dimension in dropped]
        dtype = int64 if reducer.takes_position else node.dtype
        is_single = all(size == 1 for size in sizes)
        if 0 in sizes or (is_single and reducer.takes_position):
            return self.constant(reducer.identity(dtype), dtype, shape)
        if is_single:
            return self.unroll_reduction(name, node, dropped)
        return self.add(Reduce(name, dropped), (node,), shape, dtype)

    def unroll_reduction(self, name: str, node: Node, dimensions: tuple[int, ...]) -> Node:
        """Reduces `node` over the sorted, static `dimensions` with pointwise ops on its slices."""
        shape = drop_dimensions(node.shape, dimensions)
        slices = []
        for positions in iterate_positions([node.shape[dimension] for dimension in dimensions]):
            index = list(get_axes(shape))
            for dimension, position in zip(dimensions, positions, strict=True):
                index.insert(dimension, position)
            slices.append(self.reindex(node, shape, tuple(index)))
        return unroll_fold(name, slices, node.dtype, self.map, partial(self.constant, shape=shape))

    def scan(self, name: str, node: Node, dimension: int) -> Node:
        if node.shape[dimension] == 1 or 0 in node.shape:
            return node
        return self.add(Scan(name, dimension), (node,), node.shape, node.dtype)

    def reindex(
        self,
        node: Node,
        shape: Indices,
        index: Indices,
        guarded: bool = False,
        lookups: Sequence[Node] = (),
    ) -> Node:
        """`index` is in terms of the axes of `shape`, and its Lookup n refers to `lookups[n]`."""
        op = node.op
        if 0 in shape or 0 in node.shape:
            return self.constant(0, node.dtype, shape)
        if isinstance(op, Constant) and not lookups:
            return self.constant(op.value, node.dtype, shape)
        guarded = guarded and not is_in_bounds(index, node.shape)
        guarded = guarded or bool(get_unproven_margins(index, node.shape))
        if not lookups and shape == node.shape and index == get_axes(shape):
            return node
        if isinstance(op, Iota) and not lookups and not guarded:
            expression = substitute(op.expression, bind_axes(node.shape, index))
            return (self.guard if node.dtype is bool_ else self.iota)(expression, shape)
        # A lookup must stay within its extent, and a guarded read of one may give any value.
        if isinstance(op, Reindex) and not ((lookups or guarded) and node.operands[1:]):
            composed = map_to_source_index(node, index)
            if get_nesting_depth(composed) <= _MAX_INDEX_DEPTH:
                inner_lookups = [self.reindex(lookup, shape, index) for lookup in node.operands[1:]]
                is_guarded = guarded or op.guarded
                return self.reindex(
                    node.operands[0], shape, composed, is_guarded, inner_lookups or lookups
                )
        return self.add(Reindex(index, guarded), (node, *lookups), shape, node.dtype)

    def concat(self, nodes: Sequence[Node], dimension: int) -> Node:
        """Concatenates `nodes`, which have one dtype and differ in size only along `dimension`."""
        pieces: list[Node] = []
        for node in nodes:
            nested = isinstance(node.op, Concat) and node.op.dimension == dimension
            is_short = len(node.operands) <= _MAX_FLATTENED_OPERANDS
            for piece in node.operands if nested and is_short else (node,):
                joined = self._join(pieces[-1], piece, dimension) if pieces else None
                if joined:
                    pieces[-1] = joined
                elif piece.shape[dimension] != 0:
                    pieces.append(piece)
        if len(pieces) <= 1:
            return (pieces or nodes)[0]
        extent = sum_indices(piece.shape[dimension] for piece in pieces)
        shape = replace_dimension(pieces[0].shape, dimension, extent)
        if 0 in shape:
            return self.constant(0, pieces[0].dtype, shape)
        return self.add(Concat(dimension), pieces, shape, pieces[0].dtype)

    def _join(self, left: Node, right: Node, dimension: int) -> Node | None:
        """Returns one view for adjacent `left` and `right`, if any. This cancels a split."""
        if not (isinstance(left.op, Reindex) and isinstance(right.op, Reindex)):
            return None
        if not (is_plain_view(left) and is_plain_view(right) and left.operands == right.operands):
            return None
        length = left.shape[dimension]
        shape = replace_dimension(left.shape, dimension, length + right.shape[dimension])
        axes, parts = get_axes(shape), ((left, 0), (right, length))
        first, second = (
            _shift_index(op.source_index, part.shape, axes, dimension, -start)
            for op, (part, start) in zip((left.op, right.op), parts, strict=True)
        )
        # A piece of length 1 has no axis to show its step. If both pieces are like that, the step
        # is the distance between them.
        spanning = tuple(a + (b - a) * axes[dimension] for a, b in zip(first, second, strict=True))
        indices = (first, second, spanning) if all(map(_is_linear, spanning)) else (first, second)
        for index in indices:
            part_indices = [
                _shift_index(index, shape, get_axes(part.shape), dimension, start)
                for part, start in parts
            ]
            if part_indices == [left.op.source_index, right.op.source_index]:
                return self.reindex(left.operands[0], shape, index)
        return None

    def scatter(
        self,
        base: Node,
        updates: Node,
        index: Indices,
        lookups: Sequence[Node] = (),
        combine: str | None = None,
        mask: Node | None = None,
    ) -> Node:
        """`index` is in terms of the axes of `updates`, and its Lookup n refers to `lookups[n]`."""
        if 0 in updates.shape or 0 in base.shape:
            return base
        mask = mask or self.constant(True, bool_, updates.shape)
        for margin in get_unproven_margins(index, base.shape):
            mask = self.map("and", mask, self.guard(margin, updates.shape))
        operands = (base, updates, mask, *lookups)
        return self.add(Scatter(index, combine), operands, base.shape, base.dtype)

    def materialize(self, node: Node, strides: Indices, device: str = "cpu") -> Node:
        return self.add(Materialize(strides), (node,), node.shape, node.dtype, device)

    def store(self, target: Node, value: Node) -> Node:
        return self.add(Store(), (target, value), target.shape, target.dtype, target.device)

    def bind(self, op: Bind, source: Node) -> Node:
        return self.add(op, (source,), (), opaque)


def replace_dimension(shape: Indices, dimension: int, size: Index) -> Indices:
    return (*shape[:dimension], size, *shape[dimension + 1 :])


def _shift_index(
    index: Indices, shape: Indices, axes: Indices, dimension: int, shift: Index
) -> Indices:
    """Rewrites `index` from the axes of `shape` to `axes`, plus `shift` along `dimension`."""
    return substitute_all(
        index, bind_axes(shape, replace_dimension(axes, dimension, axes[dimension] + shift))
    )


def _is_linear(index: Index) -> bool:
    return not get_operations(index) and all(
        len(varying) <= 1 for varying in get_coefficients(index)
    )
