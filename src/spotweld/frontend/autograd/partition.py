"""Splits a training graph into forward and backward, choosing what is saved between them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend.importer import library
from spotweld.frontend.importer.examples import is_lazy
from spotweld.frontend.lowerings import find_rule
from spotweld.torch_internals.ahead_of_time import (
    assign_to_partition,
    find_backward_nodes,
    find_inputs_overwritten_after_graph,
    partition_by_min_cut,
)
from spotweld.torch_internals.dispatch import OpOverload, get_schema
from spotweld.torch_internals.tensors import (
    detect_fake_mode,
    get_storage_id,
    has_strided_memory,
    is_known,
    pytree,
)

aten = torch.ops.aten
_SCALARS = (int, torch.SymInt, torch.SymFloat, torch.SymBool)
_FACTORISATIONS = {
    f"aten.{name}.default"
    for name in (
        "_linalg_det",
        "_linalg_slogdet",
        "_linalg_solve_ex",
        "_linalg_svd",
        "_linalg_eigh",
        "linalg_eig",
    )
}


class SharedStateError(Exception):
    """Both passes modify an input, though the functional graph assumes that nothing else does."""


def partition(
    joint: fx.GraphModule, inputs: Any, **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    decompose_log_softmaxes(joint.graph)
    result_count = settings["num_fwd_outputs"]
    backward_set = find_backward_nodes(joint, result_count)
    random_values = _confine_random_ops(joint.graph, backward_set)
    computing = [node for node in backward_set if _is_compute_op(node)]
    # A second derivative can be computed from the operand x, but not from the derivative cos x.
    # Masks may still be computed early, as they have no derivative and are smaller.
    for node in computing:
        if is_inexact(node) and node.all_input_nodes:
            assign_to_partition(node, "backward")
    # Kernels cannot read a saved tensor that is lazily conjugated.
    for node in backward_set:
        if is_lazy(node.meta.get("val")) and node.all_input_nodes:
            assign_to_partition(node, "backward")
    unsaved = _find_unsaved_tensors(joint.graph, result_count, computing)
    # The partitioner counts parameters as free to save, but these would be copied.
    placeholders, static_key = (
        joint.graph.find_nodes(op="placeholder"),
        "static_lifetime_input_indices",
    )
    copied = set(unsaved)
    settings[static_key] = [
        n for n in settings.get(static_key) or () if placeholders[n] not in copied
    ]
    forward, backward = partition_by_min_cut(
        joint, inputs, random_values, *_classify_ops(joint), **settings
    )
    _save_factorised_matrices(forward, backward, result_count)
    overwritten = _find_overwritten_inputs(forward)
    state = {
        _get_storage_id(store.all_input_nodes[0]) for store in library.find_stores(backward.graph)
    }
    if not state.isdisjoint(map(_get_storage_id, overwritten)):
        raise SharedStateError
    unsaved = [node for node in unsaved if _get_storage_id(node) not in state]
    _save_copies(forward, result_count, overwritten + unsaved)
    return forward, backward


def _save_factorised_matrices(
    forward: fx.GraphModule, backward: fx.GraphModule, result_count: int
) -> None:
    """Save the operand of each factorization for `backward`, as eager does.

    A first derivative needs only the factors, but a second needs the matrix itself.
    """
    output: Any = forward.graph.output_node()
    ops = (
        node
        for node in forward.graph.nodes
        if library.get_target_name(node.target) in _FACTORISATIONS
    )
    matrices = dict.fromkeys(op.all_input_nodes[0] for op in ops)
    added = [
        matrix
        for matrix in matrices
        if matrix not in output.args[0][result_count:] and _get_storage_id(matrix) is not None
    ]
    inputs = backward.graph.find_nodes(op="placeholder")
    first = next((node for node in inputs if isinstance(node.meta.get("val"), Tensor)), None)
    if added and first:
        output.args = ((*output.args[0][:result_count], *added, *output.args[0][result_count:]),)
        with backward.graph.inserting_before(first):
            for node in added:
                backward.graph.placeholder(f"{node.name}_kept").meta = dict(node.meta)
        backward.recompile()


def _classify_ops(joint: fx.GraphModule) -> tuple[set[Any], set[Any], set[Any]]:
    """Return the fusible ops, the cheaply recomputed ops and the view ops of `joint`."""
    fusible: set[Any] = {operator.getitem}
    cheap, views = set(fusible), set()
    for target in {node.target for node in joint.graph.nodes if node.op == "call_function"}:
        rule = find_rule(target) or find_rule(target, is_complex=True)
        if not isinstance(target, OpOverload):
            # Arithmetic on sizes.
            if getattr(target, "__module__", "") in ("_operator", "math", "torch"):
                fusible.add(target)
                cheap.add(target)
        elif rule is not None and not rule.is_product:
            packet = target.overloadpacket
            fusible.add(packet)
            cheap.update([packet] * (rule.is_cheap or rule.is_view))
            views.update([packet] * rule.is_view)
    return fusible, cheap, views


def is_random_op(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    # Attention has the tag even if `dropout_p` is 0.
    arguments = {
        parameter.name: parameter.default_value for parameter in get_schema(target).arguments
    }
    arguments |= dict(zip(arguments, args, strict=False)) | dict(kwargs)
    return arguments.get("dropout_p", 1) not in (0, None)


def _confine_random_ops(graph: fx.Graph, backward_set: set[fx.Node]) -> list[fx.Node]:
    """Confine each random op to its pass, and return the random values of the forward pass.

    Checkpointed ops are exempt, since a checkpoint replays its random number generation.
    """
    values: list[fx.Node] = []
    for node in graph.nodes:
        if is_random_op(node.target, node.args, node.kwargs) and not _is_checkpointed(node):
            assign_to_partition(node, "backward" if node in backward_set else "forward")
            if node not in backward_set:
                values += [node] if isinstance(node.meta["val"], Tensor) else node.users
    return [node for node in values if node.users and isinstance(node.meta.get("val"), Tensor)]


def _find_overwritten_inputs(forward: fx.GraphModule) -> list[fx.Node]:
    stores = library.find_stores(forward.graph)
    return [store.all_input_nodes[0] for store in stores] + find_inputs_overwritten_after_graph(
        forward
    )


def _find_unsaved_tensors(
    joint: fx.Graph, result_count: int, computing: list[fx.Node]
) -> list[fx.Node]:
    """Return the inputs and results of the forward pass that eager would not save.

    The caller may overwrite them before the backward pass, even through NumPy or `.data`, which no
    version counter records. Eager saves the operands of the backward ops in `computing`, and those
    of a checkpoint.
    """
    readers = [node for node in computing if not isinstance(node.meta.get("val"), _SCALARS)]
    readers += filter(_is_checkpointed, joint.nodes)
    saved = {_get_storage_id(operand) for node in readers for operand in node.all_input_nodes}
    outputs = pytree.tree_leaves(joint.output_node().args)[:result_count]
    visible = [*joint.find_nodes(op="placeholder"), *outputs]
    return [
        node for node in visible if isinstance(node, fx.Node) and _get_storage_id(node) not in saved
    ]


def _is_checkpointed(node: fx.Node) -> bool:
    return getattr(node.meta.get("recompute"), "name", "").endswith("RECOMPUTE")


def _save_copies(forward: fx.GraphModule, result_count: int, tensors: list[fx.Node]) -> None:
    """Make `forward` save clones in place of `tensors` and of their views."""
    output, storages = forward.graph.output_node(), set(map(_get_storage_id, tensors)) - {None}
    returned: list[Any] = [*output.args[0]]  # type: ignore[misc]
    before = (*library.find_stores(forward.graph), output)[0]
    for index, node in enumerate(returned[result_count:], result_count):
        if _get_storage_id(node) in storages:
            returned[index] = emit(before, aten.clone.default, node)
    output.args = (tuple(returned),)
    forward.recompile()


def _is_compute_op(node: fx.Node) -> bool:
    is_view = getattr(node.target, "is_view", node.target is operator.getitem)
    return node.op == "call_function" and not is_view and not library.is_mutating(node.target)


def is_inexact(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _get_storage_id(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return (
        get_storage_id(value) if isinstance(value, Tensor) and has_strided_memory(value) else None
    )


def emit(before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Insert a call of `op` ahead of `before`, with a new example and the metadata of `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    examples = fx.map_arg(args, lambda operand: operand.meta["val"])
    with detect_fake_mode([*examples, before.meta.get("val")]):
        node.meta = {**before.meta, "val": op(*examples, **kwargs)}
    node.meta.pop("tensor_meta", None)
    return node


def decompose_log_softmaxes(graph: fx.Graph) -> None:
    """Decompose each log-softmax in `graph`, so the logits and two values per row can be saved."""
    for node in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        result = node.meta["val"]
        if result.dim() and is_known(result.shape[node.args[1]] > 0):
            node.replace_all_uses_with(_emit_log_softmax(node))
            graph.erase_node(node)


def _emit_log_softmax(node: fx.Node) -> fx.Node:
    (logits, dimension, _), dtype = node.args, node.meta["val"].dtype
    add, wide = functools.partial(emit, node), torch.promote_types(dtype, torch.float32)
    x = add(aten._to_copy.default, logits, dtype=wide, memory_format=torch.contiguous_format)
    shifted = add(aten.sub.Tensor, x, add(aten.amax.default, x, [dimension], True))
    total = add(aten.sum.dim_IntList, add(aten.exp.default, shifted), [dimension], True)
    result = add(aten.sub.Tensor, shifted, add(aten.log.default, total))
    return result if wide == dtype else add(aten._to_copy.default, result, dtype=dtype)
