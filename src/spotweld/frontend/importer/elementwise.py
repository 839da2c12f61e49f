"""Applies a graph that was traced on single elements, such as a score_mod, to whole arrays."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from spotweld.frontend.lowerings import find_rule
from spotweld.frontend.lowerings.registry import Layout, Site, from_torch_dtype
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.dtypes import int32, int64, opaque
from spotweld.graph.nodes import Constant, Iota, Map, Node
from spotweld.index.expr import Index, Indices, sum_indices
from spotweld.index.shapes import get_contiguous_strides

# Ops without the pointwise tag whose results are also independent of the element's position.
_ELEMENTWISE = "index _to_copy scalar_tensor full new_ones new_zeros new_full ones zeros clone"
_SIGNS = {"cast": (1,), "add": (1, 1), "sub": (1, -1)}


def apply_to_elements(module: fx.GraphModule, site: Site, shape: Indices, *inputs: Any) -> Value:
    """Lowers `module` over `shape`. Each of `inputs` has that shape, or is a table or a scalar."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output"):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _lower(node, site, shape, args, kwargs)
    (result,) = module.graph.output_node().all_input_nodes
    value: Value = values[result].broadcast(shape)
    return value


def _lower(node: fx.Node, site: Site, shape: Indices, args: Any, kwargs: Any) -> Value:
    rule, example = find_rule(node.target), node.meta["val"]
    is_element = isinstance(example, torch.Tensor) and not example.dim()
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    if not (rule and is_element and (is_pointwise or rule.name in _ELEMENTWISE.split())):
        raise NotLoweredError(f"its function uses {node.target}, which is not elementwise")
    layout = Layout(
        shape, get_contiguous_strides(shape), from_torch_dtype(example.dtype), site.result.device
    )
    if layout.dtype is opaque:
        raise NotLoweredError(f"its function makes a {example.dtype} tensor")
    (value,) = rule.apply(Site(site.builder, [layout]), args, kwargs)
    return _as_guard(value)


def _as_guard(value: Value) -> Value:
    """Rewrites `value`, if it compares positions, as index guards that let blocks be skipped."""
    op = value.node.op
    if not (isinstance(op, Map) and op.name in ("lt", "le")):
        return value
    left, right = value.node.operands
    is_distance = left.op == Map("abs")
    lesser, greater = (
        _to_index_expression(left.operands[0] if is_distance else left),
        _to_index_expression(right),
    )
    if lesser is None or greater is None:
        return value
    guards = [
        value.guard(greater - expression - (op.name == "lt"), value.shape)
        for expression in (lesser, -lesser)
    ]
    return guards[0] & guards[1] if is_distance else guards[0]


def _to_index_expression(node: Node) -> Index | None:
    """Returns `node` as an index if it sums iotas and constants too small to overflow."""
    op = node.op
    if node.dtype not in (int32, int64):
        return None
    if isinstance(op, Constant):
        return int(op.value) if abs(op.value) < 2**28 else None
    if not (isinstance(op, Map) and op.name in _SIGNS):
        return op.expression if isinstance(op, Iota) else None
    parts = [
        part for operand in node.operands if (part := _to_index_expression(operand)) is not None
    ]
    if len(parts) != len(node.operands):
        return None
    return sum_indices(map(operator.mul, parts, _SIGNS[op.name]))
