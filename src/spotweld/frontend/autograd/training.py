"""The metadata of a training graph that its backward pass needs, in a cacheable form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spotweld.frontend.autograd.listing import SerializedGraph
from spotweld.frontend.autograd.signatures import Layout, get_geometry
from spotweld.frontend.autograd.unused import Dependence, mask_absent_gradients
from spotweld.frontend.capture.strides import get_memory_order
from spotweld.frontend.importer import library
from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import Call, CallKind, Graph, Node
from spotweld.torch_internals.ahead_of_time import TrainingConvention
from spotweld.torch_internals.tensors import is_plain

# These routines read their operands' strides. Many others assume the traced strides.
_STRIDE_AWARE_KINDS = (CallKind.PRODUCT, CallKind.CONVOLUTION)


class Inputs(NamedTuple):
    """The metadata of the graph's inputs that a higher derivative needs, by input index."""

    layouts: dict[int, Layout]  # Of the tensor inputs.
    varying: tuple[int, ...]  # The integers, and the tensors with symbolic sizes.
    saved: dict[int, int]  # For each saved input, its index among the saved tensors.
    derived: tuple[int, ...]  # The inputs that need a gradient and may have a history.


class Gradient(NamedTuple):
    """The traced layout of a gradient that the backward graph takes."""

    device: torch.device
    order: tuple[int, ...]  # Its dimensions, from the outermost in memory.

    def conform(self, gradient: Tensor) -> Tensor:
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        dense = gradient if gradient.layout is torch.strided else gradient.to_dense()
        return dense.permute(self.order).contiguous().permute(inverse)


class Training(NamedTuple):
    """The compiled artifacts of a training graph, besides its forward program."""

    convention: TrainingConvention
    dependence: Dependence
    inputs: Inputs
    gradients: tuple[Gradient, ...]
    forward_ops: SerializedGraph | None  # None if the forward graph has other inputs than Dynamo's.
    backward_ops: SerializedGraph
    # Whether autocast, if the backward pass ran under it, would narrow a matmul.
    has_wide_products: bool
    program: Any = None  # The backward program.
    # Whether the program passes a gradient to PyTorch, whose op assumes the traced strides.
    assumes_strides: bool = False

    def attach_program(self, program: Any, graph: Graph | None) -> Training:
        """Return a copy with the backward `program`. `graph` is None if it runs PyTorch's ops."""
        if graph is None:
            return self._replace(program=program, assumes_strides=True)
        end = len(graph.inputs) - bool(self.dependence.flag_masks)
        gradients = graph.inputs[end - len(self.gradients) : end]
        return self._replace(
            program=program, assumes_strides=_is_used_by_fallback(graph, gradients)
        )


def _is_used_by_fallback(graph: Graph, inputs: Sequence[Node]) -> bool:
    """Return whether `graph` passes one of `inputs`, not restrided, to an op that assumes strides.

    A program corrects strides only for its kernels and its views.
    """
    aliases = set(inputs)
    for node in graph.nodes:
        if isinstance(node.op, Call) and not aliases.isdisjoint(node.operands):
            if node.op.target is library.ensure_readable:
                aliases.add(node)
            elif node.op.kind not in _STRIDE_AWARE_KINDS or node.dtype is opaque:
                return True
    return False


def prepare_training(
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    convention: TrainingConvention,
    examples: Sequence[Any] | None,
) -> Training:
    """Rewrite the not yet compiled `backward` graph, and return the metadata of both graphs.

    `examples` are Dynamo's example inputs, or None if `forward` has other inputs.
    """
    count = len(convention.differentiable)
    input_examples = [node.meta["val"] for node in backward.graph.find_nodes(op="placeholder")]
    gradients = input_examples[len(input_examples) - count :]
    return Training(
        convention=convention,
        dependence=mask_absent_gradients(backward, count),
        inputs=_describe_inputs(forward, examples or (), convention),
        gradients=tuple(map(_describe_gradient, gradients)),
        forward_ops=None if examples is None else SerializedGraph(forward),
        backward_ops=SerializedGraph(backward),
        has_wide_products=any(map(_is_wide_product, backward.graph.nodes)),
    )


def _describe_gradient(example: Tensor) -> Gradient:
    """Describe `example`. If its negative bit is set, it has no memory order: use row-major."""
    return Gradient(example.device, get_memory_order(example) or tuple(range(example.dim())))


def _describe_inputs(
    forward: fx.GraphModule, examples: Sequence[Any], convention: TrainingConvention
) -> Inputs:
    nodes = forward.graph.find_nodes(op="placeholder")
    results: Any = forward.graph.output_node().args[0]
    saved_indices = {
        node: n for n, node in enumerate(results[convention.results : convention.tensors])
    }
    layouts, varying = {}, []
    for index, value in enumerate(node.meta["val"] for node in nodes):
        is_tensor = isinstance(value, Tensor)
        shape, strides, offset = (
            get_geometry(value) if is_tensor and is_plain(value) else ((), (), 0)
        )
        if is_tensor:
            geometry = (
                tuple(map(_get_static_size, shape)),
                tuple(map(_get_static_size, strides)),
                _get_static_size(offset),
            )
            layouts[index] = Layout(
                *geometry, value.dtype, value.device, index in convention.tracked
            )
        if not is_tensor or layouts[index].varies:
            varying.append(index)
    saved = {
        index: saved_indices[node] for index, node in enumerate(nodes) if node in saved_indices
    }
    parameters = {
        n for n, example in enumerate(examples) if isinstance(example, torch.nn.Parameter)
    }
    return Inputs(layouts, tuple(varying), saved, tuple(set(convention.tracked) - parameters))


def _get_static_size(size: int | torch.SymInt) -> int | None:
    return size if type(size) is int else None


def _is_wide_product(node: fx.Node) -> bool:
    is_product = (
        node.op == "call_function" and library.get_call_kind(node.target) is CallKind.PRODUCT
    )
    return is_product and node.meta["val"].dtype is torch.float32
