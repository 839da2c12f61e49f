"""Runs a backward graph as eager runs a backward pass that is called under autocast."""

from __future__ import annotations

from typing import Any

from torch import fx

from spotweld.frontend.importer import library
from spotweld.graph.nodes import CallKind
from spotweld.torch_internals.dispatch import disable_autocast


class AutocastInterpreter(fx.Interpreter):
    """Runs matmuls on gradients under autocast, and restores each result's dtype as autograd does.

    Values that the graph recomputes from the forward pass keep the forward pass's precision.
    """

    def __init__(self, module: fx.GraphModule, first_gradient: int):
        super().__init__(module)
        self._from_gradients = set(module.graph.find_nodes(op="placeholder")[first_gradient:])

    def run_node(self, node: fx.Node) -> Any:
        if not self._from_gradients.isdisjoint(node.all_input_nodes):
            self._from_gradients.add(node)
            if (
                node.op == "call_function"
                and library.get_call_kind(node.target) is CallKind.PRODUCT
            ):
                return super().run_node(node).to(self.env[node.all_input_nodes[0]].dtype)
        with disable_autocast():
            return super().run_node(node)
