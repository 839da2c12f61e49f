"""Finds which sizes may really be 0 or 1, although tracing took them all to be at least 2.

`x[:, 1]` and `x[:, :2]` were traced with no guard, and would read out of bounds at size 1.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend.capture.argument_checks import check_arguments
from spotweld.frontend.export.capturing import Capture, get_leaf_sizes
from spotweld.frontend.export.formulas import evaluate_formula, get_variables
from spotweld.frontend.export.interpreter import call_checked
from spotweld.program.saved.scalars import Formula
from spotweld.torch_internals.dispatch import OpOverload
from spotweld.torch_internals.export import SymbolicSizes, evaluate_size, suppress_fake_tensor_logs
from spotweld.torch_internals.tensors import (
    get_example_value,
    get_expression,
    get_storage_id,
    get_value_range,
    get_version_count,
    pytree,
)

aten = torch.ops.aten
# These copy unless the strides allow a view, as a size of 1 may.
_MAY_COPY = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)


def find_minimum_sizes(capture: Capture) -> dict[Any, int]:
    """Returns a lower bound for each symbol that was declared to start below 2."""
    free = {get_expression(size): index for index, size in reversed(capture.symbols.items())}
    free = {symbol: index for symbol, index in free.items() if symbol.is_Symbol}
    guards = capture.get_guards()
    # Tracing may have proved a fact such as `rows * columns > 3` from several lower bounds, so each
    # trial has the other sizes at their smallest too.
    corner = {symbol: _find_smallest(capture, guards, index) for symbol, index in free.items()}

    def get_candidates(value: int) -> list[Any]:
        return [
            symbol
            for symbol, index in free.items()
            if corner[symbol] > 0 and _is_allowed(capture, guards, index, value)
        ]

    def is_valid_at(changes: dict[Any, int]) -> bool:
        return _is_consistent_with_trace(capture, corner | changes)

    ones = _find_subset(get_candidates(1), lambda subset: is_valid_at(dict.fromkeys(subset, 1)))
    bounds = dict.fromkeys(ones, 1)
    # One empty dimension can hide what another would do, so each is first tried alone.
    alone = [s for s in get_candidates(0) if s in ones and is_valid_at(bounds | {s: 0})]
    zeros = _find_subset(alone, lambda s: len(s) == 1 or is_valid_at(bounds | dict.fromkeys(s, 0)))
    return bounds | dict.fromkeys(zeros, 0)


def _find_smallest(capture: Capture, guards: list[Formula], index: int) -> int:
    """Returns the least value from 2 on that variable `index` may take, or its negative example."""
    size = capture.symbols[index]
    values = range(int(max(get_value_range(size)[0], 2)), example := get_example_value(size) or 2)
    return next((value for value in values if _is_allowed(capture, guards, index, value)), example)


def _is_allowed(capture: Capture, guards: list[Formula], index: int, value: int) -> bool:
    """Whether the range of variable `index`, and the guards on it alone, allow `value`."""
    variable_guards = (guard for guard in guards if get_variables(guard) == {index})
    try:
        holds = all(evaluate_formula(guard, [value] * (index + 1)) for guard in variable_guards)
    except ZeroDivisionError:
        return False
    return holds and capture.space.variables[index].lower <= value


def _find_subset(symbols: list[Any], is_valid: Callable[[list[Any]], bool]) -> list[Any]:
    """Returns all of `symbols` if it can, and otherwise adds them one by one."""
    if not symbols or is_valid(symbols):
        return symbols
    subset: list[Any] = []
    for symbol in symbols if len(symbols) > 1 else ():
        subset += [symbol] * is_valid([*subset, symbol])
    return subset


def _is_consistent_with_trace(capture: Capture, values: Mapping[Any, int]) -> bool:
    """Whether each op accepts these `values` of the symbols, and gives what it gave when traced.

    That is asked of the exported ops, which are eager's, and of those that they expanded into.
    """
    try:
        _compare_exported_ops(capture, values)
        _compare_expanded_ops(capture.module, values)
    except Exception:
        return False
    return True


def _compare_sizes(result: Any, traced: Sequence[Sequence[Any]], values: Mapping[Any, int]) -> None:
    for sizes, traced_sizes in zip(get_leaf_sizes(result), traced, strict=False):
        for size, traced_size in zip(sizes, traced_sizes, strict=True):
            is_known = isinstance(size, int) and not isinstance(traced_size, torch.SymFloat)
            if is_known and evaluate_size(traced_size, values) not in (size, None):
                raise ValueError(f"an op gives {size}, where {traced_size} was traced")


def _compare_exported_ops(capture: Capture, values: Mapping[Any, int]) -> None:
    results: dict[fx.Node, Any] = {}
    new_views: list[tuple[Tensor, int]] = []

    def compare(node: fx.Node, result: Any) -> None:
        _compare_sizes(result, capture.node_results.get(node, ()), values)
        results[node] = result
        if getattr(node.target, "overloadpacket", None) in _MAY_COPY:
            source = node.all_input_nodes[0]
            was_copy = get_storage_id(node.meta["val"]) != get_storage_id(source.meta["val"])
            if was_copy and get_storage_id(result) == get_storage_id(results[source]):
                new_views.append((result, get_version_count(result)))

    capture.run_on_fakes([evaluate_size(size, values) for size in capture.values], compare)
    if any(get_version_count(view) != count for view, count in new_views):
        raise ValueError("a tensor is modified that was traced as a copy, but is a view")


def _compare_expanded_ops(module: fx.GraphModule, values: Mapping[Any, int]) -> None:
    """Runs each distinct call alone, unless data decide one of its sizes."""

    def describe(operand: fx.Node) -> Any:
        example = operand.meta.get("val")
        if isinstance(example, Tensor):
            sizes, strides = ([*map(evaluate, part)] for part in (example.shape, example.stride()))
            return _TensorDescription(sizes, strides, example.dtype)
        return evaluate(example)

    def evaluate(size: Any) -> int:
        if (
            not isinstance(size, int | torch.SymInt)
            or (value := evaluate_size(size, values)) is None
        ):
            raise _UnknownSizeError
        return value

    graphs = (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule))
    results: dict[str, Any] = {}
    with SymbolicSizes().fake_mode, torch.no_grad(), suppress_fake_tensor_logs():
        for node in (node for graph in graphs for node in graph.nodes):
            if not isinstance(node.target, OpOverload) or torch.Tag.pointwise in node.target.tags:
                continue
            with contextlib.suppress(_UnknownSizeError):
                arguments = fx.map_arg((node.args, node.kwargs), describe)
                if (key := repr((node.target, arguments))) not in results:
                    args, kwargs = pytree.tree_map_only(_TensorDescription, _make_fake, arguments)
                    check_arguments(node.target, args, kwargs)
                    results[key] = call_checked(node.target, args, kwargs)
                _compare_sizes(results[key], get_leaf_sizes(node.meta.get("val")), values)


class _UnknownSizeError(Exception):
    pass


@dataclass
class _TensorDescription:
    sizes: list[int]
    strides: list[int]
    dtype: torch.dtype


def _make_fake(tensor: _TensorDescription) -> Tensor:
    return torch.empty_strided(tensor.sizes, tensor.strides, dtype=tensor.dtype)
