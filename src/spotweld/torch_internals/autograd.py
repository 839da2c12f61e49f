"""Autograd's functions, and what their contexts can do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

from spotweld.torch_internals.dispatch import (
    is_autocasting,
    is_in_forward_mode,
    is_in_transform,
    wrap_without_autocast,
)
from spotweld.torch_internals.tensors import has_python_dispatch, is_transformed

# For a checkpointed random op, the forward pass saves the generator's state for the backward pass.
draw_saving_state, draw_again = run_and_save_rng_state, run_with_rng_state
set_grad_enabled = torch._C._set_grad_enabled
_is_batched = torch._C._functorch.is_legacy_batchedtensor
with torch.inference_mode(False):
    _EMPTY = torch.empty(0, dtype=torch.float32, device="cpu")


class Function(torch.autograd.Function):
    # From torch 2.13, this makes the gradients come as one list, which may be emptied.
    boxed_grads_call = True

    @staticmethod
    def _compiled_autograd_key(context: Any) -> tuple[Any, ...]:
        # Compiled autograd asks for this first, and then refuses a function that takes a list.
        context._forward_cls.boxed_grads_call = False
        return (context._autograd_function_id,)


def take_gradients(grad_outputs: Sequence[Any], indices: Sequence[int]) -> list[torch.Tensor]:
    """Returns the gradients at `indices` in a `Function`'s `grad_outputs`, and clears its list."""
    gradients = grad_outputs[0] if type(grad_outputs[0]) is list else [*grad_outputs]
    taken = [gradients[index] for index in indices]
    gradients.clear()
    return taken


def get_native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` without the Python layer for default arguments and torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def detach_if_view(tensor: torch.Tensor) -> torch.Tensor:
    """Detaches `tensor` if it is a view: a returned view is read-only, a saved one a cycle."""
    return tensor.detach() if tensor._is_view() else tensor


def mark_constant(context: Any, results: Sequence[torch.Tensor]) -> None:
    """Marks `results` non-differentiable, so the backward pass gets None for them, not zeros."""
    context.mark_non_differentiable(*results)
    context._materialize_non_diff_grads = False


def take_saved(context: Any, has_unchecked: bool) -> list[Tensor]:
    """Returns the saved tensors. Unless the graph is retained, `context` releases them.

    Each is then freed after its last use.
    """
    saved = [*context.saved_tensors]
    context.maybe_clear_saved_tensors()
    return saved + context._tensors_no_vc_check if has_unchecked else saved


def create_zero_gradient(context: Any, result_index: int, device: torch.device) -> Tensor:
    result = context._input_metadata[result_index]
    return torch.zeros(result.shape, dtype=result.dtype, device=device)


def find_leaf_inputs(context: Any, tensor_indices: Sequence[int]) -> dict[int, Tensor]:
    """Returns the leaf inputs by index. `tensor_indices` has the indices of all tensor inputs."""
    edges = zip(tensor_indices, context.next_functions, strict=True)
    return {index: node.variable for index, (node, _) in edges if hasattr(node, "variable")}


def is_gradient_needed(node: Any) -> bool:
    """Returns whether the running backward pass needs the gradient that flows to `node`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # It refuses to answer for a leaf whose gradient `autograd.grad` is to return.
        return True


def create_gradient_edge(tensor: Tensor) -> Tensor:
    """Returns an empty tensor that passes its gradient to `tensor`. Call it in a `forward`."""
    set_grad_enabled(True)
    try:
        # Unlike a view, an unsafe chunk has no base that would keep the memory alive.
        link = tensor.unsafe_chunk(1)[0] if tensor.dim() else tensor.clone()
    finally:
        set_grad_enabled(False)
    link.data = _EMPTY if tensor.is_cpu else tensor.new_empty(0)
    return link


def is_default_backward(gradients: Sequence[Any]) -> bool:
    """Whether every gradient is a plain tensor, and no mode changes what the backward pass does."""
    for gradient in gradients:
        if type(gradient) is not Tensor or _is_batched(gradient):
            return False
    has_active_mode = torch.is_grad_enabled() or is_autocasting() or is_in_transform()
    return not (has_active_mode or is_in_forward_mode())


def needs_eager_ops(gradients: Sequence[Tensor | None]) -> bool:
    """Whether a transform, a subclass or forward-mode differentiation needs PyTorch's own ops."""
    is_subclassed = any(
        gradient is not None and has_python_dispatch(gradient) for gradient in gradients
    )
    return is_subclassed or is_in_transform() or is_in_forward_mode()


def is_batched(gradients: Sequence[Tensor | None]) -> bool:
    """Returns whether `is_grads_batched` batched `gradients`. Its legacy vmap has fewer rules."""
    return any(gradient is not None and _is_batched(gradient) for gradient in gradients)


def map_over_batch(function: Callable[[Any], Any], gradients: Sequence[Any]) -> Sequence[Any]:
    """Applies `function` to `gradients`, one sample at a time if they are batched."""
    if not is_batched(gradients):
        return function(gradients)  # type: ignore[no-any-return]
    level = torch._C._vmapmode_decrement_nesting() + 1
    try:
        # A tensor that is not batched at this level gets a batch of one.
        batches = [x if x is None else torch._remove_batch_dim(x, level, 1, 0) for x in gradients]
        size = max(len(batch) for batch in batches if batch is not None)
        samples = ([x if x is None else x[n % len(x)] for x in batches] for n in range(size))
        results = zip(*[map_over_batch(function, sample) for sample in samples], strict=True)
        stacks = [
            None if result[0] is None else wrap_without_autocast(torch.stack)(result)
            for result in results
        ]
        return [
            stack if stack is None else torch._add_batch_dim(stack, 0, level) for stack in stacks
        ]
    finally:
        torch._C._vmapmode_increment_nesting()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_subclass_in_eager(tensor: Tensor) -> bool:
    """Return whether ATen would take its branch for subclasses even if nothing were traced."""
    is_subclass = torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor)
    return is_subclass or is_transformed(tensor) or is_in_transform()


def is_computed_from(tensor: Tensor, source: Tensor) -> bool:
    """Return whether the gradient of `tensor` flows through `source`, which is not a leaf."""
    target: Any = source.grad_fn
    pending: list[Any] = [tensor.grad_fn] if tensor.grad_fn and target else []
    visited = set(pending)
    while pending:
        for node, output_index in pending.pop().next_functions:
            if node is target and output_index == source.output_nr:
                return True
            # Only a node that was created after the target can lead to it.
            if node and node not in visited and node._sequence_nr() > target._sequence_nr():
                visited.add(node)
                pending.append(node)
    return False


class SavedValues:
    """The values that the running backward node saved, by their names in derivatives.yaml."""

    def __init__(self) -> None:
        self._node = torch._C._current_autograd_node()

    def __getitem__(self, name: str) -> Any:
        value = getattr(self._node, f"_saved_{name}")
        # The binding returns a negative dimension as an unsigned 64-bit integer.
        return value - (1 << 64) if type(value) is int and value >= 1 << 63 else value
