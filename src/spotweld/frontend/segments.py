"""Makes a graph of each segment of Dynamo's graph, compiles it, and joins the functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend.autograd.rerunning import apply_autograd_function
from spotweld.frontend.calling import Function
from spotweld.frontend.capture.decompositions import use_eager_semantics
from spotweld.frontend.segmentation import Segment, get_example
from spotweld.torch_internals import dynamo_graphs

SegmentCompiler = Callable[[fx.GraphModule, Sequence[Any]], Function]


def compile_segments(
    module: fx.GraphModule,
    segments: Sequence[Segment],
    examples: Sequence[Any],
    compile_segment: SegmentCompiler,
) -> Function:
    """Return a function that calls the `segments` of `module` in turn."""
    placeholders = module.graph.find_nodes(op="placeholder")
    extractor, root = _Extractor(module, segments), fx.Graph()
    values = {node: root.placeholder(node.name) for node in placeholders}
    fakes = dict(zip(placeholders, dynamo_graphs.convert_to_fakes(examples), strict=True))
    for segment in segments:
        submodule, inputs, outputs = extractor.extract(segment)
        arguments = [fakes[node] for node in inputs]
        function = submodule.forward if segment.is_eager else compile_segment(submodule, arguments)
        if segment is not segments[-1]:
            # Dynamo's examples show each tensor's final state, and not always eager's strides.
            with use_eager_semantics():
                fakes.update(
                    zip(outputs, dynamo_graphs.run_on_fakes(submodule, arguments), strict=True)
                )
        function = _bind_stream(function, segment.stream_index)
        call = root.call_function(function, tuple(values[node] for node in inputs))
        for index, node in enumerate(outputs):
            values[node] = root.call_function(operator.getitem, (call, index))
    results = module.graph.output_node().args[0]
    root.output(fx.map_arg(results, lambda node: values[extractor.get_origin(node)]))
    return fx.GraphModule({}, root).forward


def _bind_stream(function: Function, stream_index: int | None) -> Function:
    """Return `function` bound to the stream `stream_index`, which Dynamo only annotates."""

    def run_segment(*args: Any) -> Any:
        if stream_index is None:
            return function(*args)
        with dynamo_graphs.get_stream(stream_index):
            return function(*args)

    return run_segment


class _Extractor:
    """Copies segments into separate graphs. Segments must be extracted in program order."""

    def __init__(self, module: fx.GraphModule, segments: Sequence[Segment]):
        self._module, self._modes = module, dynamo_graphs.OpenModes(module.graph)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._owners = {node: segment for segment in segments for node in segment.nodes}
        # An in-place op returns its operand, which must not become a second result or input.
        self._origins: dict[int, fx.Node] = {}
        for node in module.graph.nodes:
            if isinstance(example := get_example(node), Tensor):
                self._origins.setdefault(id(example), node)
        self._exported = set(map(self.get_origin, module.graph.output_node().all_input_nodes))
        for user, segment in self._owners.items():
            for origin in map(self.get_origin, user.all_input_nodes):
                if self._owners.get(origin) is not segment and not dynamo_graphs.is_mode_switch(
                    origin
                ):
                    self._exported.add(origin)
        # A scalar that belongs to no segment is returned by the last one.
        results = module.graph.output_node().all_input_nodes
        self._unowned = [n for n in results if n not in self._owners and n.op != "placeholder"]
        self._last_segment = segments[-1]

    def get_origin(self, node: fx.Node) -> fx.Node:
        """Return the first node whose value is the same tensor as that of `node`."""
        return node if node.op == "placeholder" else self._origins.get(id(get_example(node)), node)

    def extract(self, segment: Segment) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
        """Return the module of `segment`, and the original nodes that it takes and returns."""
        graph, inputs = fx.Graph(), list[fx.Node]()
        copies: dict[fx.Node, fx.Node] = {}

        def add_input(node: fx.Node) -> fx.Node:
            with graph.inserting_after(copies[inputs[-1]]) if inputs else graph.inserting_before():
                copies[node] = graph.placeholder(node.name)
            copies[node].meta["example_value"] = get_example(node)
            inputs.append(node)
            return copies[node]

        def get_copy(node: fx.Node) -> fx.Node:
            node = node if node in copies else self.get_origin(node)
            if node in copies:
                return copies[node]
            return (
                add_input(node) if node.op == "placeholder" or node in self._owners else copy(node)
            )

        def copy(node: fx.Node) -> fx.Node:
            copies[node] = graph.node_copy(node, get_copy)
            if segment.is_eager and dynamo_graphs.is_autograd_function(node):
                copies[node].target = apply_autograd_function
            return copies[node]

        # Any symbol can occur in the sizes of the segment's tensors.
        for node in self._placeholders:
            if isinstance(get_example(node), torch.SymInt):
                add_input(node)
        for node in self._modes.wrap_in_modes(segment.nodes):
            copy(node)
        outputs = [node for node in segment.nodes if node in self._exported]
        outputs += self._unowned if segment is self._last_segment else []
        graph.output(tuple(map(get_copy, outputs)))
        return dynamo_graphs.create_submodule(self._module, graph), inputs, outputs
