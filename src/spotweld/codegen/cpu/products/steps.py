"""The steps that one thread runs for one block of a region that contains matmuls.

A step is an ordinary region, run in full, or one of the records here. Offsets are in elements.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from spotweld.codegen.cpu.products.microkernel import TileShape
from spotweld.codegen.cpu.schedule import Schedule
from spotweld.index.expr import Axis, Index, Symbol
from spotweld.kernel.terms import Buffer, Term


class Block(NamedTuple):
    """One axis of the region, cut into blocks of `size`."""

    axis: Axis
    size: Index
    start: Symbol
    length: Index  # A separate symbol if the last block may be short.


class Matrix(NamedTuple):
    """A matrix in `buffer` with contiguous rows."""

    buffer: Buffer
    offset: Index
    stride: Index  # From one row to the next.


class Panels(NamedTuple):
    """A matrix whose rows lie along the lanes of vectors, a tile's width of them to a panel."""

    buffer: Buffer
    offset: Index
    stride: Index  # From one panel to the next.
    step: Index  # From one k to the next within a panel.


class Stream(NamedTuple):
    """A range that will soon be read sequentially, and so should be prefetched."""

    buffer: Buffer
    offset: Index
    length: Index


class Transposition(NamedTuple):
    shape: TileShape
    target: Panels
    source: Matrix
    rows: Index
    columns: Index


class Multiplication(NamedTuple):
    shape: TileShape
    result: Matrix
    panels: Panels
    source: Matrix
    lanes: Index
    rows: Index
    depth: Index
    prefetch_range: Stream | None
    epilogue: list[Matrix]  # In memory, and laid out like the result. They are prefetched.
    # Holds one K block of streamed panels. With prepacked panels, it enables sparse tiles.
    scratch: Buffer | None = None
    # Whether a strip goes through the whole depth before the next one begins.
    is_by_strips: bool = False


class DotProducts(NamedTuple):
    """A few rows times a matrix that is converted in registers, with the lanes along the depth."""

    shape: TileShape
    result: Matrix
    column_stride: Index  # Of the result.
    # The rows of one pass over the matrix: direct loads, which vary only along the depth.
    rows: list[Term]
    first_row: Axis  # Where a pass starts. Its extent counts the rows of all passes.
    matrix: Term
    column: Axis | None
    depth: tuple[Axis, ...]


class PrefetchRanges(NamedTuple):
    """Ranges of `length` elements to prefetch, one for each position of the axes in `offset`."""

    buffer: Buffer
    offset: Index
    length: Index


class ConditionalFallback(NamedTuple):
    """Steps that run only if the first element of `nan_flag` is NaN."""

    nan_flag: Buffer
    steps: list[Step]


Step = (
    Schedule | Transposition | Multiplication | DotProducts | PrefetchRanges | ConditionalFallback
)


@dataclass
class BlockedRegion:
    """Threads divide the blocks, which are numbered with the `inner` ones changing fastest."""

    outer: list[Block]
    inner: list[Block]
    # The steps that are invariant in the inner blocks. They rerun only when an outer block changes.
    setup: list[Step]
    steps: list[Step]
    scratch: list[Buffer]  # Private to the thread.
    description: str
    # Indices from data, which do not change within an outer block.
    lookups: dict[Symbol, Term] = field(default_factory=dict)

    def compute_scratch_bytes(self) -> dict[Buffer, Index]:
        sizes = {buffer: buffer.count * buffer.dtype.bytes for buffer in self.scratch}
        fallback_steps = [
            fallback_step
            for step in self.steps
            if isinstance(step, ConditionalFallback)
            for fallback_step in step.steps
        ]
        for step in self.setup + self.steps + fallback_steps:
            sizes |= step.compute_scratch_bytes() if isinstance(step, Schedule) else {}
        return sizes
