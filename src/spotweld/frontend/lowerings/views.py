"""Ops whose results share memory with their operand, and their inverses, which write a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from spotweld.frontend.lowerings.arithmetic import bitcast
from spotweld.frontend.lowerings.registry import Function, Layout, Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.builder import replace_dimension
from spotweld.graph.dtypes import bool_
from spotweld.index.algebra import ceiling_divide, is_in_range, maximum, minimum
from spotweld.index.expr import Index, Indices, hint, multiply_indices, sum_indices
from spotweld.index.shapes import (
    compute_offset,
    get_axes,
    get_contiguous_strides,
    unflatten,
    wrap_index,
)


def register_view(names: str) -> Callable[[Function], Function]:
    """Registers the view ops `names`, and their `_copy` variants."""

    def register(function: Function) -> Function:
        lowers(" ".join(map(get_copy_op_name, names.split())), is_cheap=True)(function)
        return lowers(names, is_view=True)(function)

    return register


def get_copy_op_name(name: str) -> str:
    return name.replace(".", "_copy.") if "." in name else f"{name}_copy"


def get_slice_range(size: Index, start: Any, end: Any, step: Index) -> tuple[Index, Index]:
    """Returns the first index and the length of `[start:end:step]` of a dimension of `size`."""
    first, last = (
        default if bound is None else minimum(maximum(wrap_index(bound, size), 0), size)
        for bound, default in ((start, 0), (end, size))
    )
    return first, ceiling_divide(maximum(last - first, 0), step)


@register_view("alias detach lift_fresh")
def alias(site: Site, x: Value) -> Value:
    return x


@register_view("view.default _unsafe_view _reshape_alias squeeze unsqueeze")
def reshape(site: Site, x: Value, *args: Any) -> Value:
    return x.reshape(site.shape)


@lowers("_neg_view", is_view=True)
def neg_view(site: Site, x: Value) -> Value:
    return -x.widen()


@lowers("view.dtype", keeps_call=True)
def reinterpret(site: Site, x: Value, dtype: Any) -> Value:
    if x.dtype.bytes != site.dtype.bytes or bool_ in (x.dtype, site.dtype):
        raise NotLoweredError(f"cannot bitcast {x.dtype} to {site.dtype} elementwise")
    return bitcast(x, site.dtype)


@register_view("expand")
def expand(site: Site, x: Value, size: Any, implicit: bool = False) -> Value:
    return x.broadcast(site.shape)


@register_view("permute")
def permute(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([x.normalize_dim(dim) for dim in dims])


@register_view("transpose t")
def transpose(site: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {
        x.normalize_dim(first): x.normalize_dim(second),
        x.normalize_dim(second): x.normalize_dim(first),
    }
    return x.permute([swapped.get(dim, dim) for dim in range(x.rank)])


def _compute_slice_index(
    base: Value, view_shape: Indices, dim: int, start: Any, step: Index
) -> Indices:
    dim, axes = base.normalize_dim(dim), get_axes(view_shape)
    first = 0 if start is None else maximum(wrap_index(start, base.shape[dim]), 0)
    return replace_dimension(axes, dim, first + axes[dim] * step)


def _compute_select_index(
    site: Site, base: Value, view_shape: Indices, dim: int, position: Index
) -> Indices:
    assert site.check_index is not None
    dim, axes = base.normalize_dim(dim), get_axes(view_shape)
    return (*axes[:dim], site.check_index(position, base.shape[dim], dim), *axes[dim:])


def _compute_diagonal_index(
    base: Value, view_shape: Indices, shift: Index, first: int, second: int
) -> Indices:
    *others, diagonal_axis = get_axes(view_shape)
    paired = {
        base.normalize_dim(first): diagonal_axis + maximum(-shift, 0),
        base.normalize_dim(second): diagonal_axis + maximum(shift, 0),
    }
    return tuple(paired[n] if n in paired else others.pop(0) for n in range(base.rank))


def _compute_unfold_index(base: Value, view_shape: Indices, dim: int, step: Index) -> Indices:
    *axes, tap = get_axes(view_shape)
    dim = base.normalize_dim(dim)
    return replace_dimension(tuple(axes), dim, axes[dim] * step + tap) if axes else ()


@register_view("slice")
def slice_(
    site: Site, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Index = 1
) -> Value:
    return x.read_at(site.shape, _compute_slice_index(x, site.shape, dim, start, step))


@lowers("narrow_copy", is_cheap=True)
def narrow(site: Site, x: Value, dim: int, start: Index, length: Index) -> Value:
    return slice_(site, x, dim, start)


@register_view("select")
def select(site: Site, x: Value, dim: int, index: Index) -> Value:
    return x.read_at(site.shape, _compute_select_index(site, x, site.shape, dim, index))


@register_view("diagonal")
def diagonal(site: Site, x: Value, shift: Index = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return x.read_at(site.shape, _compute_diagonal_index(x, site.shape, shift, dim1, dim2))


@register_view("unfold")
def unfold(site: Site, x: Value, dim: int, size: Index, step: Index) -> Value:
    return x.read_at(site.shape, _compute_unfold_index(x, site.shape, dim, step))


@register_view("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def split(site: Site, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    dim, start, chunks = x.normalize_dim(dim), sum_indices(()), []
    for layout in site.results:
        chunks.append(x.narrow(dim, start, layout.shape[dim]))
        start += layout.shape[dim]
    return chunks


@register_view("unbind")
def unbind(site: Site, x: Value, dim: int = 0) -> list[Value]:
    return [x.select(x.normalize_dim(dim), position) for position in range(len(site.results))]


def _compute_strided_index(
    owner: Layout, shape: Indices, strides: Indices, start: Index
) -> Indices:
    """Maps each element of the view (`shape`, `strides`, `start`) to an index of dense `owner`."""
    nonunit_dims = [n for n, size in enumerate(owner.shape) if size != 1]
    order = sorted(nonunit_dims, key=lambda n: hint(owner.strides[n]), reverse=True)
    sizes = tuple(owner.shape[n] for n in order)
    position = start + compute_offset(get_axes(shape), tuple(strides))
    is_dense = get_contiguous_strides(sizes) == tuple(owner.strides[n] for n in order)
    if not is_dense or not is_in_range(position, multiply_indices(sizes)):
        raise NotLoweredError("it may reach memory that is not part of its operand")
    index = dict(zip(order, unflatten(position, sizes), strict=True))
    return tuple(index.get(n, 0) for n in range(len(owner.shape)))


@lowers("as_strided", is_view=True)
def as_strided(site: Site, x: Value, size: Any, stride: Any, start: Index | None = None) -> Value:
    assert site.storage is not None
    owner, layout, start = site.storage(start)
    return owner.read_at(site.shape, _compute_strided_index(layout, site.shape, stride, start))


@lowers("as_strided_scatter")
def as_strided_scatter(
    site: Site, x: Value, part: Value, size: Any, stride: Indices, start: Index | None = None
) -> Value:
    start = 0 if start is None else start
    return x.scatter(part, _compute_strided_index(site.result, part.shape, stride, start))


@lowers("slice_scatter", is_cheap=True)
def slice_scatter(
    site: Site,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    if part.shape == x.shape:
        return part
    return x.scatter(part, _compute_slice_index(x, part.shape, dim, start, step))


@lowers("select_scatter", is_cheap=True)
def select_scatter(site: Site, x: Value, part: Value, dim: int, index: Index) -> Value:
    return x.scatter(part, _compute_select_index(site, x, part.shape, dim, index))


@lowers("diagonal_scatter")
def diagonal_scatter(
    site: Site, x: Value, part: Value, shift: Index = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    return x.scatter(part, _compute_diagonal_index(x, part.shape, shift, dim1, dim2))


@lowers("slice_backward")
def slice_backward(site: Site, grad: Value, sizes: Any, *args: Any) -> Value:
    return slice_scatter(site, site.full(0), grad, *args)


@lowers("select_backward")
def select_backward(site: Site, grad: Value, sizes: Any, dim: int, index: Index) -> Value:
    return select_scatter(site, site.full(0), grad, dim, index)


@lowers("diagonal_backward")
def diagonal_backward(site: Site, grad: Value, sizes: Any, *args: Any) -> Value:
    return diagonal_scatter(site, site.full(0), grad, *args)


@lowers("diag_embed")
def diag_embed(site: Site, x: Value, shift: Index = 0, dim1: int = -2, dim2: int = -1) -> Value:
    return diagonal_scatter(site, site.full(0), x, shift, dim1, dim2)


@lowers("unfold_backward")
def unfold_backward(site: Site, grad: Value, sizes: Any, dim: int, size: Any, step: Any) -> Value:
    zeros, dim = site.full(0), dim % max(len(site.shape), 1)
    if site.shape:
        # Eager broadcasts the other dimensions, and PyTorch's expansion of istft relies on that.
        grad = grad.broadcast(
            (*replace_dimension(site.shape, dim, grad.shape[dim]), grad.shape[-1])
        )
    return zeros.scatter(grad, _compute_unfold_index(zeros, grad.shape, dim, step), "add")
