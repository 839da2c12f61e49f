"""Recomputes the nearly singular matrices of a batch with LAPACK.

Whether such a matrix has a zero pivot depends on rounding, so only eager's own routine gives
eager's `info`, error and values for it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotweld.frontend.lowerings.matrices import Matrix
from spotweld.frontend.lowerings.patching import patch_if, pin_result
from spotweld.frontend.lowerings.registry import Site
from spotweld.frontend.lowerings.values import Value
from spotweld.graph.dtypes import DType

# The rounding error of a pivot, in units of epsilon times the matrix's size, with a safety factor.
_PIVOT_ERROR = 8


class LibraryOp(NamedTuple):
    """The ATen op that recomputes flagged matrices."""

    name: str
    kwargs: dict[str, Any]
    # The function that an error message names, if a nonzero `info` (the last result) must raise.
    error_name: str = ""
    is_row_major: bool = True  # The layout of the matrix, on which the op's rounding may depend.


def compute_lu_ratios(packed: Matrix, dtype: DType) -> list[Value]:
    """Returns, for each column of U in `packed`, |pivot| divided by the largest magnitude."""
    ratios = []
    for step in range(min(len(packed), len(packed[0]))):
        column = [abs(packed[row][step].cast(dtype)) for row in range(step + 1)]
        ratios.append(column[-1] / functools.reduce(Value.maximum, column))
    return ratios


def compute_cholesky_ratios(matrix: Matrix, lower: Matrix, dtype: DType) -> list[Value]:
    """Returns, for each step, the fraction of `matrix`'s diagonal entry left after elimination."""
    roots = [lower[step][step].cast(dtype) for step in range(len(lower))]
    return [root * root / matrix[step][step].cast(dtype) for step, root in enumerate(roots)]


def is_nearly_singular(ratios: Sequence[Value]) -> Value:
    """Tests the product of the two smallest `ratios`. The result is also true for NaN.

    A small pivot amplifies the error of a later one.
    """
    min_ratio, product = ratios[0], ratios[0]
    for ratio in ratios[1:]:
        min_ratio, product = min_ratio.minimum(ratio), product.minimum(min_ratio * ratio)
    epsilon = torch.finfo(getattr(torch, min_ratio.dtype.name)).eps
    return ~(product > _PIVOT_ERROR * len(ratios) * epsilon)


def recompute_flagged(
    site: Site, op: LibraryOp, flags: Value, operands: Sequence[Value], results: Sequence[Value]
) -> list[Value]:
    """Returns `results`, recomputed by `op` for each matrix of `operands[0]` set in `flags`."""
    flags = flags.reshape(operands[0].shape[:-2])
    indices = [index for index in range(len(site.results)) if site.is_used(index)]
    if op.error_name and (info_index := len(results) - 1) in indices:
        # No other value of `info` is ever returned.
        indices.remove(info_index)
    used = [pin_result(results[index], site.results[index]) for index in indices]
    settings = *op, indices
    patched = patch_if(flags, patch_matrices, used, operands, settings, bool(op.error_name))
    values = dict(zip(indices, patched, strict=True))
    return [values.get(index, results[index].create_like(0)) for index in range(len(results))]


def patch_matrices(
    flags: Tensor,
    results: list[Tensor],
    operands: list[Tensor],
    name: str,
    kwargs: dict[str, Any],
    error_name: str,
    is_row_major: bool,
    indices: list[int],
) -> None:
    matrices, *right_sides = operands
    # Operands that broadcast against each other are recomputed for the entire batch.
    is_aligned = all(matrices.shape[:-1] in (side.shape, side.shape[:-1]) for side in right_sides)
    selection: Any = flags.nonzero(as_tuple=True) if flags.dim() and is_aligned else ...
    selected = matrices[selection]
    selected = selected.contiguous() if is_row_major else selected.mT.contiguous().mT
    with torch.no_grad():
        op = getattr(torch.ops.aten, name)
        expected = op(selected, *(side[selection] for side in right_sides), **kwargs)
        if error_name and expected[-1].any():
            info = torch.zeros_like(flags, dtype=torch.int32)
            info[selection] = expected[-1]
            torch.ops.aten._linalg_check_errors(info, error_name, is_matrix=not flags.dim())
        for result, index in zip(results, indices, strict=True):
            result[selection] = expected[index]
