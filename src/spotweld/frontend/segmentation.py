"""Chooses where Dynamo's graph must be split into segments that are compiled separately.

A compiled graph is one autograd node, runs on one stream, and has a functional backward pass.
Most graphs need no more than that, and are one segment.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend.autograd.rerunning import find_float_inputs
from spotweld.frontend.importer import library
from spotweld.torch_internals import dynamo_graphs
from spotweld.torch_internals.autograd import is_computed_from, set_grad_enabled
from spotweld.torch_internals.dispatch import get_schema
from spotweld.torch_internals.tensors import (
    get_base,
    get_storage_id,
    has_strided_memory,
    is_fake,
    pytree,
)

_SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_BITWISE_OPERATORS = (operator.and_, operator.or_)  # Their names look like those of in-place ops.
_IN_PLACE_OPERATORS = """setitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor
    ilshift irshift"""


@dataclass
class Segment:
    """Consecutive nodes of the graph."""

    stream_index: int | None = None  # Dynamo's index of the stream that the function selects.
    is_eager: bool = False
    nodes: list[fx.Node] = field(default_factory=list)


def plan_segments(module: fx.GraphModule) -> list[Segment]:
    """Return the segments in program order, or none if the graph is compiled as a whole."""
    graph = module.graph
    # A backward pass that is traced into the graph has to see all of the forward pass.
    if graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return []
    has_streams = any(dynamo_graphs.get_stream_index(node) is not None for node in graph.nodes)
    if not (has_streams or any(map(_needs_grad, graph.nodes))):
        return []
    units, writes = _group_nodes(module), _find_writes(graph)
    results = _find_result_definitions(graph, writes)
    active = _find_differentiated_nodes(graph, units, writes)
    eager_nodes = {
        unit[0]
        for unit in units
        if _has_stateful_backward(module, unit[0], writes)
        or _has_result_dependency(unit, active, results)
        or (has_streams and dynamo_graphs.is_stream_op(unit[0]))
    }
    eager_nodes |= _find_untracked_writes(graph, writes)
    segments = _split_units(units, active, results, eager_nodes)
    while aliasing_nodes := _find_split_aliases(segments, writes) - eager_nodes:
        eager_nodes |= aliasing_nodes
        segments = _split_units(units, active, results, eager_nodes)
    if len(segments) < 2 and not (has_streams or any(segment.is_eager for segment in segments)):
        return []
    for segment in segments:
        segment.is_eager |= all(node not in writes and _is_free(node) for node in segment.nodes)
    return segments


def _split_units(
    units: list[list[fx.Node]],
    active: set[fx.Node],
    results: dict[int, fx.Node],
    eager_nodes: set[fx.Node],
) -> list[Segment]:
    segments: list[Segment] = []
    segment_indices: dict[fx.Node, int] = {}

    def is_in_last_segment(node: fx.Node | None) -> bool:
        return node is not None and segment_indices.get(node) == len(segments) - 1

    for unit in units:
        first, is_eager = unit[0], not eager_nodes.isdisjoint(unit)
        if dynamo_graphs.is_hook(first):
            # A traced hook sees only its own segment's gradient, and runs after the caller's hooks.
            hooked = first.all_input_nodes[0]
            is_eager |= id(get_example(hooked)) in results
            is_eager |= len(segments) > 1 and not is_in_last_segment(hooked)
        mode = dynamo_graphs.get_stream_index(first), is_eager
        # Autograd must see the edge from a result to its consumers, since the caller can observe
        # and replace the gradient there.
        operands = [x for node in active.intersection(unit) for x in _get_consumed_tensors(node)]
        operands += [*map(get_base, operands)]  # After a write, a view's history starts there.
        if (
            not segments
            or mode != (segments[-1].stream_index, segments[-1].is_eager)
            or any(is_in_last_segment(results.get(id(operand))) for operand in operands)
        ):
            segments.append(Segment(*mode))
        segments[-1].nodes += unit
        segment_indices |= dict.fromkeys(unit, len(segments) - 1)
    return segments


def _find_split_aliases(
    segments: list[Segment], writes: dict[fx.Node, list[Tensor]]
) -> set[fx.Node]:
    """Return the views and writes of each storage that is aliased, and written after a split.

    They must run eagerly: the views that AOTAutograd returns do not always accept a write, and it
    cannot always merge inputs that overlap.
    """
    aliasing_nodes: dict[int, set[fx.Node]] = defaultdict(set)
    tensor_ids: dict[int, set[int]] = defaultdict(set)
    first_segments: dict[int, Segment] = {}
    written_later: set[int] = set()
    for segment in segments if len(segments) > 1 else ():
        for node in segment.nodes:
            operands, written = _get_tensors(node.all_input_nodes), writes.get(node, [])
            operand_storages = _get_storages(operands)
            for tensor in (*operands, *_get_tensors(node)):
                tensor_ids[_get_storage(tensor)].add(id(tensor))
            for storage in _get_storages(_get_tensors(node), written):
                is_later = first_segments.setdefault(storage, segment) is not segment
                if storage in operand_storages:
                    aliasing_nodes[storage].add(node)
                if is_later and storage in _get_storages(written):
                    written_later.add(storage)
    return {
        node for key in written_later if len(tensor_ids[key]) > 1 for node in aliasing_nodes[key]
    }


def get_example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _get_tensors(arguments: Any) -> list[Tensor]:
    """Return the example tensors of the nodes in `arguments`."""
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    examples = pytree.tree_leaves([*map(get_example, nodes)])
    return [example for example in examples if isinstance(example, Tensor)]


def _needs_grad(node: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in _get_tensors(node))


def _get_consumed_tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in _get_tensors(node.all_input_nodes) if x is not get_example(node)]


def _is_free(node: fx.Node) -> bool:
    """Return whether `node` computes no element: it returns a view, or no tensor."""
    bases = {id(get_base(operand)) for operand in _get_tensors(node.all_input_nodes)}
    return all(id(get_base(tensor)) in bases for tensor in _get_tensors(node))


def _group_nodes(module: fx.GraphModule) -> list[list[fx.Node]]:
    """Return the units of `module`: node sequences that cannot be split across segments.

    A unit is a region under a function transform, or one op with the elements of its result. Nodes
    that a segment copies belong to no unit.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    scalars = {node for node in placeholders if isinstance(get_example(node), _SCALARS)}
    scalars.update(placeholders[index] for index in find_float_inputs(module))
    units: list[list[fx.Node]] = []
    owners: dict[fx.Node, list[fx.Node]] = {}
    depth = 0
    for node in module.graph.nodes:
        operands = node.all_input_nodes
        if not node.op.startswith("call") or dynamo_graphs.is_mode_constant(node):
            continue
        if isinstance(get_example(node), _SCALARS) and operands and scalars.issuperset(operands):
            scalars.add(node)
            continue
        is_element = node.target is operator.getitem and operands[0] in owners
        if is_element and isinstance(get_example(operands[0]), list | tuple):
            unit = owners[operands[0]]
        elif depth or (units and dynamo_graphs.is_mode_switch(node)):
            unit = units[-1]
        else:
            units.append(unit := [])
        unit.append(node)
        owners[node] = unit
        depth += dynamo_graphs.get_nesting_change(node)
    return units


