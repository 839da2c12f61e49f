"""Rewrites a graph to read the tensors that a forward pass saved, in place of computing them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.errors import CompilerError
from spotweld.frontend.autograd.numbering import ValueNumbering, get_sizes_and_strides
from spotweld.frontend.autograd.partition import emit
from spotweld.frontend.autograd.signatures import get_geometry
from spotweld.frontend.capture.strides import get_memory_order
from spotweld.frontend.importer import library
from spotweld.torch_internals.autograd import draw_again
from spotweld.torch_internals.export import evaluate_size
from spotweld.torch_internals.tensors import get_example_value, get_expression

aten = torch.ops.aten


def reuse_saved_tensors(
    module: fx.GraphModule, saving: fx.GraphModule, input_count: int, sizes: Sequence[torch.SymInt]
) -> fx.GraphModule:
    """Return `module` rewritten to read the results of `saving` instead of recomputing them.

    It takes `sizes` and those results in place of its first `input_count` inputs.
    """
    return _SavedTensorRewriter(module, saving, sizes).run(input_count)


class _SavedTensorRewriter:
    def __init__(
        self, module: fx.GraphModule, saving: fx.GraphModule, sizes: Sequence[torch.SymInt]
    ):
        known: dict[Hashable, int] = {}
        self._module, self._graph = module, fx.Graph()
        self._end = self._graph.output(None)
        saved_numbering, self._numbering = (
            ValueNumbering(saving, known),
            ValueNumbering(module, known),
        )
        self._sizes = list(map(self._add_input, sizes))
        self._saved: dict[Hashable, tuple[fx.Node, Any]] = {}  # By footprint.
        self._states: dict[int, fx.Node] = {}  # Generator states, by random op index.
        results: Any = saving.graph.output_node().args[0]
        for node in results:
            placeholder = self._add_input(
                node.meta.get("val") if isinstance(node, fx.Node) else None
            )
            if type(node) is int:
                self._states[node] = placeholder
            if not isinstance(node, fx.Node):
                continue
            self._saved[saved_numbering.get_footprint(node)] = placeholder, node.meta.get("val")
            # An input that the forward pass overwrites is saved as a copy.
            for source in node.all_input_nodes if node.target is aten.clone.default else ():
                self._saved[saved_numbering.get_footprint(source)] = placeholder, source.meta["val"]

    def _add_input(self, example: Any) -> fx.Node:
        with self._graph.inserting_before(self._end):
            node = self._graph.placeholder(f"input_{len(self._graph.nodes)}")
        node.meta["val"] = example
        return node

    def run(self, input_count: int) -> fx.GraphModule:
        graph = self._module.graph
        others = graph.find_nodes(op="placeholder")[input_count:]
        copies = {node: self._add_input(node.meta["val"]) for node in others}
        needed = set(graph.output_node().all_input_nodes)
        for node in reversed(graph.nodes):
            if (
                node in needed
                and not _is_size(node)
                and self._numbering.get_footprint(node) not in self._saved
            ):
                needed.update(node.all_input_nodes)
        with self._graph.inserting_before(self._end):
            for node in (node for node in graph.nodes if node in needed and node not in copies):
                copies[node] = self._copy(node, copies)
        self._end.args = fx.map_arg(graph.output_node().args, copies.__getitem__)
        return fx.GraphModule(self._module, self._graph)

    def _copy(self, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> Any:
        if _is_size(node):
            return self._emit_size(node.meta["val"])
        if saved := self._saved.get(self._numbering.get_footprint(node)):
            return self._emit_view(*saved, node.meta["val"])
        if state := self._states.get(self._numbering.random_ops.get(node, -1)):
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            operands: Any = state, node.target, *args
            replay = self._graph.call_function(draw_again, operands, kwargs)
            replay.meta = node.meta
            return replay
        if node in self._numbering.random_ops or node.op == "placeholder":
            raise CompilerError(f"it needs {node.name}, which the forward pass did not save")
        return self._graph.node_copy(node, copies.__getitem__)

    def _emit_size(self, size: int | torch.SymInt) -> Any:
        """Compute `size` from the graph's size inputs, since its source tensor may be freed."""
        if isinstance(size, int):
            return size
        symbols = [get_expression(node.meta["val"]) for node in self._sizes]

        def evaluate(*values: int) -> int | None:
            return evaluate_size(size, dict(zip(symbols, values, strict=True)))

        node = self._graph.call_function(evaluate, tuple(self._sizes))
        node.meta["val"] = size
        return node

    def _emit_view(self, node: fx.Node, old: Tensor, new: Tensor) -> fx.Node:
        """Return a view of `node`, whose example is `old`, with the shape and order of `new`.

        The emitted ops are valid for any run-time strides.
        """
        if str(get_geometry(node.meta["val"])) != str(get_geometry(old)):
            # A program gives the result of a call the strides that its node has.
            node = self._graph.call_function(library.identity, (node,))
            node.meta["val"] = old
        if get_sizes_and_strides(old) == get_sizes_and_strides(new):
            return node
        add = functools.partial(emit, self._end)
        for dimension in _find_broadcast_dimensions(old):
            node = add(aten.slice.Tensor, node, dimension, 0, 1)
        order, shape = get_memory_order(new), [*map(self._emit_size, new.shape)]
        distinct = [
            1 if dimension in _find_broadcast_dimensions(new) else shape[dimension]
            for dimension in order
        ]
        node = add(aten.permute.default, node, get_memory_order(old))
        node = add(aten.view.default, node, distinct)
        node = add(aten.permute.default, node, [*map(order.index, range(len(order)))])
        return add(aten.expand.default, node, shape)


def _find_broadcast_dimensions(tensor: Tensor) -> list[int]:
    dimensions = enumerate(get_sizes_and_strides(tensor))
    return [dimension for dimension, (size, stride) in dimensions if stride == 0 and size != 0]


def _is_size(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.SymInt) and get_example_value(value) is not None
