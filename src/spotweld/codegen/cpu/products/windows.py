"""Finds the axes along which a convolution's 3 by 3 window slides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from spotweld.graph.nodes import Iota
from spotweld.index.algebra import get_stride
from spotweld.index.expr import Axis, Index
from spotweld.kernel.terms import Load, Term, walk


class Window(NamedTuple):
    """The first operand depends on each of `pixels` only through its sum with that of `taps`."""

    pixels: tuple[Axis, ...]  # The height, and then the width.
    taps: tuple[Axis, ...]


def find_window(product: Term, rows: Sequence[Axis]) -> Window | None:
    """Returns the window of `product`, or None.

    `rows` are the first operand's outer axes, slowest first. A slice may have removed one.
    """
    if not product.fold.has_windows:
        return None
    indices = [
        index for term in walk(product.operands[:1]) for index in _get_index_expressions(term)
    ]

    def get_strides(axis: Axis) -> list[Index | None]:
        return [get_stride(index, axis) for index in indices]

    taps = sorted(
        (axis for axis in product.fold.over if axis.extent == 3), key=lambda axis: axis.number
    )
    pairs = {
        pixel: tap
        for pixel in rows
        for tap in taps
        if None not in get_strides(pixel)
        and get_strides(pixel) == get_strides(tap)
        and any(stride != 0 for stride in get_strides(tap))
    }
    window = Window(tuple(pairs)[-2:], tuple(pairs.values())[-2:])
    return window if len(set(window.taps)) == 2 and len(rows) < len(product.axes) else None


def _get_index_expressions(term: Term) -> Sequence[Index]:
    if isinstance(term.op, Load):
        return term.op.offset, *term.op.margins
    return (term.op.expression,) if isinstance(term.op, Iota) else ()
