"""Emits the loop over a region's blocks, and the steps within each."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from spotweld.codegen.cpu.loops import SHARE_BITS, LoopEmitter
from spotweld.codegen.cpu.memory import HostScope
from spotweld.codegen.cpu.products import microkernel, multiplying, panels
from spotweld.codegen.cpu.products.dots import emit_dots
from spotweld.codegen.cpu.products.sparse import SPAN
from spotweld.codegen.cpu.products.steps import (
    Block,
    BlockedRegion,
    ConditionalFallback,
    DotProducts,
    Matrix,
    Multiplication,
    PrefetchRanges,
    Step,
    Transposition,
)
from spotweld.codegen.cpu.runtime.tables import write_word
from spotweld.codegen.cpu.schedule import Schedule
from spotweld.codegen.cpu.vectors import LINE_BYTES, prefetch
from spotweld.codegen.elements import get_register_type
from spotweld.codegen.llvm import Register
from spotweld.index.algebra import ceiling_divide
from spotweld.index.expr import Index, Symbol, Variable, hint
from spotweld.index.shapes import get_free_axes
from spotweld.kernel.terms import Buffer


def emit_blocks(
    region: BlockedRegion, prepared: Register, begin: Register, end: Register, scope: HostScope
) -> None:
    """Emits the share of the blocks from `begin` to `end`.

    `prepared` points to the index of the outer block whose setup is in the thread's scratch.
    """
    code = scope.code
    lines, width = (_emit_block_count(blocks, scope) for blocks in (region.outer, region.inner))
    first, stop = ((lines * width * share) >> SHARE_BITS for share in (begin, end))
    with code.emit_if(first < stop):
        last_line = (stop + width - 1).emit_binary("udiv", width)
        with code.emit_loop(first.emit_binary("udiv", width), last_line) as line:
            outside, line_start = _enter(scope, region.outer, line.counter), line.counter * width
            outside = _bind_lookups(outside, region)
            with code.emit_if(code.load(prepared, "i64").ne(line.counter)):
                _emit_steps(outside, region.setup)
                code.store(prepared, line.counter)
            part = (
                (first - line_start).call_intrinsic("smax", 0),
                (stop - line_start).call_intrinsic("smin", width),
            )
            with code.emit_loop(*part) as block:
                _emit_steps(_enter(outside, region.inner, block.counter), region.steps)


def _emit_block_count(blocks: Sequence[Block], scope: HostScope) -> Register:
    counts = (
        scope.emit_scalar_index(ceiling_divide(block.axis.extent, block.size)) for block in blocks
    )
    return math.prod(counts, start=scope.code.make_constant(1))


def _enter(scope: HostScope, blocks: Sequence[Block], block_index: Register) -> HostScope:
    """Returns `scope` with the symbols of `blocks` bound for the row-major `block_index`."""
    symbols: dict[Variable, Register] = {}
    for block in reversed(blocks):
        count, size = _emit_block_count([block], scope), scope.emit_scalar_index(block.size)
        axis_index = block_index if block is blocks[0] else block_index.emit_binary("urem", count)
        symbols[block.start], block_index = (
            axis_index * size,
            block_index.emit_binary("udiv", count),
        )
        if isinstance(block.length, Symbol):
            remainder = scope.emit_scalar_index(block.axis.extent) - symbols[block.start]
            symbols[block.length] = remainder.call_intrinsic("smin", size)
    return scope.bind_symbols(symbols)


def _bind_lookups(scope: HostScope, region: BlockedRegion) -> HostScope:
    return scope.bind_symbols(
        {symbol: scope.evaluate_term(term) for symbol, term in region.lookups.items()}
    )


def _emit_steps(outside: HostScope, steps: Sequence[Step]) -> None:
    for step in steps:
        # Each step computes its addresses anew, so that they occupy no register in other steps.
        scope = outside.bind_symbols({})
        if isinstance(step, Schedule):
            LoopEmitter(step).emit_all_iterations(scope)
        elif isinstance(step, DotProducts):
            emit_dots(scope, step)
        elif isinstance(step, Transposition):
            _emit_transposition(scope, step)
        elif isinstance(step, PrefetchRanges):
            _emit_prefetch(scope, step)
        elif isinstance(step, ConditionalFallback):
            element = get_register_type(step.nan_flag.dtype)
            nan_flag = scope.code.load(scope.emit_pointer(step.nan_flag, 0), element)
            with scope.code.emit_if(nan_flag.ne(nan_flag), rare=True):
                _emit_steps(scope, step.steps)
        else:
            _emit_multiplication(scope, step)


def _emit_prefetch(scope: HostScope, step: PrefetchRanges) -> None:
    code, (buffer, offset, length) = scope.code, step
    with contextlib.ExitStack() as loops:
        for axis in get_free_axes((offset,)):
            loop = loops.enter_context(code.emit_loop(0, scope.emit_scalar_index(axis.extent)))
            scope = scope.enter(axis, loop.counter)
        start = scope.emit_pointer(buffer, offset)
        with code.emit_loop(
            0, scope.emit_scalar_index(length * buffer.dtype.bytes), LINE_BYTES
        ) as line:
            prefetch(code.compute_address(start, "i8", line.counter))


def _emit_byte_counts(scope: HostScope, buffer: Buffer, *distances: Index) -> list[Register]:
    return [scope.emit_scalar_index(distance * buffer.dtype.bytes) for distance in distances]


def _emit_transposition(scope: HostScope, step: Transposition) -> None:
    shape, target, source, rows, columns = step
    arguments = panels.Arguments(
        scope.emit_pointer(target.buffer, 0),
        scope.emit_pointer(source.buffer, source.offset),
        *_emit_byte_counts(scope, target.buffer, target.stride, target.step),
        *_emit_byte_counts(scope, source.buffer, source.stride),
        *map(scope.emit_scalar_index, (rows, columns)),
    )
    panels.transpose(shape, arguments)


def _emit_multiplication(scope: HostScope, step: Multiplication) -> None:
    shape, result, packed, source, lanes, rows, depth, prefetch_range, epilogue, scratch, _ = step
    stream, start, count = prefetch_range or (result.buffer, 0, 0)
    arguments = microkernel.Arguments(
        scope.emit_pointer(result.buffer, result.offset),
        scope.emit_pointer(packed.buffer, packed.offset),
        scope.emit_pointer(source.buffer, source.offset),
        scope.emit_pointer(stream, start),
        scope.emit_pointer(scratch or result.buffer, 0),
        _emit_address_stride_pairs(scope, epilogue),
        *_emit_byte_counts(scope, result.buffer, result.stride),
        *_emit_byte_counts(scope, packed.buffer, packed.stride, packed.step),
        *_emit_byte_counts(scope, source.buffer, source.stride),
        *map(scope.emit_scalar_index, (lanes, rows, depth, *_choose_cache_block(scope, step))),
        *_emit_byte_counts(scope, stream, count),
        *[
            scope.code.make_constant(len(epilogue))
        ],  # Mypy miscounts a plain one after starred ones.
    )
    may_skip_zeros = shape.is_stored and scratch is not None
    multiplying.multiply(shape._replace(may_skip_zeros=may_skip_zeros), arguments)


def _emit_address_stride_pairs(scope: HostScope, matrices: Sequence[Matrix]) -> Register:
    """Returns a stack array with the address and the row stride of each of `matrices`."""
    code = scope.code
    words = code.allocate_stack("i64", 2 * len(matrices))
    for index, (buffer, offset, stride) in enumerate(matrices):
        write_word(words, 2 * index, scope.emit_pointer(buffer, offset))
        write_word(words, 2 * index + 1, *_emit_byte_counts(scope, buffer, stride))
    return words


def _choose_cache_block(scope: HostScope, step: Multiplication) -> tuple[int, Index, int]:
    """Returns the lanes, rows and depth of a cache block of `step`.

    The depth is split evenly, and the lanes are as many as then stay in L2.
    """
    tuning, depth, shape = scope.tuning, step.depth, step.shape
    piece = tuning.max_k_block >> shape.is_paired
    if shape.streamed:
        # With few rows the matmul is memory-bound, and short K blocks keep memory busy. More rows
        # need long ones to amortize adding each to the result.
        piece = min(16 * (hint(step.rows) // 8 + 2), tuning.streamed_k_block)
    if isinstance(depth, int):
        unit = SPAN if shape.is_stored else 16
        piece = unit * math.ceil(depth / math.ceil(depth / piece) / unit)
    lanes = tuning.resident_bytes // (max(min(piece, hint(depth)), 1) * shape.bytes)
    rows = microkernel.STRIP if step.is_by_strips else step.rows
    return max(lanes // shape.lanes, 2) * shape.lanes, rows, piece
