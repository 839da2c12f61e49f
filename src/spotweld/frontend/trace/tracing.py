"""spotweld.trace: a recording of a function, called with no Dynamo in the way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotweld.errors import TraceError
from spotweld.frontend.backend import compile_graph_module
from spotweld.frontend.calling import Function
from spotweld.frontend.capture.recorder import create_fake_like, is_ordinary
from spotweld.frontend.trace.capturing import capture
from spotweld.frontend.trace.dispatch import DispatchWriter, raise_mismatch
from spotweld.frontend.trace.interception import Capture
from spotweld.torch_internals.dispatch import (
    disable_autocast,
    get_mode_state,
    is_autocasting,
    is_intercepted,
)
from spotweld.torch_internals.dynamo import compile_lock, hide_from_dynamo
from spotweld.torch_internals.patches import disable_rng_state_restore
from spotweld.torch_internals.tensors import create_tensor_guard, detect_fake_mode


def trace(function: Function, *example_args: Any) -> Function:
    """Compiles `function` for arguments like these, and returns what to call in its place.

    Arguments may be nested lists, tuples and dicts, and the function may modify their tensors;
    tracing itself changes nothing. Tensors that it closes over are held by reference, and Python
    values are frozen. Whatever a recording cannot honour raises TraceError, now or when called.
    """
    with compile_lock():
        captured = capture(function, example_args)
        with torch.inference_mode(False), torch.no_grad(), disable_autocast():
            with detect_fake_mode(captured.inputs):
                examples = [
                    create_fake_like(tensor).requires_grad_(False) for tensor in captured.inputs
                ]
            with disable_rng_state_restore():
                run = compile_graph_module(captured.module, examples)
    writer = DispatchWriter(captured, function, example_args)
    slow_path = _SlowPath(function, captured, writer.labels, run)
    dispatch = writer.link(slow_path, slow_path.fast_paths)
    hide_from_dynamo(dispatch)
    return functools.update_wrapper(dispatch, function, ("__name__", "__qualname__", "__doc__"), ())


class _FastPath(NamedTuple):
    """Tensors that pass the native `test` match ones already validated for `run`."""

    test: Callable[..., bool]
    run: Function | None


class _SlowPath:
    """Runs the full checks whenever the tensors or the modes differ from the previous call's."""

    def __init__(self, function: Function, captured: Capture, labels: list[str], run: Function):
        self._function, self._module, self._run = function, captured.module, run
        self._layouts, self._labels = list(map(_get_layout, captured.inputs)), labels
        self._casts = get_mode_state()[2:]
        # For each pattern of `requires_grad` among the inputs: whether a result needs a gradient.
        self._has_gradient = {}
        if torch.is_grad_enabled():
            self._has_gradient[_get_requires_grad_flags(captured.inputs)] = captured.has_gradient
        # The most recently validated call, with grad mode off and on.
        self.fast_paths = [_FastPath(lambda *_: False, None)] * 2

    def __call__(self, args: tuple[Any, ...], *tensors: Any) -> Any:
        for label, tensor, traced in zip(self._labels, tensors, self._layouts, strict=True):
            _check_tensor(label, tensor, traced)
        if get_mode_state()[2:] != self._casts:
            raise TraceError("autocast is not as it was when the function was traced.")
        run = self._run
        if is_intercepted(tensors) or not all(map(is_ordinary, tensors)):
            run = self._module
        if torch.is_grad_enabled() and any(_get_requires_grad_flags(tensors)):
            self._check_gradient(args, tensors)
            run = torch.no_grad()(run)
        if is_autocasting():
            with disable_autocast():
                return run(*tensors)
        if not is_intercepted(tensors):
            self.fast_paths[torch.is_grad_enabled()] = _FastPath(create_tensor_guard(tensors), run)
        return run(*tensors)

    def _check_gradient(self, args: tuple[Any, ...], tensors: Sequence[Tensor]) -> None:
        requirements = _get_requires_grad_flags(tensors)
        if requirements not in self._has_gradient:
            with compile_lock():
                self._has_gradient[requirements] = capture(self._function, args).has_gradient
        if self._has_gradient[requirements]:
            raise TraceError(
                f"{self._labels[requirements.index(True)]} requires grad, and the gradient would "
                "be lost. Call under torch.no_grad(), or train through torch.compile."
            )


def _get_requires_grad_flags(tensors: Sequence[Tensor]) -> tuple[bool, ...]:
    return tuple(tensor.requires_grad for tensor in tensors)


def _get_layout(tensor: Tensor) -> dict[str, Any]:
    layout = {name: getattr(tensor, name) for name in ("layout", "shape", "dtype", "device")}
    return layout | {"stride": tensor.stride() if tensor.layout is torch.strided else ()}


def _check_tensor(label: str, tensor: Any, traced: dict[str, Any]) -> None:
    if not isinstance(tensor, Tensor):
        raise_mismatch(f"the type of {label}", type(tensor).__name__, "Tensor")
    actual = _get_layout(tensor)
    # A stride is irrelevant if its dimension has size 1, or the tensor is empty.
    strides = zip(traced["shape"], actual["stride"], traced["stride"], strict=False)
    if not tensor.numel() or all(size == 1 or new == old for size, new, old in strides):
        actual["stride"] = traced["stride"]
    for name, expected in traced.items():
        if actual[name] != expected:
            raise_mismatch(f"the {name} of {label}", actual[name], expected)
