"""The argument checks that eager's kernels make and their fake kernels leave out.

A check takes the op's arguments by their schema names, and returns whether eager accepts them.
Comparing symbolic sizes adds a guard, so the result holds for every call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from spotweld.torch_internals.dispatch import find_composite_kernel, get_schema

aten = torch.ops.aten
Check = Callable[..., bool]
Decomposition = Callable[..., Any]

# By op name, each check with the requirement that its error states.
_CHECKS: dict[str, list[tuple[Check, str]]] = {}
_INDEX_DTYPES = torch.int32, torch.int64
_MASK_DTYPES = torch.bool, torch.uint8


class InvalidArgumentError(RuntimeError):
    """An op has arguments that eager PyTorch rejects."""


def add_argument_checks(table: dict[Any, Decomposition]) -> dict[Any, Decomposition]:
    """Return a copy of the decomposition `table` in which ops check their arguments first."""
    checked = dict(table)
    for name in filter(functools.partial(hasattr, aten), _CHECKS):
        packet = getattr(aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if find_composite_kernel(op) is None:
                checked[op] = functools.partial(_check_and_decompose, op, table.get(op))
    return checked


def _check_and_decompose(
    op: Any, decompose: Decomposition | None, *args: Any, **kwargs: Any
) -> Any:
    check_arguments(op, args, kwargs)
    return decompose(*args, **kwargs) if decompose else NotImplemented


def check_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raises InvalidArgumentError if eager would reject this call of the overload `op`."""
    parameters = get_schema(op).arguments
    arguments = {parameter.name: parameter.default_value for parameter in parameters}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    for check, requirement in _CHECKS.get(op.overloadpacket.__name__, ()):
        if not check(args[0], **{name: arguments[name] for name in [*arguments][1:]}):
            raise InvalidArgumentError(f"{op} requires {requirement}")


