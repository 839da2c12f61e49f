"""Gives traced results eager's strides, by running the real op on small example tensors.

Fake tensors infer strides by separate rules. Those are wrong where operands mix layouts and dtypes,
or have a dimension of size 1, whose stride can determine the order of a later result.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spotweld.torch_internals.dispatch import OpOverload, get_schema
from spotweld.torch_internals.tensors import get_example_value, is_known, is_plain, use_real_tensors

# The ops, besides pointwise ones, whose layout follows that of their operands.
_COPYING = """_to_copy empty_like full_like ones_like zeros_like cat stack flip roll tril triu
    _softmax _log_softmax complex polar
    masked_fill masked_scatter floor_divide _native_batch_norm_legit native_batch_norm
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_group_norm"""
_INDEXING = "index index_fill index_copy index_add index_put max_unpool2d"
_PADDING = """constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d"""
# On the CPU their result is contiguous, whatever the layout of the operands.
_CONTIGUOUS = """_standard_gamma isin log_sigmoid_forward nll_loss2d_forward normal poisson
    rrelu_with_noise"""
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
# Sizes shrink to no less than this, so that the strides of dimensions of size 1 still fit between
# one stride and the next.
_MIN_SHRUNK_SIZE = 5


class _TensorSpec(NamedTuple):
    """The tensor metadata that determines a result's strides, as plain integers."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def infer_eager_strides(op: Any, args: Any, kwargs: Mapping[str, Any], result: Tensor) -> Any:
    """Return eager's strides for the fake `result` of `op`, or None if it needs no change."""
    if op in _RESHAPES:
        return _infer_view_strides(args[0], result)
    if _is_always_contiguous(op) and result.is_cpu:
        row_major = [math.prod(result.shape[axis + 1 :]) for axis in range(result.dim())]
        return _keep_if_different(row_major, result)
    if not (_is_layout_propagating(op) and result.dim()):
        return None
    tensors = _collect_tensors((args, kwargs))
    if not all(tensor.is_cpu and is_plain(tensor) for tensor in (result, *tensors)):
        return None
    # A size may depend on data, or an argument may be invalid for the small tensors.
    with contextlib.suppress(IndexError, RuntimeError, TypeError, ValueError):
        specs = [_get_spec(tensor) for tensor in tensors]
        if all(map(_is_row_major, specs)) or 0 in _get_spec(result).shape:
            return None
        small = _shrink_specs(specs)
        with use_real_tensors():
            small_result = _run_small(
                op, args, kwargs, dict(zip(map(id, tensors), small, strict=True))
            )
        strides = _scale_strides(small_result, result, dict(zip(small, tensors, strict=True)))
        return (
            strides if tuple(map(_get_example_size, strides)) != _get_spec(result).strides else None
        )
    return None


