"""Solving, inverting and factorising batches of tiny matrices, with eager's errors."""

from __future__ import annotations

import functools
import operator

import torch

from spotweld.frontend.lowerings import arithmetic, matrices
from spotweld.frontend.lowerings.conditioning import (
    LibraryOp,
    compute_cholesky_ratios,
    compute_lu_ratios,
    is_nearly_singular,
    recompute_flagged,
)
from spotweld.frontend.lowerings.indexing import check_indices
from spotweld.frontend.lowerings.matrices import (
    Factors,
    Matrix,
    factorize_lu,
    join_entries,
    transpose_matrix,
)
from spotweld.frontend.lowerings.products import MAX_UNTILED_SIZE
from spotweld.frontend.lowerings.registry import Site, lowers
from spotweld.frontend.lowerings.values import NotLoweredError, Value
from spotweld.graph.dtypes import float32, float64, int32, int64
from spotweld.graph.nodes import Constant, Failure, InMemory, Materialize
from spotweld.index.shapes import compute_offset, get_axes, get_contiguous_strides
from spotweld.torch_internals.tensors import use_real_tensors

# Eager's messages, which callers match. The `{size}` of a failed index check is LAPACK's `info`.
_SINGULAR = "the input matrix is singular."
_NO_INVERSE = (
    "The diagonal element {size} is zero, the inversion could not be completed because " + _SINGULAR
)
_INDEFINITE = (
    "The factorization could not be completed because the input is not positive-definite "
    "(the leading minor of order {size} is not positive-definite)."
)
_NO_PIVOT = "U[{size},{size}] is zero and using it on lu_solve would result in a division by zero."


def _split_operand(site: Site, x: Value, may_be_wide: bool = False) -> Matrix:
    """Returns the entries of `x`, in float64 on the CPU to match eager if it is ill-conditioned."""
    if not all(
        isinstance(size, int) and 0 < size <= MAX_UNTILED_SIZE
        for size in x.shape[-2:][: 2 - may_be_wide]
    ):
        raise NotLoweredError(
            f"its matrices may be empty, or larger than {MAX_UNTILED_SIZE} by {MAX_UNTILED_SIZE}"
        )
    if x.dtype not in (float32, float64):
        raise NotLoweredError(f"its matrices are {x.dtype}")
    return matrices.split_entries(x.cast(float64) if site.on_cpu else x)


def _join_result(site: Site, matrix: Matrix) -> Value:
    return join_entries([[entry.cast(site.dtype) for entry in row] for row in matrix])


def _split_right_sides(site: Site, right_sides: Value, left: bool = True) -> Matrix:
    """Returns `right_sides` as columns, broadcast to the result's batch shape."""
    if right_sides.rank == len(site.shape):
        right_sides = right_sides.broadcast((*site.shape[:-2], *right_sides.shape[-2:]))
    return _split_operand(site, right_sides if left else right_sides.transpose(), may_be_wide=True)


def _join_solution(site: Site, solved: Matrix, left: bool) -> Value:
    result = _join_result(site, solved)
    return result if left else result.transpose()


def _check_info(site: Site, info: Value, name: str, message: str) -> Value:
    """Returns a value that is true if `info` is zero, and otherwise raises eager's error."""
    if not site.on_cpu:
        raise NotLoweredError("a kernel on a GPU cannot raise its error")
    element = "(Batch element {index}): " * (info.rank > 2)
    kind = RuntimeError if message is _NO_PIVOT else torch.linalg.LinAlgError  # type: ignore[attr-defined]
    batch_index = info.iota(
        compute_offset(get_axes(info.shape), get_contiguous_strides(info.shape)), info.shape
    )
    failure = Failure(kind, f"{name}: {element}{message}")
    return info.eq(0).require_index(batch_index, info.cast(int64), failure) >= 0


def _attach_check(matrix: Matrix, is_checked: Value) -> Matrix:
    """Returns `matrix` with a data dependency of each entry on `is_checked`."""
    return [[is_checked.where(entry, 0) for entry in row] for row in matrix]


def _has_lapack(site: Site) -> bool:
    return site.on_cpu and site.has_library


