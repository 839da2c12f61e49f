"""Value numbering across graphs that have the same fake inputs.

Nodes with equal value numbers compute equal values.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend.autograd.partition import is_random_op
from spotweld.frontend.capture.strides import get_memory_order
from spotweld.torch_internals.autograd import draw_saving_state
from spotweld.torch_internals.dispatch import OpOverload, get_schema
from spotweld.torch_internals.tensors import get_expression, get_storage_id, use_real_tensors

aten = torch.ops.aten


class ValueNumbering:
    """Assigns value numbers to the nodes of `module`. `known` is the table shared between graphs.

    A view is identified by the elements that it covers, not by the ops that created it: tracing
    chooses those ops by whether sizes are symbolic.
    """

    def __init__(self, module: fx.GraphModule, known: dict[Hashable, int]):
        self._module, self._known = module, known
        self._roots: dict[int, int] = {}  # By storage.
        self._input_count = 0
        self.random_ops: dict[fx.Node, int] = {}  # Indices in program order.
        self.numbers: dict[fx.Node, int] = {}
        for node in module.graph.nodes:
            if node.op != "output":
                self.numbers[node] = self._assign_number(node)

    def _assign_number(self, node: fx.Node) -> int:
        value_number = self._known.setdefault(self._compute_key(node), len(self._known))
        value = _get_strided_example(node)
        return (
            value_number
            if value is None
            else self._roots.setdefault(get_storage_id(value), value_number)
        )

    def _compute_key(self, node: fx.Node) -> Hashable:
        if node.op == "placeholder":
            self._input_count += 1
            return "input", self._input_count
        if node.op == "get_attr":
            return _describe_attribute(operator.attrgetter(str(node.target))(self._module))
        if is_random_op(node.target, node.args, node.kwargs):
            self.random_ops[node] = len(self.random_ops)
            return "draw", node.target, self.random_ops[node]
        arguments = node.args, sorted(node.kwargs.items())
        return node.target, repr(fx.map_arg(arguments, self._describe_operand))

    def _describe_operand(self, node: fx.Node) -> Any:
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            return get_expression(size)
        if (value := _get_strided_example(node)) is None:
            return f"%{self.numbers[node]}"
        return self.get_footprint(node), get_sizes_and_strides(value)

    def get_footprint(self, node: fx.Node) -> Hashable:
        """Return a key that is equal for nodes with the same elements, in any shape and order."""
        if (value := _get_strided_example(node)) is None:
            return self.numbers[node]
        ranges: list[tuple[Any, Any]] = []
        for size, stride in map(
            get_sizes_and_strides(value).__getitem__, get_memory_order(value)[::-1]
        ):
            if ranges and stride == _canonicalize_size(ranges[-1][0] * ranges[-1][1]):
                ranges[-1] = ranges[-1][0], _canonicalize_size(ranges[-1][1] * size)
            elif size == 0 or stride != 0:
                ranges.append((stride, size))
        kind = value.dtype, value.is_conj(), value.is_neg()
        return self.numbers[node], kind, _canonicalize_size(value.storage_offset()), *ranges


def _canonicalize_size(size: Any) -> Any:
    """Return `size` in canonical form: an integer or an expanded polynomial."""
    size = get_expression(size) if isinstance(size, torch.SymInt) else size
    return size if isinstance(size, int) else int(size) if size.is_Integer else size.expand()


def get_sizes_and_strides(tensor: Tensor) -> list[tuple[Any, Any]]:
    """Return the (size, stride) pairs of `tensor`, with stride 0 where the size is 0 or 1."""
    pairs = zip(
        map(_canonicalize_size, tensor.shape), map(_canonicalize_size, tensor.stride()), strict=True
    )
    return [(size, 0 if size in (0, 1) else stride) for size, stride in pairs]


def _get_strided_example(node: fx.Node) -> Tensor | None:
    value = node.meta.get("val")
    return value if isinstance(value, Tensor) and value.layout is torch.strided else None


def _describe_attribute(attribute: Any) -> Hashable:
    if isinstance(attribute, Tensor):
        with use_real_tensors():
            return attribute.dtype, attribute.device, attribute.shape, repr(attribute.tolist())
    if isinstance(attribute, fx.GraphModule):
        return attribute.code, *map(_describe_attribute, attribute.children())
    return id(attribute)


class ForwardInterpreter(fx.Interpreter):
    """Runs a forward graph, returning a random op's index in place of its saved generator state.

    AOTAutograd wraps Python floats that vary between calls in tensors. Here they stay floats.
    """

    _random_op_count = 0

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is draw_saving_state:
            return self._random_op_count, self.call_function(args[0], args[1:], kwargs)
        if isinstance(target, OpOverload) and _is_on_floats(target, args):
            return _evaluate_on_floats(target, args, kwargs)
        self._random_op_count += is_random_op(target, args, kwargs)
        return target(*args, **kwargs)


def _is_on_floats(op: OpOverload, args: Sequence[Any]) -> bool:
    takes_tensor = bool(args) and isinstance(get_schema(op).arguments[0].type, torch.TensorType)
    return takes_tensor and isinstance(args[0], float) and not any(map(torch.is_tensor, args))


def _evaluate_on_floats(op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
    if op is torch.ops.prims.convert_element_type.default:
        return args[0]
    with use_real_tensors():
        return float(op(torch.tensor(args[0], dtype=torch.float64), *args[1:], **kwargs))
