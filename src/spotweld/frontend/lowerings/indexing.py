"""Reads and writes at indices that come from data. Every such index is checked."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from spotweld.frontend.lowerings.registry import Site, lowers, promote_dtypes
from spotweld.frontend.lowerings.values import (
    NotLoweredError,
    Operand,
    Position,
    Value,
    broadcast_shapes,
)
from spotweld.graph.dtypes import bool_, int64, uint8
from spotweld.graph.folds import get_identity
from spotweld.graph.nodes import Failure
from spotweld.index.expr import Index, Indices, get_lower_bound, get_upper_bound, multiply_indices
from spotweld.index.shapes import get_axes

_FOLDS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_FOLDS |= {"add": "add", "multiply": "mul"}


class Address(NamedTuple):
    """For each element of `shape`, a position in another array, and whether that was in range."""

    shape: Indices
    positions: Sequence[Position]
    valid: Value


def check_indices(
    index: Value,
    extent: Index,
    kind: type[Exception] = IndexError,
    wraps: bool = False,
    dim: int | None = None,
) -> tuple[Value, Value]:
    """Returns `index` made safe for `extent`, and a mask of the elements that were in range.

    With `wraps`, a negative index counts from the end. `kind` and `dim` describe the exception that
    an out-of-range index raises.
    """
    if get_lower_bound(extent) < 1:
        raise NotLoweredError("it indexes a dimension that may be empty")
    index = index.cast(int64)
    if wraps:
        index = (index < 0).where(index + extent, index)
    valid = index.apply("within", extent)
    dimension_text = "a dimension" if dim is None else f"dimension {dim}"
    index_field = "{unwrapped}" if wraps else "{index}"
    failure = Failure(
        kind, f"index {index_field} is out of bounds for {dimension_text} with size {{size}}"
    )
    return valid.require_index(index, extent, failure), valid


def ensure_1d(x: Value) -> Value:
    return x if x.shape else x.reshape((1,))


def make_slice_address(
    x: Value, dim: int, index: Value, kind: type[Exception] = IndexError, wraps: bool = False
) -> Address:
    """Addresses slices of `x` along `dim`, which the dimensions of `index` replace."""
    dim = x.normalize_dim(dim)
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    position, valid = (
        v.expand_rank(dim, len(shape)) for v in check_indices(index, x.shape[dim], kind, wraps, dim)
    )
    axes = get_axes(shape)
    return Address(shape, (*axes[:dim], position, *axes[dim + index.rank :]), valid)


def _make_element_address(x: Value, dim: int, index: Value) -> Address:
    """Addresses one element of `x` per element of `index`, which gives its position along `dim`."""
    dim, axes = x.normalize_dim(dim), get_axes(index.shape)
    position, valid = check_indices(index, x.shape[dim], RuntimeError, dim=dim)
    return Address(index.shape, (*axes[:dim], position, *axes[dim + 1 :]), valid)


def _make_advanced_address(x: Value, indices: Sequence[Value | None]) -> Address:
    """NumPy's advanced indexing: the dimensions of `indices` go first unless they are adjacent."""
    index_by_dim = {n: index for n, index in enumerate(indices) if index is not None}
    if any(index.dtype in (bool_, uint8) for index in index_by_dim.values()):
        raise NotLoweredError("a mask selects a number of elements that depends on data")
    common = broadcast_shapes(*(index.shape for index in index_by_dim.values()))
    first = min(index_by_dim) if max(index_by_dim) - min(index_by_dim) < len(index_by_dim) else 0
    unindexed_sizes = [size for n, size in enumerate(x.shape) if n not in index_by_dim]
    shape = (*unindexed_sizes[:first], *common, *unindexed_sizes[first:])
    axes = [*get_axes(shape)[:first], *get_axes(shape)[first + len(common) :]]
    # Eager's message counts only the dimensions that have an index.
    lookups = {
        n: [
            value.expand_rank(first + len(common) - index.rank, len(shape))
            for value in check_indices(index, x.shape[n], wraps=True, dim=ordinal)
        ]
        for ordinal, (n, index) in enumerate(index_by_dim.items())
    }
    positions = [lookups[n][0] if n in index_by_dim else axes.pop(0) for n in range(x.rank)]
    valid = functools.reduce(operator.and_, (valid for _, valid in lookups.values()))
    return Address(shape, positions, valid)