def _get_pivot_tolerance(site: Site, x: Value) -> float:
    """Without LAPACK to decide, a pivot below the rounding error of `x` counts as zero."""
    if site.has_library or not x.dtype.is_float:
        return 0
    return torch.finfo(getattr(torch, x.dtype.name)).eps / 2


def _check_in_kernel(
    site: Site, matrix: Matrix, info: Value, name: str, message: str
) -> tuple[Matrix, Value]:
    """Returns `matrix` and `info`, checked in the kernel if `name` is set and LAPACK is absent."""
    if not name or _has_lapack(site):
        return matrix, info
    is_checked = _check_info(site, info, name, message)
    return _attach_check(matrix, is_checked), is_checked.where(info, 0)


def _recompute_singular(
    site: Site, op: LibraryOp, factors: Factors, operands: list[Value], results: list[Value]
) -> list[Value]:
    if not _has_lapack(site):
        return results
    flags = is_nearly_singular(compute_lu_ratios(factors.packed, operands[0].dtype))
    return recompute_flagged(
        site, op._replace(is_row_major=_is_row_major(site)), flags, operands, results
    )


@lowers("spotweld::keep_alive")
def keep_alive(site: Site, x: Value) -> None:
    if not isinstance(x.node.op, Constant | InMemory):
        op = Materialize(get_contiguous_strides(x.shape), is_pinned=True)
        site.builder.add(op, [x.node], x.shape, x.dtype, site.operands[0].device)


def _join_lu_results(site: Site, factors: Factors) -> tuple[Value, Value]:
    return _join_result(site, factors.packed), join_entries(
        [[pivot + 1 for pivot in factors.pivots]]
    )


@functools.cache
def _is_transpose_factorized(name: str) -> bool:
    """Whether eager's op `name` factorises a row-major input's transpose, as backward assumes."""
    with use_real_tensors():
        matrix = torch.tensor([[1.0, 2.0], [4.0, 3.0]], dtype=torch.float32, device="cpu")
        results = getattr(torch.ops.aten, name)(*[matrix] * (1 + ("solve" in name)))
        return bool(results[1 + ("slogdet" in name)][0, 0] == 2)


def _is_row_major(site: Site) -> bool:
    shape, strides = site.operands[0][:2]
    layout = zip(shape, strides, get_contiguous_strides(shape), strict=True)
    return all(size == 1 or stride == expected for size, stride, expected in layout)


def _factorize_like_eager(
    site: Site, name: str, x: Value, tolerance: float = 0
) -> tuple[Factors, bool]:
    """Returns the LU factors of `x` as op `name` computes them, and whether `x` was transposed."""
    is_transposed = _is_row_major(site) and _is_transpose_factorized(name)
    entries = _split_operand(site, x)
    return factorize_lu(
        transpose_matrix(entries) if is_transposed else entries, tolerance
    ), is_transposed


@lowers("_linalg_solve_ex.default", is_size_limited=True)
def solve(
    site: Site, x: Value, right_sides: Value, left: bool = True, check_errors: bool = False
) -> list[Value]:
    if x.shape[-1] == 0:
        return [site.convert_fill_value(0)] * 4
    op = LibraryOp("_linalg_solve_ex", {"left": left}, "torch.linalg.solve" * check_errors)
    factors, is_transposed = _factorize_like_eager(site, op.name, x, _get_pivot_tolerance(site, x))
    is_vector = right_sides.rank == 1 or right_sides.shape == x.shape[:-1]
    columns = _split_right_sides(
        site, right_sides.expand_rank(0, right_sides.rank + 1) if is_vector else right_sides, left
    )
    solved = factors.solve(columns, is_transposed == left)
    message = f"The solver failed because {_SINGULAR}"
    solved, info = _check_in_kernel(site, solved, factors.info, op.error_name, message)
    results = [_join_solution(site, solved, left), *_join_lu_results(site, factors), info]
    return _recompute_singular(site, op, factors, [x, right_sides], results)