def _find_writes(graph: fx.Graph) -> dict[fx.Node, list[Tensor]]:
    """Return the tensors that each in-place op modifies, in program order."""
    writes = {node: _get_tensors(_get_written_arguments(node)) for node in graph.nodes}
    return {node: tensors for node, tensors in writes.items() if tensors}


def _get_written_arguments(node: fx.Node) -> Any:
    if not node.op.startswith("call"):
        return ()
    if library.is_mutating(node.target):
        parameters = get_schema(node.target).arguments  # type: ignore[arg-type]
        arguments = dict(zip((p.name for p in parameters), node.args, strict=False)) | node.kwargs
        return [arguments.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    name = library.get_target_name(node.target)
    is_in_place = (
        name.endswith("_") and not name.endswith("__") and node.target not in _BITWISE_OPERATORS
    )
    if is_in_place or name.strip("_") in _IN_PLACE_OPERATORS.split() or node.kwargs.get("inplace"):
        return node.args[:1]
    return node.kwargs.get("out")


def _find_untracked_writes(graph: fx.Graph, writes: dict[fx.Node, list[Tensor]]) -> set[fx.Node]:
    """Return the writes through a detached alias to an input that has a history.

    AOTAutograd would add them to that history.
    """
    inputs = _get_tensors(graph.find_nodes(op="placeholder"))
    storages = _get_storages([tensor for tensor in inputs if not tensor.is_leaf])
    return {
        node
        for node, tensors in writes.items()
        if any(_get_storage(x) in storages and not x.requires_grad for x in tensors)
    }


def _find_result_definitions(
    graph: fx.Graph, writes: dict[fx.Node, list[Tensor]]
) -> dict[int, fx.Node]:
    """By the id of each differentiable result, return the node that gives it its final history.

    An input that the graph modifies counts as a result.
    """
    visible = _get_tensors([*graph.find_nodes(op="placeholder"), graph.output_node().args])
    aliases: dict[int, set[int]] = {}
    for tensor in visible:
        if tensor.requires_grad:
            aliases.setdefault(id(get_base(tensor)), set()).add(id(tensor))
    undefined = set().union(*aliases.values())
    definitions: dict[int, fx.Node] = {}
    is_recording = torch.is_grad_enabled()
    for node in graph.nodes:
        if node.target is set_grad_enabled:
            is_recording = node.args[0]
        if (tensor_id := id(get_example(node))) in undefined:
            undefined.remove(tensor_id)
            if node.op != "placeholder":
                definitions[tensor_id] = node
        for tensor in writes.get(node, ()) if is_recording else ():
            definitions |= dict.fromkeys(aliases.get(id(get_base(tensor)), set()) - undefined, node)
    return definitions


def _find_differentiated_nodes(
    graph: fx.Graph, units: list[list[fx.Node]], writes: dict[fx.Node, list[Tensor]]
) -> set[fx.Node]:
    """Return the nodes through which the gradient of a result may flow."""
    # The example of a transformed tensor does not say whether it requires a gradient.
    regions = (unit for unit in units if dynamo_graphs.get_nesting_change(unit[0]))
    active = {graph.output_node(), *(node for unit in regions for node in unit)}
    for node in reversed(graph.nodes):
        is_used = not active.isdisjoint(node.users) and _needs_grad(node)
        if is_used or any(tensor.requires_grad for tensor in writes.get(node, ())):
            active.add(node)
    return active


def _has_result_dependency(
    unit: list[fx.Node], active: set[fx.Node], results: dict[int, fx.Node]
) -> bool:
    """Return whether one op, such as `lstm_cell`, computes an output from a result of the graph."""
    if not isinstance(get_example(unit[0]), list | tuple) or _is_free(unit[0]):
        return False
    outputs = _get_tensors([node for node in unit[0].users if node in active])
    sources = [tensor for tensor in outputs if results.get(id(tensor)) in unit]
    return any(is_computed_from(output, source) for source in sources for output in outputs)


def _has_stateful_backward(
    module: fx.GraphModule, node: fx.Node, writes: dict[fx.Node, list[Tensor]]
) -> bool:
    """Return whether the user's backward function or hook shares mutable state with other code.

    Functionalization would give it the state's value in the forward pass, or lose its writes.
    """
    if not (dynamo_graphs.is_hook(node) or dynamo_graphs.is_autograd_function(node)):
        return False
    attributes = (operand for operand in node.all_input_nodes if operand.op == "get_attr")
    *forward, backward = (getattr(module, str(attribute.target)).graph for attribute in attributes)
    backward_inputs = _get_storages(_get_tensors(backward.find_nodes(op="placeholder")))
    if backward_inputs & _get_storages(*_find_writes(backward).values()):
        return True
    shared = _get_storages(_get_tensors(dynamo_graphs.get_unchecked_state(node, forward)))
    shared &= _get_storages(_get_tensors(node.all_input_nodes))
    forward_writes = [tensors for graph in forward for tensors in _find_writes(graph).values()]
    return bool(shared and shared & _get_storages(*writes.values(), *forward_writes))


def _get_storages(*groups: Sequence[Tensor]) -> set[int]:
    return {_get_storage(tensor) for group in groups for tensor in group}


def _get_storage(tensor: Tensor) -> int:
    return get_storage_id(tensor) if is_fake(tensor) and has_strided_memory(tensor) else id(tensor)
