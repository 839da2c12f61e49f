"""Decides how each scatter runs: in place on an input, in place on a copy, or as a pure select."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from spotweld.graph import views
from spotweld.graph.analysis import find_users, get_strides, map_to_source_index
from spotweld.graph.builder import Builder
from spotweld.graph.nodes import (
    Graph,
    InMemory,
    Map,
    Materialize,
    Node,
    Reindex,
    Scatter,
    Store,
    Update,
)
from spotweld.index.algebra import floor_divide, get_stride, modulo, substitute
from spotweld.index.expr import Index, Indices, Variable, get_lower_bound
from spotweld.index.shapes import (
    compute_offset,
    estimate_stride,
    get_axes,
    get_contiguous_strides,
    get_dense_strides,
    get_free_axes,
    substitute_all,
)
from spotweld.passes.compose_scatters import is_plain_assignment
from spotweld.passes.input_writes import find_input_writes
from spotweld.passes.rewrite import rewrite

# The longest chain of slice assignments that becomes selects. Each adds a test to every element.
_MAX_SELECT_CHAIN_LENGTH = 4


def place_scatters(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Scatter | Store) for node in graph.nodes):
        return graph
    placed = rewrite(graph, _Placer(graph).rewrite_node)
    # Stores go last, since the nodes added for one may read the old value of another's target.
    placed.nodes.sort(key=lambda node: isinstance(node.op, Store))
    return placed


class _Placer:
    def __init__(self, graph: Graph):
        self._users = find_users(graph)
        # A chain is a sequence of scatters, each the only user of the previous one.
        self._chains: dict[Node, list[Node]] = {}
        self._update_strides: dict[Node, Indices] = {}
        for node in graph.nodes:
            if isinstance(node.op, Scatter):
                base = node.operands[0]
                continues = base in self._chains and len(self._users[base]) == 1
                self._chains[node] = self._chains[base] if continues else []
                self._chains[node].append(node)
                self._update_strides[node] = _infer_update_strides(node, self._update_strides)
        self._input_writes = find_input_writes(graph, self._users)

    def rewrite_node(self, builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if node in self._input_writes.elided:
            return operands[0]
        placed = self._place(builder, node, operands)
        if node not in self._input_writes.copied:
            return placed
        value = placed or builder.rebuild(node, operands)
        return builder.materialize(value, get_contiguous_strides(node.shape), node.device)

    def _place(self, builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        is_in_input = node in self._input_writes.in_place
        if isinstance(node.op, Store):
            return operands[1] if is_in_input else _store(builder, *operands)
        if not isinstance(node.op, Scatter):
            return None
        chain, (base, *other_operands) = self._chains[node], operands
        if not is_in_input:
            is_short = len(chain) <= _MAX_SELECT_CHAIN_LENGTH
            if is_short and (select := _select(builder, node.op, operands)):
                return select
            if node is chain[0] or not isinstance(base.op, Update):
                strides = self._choose_strides(chain[-1])
                base = builder.materialize(base, strides, self._find_device(chain))
        update = Update(get_strides(base), node.op)
        return builder.add(update, [base, *other_operands], node.shape, node.dtype, base.device)

    def _choose_strides(self, node: Node) -> Indices:
        """Returns the strides of a later copy of the scatter `node`, so that it can be elided.

        If the writes would not be contiguous in that layout, returns strides in the dimension order
        of the updates.
        """
        update_strides = self._update_strides[node]
        copies = [
            get_strides(user) for user in self._users[node] if isinstance(user.op, Materialize)
        ]
        contiguous_dimensions = [
            dimension
            for dimension, size in enumerate(node.shape)
            if size != 1 and update_strides[dimension] == 1
        ]
        compatible = (
            strides
            for strides in copies
            if all(strides[dimension] == 1 for dimension in contiguous_dimensions)
        )
        return next(compatible, update_strides)

    def _find_device(self, chain: list[Node]) -> str:
        """Returns the device of `chain`. A scatter of constants takes the device of its user."""
        node = chain[-1]
        while not node.device:
            node = self._users[node][0]
        return node.device


def _infer_update_strides(node: Node, scatters: Mapping[Node, Indices]) -> Indices:
    """Returns strides for the scatter `node` in the memory order of its updates."""
    assert isinstance(node.op, Scatter)
    axes = get_free_axes(get_axes(node.operands[1].shape))
    source_offset, index = _find_source_offset(node.operands[1], scatters), node.op.target_index
    indirect_axes = [axis for axis in axes if axis not in get_free_axes(index)]
    if source_offset is None or not axes:
        return get_contiguous_strides(node.shape)

    def estimate_update_stride(dimension: int) -> float:
        dimension_axes = get_free_axes(index[dimension : dimension + 1]) or indirect_axes or axes
        return min(estimate_stride(source_offset, axis) or math.inf for axis in dimension_axes)

    return get_dense_strides(
        node.shape, sorted(range(len(node.shape)), key=estimate_update_stride, reverse=True)
    )


def _find_source_offset(node: Node, scatters: Mapping[Node, Indices]) -> Index | None:
    """Returns the offset into the upstream tensor that varies along the most axes of `node`."""
    pending, offsets = [(node, get_axes(node.shape))], []
    for node, index in itertools.islice(pending, 32):
        if isinstance(node.op, InMemory | Scatter):
            offsets.append(
                compute_offset(index, scatters[node] if node in scatters else get_strides(node))
            )
        if isinstance(node.op, Reindex):
            pending.append((node.operands[0], map_to_source_index(node, index)))
        elif isinstance(node.op, Map):
            pending += [(operand, index) for operand in node.operands]
    return max(
        offsets, key=lambda source_offset: len(get_free_axes((source_offset,))), default=None
    )


def _store(builder: Builder, target: Node, value: Node) -> Node:
    """Stores `value`. An in-memory one is read through a copy node, so that inputs can swap."""
    if value is target:
        return target
    if isinstance(value.op, InMemory):
        value = builder.map("copy", value)
    return builder.store(target, value)


def _select(builder: Builder, scatter: Scatter, operands: list[Node]) -> Node | None:
    """Rewrites the slice assignment `scatter` to a select, if its index can be inverted."""
    if not is_plain_assignment(scatter, operands):
        return None
    base, updates, _ = operands
    inverse: dict[Variable, Index] = {}
    margins: list[Index] = []
    for axis, target in zip(get_axes(base.shape), scatter.target_index, strict=True):
        match get_free_axes((target,)):
            case ():
                margins += [axis - target, target - axis]
            case (source,) if source not in inverse:
                step = get_stride(target, source)
                if step is None or get_lower_bound(step) < 1:
                    return None
                distance = axis - substitute(target, {source: 0})
                inverse[source] = floor_divide(distance, step)
                margins.append(-modulo(distance, step))
            case _:
                return None
    if len(inverse) < len(get_free_axes(get_axes(updates.shape))):
        return None
    index = substitute_all(get_axes(updates.shape), inverse)
    return views.read_or(builder, updates, index, base, margins)
