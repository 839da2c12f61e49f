"""Small matrices as nested lists of values, each holding one entry of every matrix in a batch.

Factorisation is then pointwise code, and pivoting is a select between rows.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from spotweld.frontend.lowerings.products import MAX_UNTILED_SIZE
from spotweld.frontend.lowerings.values import Value, concatenate
from spotweld.graph.dtypes import int32
from spotweld.index.expr import hint

Matrix = list[list[Value]]


def split_entries(x: Value) -> Matrix:
    """Splits `x`, which has few rows, into entries. A long or dynamic row stays a single entry."""
    rows, columns = x.shape[-2:]
    is_short = isinstance(columns, int) and columns <= MAX_UNTILED_SIZE
    full_rows = [x.narrow(x.rank - 2, index, 1) for index in range(hint(rows))]
    return [
        [row.narrow(x.rank - 1, n, 1) for n in range(hint(columns))] if is_short else [row]
        for row in full_rows
    ]


def join_entries(matrix: Matrix) -> Value:
    rank = matrix[0][0].rank
    return concatenate([concatenate(row, rank - 1) for row in matrix], rank - 2)


def transpose_matrix(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def create_identity(size: int, like: Value) -> Matrix:
    return [[like.create_like(row == column) for column in range(size)] for row in range(size)]


def extract_triangle(matrix: Matrix, is_upper: bool, is_unit: bool = False) -> Matrix:
    def get_entry(row: int, column: int) -> Value:
        is_in_triangle = not is_unit if row == column else (row < column) == is_upper
        return (
            matrix[row][column]
            if is_in_triangle
            else matrix[row][column].create_like(row == column)
        )

    return [[get_entry(row, n) for n in range(len(matrix[0]))] for row in range(len(matrix))]


def find_first_failure(failures: Sequence[Value]) -> Value:
    """Returns LAPACK's `info`: the 1-based index of the first true value in `failures`, or 0."""
    info = failures[0].cast(int32).create_like(0)
    for index, is_failure in reversed(list(enumerate(failures, 1))):
        info = is_failure.where(index, info)
    return info


def swap_rows(matrix: Matrix, step: int, pivot: Value, rows: Sequence[int]) -> Matrix:
    """Returns `matrix` with rows `step` and `pivot` swapped. `pivot` is `step` or in `rows`."""
    result = list(matrix)
    for row in (index for index in rows if index != step):
        is_pivot = pivot.eq(row)
        result[row] = list(map(is_pivot.where, matrix[step], matrix[row]))
        result[step] = list(map(is_pivot.where, matrix[row], result[step]))
    return result


def solve_by_substitution(
    factor: Matrix, right_sides: Matrix, is_upper: bool, is_unit: bool = False
) -> Matrix:
    """Solves the triangular system `factor` for `right_sides`."""
    solved: dict[int, list[Value]] = {}
    for row in sorted(range(len(factor)), reverse=is_upper):
        residuals = right_sides[row]
        for known, values in solved.items():
            residuals = [
                (-factor[row][known]).fma(x, residual)
                for x, residual in zip(values, residuals, strict=True)
            ]
        solved[row] = residuals if is_unit else _divide_values(residuals, factor[row][row])
    return [solved[row] for row in range(len(factor))]


def _divide_values(values: list[Value], divisor: Value) -> list[Value]:
    return [value / divisor if len(values) == 1 else value * (1 / divisor) for value in values]


class Factors(NamedTuple):
    """LU factors: `packed` holds L below the diagonal and U, `pivots` each step's row swap."""

    packed: Matrix
    pivots: list[Value]
    may_pivot_backward: bool = False  # Whether a pivot may be an earlier row, as a user's can.

    @property
    def diagonal(self) -> list[Value]:
        return [self.packed[index][index] for index in range(len(self.pivots))]

    @property
    def info(self) -> Value:
        return find_first_failure([entry.eq(0) for entry in self.diagonal])

    @property
    def is_odd(self) -> Value:
        return functools.reduce(
            operator.xor, (pivot.ne(step) for step, pivot in enumerate(self.pivots))
        )

    def permute_rows(self, matrix: Matrix, backwards: bool = False) -> Matrix:
        for step in sorted(range(len(self.pivots)), reverse=backwards):
            rows = range(0 if self.may_pivot_backward else step, len(matrix))
            matrix = swap_rows(matrix, step, self.pivots[step], rows)
        return matrix

    def solve(self, right_sides: Matrix, is_transposed: bool = False) -> Matrix:
        factors = transpose_matrix(self.packed) if is_transposed else self.packed
        right_sides = right_sides if is_transposed else self.permute_rows(right_sides)
        intermediate = solve_by_substitution(
            factors, right_sides, is_upper=False, is_unit=not is_transposed
        )
        solution = solve_by_substitution(
            factors, intermediate, is_upper=True, is_unit=is_transposed
        )
        return self.permute_rows(solution, backwards=True) if is_transposed else solution


def factorize_lu(matrix: Matrix, tolerance: float = 0) -> Factors:
    """Gaussian elimination. As in LAPACK, the pivot is the first maximum magnitude in its column.

    A pivot becomes zero if it is less than `tolerance` times the terms subtracted from it.
    """
    pivots = []
    for step in range(min(len(matrix), len(matrix[0]))):
        below = range(step + 1, len(matrix))
        max_magnitude = abs(matrix[step][step])
        pivot = max_magnitude.cast(int32).create_like(step)
        for row in below:
            is_larger = abs(matrix[row][step]) > max_magnitude
            max_magnitude, pivot = (
                is_larger.where(abs(matrix[row][step]), max_magnitude),
                is_larger.where(row, pivot),
            )
        pivots.append(pivot)
        matrix = swap_rows(matrix, step, pivot, below)
        if tolerance and step:
            terms = (abs(matrix[step][row] * matrix[row][step]) for row in range(step))
            scale = functools.reduce(operator.add, terms)
            matrix[step][step] = _flush_to_zero(matrix[step][step], scale * tolerance)
        for row in below:
            matrix[row] = _eliminate_row(matrix[row], matrix[step], step)
    return Factors(matrix, pivots)


def _flush_to_zero(value: Value, threshold: Value) -> Value:
    return (abs(value) < threshold).where(0, value)


def _eliminate_row(row: list[Value], pivot_row: list[Value], step: int) -> list[Value]:
    """Subtracts a multiple of `pivot_row` from `row`, and stores the factor in column `step`.

    With a true division and no FMA, a `row` that is a multiple of `pivot_row` usually cancels.
    """
    factor = row[step] / pivot_row[step].eq(0).where(1, pivot_row[step])
    pairs = zip(row[step + 1 :], pivot_row[step + 1 :], strict=True)
    return [*row[:step], factor, *(entry - factor * pivot_entry for entry, pivot_entry in pairs)]


def factorize_cholesky(matrix: Matrix, tolerance: float = 0) -> tuple[Matrix, Value]:
    """Returns the lower Cholesky factor, from the lower triangle of `matrix`, and its `info`.

    A pivot becomes zero if it is less than `tolerance` times its entry of `matrix`.
    """
    lower, failures = extract_triangle(matrix, is_upper=False), []
    for step in range(len(lower)):
        if tolerance and step:
            lower[step][step] = _flush_to_zero(lower[step][step], matrix[step][step] * tolerance)
        failures.append(~(lower[step][step] > 0))
        lower[step][step] = root = lower[step][step].sqrt()
        for row in range(step + 1, len(lower)):
            lower[row][step] /= root
            for column in range(step + 1, row + 1):
                lower[row][column] -= lower[row][step] * lower[column][step]
    return lower, find_first_failure(failures)
