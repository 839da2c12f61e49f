"""What copying a user's objects needs to know about PyTorch's registries and tensor types."""

from __future__ import annotations

from typing import Any

import torch


def cast_to_subclass(tensor: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    """Returns `tensor` as a `kind`, sharing memory. `as_subclass` would make a view."""
    return tensor if type(tensor) is kind else torch.Tensor._make_subclass(kind, tensor)


def is_pytree_node(kind: type) -> bool:
    return kind in torch.utils._pytree.SUPPORTED_NODES


def is_known_to_dynamo(value: Any) -> bool:
    """Returns whether Dynamo recognises `value` by identity, as after `allow_in_graph`."""
    from torch._dynamo import trace_rules

    return trace_rules.is_callable_allowed(value) or trace_rules.is_callable_disallowed(value)


def unwrap_compiled(function: Any) -> Any:
    """Returns what `function` wraps if it is a result of `torch.compile`, or else `function`."""
    from torch._dynamo.eval_frame import innermost_fn

    return function if getattr(function, "_torchdynamo_disable", False) else innermost_fn(function)
