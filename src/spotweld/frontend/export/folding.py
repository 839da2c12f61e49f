"""Computes, when a program is saved, what depends only on its weights."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor, fx

from spotweld.frontend.autograd.partition import is_random_op
from spotweld.frontend.export.weights import get_memory_key
from spotweld.frontend.importer import library
from spotweld.frontend.lowerings import find_rule
from spotweld.torch_internals.dispatch import OpOverload
from spotweld.torch_internals.tensors import pytree

# A result of up to this many bytes is stored even if it is larger than its operands.
_SMALL_BYTES = 64 << 10


def fold_constants(
    module: fx.GraphModule, weights: dict[fx.Node, Tensor], cache: dict[object, Any]
) -> dict[fx.Node, Tensor]:
    """Folds the ops of `module` that depend only on `weights`, its last inputs and their values.

    Returns the new last inputs and their values. Graphs that share a `cache` get the same tensor
    for the same computation.
    """
    graph, values = module.graph, dict[fx.Node, Any](weights)
    # The values that kernels cannot recompute cheaply, unlike a range or a causal mask.
    costly = set(weights)
    for node in graph.nodes:
        if node.op == "get_attr" and isinstance(
            value := operator.attrgetter(node.target)(module), Tensor
        ):
            values[node] = value
            costly.add(node)
        elif _can_fold(node) and all(operand in values for operand in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _call_once(node.target, args, kwargs, cache)
            if not (costly.isdisjoint(node.all_input_nodes) and _is_lowered(node)):
                costly.add(node)
    stored = {
        node: values[node] for node in graph.nodes if node in costly and _is_storage_owner(node)
    }
    inputs = {_replace_with_placeholder(node): value for node, value in stored.items()}
    for node in reversed(graph.nodes):
        if node in values and node not in inputs and not node.users:
            graph.erase_node(node)
    for node in [placeholder for placeholder in inputs if not placeholder.users]:
        graph.erase_node(node)
        del inputs[node]
    return inputs


def _call_once(target: Any, args: Any, kwargs: Any, cache: dict[object, Any]) -> Any:
    """An entry of `cache` holds the operands too, so that their addresses are not reused."""
    key = target, repr(pytree.tree_map_only(Tensor, get_memory_key, (args, kwargs)))
    if key not in cache:
        cache[key] = target(*args, **kwargs), args, kwargs
    return cache[key][0]


def _is_lowered(node: fx.Node) -> bool:
    rule = find_rule(node.target)
    return (rule is not None and not rule.is_size_limited) or node.target is operator.getitem


def _is_view(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))


def _is_storage_owner(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor) and not _is_view(node)


def _can_fold(node: fx.Node) -> bool:
    """Returns whether to fold `node`. Narrow weights stay narrow, since they load faster."""
    if node.target is operator.getitem or _is_view(node):
        return True
    # Each call returns new memory, so the copy that makes a result stays in the program.
    if any(user.op == "output" for user in node.users):
        return False
    if not isinstance(node.target, OpOverload) or library.is_mutating(node.target):
        return False
    results = [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if leaf is not None]
    is_fixed = all(
        isinstance(result, Tensor) and isinstance(result.numel(), int) for result in results
    )
    if not is_fixed or is_random_op(node.target, node.args, node.kwargs):
        return False
    operands = pytree.tree_leaves([operand.meta.get("val") for operand in node.all_input_nodes])
    result_bytes, operand_bytes = (
        sum(_count_bytes(value) for value in values) for values in (results, operands)
    )
    is_no_larger = result_bytes <= operand_bytes and all(
        result.is_floating_point() for result in results
    )
    return result_bytes <= _SMALL_BYTES or is_no_larger or not _is_lowered(node)


def _count_bytes(value: Any) -> int:
    count = value.numel() if isinstance(value, Tensor) else None
    return count * value.element_size() if isinstance(count, int) else 0


def _replace_with_placeholder(node: fx.Node) -> fx.Node:
    """Replaces the uses of `node` with a new last input, and returns that input."""
    graph = node.graph
    with graph.inserting_before(
        next(candidate for candidate in graph.nodes if candidate.op != "placeholder")
    ):
        replacement = graph.placeholder(f"{node.name}_stored")
    replacement.meta = dict(node.meta)
    node.replace_all_uses_with(replacement)
    return replacement
