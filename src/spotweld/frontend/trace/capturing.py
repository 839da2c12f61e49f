"""Captures the graph of a function for `trace`, and verifies that it has all its effects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld.errors import TraceError
from spotweld.frontend.trace.interception import Capture, run_on_fakes
from spotweld.frontend.trace.objects import SCALARS, walk_references
from spotweld.frontend.trace.rehearsal import DryRunCopier, capture_state, describe_first_change
from spotweld.torch_internals.tensors import is_fake, pytree


def capture(function: Callable[..., Any], args: tuple[Any, ...]) -> Capture:
    """Run `function` twice: on a deep copy to detect side effects, and then on the originals.

    The graph comes from the second run, since code can distinguish a copy by its identity. If the
    runs differ, either that happened, which a third run shows, or the function reads changing state
    that could not be copied, such as a clock or a file.
    """
    dry_capture = _capture_dry_run(function, args)
    # Without a dry run, side effects can only be detected after they happen.
    states = (
        []
        if dry_capture
        else [capture_state(value) for value in walk_references([function, args], {})]
    )
    captured = run_on_fakes(function, args)
    if change := describe_first_change(states):
        raise TraceError(change)
    _check_generators(captured, [function, args])
    expected = _describe_capture(captured)
    is_repeated = dry_capture and _describe_capture(dry_capture) == expected
    if not is_repeated and _describe_capture(run_on_fakes(function, args)) != expected:
        raise TraceError(
            "the function does something else on each call. It may read a clock, a file "
            "or a random generator."
        )
    return captured


def _capture_dry_run(function: Callable[..., Any], args: tuple[Any, ...]) -> Capture | None:
    """Capture `function` on a deep copy. Return None if it raised without any side effect.

    It may still succeed on the originals.
    """
    dry_run = DryRunCopier()
    try:
        dry_capture = run_on_fakes(function, args, dry_run.copy_value)
    except Exception as error:
        if isinstance(error, TraceError) or dry_run.describe_side_effect():
            raise
        return None
    if effect := dry_run.describe_side_effect():
        raise TraceError(effect)
    return dry_capture


def _check_generators(captured: Capture, roots: list[Any]) -> None:
    roots = [*roots, torch.default_generator, *torch.cuda.default_generators]
    reachable_ids = set(map(id, walk_references(roots, {}))) if captured.generators else set()
    if not reachable_ids.issuperset(map(id, captured.generators)):
        raise TraceError("the function makes a torch.Generator. Make it once, outside.")


def _describe_capture(captured: Capture) -> list[Any]:
    """Return a summary that is equal for captures that apply the same ops to the same tensors."""

    def format_value(value: Any) -> str:
        return repr(value) if isinstance(value, (*SCALARS, fx.Node)) else type(value).__name__

    nodes = captured.module.graph.nodes
    tensors = [implicit.tensor for implicit in captured.implicit_inputs]
    return [
        [
            (node.target, fx.node.map_aggregate((node.args, node.kwargs), format_value))
            for node in nodes
        ],
        [tensor.data_ptr() for tensor in tensors if tensor is not None and not is_fake(tensor)],
        [repr(constant.tolist()) for constant in captured.constants],
        list(map(format_value, pytree.tree_leaves(captured.result))),
    ]
