"""Lets one backward graph handle any subset of the results having a gradient.

Eager does not differentiate an unused result. A zero gradient is not equivalent: zero times an
infinite derivative is NaN. So where values derived from some gradients are combined with others,
the graph selects zero if those gradients are all absent.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spotweld.frontend.autograd.partition import emit, is_inexact
from spotweld.torch_internals.tensors import get_fake_mode, use_real_tensors

aten = torch.ops.aten
# Like views, these ops return zeros when their tensor operands are zeros.
_ZERO_PRESERVING_OPS = (
    aten.add.Tensor,
    aten.clone.default,
    aten._to_copy.default,
    operator.getitem,
)


class Dependence(NamedTuple):
    """Dependencies on the incoming gradients, as bit masks with one bit per gradient."""

    results: tuple[int, ...]  # The gradients that each result of the backward graph depends on.
    flag_masks: tuple[int, ...]  # The gradients that each flag in the graph's last input tests.
    device: torch.device

    def get_presence_flags(self, present: int) -> tuple[Tensor, ...]:
        """Return the arguments that follow the gradients, for the bit mask `present`."""
        flags = tuple(bool(mask & present) for mask in self.flag_masks)
        return (_create_flag_tensor(flags, self.device),) if flags else ()


@functools.lru_cache(maxsize=256)
def _create_flag_tensor(flags: tuple[bool, ...], device: torch.device) -> Tensor:
    with use_real_tensors(), torch.inference_mode(False):
        return torch.tensor(flags, device=device)


def mask_absent_gradients(backward: fx.GraphModule, gradient_count: int) -> Dependence:
    """Mask absent gradients in `backward`, whose last `gradient_count` inputs are gradients."""
    graph = backward.graph
    inputs = graph.find_nodes(op="placeholder")
    gradients = inputs[len(inputs) - gradient_count :]
    sources = {node: 1 << bit for bit, node in enumerate(gradients)}
    zero_preserving, joins = set(gradients), []
    for node in graph.nodes:
        operands = [operand for operand in node.all_input_nodes if operand in sources]
        if node.op != "call_function" or not operands or _is_size(node):
            continue
        sources[node] = functools.reduce(operator.or_, map(sources.__getitem__, operands))
        unsafe = [operand for operand in operands if operand not in zero_preserving]
        partial = [
            operand
            for operand in unsafe
            if sources[operand] != sources[node] and is_inexact(operand)
        ]
        joins += [(node, operand) for operand in partial]
        if partial == unsafe and operands == node.all_input_nodes and _is_zero_preserving(node):
            zero_preserving.add(node)
    masks = tuple(dict.fromkeys(sources[operand] for _, operand in joins))
    if joins:
        flag_nodes = _add_flag_input(gradients[-1], masks)
        for node, operand in joins:
            _mask_operand(node, operand, flag_nodes[sources[operand]])
        backward.recompile()
    results: Any = graph.output_node().args[0]
    device = gradients[-1].meta["val"].device if joins else torch.device("cpu")
    return Dependence(tuple(sources.get(result, 0) for result in results), masks, device)


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def _is_zero_preserving(node: fx.Node) -> bool:
    if node.target is aten.add.Tensor and not isinstance(node.args[1], fx.Node):
        return False
    return node.target in _ZERO_PRESERVING_OPS or getattr(node.target, "is_view", False)


def _add_flag_input(last: fx.Node, masks: tuple[int, ...]) -> dict[int, fx.Node]:
    graph, example, following = last.graph, last.meta["val"], last.next
    with graph.inserting_before(following):
        node = graph.placeholder("presence_flags")
    with get_fake_mode(example):
        node.meta["val"] = torch.empty(len(masks), dtype=torch.bool, device=example.device)
    return {
        mask: emit(following, aten.select.int, node, 0, index) for index, mask in enumerate(masks)
    }


def _mask_operand(user: fx.Node, operand: fx.Node, flag: fx.Node) -> None:
    example = operand.meta["val"]
    if flag.meta["val"].device != example.device:
        flag = emit(user, aten._to_copy.default, flag, device=example.device)
    zero = emit(user, aten.scalar_tensor.default, 0, dtype=example.dtype, device=example.device)
    user.replace_input_with(operand, emit(user, aten.where.self, flag, operand, zero))
