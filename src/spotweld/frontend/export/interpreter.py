"""Runs an exported graph and the graphs within it on fake tensors, and shows each node's result."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld.torch_internals.tensors import get_example_value

_HIGHER_ORDER = torch.ops.higher_order
# These take any callable in place of a graph.
_CALLS_GRAPHS = ("cond", "while_loop", "wrap_with_set_grad_enabled", "wrap_with_autocast")
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)


class ObservingInterpreter(fx.Interpreter):
    """Calls `observe(node, result)` after each node."""

    def __init__(self, module: fx.GraphModule, observe: Callable[[fx.Node, Any], None]):
        super().__init__(module)
        self._observe = observe

    def run_graph(self, *arguments: Any) -> Any:
        return self.run(*arguments, enable_io_processing=False)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        self._observe(node, result)
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _HIGHER_ORDER.invoke_subgraph:
            return self._wrap_graph(args[0])(*args[2:])
        if target is _HIGHER_ORDER.cond and isinstance(args[0], bool):
            return self._wrap_graph(args[1 if args[0] else 2])(*args[3])
        if getattr(target, "__name__", "") in _CALLS_GRAPHS:
            args = tuple(map(self._wrap_graph, args))
        return call_checked(target, args, kwargs)

    def _wrap_graph(self, argument: Any) -> Any:
        if not isinstance(argument, fx.GraphModule):
            return argument
        return lambda *operands: ObservingInterpreter(argument, self._observe).run_graph(*operands)


def call_checked(target: Any, args: Any, kwargs: Any) -> Any:
    """Calls `target` on fake tensors and sizes, with the checks that tracing leaves out."""
    if target in _DIVISIONS and _is_guarded_zero(args[1]):
        raise ZeroDivisionError("division by zero")
    if target is torch.ops.aten.select.int:
        _guard_index(args[2], args[0].size(args[1]))
    return target(*args, **kwargs)


def _can_guard(*numbers: Any) -> bool:
    return all(not isinstance(n, torch.SymInt) or get_example_value(n) is not None for n in numbers)


def _is_guarded_zero(divisor: Any) -> bool:
    """Tracing divides by a symbol without a guard, and may cancel it."""
    return isinstance(divisor, torch.SymInt) and _can_guard(divisor) and bool(divisor == 0)


def _guard_index(index: Any, size: Any) -> None:
    """The fake kernel of torch 2.11 takes any index."""
    if _can_guard(index, size) and not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for a dimension with size {size}")
