"""Matmuls. Each becomes a `Product` node, or a reduction where that is faster."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch

from spotweld.codegen.machine import get_host_machine
from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Operand, Value, broadcast_shapes
from spotweld.graph.analysis import estimate_dimension_stride
from spotweld.graph.dtypes import DType, bfloat16, float32, int8, int32
from spotweld.graph.nodes import Product, Role
from spotweld.index.algebra import ceiling_divide, divide_exactly, floor_divide, maximum
from spotweld.index.expr import Index, get_upper_bound, hint, multiply_indices
from spotweld.index.shapes import get_axes

# Matrices up to this size are vectorized across their batch, without register tiles.
MAX_UNTILED_SIZE = 8
# From this row count on, the cost of unpacking int4 weights into a panel is amortized.
_MIN_INT4_PANEL_ROWS = 12
# Split-K: a long reduction into at most this many elements is split into blocks of about this size.
_MAX_SPLIT_K_RESULT, _K_BLOCK_SIZE = 1 << 14, 256
_MAX_DYNAMIC_K_BLOCKS = 16
# Up to this many terms, a reduction is faster than ATen's call for each output.
_MAX_TRILINEAR_TERMS = 1 << 22


def require_generated(
    site: Site, dtype: DType, depth: Index = 1, is_depthwise: bool = False
) -> None:
    """Raises `NotLoweredError` if a large matmul of `dtype` should fall back to ATen.

    This is the only place that decides it: a matmul falls back wherever the hardware has matrix
    instructions that ATen uses and the generated register tiles do not. Tiles use them for bfloat16
    only if the reduction size `depth` is known to be even. With `is_depthwise`, the reduction is
    too short for any of them.
    """
    if not site.on_cpu:
        raise NotLoweredError
    machine = get_host_machine()
    has_library_dot = dtype is bfloat16 and not machine.features.isdisjoint({"avx512bf16", "bf16"})
    has_library_dot &= dtype not in machine.dot_dtypes or divide_exactly(depth, 2) is None
    has_narrow = has_library_dot or (dtype.bytes < 4 and "amx-tile" in machine.features)
    has_fma = "fma" in machine.features or not machine.triple.startswith("x86")
    has_matrix_unit = "apple" in machine.triple or (has_narrow and not is_depthwise)
    if site.has_library and (has_matrix_unit or not has_fma):
        raise NotLoweredError


def contract(site: Site, left: Value, right: Value, roles: Sequence[Role], **traits: bool) -> Value:
    """Returns the unrounded sum of `left * right`, broadcast, over the `Role.DEPTH` dimensions."""
    shape = broadcast_shapes(left.shape, right.shape)
    left, right = left.broadcast(shape), right.broadcast(shape)
    depth = [index for index, role in enumerate(roles) if role is Role.DEPTH]
    sizes = {
        role: multiply_indices(
            size for size, axis_role in zip(shape, roles, strict=True) if axis_role is role
        )
        for role in Role
    }
    output_shape = tuple(size for index, size in enumerate(shape) if index not in depth)
    wide = int32 if left.dtype is int8 else left.dtype.computed_as
    has_tiles = wide.is_float or left.dtype is int8
    must_reduce = not (has_tiles or site.has_library)
    if _is_reduction(site, left, right, roles, sizes) or 0 in shape or must_reduce:
        return (left.cast(wide) * right.cast(wide)).sum(depth).reshape(output_shape)
    if not has_tiles:
        raise NotLoweredError(f"register tiles take floats and int8, got {left.dtype}")
    if not (site.on_cpu and min(sizes[Role.ROW], sizes[Role.COLUMN], key=hint) == 1):
        require_generated(site, left.dtype, sizes[Role.DEPTH])
    if not wide.is_float:
        left, right = _pad_to_words(left), _pad_to_words(right)
    op = Product(tuple(roles), **traits)
    return left.wrap(site.builder.add(op, (left.node, right.node), output_shape, wide))


def _is_reduction(
    site: Site, left: Value, right: Value, roles: Sequence[Role], sizes: dict[Role, Index]
) -> bool:
    """Whether elements of `left` and `right` are reused too little for register tiles."""
    rows, columns, depth = (sizes[role] for role in (Role.ROW, Role.COLUMN, Role.DEPTH))
    if depth in (1, 2) or all(
        isinstance(size, int) and size <= MAX_UNTILED_SIZE for size in (rows, columns, depth)
    ):
        return True
    if 1 not in (rows, columns):
        return False
    if rows == columns or not (site.on_cpu and left.dtype.is_float):
        return True
    # A vector times a matrix. Dot products need a long, contiguous reduction dimension.
    matrix, last = right if rows == 1 else left, len(roles) - 1 - roles[::-1].index(Role.DEPTH)
    return hint(depth) < 4 * MAX_UNTILED_SIZE or estimate_dimension_stride(matrix.node, last) > 1


@lowers("mm.default bmm.default", is_product=True)
def lower_matmul(site: Site, left: Value, right: Value) -> Value:
    """Multiplies `left` and `right`, which have the same rank, with any batch dimensions first."""
    _require_same_dtype(left, right)
    *batch, rows, depth = left.shape
    left, right = left.reshape((*batch, rows, 1, depth)), right.transpose()
    right = right.reshape((*right.shape[:-2], 1, *right.shape[-2:]))
    roles = [Role.BATCH] * len(batch) + [Role.ROW, Role.COLUMN, Role.DEPTH]
    if not (site.on_cpu and _is_sum_of_outer_products(left, right)):
        return contract(site, left, right, roles)
    size = _choose_k_block_size(depth, multiply_indices((*batch, rows, right.shape[-2])))
    partial_sums = contract(
        site, _split_k_blocks(left, size), _split_k_blocks(right, size), [Role.BATCH, *roles]
    )
    return partial_sums.sum([0]).reshape(partial_sums.shape[1:])


def _is_sum_of_outer_products(left: Value, right: Value) -> bool:
    """Whether only the reduction has work for many threads, as in a small weight's gradient."""
    (*others, rows, _, depth), columns = left.shape, right.shape[-2]
    is_small = (
        min(hint(rows), hint(columns)) > 1
        and hint(multiply_indices(others) * rows * columns) <= _MAX_SPLIT_K_RESULT
    )
    is_deep = hint(depth) >= 4 * _K_BLOCK_SIZE and left.dtype.is_float
    return (
        is_small
        and is_deep
        and all(
            estimate_dimension_stride(operand.node, operand.rank - 1) > 1
            for operand in (left, right)
        )
    )


