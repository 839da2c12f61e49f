"""Materializes a value once for all fallback calls that need it in the same layout."""

from __future__ import annotations

from spotweld.graph.analysis import find_memory_owners, find_overwritten_nodes, get_output_nodes
from spotweld.graph.builder import Builder
from spotweld.graph.nodes import Graph, Materialize, Node
from spotweld.passes.rewrite import rewrite


def share_copies(graph: Graph) -> Graph:
    copies: dict[object, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Materialize):
            copies.setdefault((node.op, node.operands, node.device), []).append(node)
    if all(len(equal) == 1 for equal in copies.values()):
        return graph
    owners = find_memory_owners(graph)
    private = find_overwritten_nodes(graph).union(
        *(owners[output] for output in get_output_nodes(graph))
    )
    shared: dict[object, Node] = {}

    def share(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        if not isinstance(node.op, Materialize) or node.op.is_pinned or node in private:
            return None
        key = (node.op, node.operands, node.device)
        if key not in shared:
            shared[key] = builder.rebuild(node, operands)
        return shared[key]

    return rewrite(graph, share)
