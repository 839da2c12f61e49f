"""A graph of ATen ops as plain data, which the disk cache can store."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any

from torch import fx


@dataclass(frozen=True)
class _NodeReference:
    """Refers to the value of a node by its index in the graph."""

    index: int


class SerializedGraph:
    """Stores a graph's ops and arguments without its fake tensors, to run it on PyTorch's ops."""

    def __init__(self, module: fx.GraphModule):
        references: dict[fx.Node, Any] = {
            node: _NodeReference(index) for index, node in enumerate(module.graph.nodes)
        }
        self._nodes = [
            (node.op, node.target, fx.map_arg((node.args, node.kwargs), references.__getitem__))
            for node in references
        ]
        names = (str(node.target) for node in module.graph.find_nodes(op="get_attr"))
        values = {name: operator.attrgetter(name)(module) for name in names}
        self._attributes = {
            name: SerializedGraph(value) if isinstance(value, fx.GraphModule) else value
            for name, value in values.items()
        }

    @functools.cached_property
    def module(self) -> fx.GraphModule:
        graph, nodes = fx.Graph(), list[fx.Node]()

        def resolve(argument: Any) -> Any:
            return nodes[argument.index] if isinstance(argument, _NodeReference) else argument

        for op, target, arguments in self._nodes:
            nodes.append(graph.create_node(op, target, *fx.node.map_aggregate(arguments, resolve)))
        attributes = {
            name: value.module if isinstance(value, SerializedGraph) else value
            for name, value in self._attributes.items()
        }
        return fx.GraphModule(attributes, graph)