def _choose_k_block_size(depth: Index, result_size: Index) -> Index:
    """Returns the split-K block size for a reduction of size `depth`.

    Each block has a partial result, so a `result_size` that may grow gets only a few blocks.
    """
    if get_upper_bound(result_size) > _MAX_SPLIT_K_RESULT:
        return maximum(
            _K_BLOCK_SIZE * ceiling_divide(depth, _K_BLOCK_SIZE * _MAX_DYNAMIC_K_BLOCKS),
            _K_BLOCK_SIZE,
        )
    sizes = range(_K_BLOCK_SIZE, _K_BLOCK_SIZE // 2, -1)
    return next((size for size in sizes if divide_exactly(depth, size) is not None), _K_BLOCK_SIZE)


def _split_k_blocks(operand: Value, size: Index) -> Value:
    """Splits the last dimension of `operand` into zero-padded blocks of `size`, in dimension 0."""
    depth = operand.shape[-1]
    shape = (ceiling_divide(depth, size), *operand.shape[:-1], size)
    block, *index, block_offset = get_axes(shape)
    return operand.read_at_or(shape, [*index, block * size + block_offset], 0)


def _add_scaled(total: Value, addend: Value, beta: Operand, alpha: Operand) -> Value:
    """Returns `alpha * total + beta * addend`. As in BLAS, a zero `beta` drops even a NaN."""
    if isinstance(beta, Value) or isinstance(alpha, Value) or alpha == 0:
        raise NotLoweredError("alpha is zero, or alpha or beta is not known until run time")
    total = total if alpha == 1 else total * alpha
    return total if beta == 0 else total + addend.cast(total.dtype) * beta


@lowers("addmm.default baddbmm.default", is_product=True)
def addmm(
    site: Site, addend: Value, left: Value, right: Value, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    _require_same_dtype(addend, left)
    return _add_scaled(lower_matmul(site, left, right), addend, beta, alpha)


@lowers("mv.default", is_product=True)
def mv(site: Site, matrix: Value, vector: Value) -> Value:
    return lower_matmul(site, vector.expand_rank(1, 2), matrix.transpose()).reshape(site.shape)


@lowers("addmv.default", is_product=True)
def addmv(
    site: Site, addend: Value, matrix: Value, vector: Value, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    _require_same_dtype(addend, matrix)
    return _add_scaled(mv(site, matrix, vector), addend, beta, alpha)


@lowers("dot.default", is_product=True)
def dot(site: Site, left: Value, right: Value) -> Value:
    return lower_matmul(site, left.expand_rank(1, 2), right.expand_rank(0, 2))


@lowers("_trilinear.default", is_product=True)
def trilinear(
    site: Site, first: Value, second: Value, third: Value, *dimensions: Sequence[int]
) -> Value:
    """`nn.Bilinear`. `dimensions` lists those that each operand lacks, then the summed ones."""
    *expanded_dims, summed = dimensions[:4]
    factors = []
    for operand, missing_dims in zip((first, second, third), expanded_dims, strict=True):
        sizes, rank = iter(operand.shape), operand.rank + len(missing_dims)
        shape = tuple(1 if dim in missing_dims else next(sizes) for dim in range(rank))
        factors.append(operand.widen().reshape(shape))
    terms = factors[0] * factors[1] * factors[2]
    if site.has_library and hint(multiply_indices(terms.shape)) > _MAX_TRILINEAR_TERMS:
        raise NotLoweredError(f"ATen's matmuls are faster for terms of shape {terms.shape}")
    return terms.sum([dim % rank for dim in summed])


def _require_same_dtype(left: Value, right: Value) -> None:
    if left.dtype is not right.dtype:
        raise NotLoweredError(
            f"matmul operands must have one dtype, got {left.dtype} and {right.dtype}"
        )


@lowers("_int_mm.default", is_product=True)
def int_mm(site: Site, left: Value, right: Value) -> Value:
    if left.dtype is not int8:
        raise NotLoweredError(f"register tiles take floats and int8, got {left.dtype}")
    return lower_matmul(site, left, right)


def _pad_to_words(operand: Value) -> Value:
    """Zero-pads the last dimension of `operand`, as up to 4 bytes are multiplied at once."""
    *others, depth = operand.shape
    shape = (*others, 4 * ceiling_divide(depth, 4))
    return operand.read_at_or(shape, get_axes(shape), 0)


@lowers("_weight_int8pack_mm.default", is_product=True)
def weight_int8pack_mm(site: Site, x: Value, weight: Value, scales: Value) -> Value:
    return lower_matmul(site, x.cast(float32), weight.cast(float32).transpose()) * scales


@lowers("_weight_int4pack_mm_for_cpu.default", is_product=True)
def weight_int4pack_mm(
    site: Site, x: Value, packed: Value, group: Index, scales_and_zeros: Value
) -> Value:
    """In `packed`, for each column block and each k, low nibbles precede high nibbles."""
    (columns, _), depth, block = packed.shape, x.shape[1], _get_int4_block_size()
    if block is None or divide_exactly(columns, block) is None:
        raise NotLoweredError(
            f"unsupported int4 weight packing: columns={columns}, block size={block}"
        )
    if site.has_library and x.dtype is bfloat16 and 1 < hint(x.shape[0]) < _MIN_INT4_PANEL_ROWS:
        raise NotLoweredError(f"ATen's int4 kernel is faster for {x.shape[0]} rows")
    shape = (floor_divide(columns, block), 2, block // 2, floor_divide(depth, group), group)
    block_index, half, column, group_index, group_offset = get_axes(shape)
    flat = packed.reshape((shape[0], depth, block // 2))
    pairs = flat.read_at(shape, (block_index, group_index * group + group_offset, column)).cast(
        int32
    )
    nibbles = pairs.apply("shift_right", pairs.iota(4 * half, shape)) & 15
    scale_index = group_index, block_index * block + half * (block // 2) + column
    scale, zero = (
        scales_and_zeros.widen().read_at(shape, (*scale_index, field)) for field in (0, 1)
    )
    weight = (nibbles.cast(float32) - 8).fma(scale, zero).reshape((columns, depth))
    return lower_matmul(site, x.cast(float32), weight.transpose())


def _get_int4_block_size() -> int | None:
    """Returns how many columns PyTorch packs together, which depends on its CPU capability."""
    blocks = {} if sys.platform == "win32" else {"AVX2": 32, "AVX512": 64}
    return blocks.get(torch.backends.cpu.get_cpu_capability())
