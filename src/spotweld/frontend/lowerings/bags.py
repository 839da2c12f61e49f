"""`embedding_bag` and its gradient."""

from __future__ import annotations

from spotweld.frontend.lowerings.indexing import fold_into, make_slice_address, read, write
from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.dtypes import int64
from spotweld.graph.nodes import Failure, Iota, Map
from spotweld.index.algebra import floor_divide, get_stride
from spotweld.index.expr import Axis, Index
from spotweld.index.shapes import get_axes

_SUM, _MEAN, _MAX = range(3)


class _Bags:
    """Maps each of `ids` to its bag. Padding indices, and those past the last bag, have none."""

    def __init__(self, ids: Value, offsets: Value, count: Index, padding: Index):
        (length,), (axis,) = ids.shape, get_axes(ids.shape)
        self.ids, self.count, self.size = ids, count, _find_uniform_size(offsets, count, length)
        self.is_padding = ids.eq(padding) if padding != -1 else ids.guard(-1, ids.shape)
        if self.size is None:
            self.bag_indices = _compute_bag_indices(
                offsets, length, has_end=offsets.shape != (count,)
            )
        else:
            self.bag_indices = ids.iota(floor_divide(axis, self.size), ids.shape)
        # Indices with no bag go to an extra row `count`, so that the bag dimension is never empty.
        self.target_rows = self.is_padding.where(count, self.bag_indices)

    def sum_rows(self, rows: Value) -> Value:
        """Returns the sum of `rows` for each bag."""
        count, width = self.count, rows.shape[1]
        if self.size is not None:
            rows = self.is_padding.expand_rank(0, 2).where(0, rows)
            return rows.reshape((count, self.size, width)).sum([1]).reshape((count, width))
        zeros = rows.create_like(0, (count + 1, width))
        return write(zeros, make_slice_address(zeros, 0, self.target_rows), rows, "add").narrow(
            0, 0, count
        )

    @property
    def sizes(self) -> Value:
        return self.sum_rows(self.bag_indices.create_like(1).expand_rank(0, 2))

    def reduce_max(self, rows: Value) -> Value:
        """Returns each bag's maximum of `rows`. As in eager, only a leading NaN propagates."""
        is_later = _is_repeated(self.target_rows, self.count + 1).expand_rank(0, 2)
        rows = (rows.is_nan() & is_later).where(rows.dtype.lowest, rows)
        zeros = rows.create_like(0, (self.count + 1, rows.shape[1]))
        folded = fold_into(
            zeros, make_slice_address(zeros, 0, self.target_rows), rows, "amax", include_self=False
        )
        return folded.narrow(0, 0, self.count)

    def gather_rows(self, rows: Value) -> Value:
        """Returns, for each index, the element of `rows` that belongs to its bag."""
        shape = (*self.ids.shape, rows.shape[1])
        row, column = get_axes(shape)
        if self.size is not None:
            return rows.read_at(shape, [floor_divide(row, self.size), column])
        return read(rows, make_slice_address(rows, 0, self.bag_indices))


def _find_uniform_size(offsets: Value, count: Index, length: Index) -> Index | None:
    """Returns the size of every bag if `offsets` is an arange, as it is for 2-d indices."""
    node, (axis,) = offsets.node, get_axes(offsets.shape)
    op = node.operands[0].op if node.op == Map("cast") else node.op
    size = (
        get_stride(op.expression, axis) if isinstance(op, Iota) and isinstance(axis, Axis) else None
    )
    is_uniform = size is not None and op == Iota(size * axis) and size * count == length
    return size if is_uniform else None


def _is_repeated(values: Value, limit: Index) -> Value:
    """Whether each element of `values`, which are below `limit`, also occurs earlier."""
    positions = values.iota(get_axes(values.shape)[0], values.shape)
    start = positions.create_like(int64.highest, (limit,))
    address = make_slice_address(start, 0, values)
    return read(write(start, address, positions, "minimum"), address) < positions


def _compute_bag_indices(offsets: Value, length: Index, has_end: bool) -> Value:
    """Returns, for each of `length` positions, the index of the last of `offsets` not beyond it."""
    offsets, (count,), (axis,) = offsets.cast(int64), offsets.shape, get_axes(offsets.shape)
    previous = offsets.read_at_or(offsets.shape, [axis - 1], 0)
    valid = (previous <= offsets) & (offsets.guard(axis - 1, offsets.shape) | offsets.eq(0))
    if has_end:
        valid &= offsets.guard(count - 2 - axis, offsets.shape) | offsets.eq(length)
    failure = Failure(RuntimeError, "a bag's offsets must rise from 0 to the number of indices")
    offsets = (valid & (offsets <= length)).require(offsets, 0, failure)
    zeros = offsets.create_like(0, (length + 1,))
    starts = write(zeros, make_slice_address(zeros, 0, offsets), zeros.create_like(1, ()), "add")
    return starts.scan("add", 0).narrow(0, 0, length) - 1


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    site: Site,
    weight: Value,
    ids: Value,
    offsets: Value,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    factors: Value | None = None,
    has_end: bool = False,
    padding: Index = -1,
) -> list[Value | None]:
    """Returns the output and, for the backward pass, each index's bag and each bag's size."""
    if site.has_library and (
        mode == _MAX or _find_uniform_size(offsets, site.shape[0], *ids.shape) is None
    ):
        raise NotLoweredError(
            f"ATen is faster for max mode and for bags of unequal sizes: mode={mode}"
        )
    bags = _Bags(ids, offsets, site.shape[0], padding)
    rows = read(weight, make_slice_address(weight, 0, ids, RuntimeError)).widen()
    rows = rows if factors is None else rows * factors.expand_rank(0, 2)
    result = bags.reduce_max(rows) if mode == _MAX else bags.sum_rows(rows)
    result = result / bags.sizes.maximum(1) if mode == _MEAN else result
    shape, sizes = site.results[2].shape, bags.sizes.reshape(site.shape[:1])
    unused_results = [sizes.create_like(0, layout.shape) for layout in site.results[3:]]
    return [result, bags.bag_indices, sizes.read_at_or(shape, get_axes(shape), 0), *unused_results]


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    site: Site,
    grad: Value,
    ids: Value,
    offsets: Value,
    offset2bag: Value,
    sizes: Value,
    maximum_indices: Value,
    rows: Index,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Value | None,
    padding: Index = -1,
) -> Value:
    if mode == _MAX or scale_by_frequency or offsets.shape != grad.shape[:1]:
        raise NotLoweredError(
            "max mode, scale_grad_by_freq and include_last_offset are not supported"
        )
    bags, grad = _Bags(ids, offsets, grad.shape[0], padding), grad.widen()
    grad = grad / sizes.expand_rank(0, 2).maximum(1) if mode == _MEAN else grad
    updates = (
        bags.gather_rows(grad)
        if factors is None
        else bags.gather_rows(grad) * factors.expand_rank(0, 2)
    )
    address = make_slice_address(zeros := site.full(0), 0, ids)
    is_included = address.valid & ~bags.is_padding.expand_rank(0, 2)
    return write(zeros, address._replace(valid=is_included), updates, "add")
