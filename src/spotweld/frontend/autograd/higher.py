"""Higher-order derivatives, with no overhead for training that uses none.

Each derivative is an autograd function whose backward pass is the next one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotweld.errors import CompilerError
from spotweld.frontend.autograd.retracing import Computation, Retracer
from spotweld.frontend.autograd.signatures import Layout, Signature, get_geometry
from spotweld.torch_internals.autograd import (
    detach_if_view,
    get_native_apply,
    is_gradient_needed,
    map_over_batch,
)
from spotweld.torch_internals.dynamo import hide_from_dynamo

Tensors = Sequence[Tensor | None]


def find_needed_gradients(context: Any, inputs: Tensors, edges: Sequence[int]) -> tuple[bool, ...]:
    """Return, for each of `inputs`, whether the running backward pass uses its gradient.

    `edges` has the index in `inputs` of each of `context.next_functions`. Querying a leaf whose
    gradient is needed is slow, so all parameters count as needed if one is. Parameters are usually
    omitted only from a derivative that is differentiated again.
    """
    nodes = {n: node for n, (node, _) in zip(edges, context.next_functions, strict=True) if node}
    parameters = {n for n in nodes if isinstance(inputs[n], torch.nn.Parameter)}
    needs_parameter_grads = not torch.is_grad_enabled() or any(
        is_gradient_needed(nodes[n]) for n in parameters
    )
    return tuple(
        needs_parameter_grads if n in parameters else n in nodes and is_gradient_needed(nodes[n])
        for n in range(len(inputs))
    )


class Derivative(NamedTuple):
    """One derivative of one call of a graph."""

    retracer: Retracer | None  # None if the graph cannot be traced again.
    signature: Signature
    gradient_edges: Tensors  # By input, a tensor that propagates a gradient to it, or None.

    def record(self, compute: Computation, saved: Sequence[Tensor], gradients: Tensors) -> Tensors:
        """Return `compute(*gradients)`, with a history that leads to the next derivative."""
        if not torch.is_grad_enabled():
            return compute(*gradients)
        apply = get_native_apply(_DerivativeFunction)
        return apply(self, compute, saved, *self.gradient_edges, *gradients)  # type: ignore[no-any-return]

    def differentiate(
        self,
        saved: Sequence[Tensor],
        earlier: Tensors,
        needs_grad: tuple[bool, ...],
        grad_outputs: Tensors,
    ) -> Tensors:
        """Return the gradients of the graph's inputs and of the `earlier` gradients."""
        seeded = tuple(index for index, grad in enumerate(grad_outputs) if grad is not None)
        if not seeded:
            return [None] * len(needs_grad)
        gradients = make_contiguous((*earlier, *grad_outputs))
        seeds = (*self.signature.seeded, seeded)
        create_graph = bool(self.retracer and self.retracer.depends_on_grad_mode)
        create_graph &= torch.is_grad_enabled()
        layouts = get_gradient_layouts(gradients)
        signature = Signature(self.signature.inputs, seeds, layouts, needs_grad, create_graph)
        compute = functools.partial(self._get_computation(signature), saved)
        return self._replace(signature=signature).record(compute, saved, gradients)

    def _get_computation(self, signature: Signature) -> Computation:
        computation = self.retracer.get_derivative(signature) if self.retracer else None
        if computation is None or isinstance(computation, Exception):
            cause = computation or "it has tensor subclasses, effects or overlapping inputs"
            message = f"Spotweld cannot take a higher derivative of this compiled graph: {cause}"
            raise CompilerError(message) from computation
        return computation  # type: ignore[no-any-return]


def make_contiguous(gradients: Tensors) -> list[Tensor]:
    """Return contiguous versions of the present `gradients`, preserving `requires_grad`."""
    with torch.enable_grad():
        return [gradient.to_dense().contiguous() for gradient in gradients if gradient is not None]


def get_gradient_layouts(gradients: Sequence[Tensor]) -> tuple[Layout, ...]:
    return tuple(
        Layout(*get_geometry(x)[:2], 0, x.dtype, x.device, x.requires_grad) for x in gradients
    )


class _DerivativeFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Any, ...]:
        derivative, compute, saved, *tensors = arguments
        gradients = tensors[len(derivative.gradient_edges) :]
        context.derivative, context.saved_count = derivative, len(saved)
        context.save_for_backward(*(tensor.detach() for tensor in saved), *gradients)
        context.set_materialize_grads(False)
        return tuple(grad if grad is None else detach_if_view(grad) for grad in compute(*gradients))

    @staticmethod
    def backward(context: Any, *grad_outputs: Any) -> tuple[Any, ...]:
        tensors, derivative = context.saved_tensors, context.derivative
        saved, earlier = tensors[: context.saved_count], tensors[context.saved_count :]
        inputs = *derivative.gradient_edges, *earlier
        edges = [index for index, tensor in enumerate(inputs) if tensor is not None]
        needs_grad = find_needed_gradients(context, inputs, edges)
        differentiate = functools.partial(derivative.differentiate, saved, earlier, needs_grad)
        return None, None, None, *map_over_batch(differentiate, grad_outputs)


# `autograd.grad` inside a compiled function calls it while Dynamo is intercepting frames.
hide_from_dynamo(_DerivativeFunction.backward)
