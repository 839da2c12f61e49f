"""Finds the ops that prevent saving a graph, and the arguments that its run-time checks test."""

from __future__ import annotations

from collections.abc import Sequence

from spotweld.graph.analysis import find_nested_graphs
from spotweld.graph.builder import Builder
from spotweld.graph.nodes import Call, Graph, Map, Node
from spotweld.passes.dead_code import remove_dead_code
from spotweld.passes.rewrite import rewrite
from spotweld.program.saved.calls import escape_braces, find_emitter


def list_unsupported_ops(graph: Graph) -> list[str]:
    """Lists each op of `graph` that would fall back to PyTorch, with its source line and reason."""
    graphs = map(remove_dead_code, (graph, *find_nested_graphs(graph)))
    nodes = (node for subgraph in graphs for node in subgraph.nodes)
    lines = (
        f"{node.origin.op or 'a constant'} at {node.origin.file or '<unknown>'}:{node.origin.line}"
        f" ({node.op.reason or 'no lowering'})"
        for node in nodes
        if isinstance(node.op, Call) and find_emitter(node.op) is None
    )
    return list(dict.fromkeys(lines))


def annotate_error_sources(graph: Graph, first_index: int, names: Sequence[str]) -> Graph:
    """Adds to the message of each check the arguments whose integers reach it.

    `names` are those of the inputs of `graph`, from `first_index` on.
    """
    sources = {
        node: frozenset([name])
        for node, name in zip(graph.inputs[first_index:], names, strict=False)
    }

    def annotate_check(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        operand_sources = [
            sources[operand]
            for operand in node.operands
            if operand in sources and not operand.dtype.is_float
        ]
        if not operand_sources:
            return None
        sources[node] = frozenset().union(*operand_sources)
        if not (isinstance(node.op, Map) and (failure := node.op.failure)):
            return None
        message = f"{escape_braces(', '.join(sorted(sources[node])))}: {failure.message}"
        failure = failure._replace(message=message)
        return builder.map(node.op.name, *operands, dtype=node.dtype, failure=failure)

    return rewrite(graph, annotate_check)