@lowers("linalg_inv_ex.default", is_size_limited=True)
def inverse(site: Site, x: Value, check_errors: bool = False) -> list[Value]:
    op = LibraryOp("linalg_inv_ex", {}, "linalg.inv" * check_errors)
    factors = factorize_lu(_split_operand(site, x), _get_pivot_tolerance(site, x))
    solved = factors.solve(matrices.create_identity(len(factors.pivots), factors.packed[0][0]))
    solved, info = _check_in_kernel(site, solved, factors.info, op.error_name, _NO_INVERSE)
    return _recompute_singular(site, op, factors, [x], [_join_result(site, solved), info])


@lowers("_linalg_det.default", is_size_limited=True)
def determinant(site: Site, x: Value) -> list[Value]:
    if x.shape[-1] == 0:
        return [site.convert_fill_value(1)] * 3
    factors, _ = _factorize_like_eager(site, "_linalg_det", x)
    unsigned = functools.reduce(operator.mul, factors.diagonal)
    return [factors.is_odd.where(-unsigned, unsigned), *_join_lu_results(site, factors)]


@lowers("_linalg_slogdet.default", is_size_limited=True)
def log_determinant(site: Site, x: Value) -> list[Value]:
    if x.shape[-1] == 0:
        return [site.convert_fill_value(1), *[site.convert_fill_value(0)] * 3]
    op = LibraryOp("_linalg_slogdet", {})
    factors, _ = _factorize_like_eager(site, op.name, x, _get_pivot_tolerance(site, x))
    sign = functools.reduce(operator.mul, map(arithmetic.sign, factors.diagonal))
    sizes = map(abs, factors.diagonal)
    # Eight float32 factors cannot overflow float64, so one logarithm of their product suffices.
    if x.dtype is float32 and site.on_cpu:
        sizes = map(abs, [functools.reduce(operator.mul, factors.diagonal)])
    logarithm = functools.reduce(operator.add, map(Value.log, sizes))
    results = [factors.is_odd.where(-sign, sign), logarithm, *_join_lu_results(site, factors)]
    return _recompute_singular(site, op, factors, [x], results)


def _factorize_with_pivoting(site: Site, x: Value, pivot: bool, tolerance: float = 0) -> Factors:
    if not pivot:
        raise NotLoweredError("it does not pivot")
    return factorize_lu(_split_operand(site, x), tolerance)


@lowers("linalg_lu_factor_ex.default", is_size_limited=True)
def lu_factor(site: Site, x: Value, pivot: bool = True, check_errors: bool = False) -> list[Value]:
    op = LibraryOp("linalg_lu_factor_ex", {}, "torch.linalg.lu_factor" * check_errors)
    factors = _factorize_with_pivoting(site, x, pivot, _get_pivot_tolerance(site, x))
    packed, info = _check_in_kernel(site, factors.packed, factors.info, op.error_name, _NO_PIVOT)
    results = [*_join_lu_results(site, factors._replace(packed=packed)), info]
    return _recompute_singular(site, op, factors, [x], results)


def _unpack_factors(site: Site, factors: Factors) -> list[Value]:
    packed, steps = factors.packed, len(factors.pivots)
    order = factors.permute_rows(matrices.create_identity(len(packed), packed[0][0]))
    lower = matrices.extract_triangle([row[:steps] for row in packed], is_upper=False, is_unit=True)
    parts = transpose_matrix(order), lower, matrices.extract_triangle(packed[:steps], is_upper=True)
    return [_join_result(site, part) for part in parts]


def _parse_factors(site: Site, packed: Value, pivots: Value) -> Factors:
    entries = _split_operand(site, packed)
    rows, _ = check_indices(pivots.cast(int64) - 1, len(entries), RuntimeError)
    if pivots.shape != (*packed.shape[:-2], min(len(entries), len(entries[0]))):
        raise NotLoweredError(
            f"pivots of shape {pivots.shape} do not match factors of shape {packed.shape}"
        )
    (row,) = matrices.split_entries(
        rows.cast(int32).reshape((*packed.shape[:-2], 1, pivots.shape[-1]))
    )
    return Factors(entries, row, may_pivot_backward=True)


@lowers("linalg_lu.default", is_size_limited=True)
def lu(site: Site, x: Value, pivot: bool = True) -> list[Value]:
    return _unpack_factors(site, _factorize_with_pivoting(site, x, pivot))


