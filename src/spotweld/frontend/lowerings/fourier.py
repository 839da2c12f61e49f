"""Fourier transforms for saved programs, each as a few small matmuls.

A length is split into factors by Cooley and Tukey's method.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from spotweld.frontend.lowerings.pairs import Complex
from spotweld.frontend.lowerings.products import lower_matmul
from spotweld.frontend.lowerings.registry import COMPLEX, Site, lowers_without_library
from spotweld.frontend.lowerings.values import Value, concatenate
from spotweld.graph.dtypes import float64
from spotweld.index.algebra import floor_divide, minimum
from spotweld.index.expr import Index, Indices, multiply_indices
from spotweld.index.shapes import get_axes

# A factor up to this is one matmul, which costs less than another pass through memory.
_MAX_RADIX = 32


@lowers_without_library(f"{COMPLEX}_fft_c2c.default")
def complex_transform(
    site: Site, z: Complex, dims: Sequence[int], scaling: int, is_forward: bool
) -> Complex:
    lengths = [z.real.shape[dim] for dim in dims]
    for dimension in dims:
        z = _transform_dimension(site, z, dimension, -1 if is_forward else 1)
    return z.map_parts(lambda part: _normalize_transform(part, lengths, scaling))


@lowers_without_library(f"{COMPLEX}_fft_r2c.default")
def real_transform(
    site: Site, x: Value, dims: Sequence[int], scaling: int, is_onesided: bool
) -> Complex:
    *others, last = map(x.normalize_dim, dims)
    z = _transform_dimension(site, Complex.from_operand(site.builder, x), last, -1)
    z = z.map_parts(lambda part: part.narrow(last, 0, site.shape[last]))
    # The DC and Nyquist terms are exactly real, which determines their angles.
    doubled = x.iota(2 * get_axes(site.shape)[last], site.shape)
    z = Complex(z.real, (doubled.eq(0) | doubled.eq(x.shape[last])).where(0, z.imag))
    for dimension in others:
        z = _transform_dimension(site, z, dimension, -1)
    return z.map_parts(
        lambda part: _normalize_transform(part, [x.shape[dim] for dim in dims], scaling)
    )


@lowers_without_library(f"{COMPLEX}_fft_c2r.default")
def inverse_real_transform(
    site: Site, z: Complex, dims: Sequence[int], scaling: int, length: Index
) -> Value:
    """The terms that `z` omits are the conjugates of those that it contains."""
    *others, last = map(z.real.normalize_dim, dims)
    for dimension in others:
        z = _transform_dimension(site, z, dimension, 1)
    index = list(get_axes(site.shape))
    doubled = z.real.iota(2 * index[last], site.shape)
    index[last] = minimum(index[last], length - index[last])
    z = z.map_parts(lambda part: part.read_at(site.shape, index))
    imag = (doubled.eq(0) | doubled.eq(length)).where(0, (doubled > length).where(-z.imag, z.imag))
    result = _transform_dimension(site, Complex(z.real, imag), last, 1).real
    return _normalize_transform(result, [site.shape[dim] for dim in dims], scaling)


def _normalize_transform(x: Value, lengths: Sequence[Index], scaling: int) -> Value:
    """Divides `x` by 1, sqrt(n) or n for `scaling` 0, 1 or 2. n is the product of `lengths`."""
    count = Value.from_operand(x.builder, multiply_indices(lengths)).cast(float64)
    return x * (1 / (count.sqrt() if scaling == 1 else count)) if scaling else x


def _transform_dimension(site: Site, z: Complex, dimension: int, sign: int) -> Complex:
    rank, dimension = z.real.rank, z.real.normalize_dim(dimension)
    order = [dimension, *(dim for dim in range(rank) if dim != dimension)]
    z = z.map_parts(lambda part: part.permute(order))
    shape = z.real.shape
    z = _transform_columns(
        site, z.map_parts(lambda part: part.reshape((shape[0], multiply_indices(shape[1:])))), sign
    )
    return z.map_parts(lambda part: part.reshape(shape).permute([*map(order.index, range(rank))]))


def _transform_columns(site: Site, z: Complex, sign: int) -> Complex:
    """Stockham FFT of each column of `z`: a stage moves whole rows and adds columns."""
    length, columns = z.real.shape
    radix = _choose_radix(length)
    if radix == length:
        return _compute_direct_dft(site, z, sign)
    sub_length = floor_divide(length, radix)
    z = _compute_direct_dft(
        site, z.map_parts(lambda part: part.reshape((radix, sub_length * columns))), sign
    )
    twiddles = _compute_roots_of_unity(z.real, (radix, sub_length), length, sign).map_parts(
        lambda part: part.expand_rank(0, 3)
    )
    z = z.map_parts(lambda part: part.reshape((radix, sub_length, columns))) * twiddles
    z = z.map_parts(lambda part: part.permute([1, 0, 2]).reshape((sub_length, radix * columns)))
    return _transform_columns(site, z, sign).map_parts(lambda part: part.reshape((length, columns)))


def _choose_radix(length: Index) -> Index:
    """Returns a divisor of `length` that gives few, similar stages. A dynamic one is not split."""
    if not isinstance(length, int) or length <= _MAX_RADIX:
        return length
    target_radix = length ** (1 / math.ceil(math.log(length, _MAX_RADIX)))
    divisors = [divisor for divisor in range(2, math.isqrt(length) + 1) if length % divisor == 0]
    return min(divisors, key=lambda divisor: abs(math.log(divisor / target_radix)), default=length)


def _compute_direct_dft(site: Site, z: Complex, sign: int) -> Complex:
    """Computes the DFT of `z` as one real matmul, with real parts stacked above imaginary parts."""
    length = z.real.shape[0]
    roots = _compute_roots_of_unity(z.real, (length, length), length, sign)
    matrix = concatenate(
        [concatenate([block.real, block.imag], 0) for block in (roots, roots.multiply_by_i())], 1
    )
    sums = lower_matmul(site, matrix, concatenate([z.real, z.imag], 0))
    return Complex(sums.narrow(0, 0, length), sums.narrow(0, length, length))


def _compute_roots_of_unity(like: Value, shape: Indices, length: Index, sign: int) -> Complex:
    """Returns w ** (row * column) over `shape`, from a table. w is a `length`-th root of unity."""
    (axis,) = get_axes((length,))
    angles = like.iota(axis, (length,)).cast(float64) * (sign * math.tau) / length
    table = Complex(angles.apply("cos"), angles.apply("sin"))
    table = table.map_parts(
        lambda part: part.wrap(part.builder.materialize(part.cast(like.dtype).node, (1,)))
    )
    rows, columns = (like.iota(axis, shape) for axis in get_axes(shape))
    powers = (rows * columns).apply("remainder", length)
    return table.map_parts(lambda part: part.read_at(shape, [powers]))