def read(x: Value, address: Address) -> Value:
    return x.read_at(address.shape, address.positions)


def write(x: Value, address: Address, updates: Value, combine: str | None = None) -> Value:
    return x.scatter(updates.broadcast(address.shape), address.positions, combine, address.valid)


def fold_into(
    x: Value, address: Address, updates: Value, reduction: str, include_self: bool
) -> Value:
    name, x = _FOLDS[reduction], x.widen()
    start = x if include_self else write(x, address, x.create_like(get_identity(name, x.dtype), ()))
    folded = write(start, address, updates, name)
    if reduction != "mean":
        return folded
    if not x.dtype.is_float:
        raise NotLoweredError("a mean of integers")
    return folded / write(
        x.create_like(include_self), address, x.create_like(1, ()), "add"
    ).maximum(1)


@lowers("index.Tensor _unsafe_index", is_cheap=True)
def index(site: Site, x: Value, indices: Sequence[Value | None]) -> Value:
    return read(x, _make_advanced_address(x, indices))


@lowers("index_put _unsafe_index_put", checks_empty=True)
def index_put(
    site: Site, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    if 0 in x.shape:
        shapes = {n: index.shape for n, index in enumerate(indices) if index is not None}
        if any(x.shape[n] == 0 for n in shapes) and 0 not in sum(shapes.values(), ()):
            raise NotLoweredError("it indexes an empty dimension")
        return x
    *leading, mask = indices
    is_mask = mask is not None and mask.dtype is bool_ and all(entry is None for entry in leading)
    if mask is not None and is_mask:
        # If `values` is the same for every selected element, the selection need not be counted.
        masked_rank = max(values.rank - (x.rank - len(leading) - mask.rank), 0)
        if multiply_indices(values.shape[:masked_rank]) == 1:
            value = values.reshape(values.shape[masked_rank:])
            changed = (x.widen() + value).cast(x.dtype) if accumulate else value.cast(x.dtype)
            return mask.expand_rank(len(leading), x.rank).where(changed, x)
    address = _make_advanced_address(x, indices)
    values = values.reshape(values.shape[max(values.rank - len(address.shape), 0) :])
    return write(x, address, values, "add" if accumulate else None)


@lowers("index_select", is_cheap=True)
def index_select(site: Site, x: Value, dim: int, index: Value) -> Value:
    x = ensure_1d(x)
    # Eager has a separate code path for dimension 1, with a different exception type.
    kind = RuntimeError if x.normalize_dim(dim) == 1 else IndexError
    return read(x, make_slice_address(x, dim, ensure_1d(index), kind))


@lowers("embedding", is_cheap=True)
def embedding(site: Site, weight: Value, ids: Value, *gradient_options: Any) -> Value:
    return read(weight, make_slice_address(weight, 0, ids))


@lowers("embedding_dense_backward")
def embedding_backward(
    site: Site, grad: Value, ids: Value, rows: Index, padding: Index, scale_by_frequency: bool
) -> Value:
    zeros, grad = site.full(0), grad.widen()
    address = make_slice_address(zeros, 0, ids)
    if scale_by_frequency:
        counts = grad.create_like(0, (rows,))
        count_address = make_slice_address(counts, 0, ids)
        counts = write(counts, count_address, grad.create_like(1, ()), "add")
        grad = grad / read(counts, count_address).expand_rank(0, grad.rank)
    is_included = address.valid & ids.ne(padding).expand_rank(0, grad.rank)
    return write(zeros, address._replace(valid=is_included), grad, "add")


@lowers("gather", is_cheap=True)
def gather(site: Site, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x = ensure_1d(x)
    return read(x, _make_element_address(x, dim, ensure_1d(index)))


@lowers("take", is_cheap=True)
def take(site: Site, x: Value, index: Value) -> Value:
    flat = x.flatten()
    return read(flat, make_slice_address(flat, 0, index, wraps=True))


@lowers("put")
def put(site: Site, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    flat = x.flatten()
    address = make_slice_address(flat, 0, index, wraps=True)
    updates = source.reshape(index.shape)
    return write(flat, address, updates, "add" if accumulate else None).reshape(x.shape)


@lowers("scatter")
def scatter(
    site: Site, x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None
) -> Value:
    return scatter_reduce(site, x, dim, index, site.convert_fill_value(source), reduce)


@lowers("scatter_add")
def scatter_add(site: Site, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter_reduce(site, x, dim, index, source, "sum")


@lowers("scatter_reduce")
def scatter_reduce(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduction: str | None,
    include_self: bool = True,
) -> Value:
    if 0 in index.shape:
        return x
    x, index = ensure_1d(x), ensure_1d(index)
    address = _make_element_address(x, dim, index)
    # The source may be larger than the index.
    updates = source.read_at(index.shape, get_axes(index.shape)) if source.shape else source
    if reduction is None:
        return write(x, address, updates)
    return fold_into(x, address, updates, reduction, include_self)


@lowers("index_copy")
def index_copy(site: Site, x: Value, dim: int, index: Value, source: Value) -> Value:
    x = ensure_1d(x)
    return write(x, make_slice_address(x, dim, ensure_1d(index)), source)


@lowers("index_fill")
def index_fill(site: Site, x: Value, dim: int, index: Value, value: Operand) -> Value:
    x = ensure_1d(x)
    return write(
        x, make_slice_address(x, dim, ensure_1d(index), wraps=True), site.convert_fill_value(value)
    )


@lowers("index_add")
def index_add(
    site: Site, x: Value, dim: int, index: Value, source: Value, alpha: Operand = 1
) -> Value:
    # Eager passes these cases to scatter_add, which raises a different exception type.
    scatters = x.rank > 1 and x.normalize_dim(dim) in (0, x.rank - 1) and alpha == 1
    kind = RuntimeError if scatters and index.dtype is int64 else IndexError
    x = ensure_1d(x)
    address = make_slice_address(x, dim, ensure_1d(index), kind)
    return write(x, address, source.widen() * site.convert_operand(alpha), "add")


@lowers("index_reduce")
def index_reduce(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduction: str,
    include_self: bool = True,
) -> Value:
    x = ensure_1d(x)
    return fold_into(
        x, make_slice_address(x, dim, ensure_1d(index)), source, reduction, include_self
    )


@lowers("masked_scatter")
def masked_scatter(site: Site, x: Value, mask: Value, source: Value) -> Value:
    mask, flat = mask.broadcast(site.shape), source.flatten()
    counts = mask.cast(int64).flatten().scan("add", 0).reshape(site.shape)
    address = make_slice_address(flat, 0, mask.where(counts - 1, 0), RuntimeError)
    return mask.where(read(flat, address), x)


@lowers("searchsorted")
def searchsorted(site: Site, edges: Value, values: Operand, **options: Any) -> Value:
    """Eager's binary search, unrolled. Its probes are in range even if `edges` is not sorted."""
    length, dtype = edges.shape[-1], promote_dtypes(site, edges, values)
    if math.isinf(get_upper_bound(length)) or get_lower_bound(length) < min(
        get_upper_bound(length), 1
    ):
        raise NotLoweredError("its length has no bounds")
    if (sorter := options.get("sorter")) is not None:
        edges = read(edges, _make_element_address(edges, -1, sorter))
    values, rows = site.convert_operand(values, dtype), get_axes(site.shape)[: edges.rank - 1]
    start, end = (site.full(bound).cast(int64) for bound in (0, length))
    is_right = options.get("right") or options.get("side") == "right"
    for _ in range(int(get_upper_bound(length)).bit_length()):
        middle = (start + end).apply("shift_right", 1)
        edge = site.convert_operand(
            edges.read_at(site.shape, [*rows, middle.minimum(length - 1)]), dtype
        )
        is_in_upper_half = ~(edge > values if is_right else edge >= values) & (start < end)
        start, end = is_in_upper_half.where(middle + 1, start), is_in_upper_half.where(end, middle)
    return start


@lowers("bucketize")
def bucketize(site: Site, values: Operand, edges: Value, **options: Any) -> Value:
    return searchsorted(site, edges, values, **options)
