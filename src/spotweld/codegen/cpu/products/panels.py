"""The native routine that transposes a matrix: an operand, to pack it, or a result."""

from __future__ import annotations

import functools
from typing import NamedTuple

from spotweld.codegen.cpu import vectors
from spotweld.codegen.cpu.products.microkernel import TileShape
from spotweld.codegen.cpu.vectors import hide_address
from spotweld.codegen.llvm import Function, Module, Register


class Arguments(NamedTuple):
    """Row r of the source becomes lane r of the panels, and its columns their k.

    The panels are padded to full vectors in both dimensions. Strides are in bytes.
    """

    panels: Register
    source: Register
    panel_stride: Register
    panel_step: Register
    row_stride: Register
    rows: Register
    columns: Register


def transpose(shape: TileShape, arguments: Arguments) -> None:
    code, name = arguments.panels.code, f"transpose_{shape.word}"
    types = tuple(argument.type for argument in arguments)
    shape = TileShape(shape.word, shape.width, shape.vectors)
    code.module.linked[_generate_source(code.module.features, name, types, shape)] = None
    code.call(name, arguments)


@functools.cache
def _generate_source(
    features: frozenset[str], name: str, types: tuple[str, ...], shape: TileShape
) -> str:
    code = Function(Module(features), name, types)
    arguments, (element, width, *_) = Arguments(*code.parameters), shape
    with code.emit_loop(0, arguments.rows, width) as row_tile:
        # Rows past the end repeat the last one, so that nothing is read out of bounds.
        remaining = arguments.rows - row_tile.counter
        steps = [(remaining > row + 1).select(arguments.row_stride, 0) for row in range(width)]
        top = code.compute_address(arguments.source, "i8", row_tile.counter * arguments.row_stride)
        start = row_tile.counter.emit_binary("udiv", shape.lanes) * arguments.panel_stride
        target = code.compute_address(arguments.panels, "i8", start)
        target = code.compute_address(
            target, element, row_tile.counter.emit_binary("urem", shape.lanes)
        )
        prefetch_distance = arguments.row_stride * (2 * width)

        def copy_tile(column: Register, mask: Register | None) -> None:
            address, loaded = code.compute_address(top, element, column), []
            for step in steps:
                loaded.append(vectors.load(address, element, width, mask))
                if not mask:
                    vectors.prefetch(code.compute_address(address, "i8", prefetch_distance))
                address = hide_address(code.compute_address(address, "i8", step))
            address = code.compute_address(target, "i8", column * arguments.panel_step)
            for value in vectors.transpose(loaded):
                code.store(address, value)
                address = code.compute_address(address, "i8", arguments.panel_step)

        main_loop_end = arguments.columns & -width
        with code.emit_loop(0, main_loop_end, width) as tile:
            copy_tile(tile.counter, None)
        with code.emit_if(main_loop_end < arguments.columns):
            remainder = (arguments.columns - main_loop_end).convert("trunc", "i32")
            copy_tile(main_loop_end, code.make_vector(range(width), "i32") < remainder)
    code.finish()
    return str(code.module)
