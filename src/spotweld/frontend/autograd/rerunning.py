"""Runs Dynamo's graph so that it can be differentiated more than once, as its source can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.errors import CompilerError
from spotweld.frontend.importer import library
from spotweld.torch_internals.autograd import get_native_apply, set_grad_enabled
from spotweld.torch_internals.dispatch import HigherOrderOperator
from spotweld.torch_internals.dynamo import hide_from_dynamo


def find_float_inputs(module: fx.GraphModule) -> list[int]:
    """Return the indices of the inputs in which Dynamo passes Python floats that vary by call."""
    return [
        index
        for index, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if getattr(node.meta.get("example_value"), "dtype", None) is torch.float64
        and {user.target for user in node.users} == {"item"}
    ]


class DynamoInterpreter(fx.Interpreter):
    """Runs Dynamo's graph, taking Python floats for the inputs that `find_float_inputs` lists."""

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_float = target == "item" and isinstance(args[0], float)
        return args[0] if is_float else super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(target, HigherOrderOperator):
            return target(*args, **kwargs)
        name = library.get_target_name(target)
        if name == "tag_activation_checkpoint":
            return DynamoInterpreter(args[0]).run(*args[1:])
        if name == "autograd_function_apply":
            return apply_autograd_function(*args, **kwargs)
        if name == "register_hook":
            return target(*args, **kwargs)
        raise CompilerError(f"PyTorch differentiates {name} only once")


def apply_autograd_function(*args: Any, **marks: Any) -> Any:
    """Take the arguments of Dynamo's `autograd_function_apply`, and run it as eager would."""
    return get_native_apply(_UserFunction)(marks, *args)


class _UserFunction(torch.autograd.Function):
    """Replaces Dynamo's version, which saves tensors without history and records no backward."""

    @staticmethod
    def forward(context: Any, marks: Any, forward: Any, backward: Any, *args: Any) -> Any:
        results, saved_values = _CallerModeInterpreter(forward).run(*args)
        context.backward, context.saved_values = backward, [*saved_values]
        tensors = [index for index, value in enumerate(saved_values) if isinstance(value, Tensor)]
        context.tensor_indices = [
            n for n in tensors if n in marks.get("saved_for_backward_idx", tensors)
        ]
        context.save_for_backward(*_select_values(saved_values, context.tensor_indices))
        context.mark_dirty(*_select_values(results, marks.get("dirty_idx", ())))
        context.mark_non_differentiable(*_select_values(results, marks["non_differentiable_idx"]))
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        saved = dict(zip(context.tensor_indices, context.saved_tensors, strict=True))
        saved_values = [saved.get(index, value) for index, value in enumerate(context.saved_values)]
        return (
            None,
            None,
            None,
            *_CallerModeInterpreter(context.backward).run(*gradients, *saved_values),
        )


hide_from_dynamo(_UserFunction.backward)


def _select_values(values: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    return [values[index] for index in indices]


class _CallerModeInterpreter(DynamoInterpreter):
    """Skips the two grad mode changes that Dynamo puts around each pass of a user's function."""

    def run_node(self, node: fx.Node) -> Any:
        if node.target is set_grad_enabled:
            mode_changes = node.graph.find_nodes(op="call_function", target=set_grad_enabled)
            if node in (mode_changes[0], mode_changes[-1]):
                return None
        return super().run_node(node)
