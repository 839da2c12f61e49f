"""Operators, their Python kernels, and the modes that they run under."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad

Kernel = Callable[..., Any]
_DEVICES = ("cpu", "cuda")

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
HigherOrderOperator = torch._ops.HigherOrderOperator
OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
disable_autocast = torch._C._DisableAutocast
is_autocasting = torch._C._is_any_autocast_enabled
disable_torch_function = torch._C.DisableTorchFunction
# Its `_current_level` is negative unless tensors may carry forward-mode gradients.
FORWARD_AD_TEST = "forward_ad._current_level >= 0"


def find_default_autocast_devices(module: torch.fx.GraphModule) -> set[str]:
    """Returns the device types for which `module` enables autocast without naming a dtype."""
    graphs = (
        submodule.graph
        for submodule in module.modules()
        if isinstance(submodule, torch.fx.GraphModule)
    )
    enter = torch.amp.autocast_mode._enter_autocast
    entries = (
        node.args for graph in graphs for node in graph.find_nodes(op="call_function", target=enter)
    )
    return {str(device) for device, dtype, is_on, *_ in entries if is_on and dtype is None}


def wrap_without_autocast(function: Kernel) -> Kernel:
    """Wraps `function` to run without autocast: a traced graph already has its casts."""

    def run(*args: Any) -> Any:
        with disable_autocast():
            return function(*args)

    return run


class ForwardModes:
    """The current modes that choose a forward pass's ops, for tracing it again later."""

    def __init__(self) -> None:
        self.grad, _, *self._casts = get_mode_state()
        self._attention = torch.nn.attention._cur_sdpa_kernel_backends()

    @contextlib.contextmanager
    def restore_modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(torch.nn.attention.sdpa_kernel(self._attention))
            for device, dtype in zip(_DEVICES, self._casts, strict=True):
                if dtype:
                    stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield


def get_schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def get_operator_name(op: Any) -> str:
    """Returns the path of `op` under torch.ops."""
    is_higher_order = isinstance(op, HigherOrderOperator)
    return f"higher_order.{op.name()}" if is_higher_order else str(op)


def get_torch_decompositions(ops: Sequence[Any]) -> dict[Any, Kernel]:
    return dict(torch._decomp.get_decompositions(ops))


def is_composite(op: OpOverload) -> bool:
    """Returns whether PyTorch decomposes `op` into other ops, which are all that a trace shows."""
    return bool(op._can_decompose())


def get_torch_python_kernel(op: OpOverload) -> Kernel:
    """Returns PyTorch's Python function that replaces the composite `op` during tracing."""
    kernel: Kernel = op.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]
    return kernel


def wrap_with_native_fallback(op: OpOverload, kernel: Kernel) -> Kernel:
    """Wraps `kernel` so that, if it returns NotImplemented, `op` expands as it does in eager."""

    def expand(*args: Any, **kwargs: Any) -> Any:
        if (result := kernel(*args, **kwargs)) is not NotImplemented:
            return result
        return call_native_kernel(op, *args, **kwargs)

    return expand


def call_native_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Expand the composite `op` by its C++ kernel, whatever Python kernel it has."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def find_composite_kernel(op: Any) -> Kernel | None:
    """Returns the decomposition of `op` that autograd would apply but inference mode bypasses."""
    return op.decompose if isinstance(op, OpOverload) and _has_composite_kernel(op) else None


@functools.cache
def _has_composite_kernel(op: OpOverload) -> bool:
    if not (torch._C._dispatch_has_kernel(op.name()) and is_composite(op)):
        return False
    hides_effects = torch.Tag.maybe_aliasing_or_mutating in op.tags or "batch_norm" in op.name()
    return hides_effects or not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CPU")


def use_python_dispatcher() -> contextlib.AbstractContextManager[Any]:
    """Enables the Python kernels that tracing uses in place of some composite ops."""
    return torch._C._EnablePythonDispatcher()


def is_in_forward_mode() -> bool:
    """Whether tensors may carry forward-mode gradients."""
    return forward_ad._current_level >= 0


def is_in_transform() -> bool:
    """Returns whether a torch.func transform is active."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_intercepted(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a mode, a transform or a subclass has to see each op."""
    is_subclassed = any(
        type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors
    )
    return is_in_transform() or is_subclassed or torch._C._len_torch_dispatch_stack() > 0


def get_mode_state() -> tuple[Any, ...]:
    """Returns the grad, inference and autocast modes, which a graph can switch."""
    casts = [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in _DEVICES
    ]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *casts


def get_saved_tensor_hooks() -> Sequence[Any]:
    """Returns the active saved-tensor hooks. Those that are graphs become part of the trace."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
