"""The native routine that multiplies two matrices, one cache block at a time.

All strides are run-time arguments in bytes, so one copy of the routine serves every matmul of a
program.
"""

from __future__ import annotations

import functools

from spotweld.codegen.cpu.products.microkernel import (
    STORED_GROUP,
    STORED_LANES,
    STRIP,
    Arguments,
    Tiles,
    TileShape,
    count_tiles,
)
from spotweld.codegen.cpu.products.prefetching import StridedPrefetcher
from spotweld.codegen.cpu.products.sparse import SparseTiles, is_sparse
from spotweld.codegen.cpu.products.streaming import Streamer
from spotweld.codegen.llvm import Function, Module, Register


def multiply(shape: TileShape, arguments: Arguments) -> None:
    code = arguments.result.code
    name = f"multiply_{shape.element}_{shape.word}_{shape.terms}"
    name += f"_streamed_{shape.streamed}" if shape.streamed else "_stored" * shape.is_stored
    name += "_sparse" * shape.may_skip_zeros
    types = tuple(argument.type for argument in arguments)
    code.module.linked[_generate_source(code.module.features, name, types, shape)] = None
    code.call(name, arguments)


@functools.cache
def _generate_source(
    features: frozenset[str], name: str, types: tuple[str, ...], shape: TileShape
) -> str:
    code = Function(Module(features), name, types)
    arguments = Arguments(*code.parameters)
    if shape.streamed:
        streamer = Streamer(
            shape.streamed,
            arguments.panels,
            arguments.panel_step,
            arguments.lanes,
            arguments.block_depth,
            count_tiles(shape, arguments),
        )
        _emit_streamed(shape, arguments, streamer)
    elif shape.may_skip_zeros:
        skips = is_sparse(shape, arguments)
        with code.emit_if(skips):
            _emit_stored(
                shape._replace(vectors=STORED_GROUP // shape.width), arguments, SparseTiles
            )
        with code.emit_if(~skips):
            _emit_stored(shape, arguments, Tiles)
    elif shape.is_stored:
        _emit_stored(shape, arguments, Tiles)
    else:
        _emit_packed(shape, arguments)
    code.finish()
    return str(code.module)


def _create_prefetcher(
    shape: TileShape, arguments: Arguments, tile_class: type[Tiles], prefetches_panels: Register
) -> StridedPrefetcher:
    """Returns a prefetcher with one stream for each panel of a tile.

    It covers the call's panels if `prefetches_panels`, and otherwise the range in `arguments`.
    """
    streams = shape.lanes // shape.panel_lanes
    size = prefetches_panels.select(
        arguments.lanes * arguments.depth * shape.bytes, arguments.prefetch_bytes
    )
    length = size.ceiling_divide(streams)
    step_bytes = length.ceiling_divide(
        tile_class.count_prefetch_advances(shape, arguments).call_intrinsic("smax", 1)
    )
    return StridedPrefetcher(
        arguments.prefetch_start,
        streams,
        prefetches_panels.select(arguments.panel_stride, length),
        step_bytes,
    )


def _emit_stored(shape: TileShape, arguments: Arguments, tile_class: type[Tiles]) -> None:
    """Emits a matmul with prepacked panels, multiplying all rows by one K block at a time.

    If `arguments` has no prefetch range, each block prefetches the next.
    """
    code, prefetches_panels = arguments.result.code, arguments.prefetch_bytes.eq(0)
    arguments = arguments._replace(panel_step=code.make_constant(STORED_LANES * shape.bytes))
    prefetcher = _create_prefetcher(shape, arguments, tile_class, prefetches_panels)
    with (
        code.emit_loop(0, arguments.lanes, shape.lanes) as lane,
        code.emit_loop(0, arguments.depth, arguments.block_depth) as start,
    ):
        next_start = start.counter + arguments.block_depth
        to_next_tile = arguments.panel_stride * (shape.lanes // STORED_LANES)
        offset = (next_start < arguments.depth).select(
            next_start * arguments.panel_step, to_next_tile
        )
        offset += lane.counter.emit_binary("udiv", STORED_LANES) * arguments.panel_stride
        with code.emit_if(prefetches_panels):
            prefetcher.end_tile(code.compute_address(arguments.panels, "i8", offset))
        panels = code.compute_address(arguments.panels, "i8", start.counter * arguments.panel_step)
        tile_class(shape, arguments._replace(panels=panels), start.counter, prefetcher).emit_column(
            lane.counter
        )


def _emit_packed(shape: TileShape, arguments: Arguments) -> None:
    code = arguments.result.code
    prefetcher = _create_prefetcher(
        shape, arguments, Tiles, prefetches_panels=code.make_constant(0, "i1")
    )
    # An empty sum still has to set the result to zero.
    with (
        code.emit_loop(0, arguments.lanes, arguments.block_lanes) as lane_block,
        code.emit_loop(0, arguments.rows, arguments.block_rows) as row_block,
        code.emit_loop(
            0, arguments.depth.call_intrinsic("smax", 1), arguments.block_depth
        ) as start,
        code.emit_loop(
            row_block.counter,
            (row_block.counter + arguments.block_rows).call_intrinsic("smin", arguments.rows),
            STRIP,
        ) as strip,
    ):
        stop = (lane_block.counter + arguments.block_lanes).call_intrinsic("smin", arguments.lanes)
        panels = code.compute_address(arguments.panels, "i8", start.counter * arguments.panel_step)
        tiles = Tiles(shape, arguments._replace(panels=panels), start.counter, prefetcher)
        tiles.emit_strip(strip.counter, lane_block.counter, stop)


def _emit_streamed(shape: TileShape, arguments: Arguments, streamer: Streamer) -> None:
    code, step = arguments.result.code, shape.lanes * shape.bytes
    with code.emit_loop(
        0, arguments.depth.call_intrinsic("smax", 1), arguments.block_depth
    ) as start:
        depth = (arguments.depth - start.counter).call_intrinsic("smin", arguments.block_depth)
        streamer.pack(arguments.scratch, start.counter, depth, shape.lanes)
        streamer.set_prefetch_start(start.counter + arguments.block_depth, arguments.depth)
        block_arguments = arguments._replace(
            panels=arguments.scratch,
            panel_stride=depth * step,
            panel_step=code.make_constant(step),
            epilogue_count=start.counter.eq(0).select(arguments.epilogue_count, 0),
        )
        with code.emit_loop(0, arguments.rows, STRIP) as strip:
            tiles = Tiles(shape, block_arguments, start.counter, streamer)
            tiles.emit_strip(strip.counter, code.make_constant(0), arguments.lanes)
