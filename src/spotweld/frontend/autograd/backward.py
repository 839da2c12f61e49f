"""The backward pass of a compiled graph, in every mode in which autograd can call it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spotweld.frontend.autograd.autocast import AutocastInterpreter
from spotweld.frontend.autograd.higher import (
    Derivative,
    Tensors,
    find_needed_gradients,
    get_gradient_layouts,
    make_contiguous,
)
from spotweld.frontend.autograd.retracing import Computation, DynamoGraph, Retracer
from spotweld.frontend.autograd.signatures import Layout, Signature, get_geometry
from spotweld.frontend.autograd.training import Gradient, Training
from spotweld.torch_internals.autograd import (
    create_gradient_edge,
    create_zero_gradient,
    find_leaf_inputs,
    is_batched,
    map_over_batch,
    needs_eager_ops,
)
from spotweld.torch_internals.dispatch import is_autocasting, wrap_without_autocast
from spotweld.torch_internals.tensors import is_view


class BackwardPass:
    def __init__(self, training: Training, source: DynamoGraph):
        self._training, self._inputs = training, training.inputs
        self._run_uncast = wrap_without_autocast(training.program.run)
        forward = training.forward_ops
        floats = source.floats if forward else []
        layouts, varying = training.inputs.layouts, training.inputs.varying
        tensors = {index: layout for index, layout in layouts.items() if index not in floats}
        convention = training.convention
        self._retracer = Retracer(source, forward, convention, tensors) if forward else None
        self._dynamic_indices = [index for index in varying if index in layouts]
        self._scalar_indices = [index for index in varying if index not in layouts] + floats

    def record_inputs(self, context: Any, arguments: Sequence[Any]) -> None:
        """Store in `context` what a higher derivative needs of `arguments`, retaining no storage.

        Called in the forward pass.
        """
        context.gradient_edges = edges = {}
        for index in self._inputs.derived:
            tensor = arguments[index]
            # A saved input comes back with its history, unless it is a view.
            if not tensor.is_leaf and (index not in self._inputs.saved or is_view(tensor)):
                edges[index] = create_gradient_edge(tensor)
        if self._dynamic_indices:
            context.geometries = [get_geometry(arguments[index]) for index in self._dynamic_indices]
        if self._scalar_indices:
            context.scalars = [arguments[index] for index in self._scalar_indices]

    def run(self, context: Any, saved: list[Tensor], gradients: list[Any]) -> Tensors:
        """Return the input gradients in the cases where the program cannot be called directly."""
        if not (torch.is_grad_enabled() or is_batched(gradients)):
            return self._compute_first_derivative(context, saved, gradients)
        return map_over_batch(
            functools.partial(self._record_first_derivative, context, saved), gradients
        )

    def _compute_first_derivative(
        self, context: Any, saved: list[Tensor], gradients: list[Any]
    ) -> Tensors:
        """Run the backward graph. Empties `saved` and `gradients` to free tensors after use."""
        training, sources = self._training, self._training.dependence.results
        present = sum(1 << bit for bit, gradient in enumerate(gradients) if gradient is not None)
        if not present:
            return [None] * len(sources)
        is_eager = needs_eager_ops(gradients) or (training.has_wide_products and is_autocasting())
        for bit, index in enumerate(training.convention.differentiable):
            if gradients[bit] is None:
                gradients[bit] = create_zero_gradient(
                    context, index, training.gradients[bit].device
                )
        if is_eager or training.assumes_strides:
            gradients[:] = map(Gradient.conform, training.gradients, gradients)
        presence_flags = training.dependence.get_presence_flags(present)
        arguments = [*context.symints, *saved, *gradients, *presence_flags]
        first_gradient = len(context.symints) + len(saved)
        del saved[:], gradients[:]
        if is_eager:
            results = AutocastInterpreter(training.backward_ops.module, first_gradient).run(
                *arguments
            )
        else:
            results = self._run_uncast(arguments)
        pairs = zip(results, sources, strict=True)
        return [None if source and not source & present else result for result, source in pairs]

    def _record_first_derivative(
        self, context: Any, saved: Sequence[Tensor], gradients: Tensors
    ) -> Tensors:
        """Return the first derivative, with the autograd history that the second one needs."""
        indices = self._training.convention.differentiable
        grad_outputs = {
            index: grad for index, grad in zip(indices, gradients, strict=True) if grad is not None
        }

        def compute(*present: Tensor) -> Tensors:
            named = dict(zip(grad_outputs, present, strict=True))
            return self._compute_first_derivative(context, [*saved], [*map(named.get, indices)])

        inputs = self._describe_call_inputs(context)
        edges = {index: saved[saved_index] for index, saved_index in self._inputs.saved.items()}
        edges |= find_leaf_inputs(context, [*self._inputs.layouts]) | context.gradient_edges
        signature = Signature(inputs, (tuple(grad_outputs),))
        derivative = Derivative(self._retracer, signature, [*map(edges.get, range(len(inputs)))])
        if grad_outputs and (
            pruned := self._find_pruned_program(context, derivative, [*grad_outputs.values()])
        ):
            return derivative.record(functools.partial(pruned[0], saved), saved, pruned[1])
        return (
            derivative.record(compute, saved, [*grad_outputs.values()])
            if grad_outputs
            else compute()
        )

    def _find_pruned_program(
        self, context: Any, derivative: Derivative, grad_outputs: Tensors
    ) -> tuple[Computation, Tensors] | None:
        """Return a pruned program and its gradient arguments, or None if the full program applies.

        Pruning applies if only some inputs' gradients are requested, as for forces. A graph whose
        formulas change under `create_graph` also needs a separate program.
        """
        if (
            not (self._retracer and torch.is_grad_enabled())
            or is_autocasting()
            or needs_eager_ops(grad_outputs)
        ):
            return None
        needs_grad = find_needed_gradients(
            context, derivative.gradient_edges, [*self._inputs.layouts]
        )
        create_graph = self._retracer.depends_on_grad_mode
        if not create_graph and all(
            needs_grad[index] for index in self._training.convention.tracked
        ):
            return None
        gradients = make_contiguous(grad_outputs)
        signature = derivative.signature._replace(
            gradients=get_gradient_layouts(gradients),
            needs_grad=needs_grad,
            create_graph=create_graph,
        )
        computation = self._retracer.get_derivative(signature)
        return None if isinstance(computation, Exception) else (computation, gradients)

    def _describe_call_inputs(self, context: Any) -> tuple[Any, ...]:
        inputs: dict[int, Any] = dict(self._inputs.layouts)
        for index, geometry in zip(
            self._dynamic_indices, getattr(context, "geometries", ()), strict=True
        ):
            inputs[index] = Layout._make((*geometry, *inputs[index][len(geometry) :]))
        for index, value in zip(self._scalar_indices, getattr(context, "scalars", ()), strict=True):
            inputs[index] = value.item() if isinstance(value, Tensor) else value
        return tuple(inputs[index] for index in range(len(inputs)))
