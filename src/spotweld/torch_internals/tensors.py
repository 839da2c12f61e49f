"""Tensors, fake tensors and symbolic sizes."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

pytree = torch.utils._pytree
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
is_view = torch.Tensor._is_view
bump_versions = torch._C._increment_version


def get_expression(size: int | torch.SymInt) -> Any:
    return size if isinstance(size, int) else size.node.expr


def get_example_value(size: torch.SymInt) -> int | None:
    """Returns the value that `size` had when traced, or None if it depends on data."""
    example: int | None = size.node.hint
    return example


def get_value_range(size: torch.SymInt) -> tuple[float, float]:
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    low, high = (int(end) if end.is_Integer else float(end) for end in (bounds.lower, bounds.upper))
    return low, high


def get_guarded_factor(size: torch.SymInt) -> int:
    """Returns the largest integer that the program's guards already prove to divide `size`."""
    factors = (
        _find_implied_factor(guard.expr, size.node.expr) for guard in size.node.shape_env.guards
    )
    return math.lcm(*factors) if size.node.hint is not None else 1


def _find_implied_factor(condition: Any, size: Any) -> int:
    """Returns an integer that divides `size` if `condition` holds. Both are sympy expressions."""
    kind = type(condition).__name__
    if kind in ("And", "Or"):
        factors = [_find_implied_factor(operand, size) for operand in condition.args]
        return math.lcm(*factors) if kind == "And" else math.gcd(*factors)
    for left, right in (condition.args, condition.args[::-1]) if kind == "Equality" else ():
        factor = right.as_coeff_Mul()[0] if left == size and right.is_integer else None
        if right == 0 and type(left).__name__ in ("Mod", "PythonMod") and left.args[0] == size:
            factor = left.args[1]
        if factor is not None and factor.is_Integer and factor > 0:
            return int(factor)
    return 1


def is_known(condition: bool | torch.SymBool) -> bool:
    """Returns whether `condition` is true for all sizes, without adding a guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def is_plain(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` has strided memory that holds its values, with no lazy negation."""
    return has_strided_memory(tensor) and not tensor.is_neg()


def has_strided_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor._is_zerotensor())


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    """Returns whether `tensor` has a custom `__torch_dispatch__`, and so may have no memory."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_expanded(tensor: torch.Tensor) -> bool:
    """Returns whether several elements of `tensor` provably have the same address."""
    if not is_plain(tensor) or is_known(tensor.numel() == 0):
        return False
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return any(is_known(stride == 0) and not is_known(size == 1) for size, stride in pairs)


def get_storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def get_suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


def get_version_count(tensor: torch.Tensor) -> int:
    """Returns the count of in-place ops on `tensor` and its views."""
    return 0 if tensor.is_inference() else tensor._version


def get_base(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor whose history `tensor` shares as a view, or else `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def share_version_counter(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether autograd counts a write to `first` as a write to `second`."""
    if first.is_inference() or second.is_inference():
        return True
    version = second._version
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(first):
        bump_versions([first])
        return second._version != version


def create_tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns a native check for the types, layouts, devices, requires_grad and dispatch state."""
    if len(set(map(id, tensors))) < len(tensors):
        # One guard fails whenever it is given a tensor twice.
        tests = [create_tensor_guard([tensor]) for tensor in tensors]
        return lambda *arguments: all(map(operator.call, tests, arguments))
    guards: Any = torch._C._dynamo.guards
    sizes, strides = (
        [[*tensor.shape] for tensor in tensors],
        [[*tensor.stride()] for tensor in tensors],
    )
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guard.check  # type: ignore[no-any-return]


def is_fake(value: Any) -> bool:
    return type(value) is torch._subclasses.FakeTensor


def get_fake_mode(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    mode: contextlib.AbstractContextManager[Any] = tensor.fake_mode
    return mode


def detect_fake_mode(examples: Sequence[Any]) -> Any:
    """Returns the fake mode that Dynamo gives its backend, or that of `examples`, or a new one."""
    return torch._guards.detect_fake_mode(examples) or torch._subclasses.FakeTensorMode()


def has_symbols(fake_mode: Any) -> bool:
    return bool(fake_mode.shape_env and fake_mode.shape_env.var_to_range)


def has_only_size_symbols(fake_mode: Any) -> bool:
    """Returns whether no symbol of `fake_mode` is a float or depends on data."""
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    symbols = fake_mode.shape_env.var_to_range if fake_mode.shape_env else ()
    return all(symbol_is_type(symbol, SymT.SIZE) for symbol in symbols)


def get_symbolic_examples(examples: Sequence[Any], fake_mode: Any) -> Sequence[Any] | None:
    """Dynamo's example inputs, with the symbolic sizes that it gave them.

    None if it does not know one of the tensors, as when a backend around ours has copied them.
    """
    if not has_symbols(fake_mode):
        return examples
    tracing = torch._guards.TracingContext.try_get()
    symbolic_examples = []
    for example in examples:
        if isinstance(example, torch.SymInt) or is_fake(example):
            symbolic_examples.append(example)
        elif tracing and (context := tracing.tensor_to_context.get(example)):
            source = context.tensor_source
            symbolic_examples.append(
                fake_mode.from_tensor(example, symbolic_context=context, source=source)
            )
        else:
            return None
    return symbolic_examples


def use_real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Lets ops run for real while fake tensors are being traced."""
    return torch.utils._python_dispatch._disable_current_modes()


def get_data_dependent_errors() -> tuple[type[Exception], ...]:
    fakes = torch._subclasses.fake_tensor
    return fakes.DataDependentOutputException, fakes.DynamicOutputShapeException