def _register_check(names: str, requirement: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        for name in names.split():
            _CHECKS.setdefault(name, []).append((check, requirement))
        return check

    return register


def _is_cpu_tensor(value: Any) -> bool:
    """Return whether `value` is a CPU tensor. Kernels for other devices accept other dtypes."""
    return isinstance(value, Tensor) and value.is_cpu


def _guard_condition(condition: bool | torch.SymBool) -> bool:
    """Guard on `condition` and return it. On a data-dependent size, assert it at run time."""
    holds = guard_or_true(condition)
    if holds and not guard_or_false(condition):
        aten._assert_scalar(condition, f"the sizes of an op's operands must satisfy {condition}")
    return holds


def _is_same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(_guard_condition(a == b) for a, b in pairs)


def _can_expand(shape: Sequence[Any], target: Sequence[Any]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(
        guard_or_false(a == 1) or _guard_condition(a == b) for a, b in pairs
    )


def _get_tensors(*values: Any) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


@_register_check(
    """_adaptive_avg_pool2d _adaptive_avg_pool3d _log_softmax _logcumsumexp _prelu_kernel
    _safe_softmax _softmax adaptive_max_pool2d adaptive_max_pool3d binary_cross_entropy celu elu
    frac gelu glu grid_sampler_2d grid_sampler_3d hardshrink hardsigmoid hardswish huber_loss
    log_sigmoid_forward logcumsumexp mish nll_loss_forward silu soft_margin_loss softplus""",
    "a floating-point input",
)
def _is_floating_point(x: Any, /, **_: Any) -> bool:
    return not _is_cpu_tensor(x) or x.is_floating_point() or x.is_complex() or x.numel() == 0


@_register_check(
    "addcdiv hypot lerp logaddexp logaddexp2 smooth_l1_loss std var", "a floating-point operand"
)
def _has_floating_point(x: Any, /, **others: Any) -> bool:
    return any(map(_is_floating_point, [x, *_get_tensors(*others.values())]))


@_register_check(
    """abs addmm addmv argmax argmin avg_pool2d avg_pool3d bmm ceil dot floor median mm mv
    max_pool2d_with_indices max_pool3d_with_indices nanmedian relu round threshold trunc vdot""",
    "an input that is not bool",
)
def _is_not_bool(x: Any, /, **_: Any) -> bool:
    return not _is_cpu_tensor(x) or x.dtype is not torch.bool or x.numel() == 0


@_register_check(
    """_cdist_forward binary_cross_entropy complex grid_sampler_2d grid_sampler_3d heaviside
    linalg_cross polar""",
    "its first two operands to have one dtype",
)
def _has_one_dtype(x: Any, /, **others: Any) -> bool:
    second = next(iter(others.values()))
    return not _is_cpu_tensor(x) or x.dtype is second.dtype


@_register_check("complex polar", "`out` to have the complex dtype of its operands")
def _has_complex_out(x: Tensor, /, out: Tensor | None = None, **_: Any) -> bool:
    return out is None or (out.is_complex() and out.dtype.to_real() is x.dtype)


@_register_check("aminmax", "`out` to have the dtype of the input")
def _has_matching_outs(x: Tensor, /, **others: Any) -> bool:
    return all(out.dtype is x.dtype for out in _get_tensors(*others.values()))


@_register_check("take", "`out` to be no operand")
def _has_distinct_out(x: Tensor, /, index: Tensor, out: Tensor | None = None) -> bool:
    return out is not x and out is not index


@_register_check("_log_softmax _softmax select_scatter slice_scatter sort", "`dim` to be in range")
def _has_dimension(x: Any, /, dim: Any = None, **_: Any) -> bool:
    return not isinstance(dim, int) or -max(x.dim(), 1) <= dim < max(x.dim(), 1)


@_register_check("select_scatter", "`src` to have the shape of the slice at `index`")
def _has_selection_shape(x: Tensor, /, src: Tensor, dim: int, index: Any, **_: Any) -> bool:
    shape = list(x.shape)
    size = shape.pop(dim)
    is_static = isinstance(index, int) and isinstance(size, int)
    return _is_same_shape(src.shape, shape) and (not is_static or -size <= index < size)


@_register_check("slice_scatter", "a positive `step`, and `src` to have the shape of the slice")
def _has_slice_shape(x: Tensor, /, src: Tensor, dim: int, **bounds: Any) -> bool:
    shape, (start, end, step) = list(x.shape), (bounds[name] for name in ("start", "end", "step"))
    if src.dim() != x.dim() or not guard_or_true(step > 0):
        return False
    is_static = all(isinstance(value, int | None) for value in (shape[dim], start, end, step))
    shape[dim] = len(range(shape[dim])[start:end:step]) if is_static else src.size(dim)
    return _is_same_shape(src.shape, shape)


@_register_check("addmm addmv", "the addend to broadcast to the product")
def _can_broadcast_addend(x: Tensor, /, **others: Any) -> bool:
    left, right, *_ = _get_tensors(*others.values())
    return _can_expand(x.shape, (*left.shape[:1], *right.shape[1:]))


@_register_check("soft_margin_loss", "`target` to broadcast to the input")
def _can_broadcast_target(x: Tensor, /, target: Tensor, **_: Any) -> bool:
    return _can_expand(target.shape, x.shape)


@_register_check("smooth_l1_loss", "a `beta` that is not negative")
def _has_valid_beta(x: Tensor, /, beta: Any, **_: Any) -> bool:
    return bool(beta >= 0)


@_register_check("mvlgamma", "`p` to be at least 1")
def _has_valid_order(x: Tensor, /, p: int, **_: Any) -> bool:
    return p >= 1


@_register_check("bucketize", "1-d `boundaries`")
def _has_flat_boundaries(x: Any, /, boundaries: Tensor, **_: Any) -> bool:
    return boundaries.dim() == 1


@_register_check("convolution", "a positive `dilation`")
def _has_positive_dilation(x: Tensor, /, dilation: Sequence[Any], **_: Any) -> bool:
    return all(guard_or_true(step > 0) for step in dilation) or x.numel() == 0


_NORMS = """_native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_group_norm"""
_NORM_PARAMETERS = "weight", "bias", "running_mean", "running_var"


@_register_check(
    f"{_NORMS} native_layer_norm", "parameters of the input's dtype, or all of float32"
)
def _has_norm_dtypes(x: Tensor, /, **others: Any) -> bool:
    dtypes = {tensor.dtype for tensor in _get_tensors(*map(others.get, _NORM_PARAMETERS))}
    is_mixed = x.element_size() == 2 and dtypes == {torch.float32}
    return not x.is_cpu or dtypes <= {x.dtype} or is_mixed


@_register_check(_NORMS, "parameters with one element for each channel")
def _has_channel_parameters(x: Tensor, /, **others: Any) -> bool:
    parameters = _get_tensors(*map(others.get, _NORM_PARAMETERS))
    return all(_is_same_shape([tensor.numel()], x.shape[1:2]) for tensor in parameters)


@_register_check(
    "index_add index_copy index_fill index_select", "an integer `index` of at most 1-d"
)
def _has_index_vector(x: Tensor, /, index: Tensor, **_: Any) -> bool:
    return index.dtype in _INDEX_DTYPES and index.dim() <= 1


@_register_check("index_add index_copy put", "`source` to have the dtype of the input")
def _has_source_dtype(x: Tensor, /, source: Tensor, **_: Any) -> bool:
    return source.dtype is x.dtype


@_register_check(
    "index_add index_reduce", "`source` to have the shape of the input, with a slice for each index"
)
def _has_slice_per_index(x: Tensor, /, dim: int, index: Tensor, source: Tensor, **_: Any) -> bool:
    shape = list(x.shape) or [1]
    shape[dim] = index.numel()
    return _is_same_shape(source.shape or [1], shape)


@_register_check("put", "an int64 `index` with as many elements as `source`")
def _has_element_per_index(x: Tensor, /, index: Tensor, source: Tensor, **_: Any) -> bool:
    return index.dtype is torch.int64 and _is_same_shape([index.numel()], [source.numel()])


@_register_check("index_put", "`values` to have the dtype of the input")
def _has_values_dtype(x: Tensor, /, values: Tensor, **_: Any) -> bool:
    """A single value may be converted, as `masked_fill` converts it."""
    return values.dtype is x.dtype or _is_same_shape([values.numel()], [1])


@_register_check("index_put", "integer indices, or masks of the shape that they index")
def _has_valid_indices(x: Tensor, /, indices: Sequence[Tensor | None], **_: Any) -> bool:
    dimension = 0
    for index in indices:
        if index is not None and index.dtype in _MASK_DTYPES:
            if not _is_same_shape(index.shape, x.shape[dimension : dimension + index.dim()]):
                return False
            dimension += index.dim()
        elif index is None or index.dtype in _INDEX_DTYPES:
            dimension += 1
        else:
            return False
    return True


@_register_check("index_put", "`values` to broadcast to the indexed elements")
def _can_broadcast_values(
    x: Tensor, /, indices: Sequence[Tensor | None], values: Tensor, **_: Any
) -> bool:
    if any(index.dtype in _MASK_DTYPES for index in _get_tensors(*indices)):
        return True
    shape = aten.index(x.detach(), indices).shape
    return _can_expand(values.shape, [*[1] * values.dim(), *shape])


@_register_check("bincount", "`weights` to have the shape of the input")
def _has_weight_per_element(x: Tensor, /, weights: Tensor | None, **_: Any) -> bool:
    return weights is None or _is_same_shape(weights.shape, x.shape)


@_register_check("diagonal_scatter", "`src` to have the shape of the diagonal")
def _has_diagonal_shape(
    x: Tensor, /, src: Tensor, offset: int, dim1: int, dim2: int, **_: Any
) -> bool:
    return _is_same_shape(src.shape, x.detach().diagonal(offset, dim1, dim2).shape)


@_register_check("kthvalue median mode nanmedian", "dimension `dim` not to be empty")
def _has_elements_along(x: Tensor, /, dim: int | None = None, **_: Any) -> bool:
    return dim is None or x.dim() == 0 or _guard_condition(x.size(dim) > 0)


@_register_check("max min", "dimension `dim` not to be empty")
def _has_extremum_along(x: Tensor, /, dim: int | None = None, **_: Any) -> bool:
    """A symbolic size is checked by the kernel, which does not run if the result is empty too."""
    return dim is None or x.dim() == 0 or not guard_or_false(x.size(dim) == 0)


@_register_check("convolution", "a kernel that is not empty")
def _has_taps(x: Tensor, /, weight: Tensor, **_: Any) -> bool:
    return all(_guard_condition(size > 0) for size in weight.shape[2:]) or _guard_condition(
        x.numel() == 0
    )
