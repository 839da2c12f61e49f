"""Rewrites a concat that extends an earlier one to copy that result, not each of its operands.

The builder flattens nested concats, which is best when the inner one then goes unused. But a cache
that grows in a loop is used at every step, and each step would repeat all the pieces so far.
"""

from __future__ import annotations

import itertools

from spotweld.graph.builder import Builder
from spotweld.graph.nodes import Concat, Graph, Node
from spotweld.passes.rewrite import rewrite

# Fewer operands are cheap to repeat, and the two concats can then share a launch.
_MIN_OPERANDS = 8
# The maximum number of operands that a step may add at each end.
_MAX_ADDED_OPERANDS = 3


def nest_concats(graph: Graph) -> Graph:
    if sum(map(_is_long, graph.nodes)) < 2:
        return graph
    long_concats: dict[tuple[object, ...], Node] = {}

    def nest(builder: Builder, node: Node, pieces: list[Node]) -> Node | None:
        if not isinstance(node.op, Concat):
            return None
        key = (node.op, *pieces)
        for before, after in itertools.product(range(_MAX_ADDED_OPERANDS + 1), repeat=2):
            stop = len(pieces) - after
            if earlier := long_concats.get((node.op, *pieces[before:stop])):
                pieces = [*pieces[:before], earlier, *pieces[stop:]]
                break
        # `builder.concat` would flatten it again.
        result = builder.add(node.op, pieces, node.shape, node.dtype, node.device)
        if _is_long(node):
            long_concats[key] = result
        return result

    return rewrite(graph, nest)


def _is_long(node: Node) -> bool:
    return isinstance(node.op, Concat) and len(node.operands) >= _MIN_OPERANDS
