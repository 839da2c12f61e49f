"""Convolves by Winograd's method F(2, 3): 16 multiplications for 2 by 2 results, in place of 36.

Each 4 by 4 patch of the input and each 3 by 3 filter is transformed into 16 values. Each of those
*planes* is one matmul over the channels, and a last transform gives the results. The
transforms only add and halve, and a result depends only on the inputs within its own window.

Inputs under a zero weight cancel only up to rounding. A block in which that could show is redone as
a direct sum.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from spotweld.codegen.cpu.products.microkernel import STRIP
from spotweld.codegen.cpu.products.staging import Axes, Staging
from spotweld.codegen.cpu.products.steps import (
    ConditionalFallback,
    Matrix,
    Multiplication,
    Panels,
    Stream,
)
from spotweld.codegen.cpu.products.windows import Window
from spotweld.graph.dtypes import bool_
from spotweld.index.algebra import ceiling_divide, minimum
from spotweld.index.expr import Index, Variable
from spotweld.index.shapes import make_fresh_axis
from spotweld.kernel.loops import MemoryOrder
from spotweld.kernel.regions import Write
from spotweld.kernel.rewriting import Rewriter
from spotweld.kernel.terms import Fold, Term, walk

_PLANES, _PLANES_PER_BATCH = 16, 4
# The rounding error of a larger input could exceed the tolerance of a result that does not use it.
_MAX_CANCELLED_INPUT = 64
Transform = Callable[[Sequence[Term]], list[Term]]


def add_winograd(staging: Staging, product: Term, window: Window) -> Matrix:
    """Adds the steps of `product`. The result has a row per pixel, and a column per channel."""
    return _Convolution(staging, product, window).add()


class _Convolution:
    def __init__(self, staging: Staging, product: Term, window: Window):
        self._staging, self._terms, self._window = staging, staging.terms, window
        self._product, blocking = product, staging.blocking
        self._pixels, self._outputs = blocking.split_result_axes(product, 0)
        self._shape = blocking.get_tile_shape(product.dtype)._replace(
            is_stored=bool(blocking.stored)
        )
        self._depth = MemoryOrder(walk(product.operands[1:])).sort(
            blocking.get_reduction_axes(product)
        )
        self._channels = tuple(axis for axis in self._depth if axis not in window.taps)
        self._images = tuple(axis for axis in self._pixels if axis not in window.pixels)
        self._lengths = [staging.count((axis,)) for axis in window.pixels]
        self._tiles = tuple(make_fresh_axis(ceiling_divide(length, 2)) for length in self._lengths)
        # The axes of the block's input, which has a margin for the windows at its edges.
        self._spans = tuple(make_fresh_axis(2 * tile.extent + 2) for tile in self._tiles)

    def add(self) -> Matrix:
        staging, (image, weight) = self._staging, self._product.operands
        staging.select_steps(image)
        source, span_rows = self._stage_input(image), (*self._images, *self._spans)
        patch = staging.load_element(source, span_rows, self._channels)
        has_large_input = self._write_flag(self._test_large_inputs(patch))
        tiles = (*self._images, *self._tiles)
        corners = itertools.product(range(4), repeat=2)
        patches = [
            self._substitute_axes(patch, self._spans, self._get_tile_positions(corner))
            for corner in corners
        ]
        inputs = self._allocate_planes(_PLANES, tiles, self._channels)
        targets = [staging.load_element(plane, tiles, self._channels) for plane in inputs]
        staging.write(targets, _transform_2d(self._transform_input, patches, 4))
        staging.select_steps(weight)
        weight = self._stage_weight(weight)
        taps = itertools.product(range(3), repeat=2)
        filters = [self._substitute_axes(weight, self._window.taps, tap) for tap in taps]
        sums = self._multiply(inputs, _transform_2d(self._transform_filter, filters, 3), tiles)
        result = self._gather(sums, tiles)
        nan_flag = self._write_flag(self._sum_non_finite(result))
        self._flag_masked_taps(nan_flag, filters)
        with self._run_if_flagged(has_large_input):
            self._add_to_flag(nan_flag, self._test_zero_weights(filters))
        with self._run_if_flagged(nan_flag):
            self._write_direct_sum(result, source, filters)
        return result

    def _substitute_axes(
        self, term: Term, axes: Sequence[Variable], positions: Sequence[Index]
    ) -> Term:
        return Rewriter(self._terms, dict(zip(axes, positions, strict=True))).rewrite_term(term)

    def _get_tile_positions(self, corner: Sequence[int]) -> list[Index]:
        return [2 * tile + offset for tile, offset in zip(self._tiles, corner, strict=True)]

    def _stage_input(self, image: Term) -> Matrix:
        """Copies the block of `image`, including its padding, with the channels last."""
        staging, window = self._staging, self._window
        positions = []
        for pixel, span in zip(window.pixels, self._spans, strict=True):
            start = staging.blocks[pixel].start if pixel in staging.blocks else 0
            # Where the length is odd, the last tile overhangs, and repeats the last position.
            positions.append(minimum(start + span, pixel.extent + 1))
        value = self._substitute_axes(image, window.pixels + window.taps, [*positions, 0, 0])
        return staging.evaluate(value, (*self._images, *self._spans), self._channels)

    def _stage_weight(self, weight: Term) -> Term:
        """Returns an element of `weight`, in a layout contiguous along the output channels."""
        staging, axes = self._staging, (self._depth, self._outputs)
        if self._shape.is_stored:
            return staging.create_rewriter().rewrite_term(weight)
        return staging.load_element(staging.broadcast(weight, *axes), *axes)

    def _allocate_planes(self, count: int, rows: Axes, columns: Axes) -> list[Matrix]:
        staging, plane_rows = self._staging, self._count_plane_rows(rows)
        matrix = staging.allocate_matrix(
            count * plane_rows, staging.get_capacity(columns), self._product.dtype
        )
        return [matrix._replace(offset=n * plane_rows * matrix.stride) for n in range(count)]

    def _count_plane_rows(self, rows: Axes) -> Index:
        """Returns a plane's row count. An odd one puts the planes into different cache sets."""
        return 2 * ceiling_divide(self._staging.get_capacity(rows), 2) + STRIP + 1

    def _multiply(self, inputs: list[Matrix], filters: list[Term], tiles: Axes) -> list[Matrix]:
        """Multiplies each plane of `inputs` by that of `filters`.

        Filters that serve only this block are computed a few planes at a time, to stay in cache.
        """
        staging = self._staging
        counts = staging.count(self._outputs), staging.count(tiles), staging.count(self._channels)
        batch_size = _PLANES_PER_BATCH if staging.steps is staging.plan.steps else _PLANES
        panels, targets = self._allocate_filter_planes(batch_size)
        results = self._allocate_planes(_PLANES, tiles, self._outputs)
        scratch = staging.allocate_sparse_scratch(self._product, tiles, self._channels)
        for index, prefetch_range in enumerate(self._plan_prefetches()):
            if index % batch_size == 0:
                staging.write(targets, filters[index:][:batch_size])
            operands = results[index], panels[index % batch_size], inputs[index]
            staging.steps = staging.plan.steps
            staging.steps.append(
                Multiplication(self._shape, *operands, *counts, prefetch_range, [], scratch)
            )
        return results

    def _allocate_filter_planes(self, count: int) -> tuple[list[Panels], list[Term]]:
        """Allocates `count` filter planes. Returns them and the load of an element of each."""
        staging, shape, axes = self._staging, self._shape, (self._channels, self._outputs)
        if not shape.is_stored:
            planes = self._allocate_planes(count, *axes)
            rows = (make_fresh_axis(count * self._count_plane_rows(self._channels)),)
            staging.clear_padding(planes[0], rows, self._outputs, shape.width)
            panels = [
                Panels(plane.buffer, plane.offset, shape.lanes, plane.stride) for plane in planes
            ]
            return panels, [staging.load_element(plane, *axes) for plane in planes]
        pairs = [staging.allocate_panels(*axes) for _ in range(count)]
        return [panels for panels, _ in pairs], [element for _, element in pairs]

    def _plan_prefetches(self) -> list[Stream | None]:
        """Returns the part of the next block's weights that each plane prefetches."""
        staging = self._staging
        prefetch_range = staging.find_prefetch_range(self._product.operands[1], self._depth)
        if self._shape.is_stored and staging.steps is staging.plan.steps:
            prefetch_range = staging.locate_next_group(self._product)
        if prefetch_range is None:
            return [None] * _PLANES
        share = ceiling_divide(prefetch_range.length, _PLANES)
        return [
            Stream(prefetch_range.buffer, prefetch_range.offset + n * share, share)
            for n in range(_PLANES)
        ]

    def _gather(self, planes: list[Matrix], tiles: Axes) -> Matrix:
        """Transforms `planes` into the results of each tile, omitting those out of bounds."""
        staging, outputs = self._staging, self._outputs
        sizes = staging.get_capacity(self._pixels), staging.get_capacity(outputs)
        result, writes = staging.allocate_matrix(*sizes, self._product.dtype), []
        element = staging.load_element(result, self._pixels, outputs)
        sums = [staging.load_element(plane, tiles, outputs) for plane in planes]
        corners = itertools.product(range(2), repeat=2)
        for corner, value in zip(
            corners, _transform_2d(self._transform_sums, sums, 4), strict=True
        ):
            positions = self._get_tile_positions(corner)
            pairs = zip(self._lengths, positions, strict=True)
            exists = [
                self._terms.make_iota(length - 1 - position, bool_) for length, position in pairs
            ]
            target = self._substitute_axes(
                element, staging.localize_axes(self._window.pixels), positions
            )
            writes.append(Write(target, value, self._terms.map("and", *exists)))
        staging.add_loops(writes)
        return result

    def _sum_non_finite(self, result: Matrix) -> Term:
        """Returns NaN if any element of `result` is not finite, and otherwise 0.

        The transforms make NaN of an infinity, and may overflow where a direct sum does not.
        """
        element = self._staging.load_element(result, self._pixels, self._outputs)
        return self._sum(self._terms.map("sub", element, element))

    def _flag_masked_taps(self, nan_flag: Term, filters: list[Term]) -> None:
        """Sets `nan_flag` to NaN if one of the taps in `filters` is zero for all channels.

        Such a mask makes a model causal, so not even rounding may depend on what it hides. The
        first input channel rules that out for most weights.
        """
        channels = self._staging.localize_axes(self._channels)
        first_channel = [
            self._substitute_axes(tap, channels, [0] * len(channels)) for tap in filters
        ]
        with self._run_if_flagged(self._write_flag(self._test_zero_taps(first_channel))):
            self._add_to_flag(nan_flag, self._test_zero_taps(filters))

    def _test_zero_taps(self, filters: list[Term]) -> Term:
        """NaN if any of `filters` is zero throughout, and otherwise 0."""
        sums = [self._sum(self._terms.map("abs", tap)) for tap in filters]
        return self._encode_flag(self._is_zero(self._combine("quick_minimum", sums)))

    def _test_large_inputs(self, patch: Term) -> Term:
        """Returns NaN if any magnitude in `patch` exceeds _MAX_CANCELLED_INPUT, and otherwise 0."""
        terms = self._terms
        max_magnitude = terms.fold(Fold("quick_maximum", patch.axes), [terms.map("abs", patch)], ())
        limit = terms.make_constant(_MAX_CANCELLED_INPUT, patch.dtype)
        return self._encode_flag(terms.map("lt", limit, max_magnitude))

    def _test_zero_weights(self, filters: list[Term]) -> Term:
        """NaN if any filter has a zero among other weights, and otherwise 0."""
        terms, zero = self._terms, self._terms.make_constant(0, self._product.dtype)
        magnitudes = [terms.map("abs", tap) for tap in filters]
        has_zero = self._is_zero(self._combine("quick_minimum", magnitudes))
        total = self._sum(terms.map("where", has_zero, self._combine("add", magnitudes), zero))
        return self._encode_flag(terms.map("lt", zero, total))

    def _write_direct_sum(self, result: Matrix, source: Matrix, filters: list[Term]) -> None:
        """Adds one matmul for each tap, on the rows of `source` shifted by the tap's offset."""
        staging, rows = self._staging, (*self._images, *self._spans)
        panels, targets = self._allocate_filter_planes(len(filters))
        staging.write(targets, filters)
        planes = self._allocate_planes(len(filters), rows, self._outputs)
        shifts = [y * self._spans[1].extent + x for y in range(3) for x in range(3)]
        row_count = staging.count(rows) - shifts[-1]
        counts = staging.count(self._outputs), row_count, staging.count(self._channels)
        for plane, panel, shift in zip(planes, panels, shifts, strict=True):
            shifted = source._replace(offset=source.offset + shift * source.stride)
            staging.steps.append(
                Multiplication(self._shape, plane, panel, shifted, *counts, None, [])
            )
        total = self._combine(
            "add", [staging.load_element(plane, rows, self._outputs) for plane in planes]
        )
        value = self._substitute_axes(
            total, self._spans, staging.localize_axes(self._window.pixels)
        )
        staging.write([staging.load_element(result, self._pixels, self._outputs)], [value])

    def _sum(self, term: Term) -> Term:
        return self._terms.fold(Fold("add", term.axes), [term], ())

    def _combine(self, name: str, operands: Sequence[Term]) -> Term:
        return functools.reduce(functools.partial(self._terms.map, name), operands)

    def _is_zero(self, term: Term) -> Term:
        return self._terms.map("eq", term, self._terms.make_constant(0, term.dtype))

    def _encode_flag(self, condition: Term) -> Term:
        """Encodes `condition` as a flag: NaN for true and 0 for false."""
        choices = (self._terms.make_constant(value, self._product.dtype) for value in (math.nan, 0))
        return self._terms.map("where", condition, *choices)

    def _write_flag(self, value: Term) -> Term:
        """Stores the scalar `value` in scratch, and returns its load."""
        staging = self._staging
        flag = staging.load_element(staging.allocate_matrix(1, 1, value.dtype), (), ())
        staging.write([flag], [value], outer=())
        return flag

    def _add_to_flag(self, flag: Term, value: Term) -> None:
        self._staging.write([flag], [self._terms.map("add", flag, value)], outer=())

    @contextlib.contextmanager
    def _run_if_flagged(self, flag: Term) -> Iterator[None]:
        """The steps that are added in this context run only if `flag` is NaN."""
        staging = self._staging
        staging.steps = []
        yield
        staging.plan.steps.append(ConditionalFallback(flag.access.buffer, staging.steps))
        staging.steps = staging.plan.steps

    def _transform_input(self, values: Sequence[Term]) -> list[Term]:
        (a, b, c, d), apply = values, self._terms.map
        return [apply("sub", a, c), apply("add", b, c), apply("sub", c, b), apply("sub", b, d)]

    def _transform_filter(self, values: Sequence[Term]) -> list[Term]:
        (a, b, c), apply = values, self._terms.map
        ends, half = apply("add", a, c), self._terms.make_constant(0.5, a.dtype)
        return [a, *(apply("mul", apply(name, ends, b), half) for name in ("add", "sub")), c]

    def _transform_sums(self, values: Sequence[Term]) -> list[Term]:
        (a, b, c, d), apply = values, self._terms.map
        return [apply("add", apply("add", b, c), a), apply("sub", apply("sub", b, c), d)]


def _transform_2d(transform: Transform, square: Sequence[Term], side: int) -> list[Term]:
    """Applies `transform` to each column of the row-major `square`, and then to each row."""
    columns = [transform(square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]