@lowers("lu_unpack.default", is_size_limited=True)
def lu_unpack(site: Site, packed: Value, pivots: Value, *unpack_flags: bool) -> list[Value]:
    if not all(unpack_flags):
        raise NotLoweredError("it unpacks only some factors")
    return _unpack_factors(site, _parse_factors(site, packed, pivots))


@lowers("linalg_lu_solve.default", is_size_limited=True)
def lu_solve(
    site: Site,
    packed: Value,
    pivots: Value,
    right_sides: Value,
    left: bool = True,
    adjoint: bool = False,
) -> Value:
    factors = _parse_factors(site, packed, pivots)
    return _join_solution(
        site, factors.solve(_split_right_sides(site, right_sides, left), adjoint == left), left
    )


@lowers("linalg_solve_triangular.default", is_size_limited=True)
def solve_triangular(
    site: Site,
    x: Value,
    right_sides: Value,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Value:
    factor = _split_operand(site, x if left else x.transpose())
    solved = matrices.solve_by_substitution(
        factor, _split_right_sides(site, right_sides, left), upper == left, unitriangular
    )
    return _join_solution(site, solved, left)


@lowers("triangular_solve.default", is_size_limited=True)
def triangular_solve(
    site: Site,
    right_sides: Value,
    x: Value,
    upper: bool = True,
    transpose: bool = False,
    is_unit: bool = False,
) -> tuple[Value, Value]:
    factor = x.transpose() if transpose else x
    solved = solve_triangular(site, factor, right_sides, upper != transpose, unitriangular=is_unit)
    return solved, x.broadcast(site.results[1].shape)


def _split_lower_factor(site: Site, x: Value, upper: bool) -> Matrix:
    return _split_operand(site, x.transpose() if upper else x)


@lowers("linalg_cholesky_ex.default", is_size_limited=True)
def cholesky(
    site: Site,
    x: Value,
    upper: bool = False,
    check_errors: bool = False,
    name: str = "linalg.cholesky",
) -> list[Value]:
    op = LibraryOp("linalg_cholesky_ex", {"upper": upper}, name * check_errors)
    matrix = _split_lower_factor(site, x, upper)
    lower, info = matrices.factorize_cholesky(matrix, _get_pivot_tolerance(site, x))
    lower, info = _check_in_kernel(site, lower, info, op.error_name, _INDEFINITE)
    results = [_join_result(site, transpose_matrix(lower) if upper else lower), info]
    if not _has_lapack(site):
        return results
    flags = is_nearly_singular(compute_cholesky_ratios(matrix, lower, x.dtype))
    return recompute_flagged(site, op, flags, [x], results)


@lowers("cholesky.default", is_size_limited=True)
def legacy_cholesky(site: Site, x: Value, upper: bool = False) -> Value:
    return cholesky(site, x, upper, check_errors=True, name="cholesky")[0]


def _solve_with_cholesky_factor(lower: Matrix, right_sides: Matrix) -> Matrix:
    intermediate = matrices.solve_by_substitution(lower, right_sides, is_upper=False)
    return matrices.solve_by_substitution(transpose_matrix(lower), intermediate, is_upper=True)


@lowers("cholesky_solve.default", is_size_limited=True)
def cholesky_solve(site: Site, right_sides: Value, factor: Value, upper: bool = False) -> Value:
    return _join_result(
        site,
        _solve_with_cholesky_factor(
            _split_lower_factor(site, factor, upper), _split_right_sides(site, right_sides)
        ),
    )


@lowers("cholesky_inverse.default", is_size_limited=True)
def cholesky_inverse(site: Site, factor: Value, upper: bool = False) -> Value:
    lower = _split_lower_factor(site, factor, upper)
    solved = _solve_with_cholesky_factor(lower, matrices.create_identity(len(lower), lower[0][0]))
    info = matrices.find_first_failure([lower[index][index].eq(0) for index in range(len(lower))])
    is_checked = _check_info(site, info, "cholesky_inverse", _NO_INVERSE)
    return _join_result(site, _attach_check(solved, is_checked))
