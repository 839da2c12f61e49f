"""Prints a graph, one node a line."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import Call, Constant, Graph, Map, Node


def format_graph(graph: Graph) -> str:
    names = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        type_annotation = "" if node.dtype is opaque else f": {node.dtype}{list(node.shape)}"
        operands = ", ".join(names[operand] for operand in node.operands)
        lines.append(f"{names[node]}{type_annotation} = {_format_op(node)}({operands})")
        lines += [
            textwrap.indent(format_graph(inner), "    ") for inner in _find_graph_arguments(node)
        ]
    returned = [
        names[output] if isinstance(output, Node) else repr(output) for output in graph.outputs
    ]
    return "\n".join([*lines, f"return {', '.join(returned)}"])


def _find_graph_arguments(node: Node) -> Iterator[Graph]:
    pending: list[Any] = (
        [*node.op.args, *node.op.kwargs.values()] if isinstance(node.op, Call) else []
    )
    for argument in pending:
        if isinstance(argument, Graph):
            yield argument
        elif isinstance(argument, list | tuple):
            pending += argument


def _format_op(node: Node) -> str:
    op = node.op
    if isinstance(op, Map):
        return op.name
    if isinstance(op, Constant):
        return f"constant[{op.literal_text}]"
    if isinstance(op, Call):
        return f"call[{getattr(op.target, '__name__', op.target)}]"
    fields = ", ".join(repr(field) for field in op if field is not None and field is not False)
    return type(op).__name__.lower() + (f"[{fields}]" if fields else "")
