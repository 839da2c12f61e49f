"""Joins a forward and a backward program as one autograd function.

A graph that needs none of AOTAutograd's wrappers calls it directly. For any other, it takes the
place of AOTAutograd's own function inside those wrappers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from spotweld.errors import CompilerError
from spotweld.frontend.autograd.backward import BackwardPass
from spotweld.frontend.autograd.higher import Derivative
from spotweld.frontend.autograd.retracing import DynamoGraph, is_tracked
from spotweld.frontend.autograd.signatures import Signature
from spotweld.frontend.autograd.training import Training
from spotweld.torch_internals.ahead_of_time import TrainingConvention
from spotweld.torch_internals.autograd import (
    Function,
    detach_if_view,
    get_native_apply,
    is_default_backward,
    mark_constant,
    take_gradients,
    take_saved,
)
from spotweld.torch_internals.dynamo import hide_from_dynamo
from spotweld.torch_internals.patches import patch_autograd_function
from spotweld.torch_internals.tensors import is_fake

# Takes autograd's context and the arguments, saves for backward, and returns the results.
Forward = Callable[..., tuple[Any, ...]]


def is_supported_value(value: Any) -> bool:
    """Return whether the input or result `value` has a type that AOTAutograd passes unchanged.

    It flattens tensor subclasses and other objects.
    """
    plain = Tensor, torch.nn.Parameter, type(None), int, torch.SymInt, torch.SymFloat, torch.SymBool
    return type(value) in plain or is_fake(value)


def can_run_directly(training: Training | None) -> bool:
    """Return whether `training` can run without AOTAutograd's wrappers.

    The wrappers detach inputs that get no gradient, so that autograd stops at them.
    """
    if training is None or training.convention.unchecked:
        return False
    return all(training.dependence.results[index] for index in training.convention.tracked)


def create_direct_function(program: Any, training: Training, source: DynamoGraph) -> Any:
    """Return the autograd function of `program`, as a callable that takes a list of arguments."""
    apply = _create_autograd_function(
        _create_direct_forward(program, training.convention), training, source
    )
    return lambda arguments: apply(*arguments)


@contextlib.contextmanager
def override_aot_function(
    get_training: Callable[[], Training | None], source: DynamoGraph
) -> Iterator[None]:
    """Replace the autograd function that AOTAutograd creates for its wrappers in this context.

    `get_training` is called after both programs have been compiled.
    """
    replaced = []

    def replace(original: Any) -> Any:
        replaced.append(original)
        training = get_training()
        return (
            _create_autograd_function(original.forward, training, source)
            if training
            else _create_first_order_function(original)
        )

    with patch_autograd_function(replace):
        yield
    if get_training() and not replaced:
        raise CompilerError(f"torch {torch.__version__} makes its autograd function in a new way")


def _create_direct_forward(program: Any, convention: TrainingConvention) -> Forward:
    results, tensors = convention.results, convention.tensors
    differentiable, constant = convention.differentiable, convention.constant

    def forward(context: Any, *arguments: Any) -> tuple[Any, ...]:
        values = program.run([*arguments])
        context.save_for_backward(*map(detach_if_view, values[results:tensors]))
        context.symints, values = values[tensors:], [*values[:results]]
        for index in differentiable:
            values[index] = detach_if_view(values[index])
        if constant:
            mark_constant(context, [values[index] for index in constant])
        return tuple(values)

    return forward


def _create_autograd_function(forward: Forward, training: Training, source: DynamoGraph) -> Any:
    """Return the `apply` of an autograd function that runs `forward` and the backward program."""
    backward_pass, program = BackwardPass(training, source), training.program
    differentiable, unchecked = training.convention.differentiable, training.convention.unchecked
    presence_flags, assumes_strides = (
        training.dependence.get_presence_flags(-1),
        training.assumes_strides,
    )

    class Spotweld(Function):
        @staticmethod
        def forward(context: Any, *arguments: Any) -> tuple[Any, ...]:
            context.set_materialize_grads(False)
            backward_pass.record_inputs(context, arguments)
            return forward(context, *arguments)

        @staticmethod
        def backward(context: Any, *grad_outputs: Any) -> tuple[Any, ...]:
            saved, gradients = (
                take_saved(context, unchecked),
                take_gradients(grad_outputs, differentiable),
            )
            if assumes_strides or not is_default_backward(gradients):
                return tuple(backward_pass.run(context, saved, gradients))
            arguments = [*context.symints, *saved, *gradients, *presence_flags]
            del saved, gradients
            return tuple(program.run(arguments))

    # Autograd calls `backward` outside the compiled graph, where Dynamo may intercept frames.
    hide_from_dynamo(Spotweld.backward)
    return get_native_apply(Spotweld)


def _create_first_order_function(original: Any) -> Any:
    """Wrap AOTAutograd's `original` function, for a graph with tensor subclasses or effects.

    The error that it raises for a second derivative has no edge to the inputs, so autograd may
    never reach it.
    """

    create_edge = get_native_apply(_GradientEdge)

    class Spotweld(original):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, *arguments: Any) -> Any:
            with torch.enable_grad():
                tensors = filter(is_tracked, arguments)
                context.gradient_edges = [x if x.is_leaf else create_edge(x) for x in tensors]
            return original.forward(context, *arguments)

        @staticmethod
        def backward(context: Any, *grad_outputs: Any) -> Any:
            if not torch.is_grad_enabled():
                return original.backward(context, *grad_outputs)
            gradients: Sequence[Any] = (
                grad_outputs[0] if type(grad_outputs[0]) is list else grad_outputs
            )
            derivative = Derivative(None, Signature((), ()), context.gradient_edges)
            return derivative.record(
                lambda *_: original.backward(context, *grad_outputs), (), [*gradients]
            )

    hide_from_dynamo(Spotweld.backward)
    return Spotweld.apply


class _GradientEdge(torch.autograd.Function):
    """Returns an empty tensor whose history leads to that of an input tensor of any type."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return torch.empty(0)
