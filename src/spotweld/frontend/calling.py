"""Wraps a graph's programs into a function for Dynamo to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from spotweld.errors import OverlappingInputsError
from spotweld.frontend.aliases import ViewRebuild
from spotweld.frontend.autograd.function import create_direct_function
from spotweld.frontend.autograd.retracing import DynamoGraph, Run
from spotweld.frontend.compilation import Compiled
from spotweld.torch_internals.dispatch import (
    find_default_autocast_devices,
    is_autocasting,
    is_in_forward_mode,
    wrap_without_autocast,
)
from spotweld.torch_internals.tensors import bump_versions, get_example_value, get_storage_id

Function = Callable[..., Any]
Sharing = list[list[tuple[int, int, int]]]


class Aliasing(NamedTuple):
    """The aliasing among the example values, which the programs do not represent."""

    view_rebuilds: Sequence[ViewRebuild]
    sharing: Sharing | None  # The storage sharing that the programs assume, if any.


def create_callable(compiled: Compiled, source: DynamoGraph, aliasing: Aliasing) -> Function:
    run, module = _create_runner(compiled, source), source.module
    if aliasing.view_rebuilds:
        run = _wrap_with_view_rebuilds(run, aliasing.view_rebuilds)
    if aliasing.sharing is not None:
        run = _wrap_with_alias_guard(run, aliasing.sharing)

    def call(*args: Any) -> Any:
        try:
            # Programs do not support forward-mode gradients.
            if not is_in_forward_mode():
                return run([*args])
        except OverlappingInputsError:
            # The functional graph assumed which inputs share memory; `module` does not.
            pass
        return module(*args)

    devices = find_default_autocast_devices(module)
    return _wrap_with_autocast_guard(call, module, devices) if devices else call


def _wrap_with_autocast_guard(call: Function, eager: Function, devices: set[str]) -> Function:
    """Return a function that runs `eager` instead of `call` if the autocast dtypes have changed.

    Dynamo does not guard on the default dtype for `devices` while autocast is off.
    """
    traced = [*map(torch.get_autocast_dtype, devices)]

    def call_if_dtypes_match(*args: Any) -> Any:
        is_same = [*map(torch.get_autocast_dtype, devices)] == traced
        return call(*args) if is_same else eager(*args)

    return call_if_dtypes_match


def _create_runner(compiled: Compiled, source: DynamoGraph) -> Run:
    """Wrap `compiled` in only the layers that its graph needs, since each adds call overhead."""
    if wrappers := compiled.wrappers:
        return lambda args: wrappers(*args)
    run: Run = compiled.program.run
    if compiled.training:
        run = create_direct_function(compiled.program, compiled.training, source)
    if compiled.overwritten:
        run = _wrap_with_version_bump(run, compiled.overwritten)
    return wrap_without_autocast(run) if is_autocasting() else run


def _wrap_with_version_bump(run: Run, overwritten: Sequence[int]) -> Run:
    def bump_and_run(args: list[Any]) -> Any:
        bump_versions([args[index] for index in overwritten])
        return run(args)

    return bump_and_run


def _wrap_with_view_rebuilds(run: Run, remakes: Sequence[ViewRebuild]) -> Run:
    def run_and_rebuild_views(args: list[Any]) -> Any:
        results = [*run(args)]
        for function, indices in remakes:
            tensors = function(*[results[index] for index in indices])
            for index, tensor in zip(indices, tensors, strict=True):
                results[index] = tensor
        return results

    return run_and_rebuild_views


def get_storage_sharing(args: Sequence[Any]) -> Sharing:
    """Return (index, offset, storage bytes) of the `args` that share memory, grouped by storage.

    AOTAutograd passes each group as the full storage, and guards on none of these values.
    """
    users: dict[int, list[tuple[int, Any, Any]]] = {}
    for index, arg in enumerate(args):
        if isinstance(arg, torch.Tensor) and arg.layout is torch.strided:
            sizes = arg.storage_offset(), arg.untyped_storage().nbytes()
            offset, byte_count = (n if isinstance(n, int) else get_example_value(n) for n in sizes)
            users.setdefault(get_storage_id(arg), []).append((index, offset, byte_count))
    return [group for group in users.values() if len(group) > 1]


def _wrap_with_alias_guard(run: Run, traced: Sharing) -> Run:
    def check_and_run(args: list[Any]) -> Any:
        if get_storage_sharing(args) != traced:
            raise OverlappingInputsError
        return run(args)

    return check_and_run
