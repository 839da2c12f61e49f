"""Checks that a graph is well formed."""

from __future__ import annotations

from spotweld.errors import CompilerError
from spotweld.graph.builder import replace_dimension
from spotweld.graph.dtypes import DType, bool_, int64, opaque
from spotweld.graph.folds import FOLDS
from spotweld.graph.nodes import (
    Call,
    Concat,
    Constant,
    Graph,
    InMemory,
    Input,
    Iota,
    Map,
    Materialize,
    Node,
    Product,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Store,
    View,
)
from spotweld.graph.pointwise import POINTWISE
from spotweld.index.algebra import memoize
from spotweld.index.expr import Axis, Indices, Lookup, get_variables
from spotweld.index.shapes import get_axes, get_unproven_margins


def verify(graph: Graph) -> None:
    defined: set[Node] = set()
    for node in graph.nodes:
        in_order = defined.issuperset(node.operands)
        problem = _find_node_error(node) if in_order else "an operand is not defined before it"
        if problem:
            op, file, line, _ = node.origin
            raise CompilerError(f"{op or 'a node'} at {file}:{line}: {problem} in {node}")
        defined.add(node)
    for output in graph.outputs:
        if isinstance(output, Node) and not (output in defined and isinstance(output.op, InMemory)):
            raise CompilerError(f"the output {output} is not a tensor in memory")


def _find_node_error(node: Node) -> str:
    op, operands = node.op, node.operands
    if isinstance(op, Map):
        return _find_map_error(op, node)
    if isinstance(op, Call | View):
        in_memory = all(isinstance(operand.op, InMemory) for operand in operands)
        return "" if in_memory else "an operand is not in memory"
    if isinstance(op, Iota):
        return _find_index_error((op.expression,), node.shape, 0)
    if isinstance(op, Reindex):
        problem = _find_access_error(op.source_index, operands[0], node.shape, operands[1:])
        return problem or ("" if op.guarded else _find_unchecked(op.source_index, operands[0]))
    if isinstance(op, Scatter):
        base, updates, mask, *lookups = operands
        if (updates.dtype, mask.dtype, mask.shape) != (base.dtype, bool_, updates.shape):
            return f"updates {updates} or mask {mask} is incompatible with base {base}"
        problem = _find_access_error(op.target_index, base, updates.shape, tuple(lookups))
        return problem or _find_unchecked(op.target_index, base, mask)
    if isinstance(op, Product):
        is_compatible = all(
            len(operand.shape) == len(op.roles) and node.dtype.can_represent(operand.dtype)
            for operand in operands
        )
        return (
            ""
            if is_compatible and operands[0].shape == operands[1].shape
            else f"operands {operands} have an incompatible shape or dtype"
        )
    if isinstance(op, Concat):
        operand_types = {
            (replace_dimension(operand.shape, op.dimension, 0), operand.dtype)
            for operand in operands
        }
        return "" if len(operand_types) == 1 else f"operands {operands} differ in shape or dtype"
    if isinstance(op, Reduce | Scan) and FOLDS[op.name].is_pointwise:
        return _find_dtype_error(op.name, operands[0].dtype)
    if isinstance(op, Store) and not isinstance(operands[0].op, Input):
        return f"the target {operands[0]} is not an input"
    if isinstance(op, Store | Materialize):
        same = (operands[-1].shape, operands[-1].dtype) == (node.shape, node.dtype)
        return "" if same else f"the value {operands[-1]} differs in shape or dtype"
    return ""


def _find_map_error(op: Map, node: Node) -> str:
    op_info, operands = POINTWISE[op.name], node.operands
    if len(operands) != op_info.arity:
        return f"{len(operands)} operands instead of {op_info.arity}"
    dtype = operands[-1].dtype
    for index, operand in enumerate(operands):
        if operand.shape != node.shape:
            return f"an operand has shape {list(operand.shape)}"
        if operand.dtype is not (bool_ if index < op_info.conditions else dtype):
            return f"an operand has dtype {operand.dtype}"
    return _find_dtype_error(op.name, dtype)


@memoize
def _find_dtype_error(name: str, dtype: DType) -> str:
    accepted = {
        "data": True,
        "number": dtype.computed_as is dtype and dtype is not bool_,
        "float": dtype.computed_as is dtype and dtype.is_float,
        "integer": not dtype.is_float,
    }[POINTWISE[name].accepts]
    return "" if accepted and dtype is not opaque else f"{name} does not accept {dtype}"


def _find_access_error(
    index: Indices, array: Node, shape: Indices, lookups: tuple[Node, ...]
) -> str:
    if len(index) != len(array.shape) or array.dtype is opaque:
        return f"the index {index} cannot address {array}"
    if any((lookup.shape, lookup.dtype) != (shape, int64) for lookup in lookups):
        return f"expected lookups of type int64{list(shape)}, got {lookups}"
    return _find_index_error(index, shape, len(lookups))


def _find_unchecked(index: Indices, array: Node, mask: Node | None = None) -> str:
    """Describes a bound of `index` in `array` that has no proof, and no conjunct in `mask`."""
    margins = set(get_unproven_margins(index, array.shape))
    conjuncts = [mask] if mask and margins else []
    for conjunct in conjuncts:
        if conjunct.op == Map("and"):
            conjuncts += conjunct.operands
        elif isinstance(conjunct.op, Iota):
            margins.discard(conjunct.op.expression)
        elif isinstance(conjunct.op, Constant) and not conjunct.op.value:
            return ""
    return f"{min(map(str, margins))} >= 0 has neither a proof nor a check" if margins else ""


@memoize
def _find_index_error(index: Indices, shape: Indices, lookup_count: int) -> str:
    for variable in (variable for component in index for variable in get_variables(component)):
        if isinstance(variable, Axis) and variable not in get_axes(shape):
            return f"{variable} is not an axis of {list(shape)}"
        if isinstance(variable, Lookup) and variable.number >= lookup_count:
            return f"{variable} has no operand"
    return ""
