"""Expresses symbolic sizes as arithmetic on a graph's integer inputs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld.torch_internals.tensors import get_expression

# By the name of the sympy class, since some are private and differ between versions.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}


class SizeNodes:
    def __init__(self, graph: fx.Graph):
        self._graph, self._nodes = graph, dict[Any, fx.Node | int]()

    def add_input(self, size: torch.SymInt, node: fx.Node) -> None:
        self._nodes.setdefault(get_expression(size), node)

    def emit_size(self, size: torch.SymInt) -> fx.Node | int:
        """Return the node for `size`. Raises KeyError for an unknown symbol or operator."""
        return self._emit_expression(get_expression(size))

    def _emit_expression(self, expression: Any) -> fx.Node | int:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._nodes:
            kind, parts = type(expression).__name__, expression.args
            if kind == "Pow" and parts[1].is_Integer and parts[1] > 0:
                kind, parts = "Mul", [parts[0]] * int(parts[1])
            apply = functools.partial(self._apply, _OPERATORS[kind])
            self._nodes[expression] = functools.reduce(apply, map(self._emit_expression, parts))
        return self._nodes[expression]

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        node = self._graph.call_function(function, operands)
        node.meta["val"] = function(*fx.map_arg(operands, lambda operand: operand.meta["val"]))
        return node