def get_memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Return the dimensions of `tensor` from outermost to innermost in memory."""
    strides = tensor.stride() if is_plain(tensor) else ()
    sizes = [
        stride if isinstance(stride, int) else get_example_value(stride) or math.inf
        for stride in strides
    ]
    return tuple(sorted(range(len(sizes)), key=lambda dimension: -sizes[dimension]))


def _infer_view_strides(source: Tensor, result: Tensor) -> list[Any] | None:
    """Return eager's strides for the view `result`, or None if it already has them.

    Eager gives a dimension of size 1 the extent of the next one as its stride.
    """
    ones = [isinstance(size, int) and size == 1 for size in result.shape]
    if not (any(ones) and is_plain(result) and is_known(result.numel() > 0)):
        return None
    strides = list(result.stride())
    extent: Any = source.stride(-1) if source.dim() else 1
    for axis, size in reversed(list(enumerate(result.shape))):
        strides[axis] = extent if ones[axis] else strides[axis]
        extent = strides[axis] * size
    return _keep_if_different(strides, result)


def _keep_if_different(strides: list[Any], result: Tensor) -> list[Any] | None:
    is_same = all(map(is_known, map(operator.eq, strides, result.stride())))
    return None if is_same else strides


@functools.cache
def _is_always_contiguous(op: Any) -> bool:
    is_listed = isinstance(op, OpOverload) and _get_op_name(op) in _CONTIGUOUS.split()
    return is_listed and op.namespace == "aten" and not get_schema(op).returns[0].alias_info


@functools.cache
def _is_layout_propagating(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view:
        return False
    is_listed = (
        _get_op_name(op).removesuffix("_backward") in f"{_COPYING} {_INDEXING} {_PADDING}".split()
    )
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    is_pure = not (is_random or get_schema(op).is_mutable)
    return is_pure and (is_listed or torch.Tag.pointwise in op.tags)


def _get_op_name(op: Any) -> str:
    return str(op).split(".")[1]


def _collect_tensors(arguments: Any) -> list[Tensor]:
    leaves: list[Any] = []
    fx.node.map_aggregate(arguments, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _get_example_size(size: int | torch.SymInt) -> int:
    example = size if isinstance(size, int) else get_example_value(size)
    if example is None:
        raise ValueError(f"the size {size} depends on data")
    return example


def _get_spec(tensor: Tensor) -> _TensorSpec:
    shape, strides = (
        tuple(map(_get_example_size, sizes)) for sizes in (tensor.shape, tensor.stride())
    )
    return _TensorSpec(shape, strides, tensor.dtype)


def _is_row_major(spec: _TensorSpec) -> bool:
    return all(stride == math.prod(spec.shape[n + 1 :]) for n, stride in enumerate(spec.strides))


def _shrink_specs(specs: Sequence[_TensorSpec]) -> list[_TensorSpec]:
    """Return small versions of `specs`, preserving the order of sizes, of strides and of extents.

    An extent is a size times its stride.
    """
    distinct = sorted({size for spec in specs for size in spec.shape})
    sizes = {size: min(size, _MIN_SHRUNK_SIZE + rank) for rank, size in enumerate(distinct)}
    return [_shrink_spec(spec, sizes) for spec in specs]


def _shrink_spec(spec: _TensorSpec, sizes: Mapping[int, int]) -> _TensorSpec:
    dimensions = list(zip(spec.shape, spec.strides, strict=True))
    points, last = {0: 0}, 0
    for point in sorted({1, *spec.strides, *map(operator.mul, spec.shape, spec.strides)}):
        last = points.setdefault(point, last + 1)
        for size in (size for size, stride in dimensions if stride == point):
            points.setdefault(point * size, last * sizes[size])
    shape = tuple(sizes[size] for size in spec.shape)
    return _TensorSpec(shape, tuple(points[stride] for stride in spec.strides), spec.dtype)


def _run_small(op: Any, args: Any, kwargs: Any, specs: Mapping[int, _TensorSpec]) -> _TensorSpec:
    """Run `op` on small tensors, and return its result's spec. `specs` is keyed by operand id."""
    name = _get_op_name(op)
    # A divisor must not be 0, but only 0 is an index into every dimension.
    fill = int(name not in _INDEXING.split())

    def shrink_argument(value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, strides, dtype = specs[id(value)]
            memory = torch.full(
                [1 + sum(map(operator.mul, shape, strides))], fill, dtype=dtype, device="cpu"
            )
            return memory.as_strided(shape, strides)
        return 1 if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value

    args, kwargs = fx.node.map_aggregate((tuple(args), kwargs), shrink_argument)
    if name in _PADDING.split():
        args = (args[0], [min(max(padding, 0), 2) for padding in args[1]], *args[2:])
    elif name.removesuffix("_backward") in _PADDING.split():
        args = (args[1], args[1], [0] * len(args[2]))
    elif name == "native_group_norm":
        batch, channels, *space = args[0].shape
        args = (*args[:3], batch, channels, math.prod(space), 1, args[-1])
    return _get_spec(_collect_tensors(op(*args, **kwargs))[0])


def _scale_strides(
    small_result: _TensorSpec, result: Tensor, operands: Mapping[_TensorSpec, Tensor]
) -> Sequence[Any]:
    """Return the strides of `result`, possibly symbolic, ordered like those of `small_result`."""
    shape = _get_spec(result).shape
    for spec, operand in operands.items():
        if spec[:2] == small_result[:2] and _get_spec(operand).shape == shape:
            return operand.stride()
    strides: list[Any] = [1] * len(shape)
    extent: Any = 1
    for axis in sorted(
        range(len(shape)), key=lambda n: (small_result.strides[n], small_result.shape[n])
    ):
        strides[axis], extent = extent, extent * result.shape[axis]
    return strides
