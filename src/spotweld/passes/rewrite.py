"""Rebuilds a graph node by node."""

from __future__ import annotations

from collections.abc import Callable

from spotweld.graph.builder import Builder
from spotweld.graph.nodes import Graph, Node

# Given a node and its rebuilt operands, returns its replacement, or None to keep it.
Rule = Callable[[Builder, Node, list[Node]], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    builder = Builder()
    replaced: dict[Node, Node] = {}
    for node in graph.nodes:
        builder.origin = node.origin
        operands = [replaced[operand] for operand in node.operands]
        replaced[node] = rule(builder, node, operands) or builder.rebuild(node, operands)
    return builder.finish(
        [replaced[output] if isinstance(output, Node) else output for output in graph.outputs]
    )
