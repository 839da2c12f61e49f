"""Runs a pointwise region with a block for each square tile, transposing in shared memory."""

from __future__ import annotations

from typing import NamedTuple

from spotweld.codegen.cuda.loops import clamp_index, unflatten_index
from spotweld.codegen.cuda.memory import DeviceScope
from spotweld.codegen.cuda.schedule import TILE, Schedule
from spotweld.codegen.cuda.threads import Block, SharedArray, build_vector
from spotweld.codegen.elements import get_register_type
from spotweld.codegen.indices import as_integer
from spotweld.codegen.llvm import Register
from spotweld.index.expr import Axis, get_upper_bound

# The row length of a tile in shared memory. One element of padding avoids bank conflicts.
_PITCH = TILE + 1


class _TileVector(NamedTuple):
    """A vector of the tile, and the shared memory offsets of its lanes."""

    scope: DeviceScope
    cells: list[Register]

    def put(self, tile: SharedArray, value: Register) -> None:
        for lane, cell in enumerate(self.cells):
            tile.write(cell, value.extract_lane(lane))

    def get(self, tile: SharedArray) -> Register:
        return build_vector([tile.read(cell) for cell in self.cells])


def emit_tile(scope: DeviceScope, schedule: Schedule, block: Block, block_index: Register) -> None:
    *others, across, along = outer = schedule.region.outer
    (sweep,) = schedule.region.sweeps
    positions = dict(zip(outer, unflatten_index(scope, block_index, schedule.counts), strict=True))
    for axis in others:
        scope = scope.enter(axis, positions[axis])
    transposed_vectors = _enter_tile_vectors(scope, schedule, block, positions, along, across)
    direct_vectors = _enter_tile_vectors(scope, schedule, block, positions, across, along)
    elements = [get_register_type(term.dtype) for term in schedule.transposed]
    tiles = dict(
        zip(schedule.transposed, block.allocate_shared_arrays(elements, TILE * _PITCH), strict=True)
    )
    transposed_writes = [write for write in sweep.writes if write.target in tiles]
    transposed_loads = [
        term for term in tiles if all(term is not write.target for write in transposed_writes)
    ]
    for vector in transposed_vectors:
        for term in transposed_loads:
            vector.put(tiles[term], vector.scope.evaluate_term(term))
    if transposed_loads:
        block.emit_barrier()
    for vector in direct_vectors:
        vector.scope.values |= {term: vector.get(tiles[term]) for term in transposed_loads}
        vector.scope.hoist(sweep.needs)
    for vector in direct_vectors:
        vector.scope.write_all([write for write in sweep.writes if write not in transposed_writes])
        for write in transposed_writes:
            vector.put(tiles[write.target], vector.scope.values[write.value])
    if transposed_writes:
        block.emit_barrier()
    for vector in transposed_vectors:
        vector.scope.values |= {
            write.value: vector.get(tiles[write.target]) for write in transposed_writes
        }
        vector.scope.write_all(transposed_writes)


def _enter_tile_vectors(
    scope: DeviceScope,
    schedule: Schedule,
    block: Block,
    tile: dict[Axis, Register],
    slow: Axis,
    fast: Axis,
) -> list[_TileVector]:
    """Returns this thread's vectors of `tile`, with adjacent threads along the axis `fast`."""
    lanes, copies, _ = schedule.outer
    across, along = schedule.region.outer[-2:]
    first = block.thread * lanes
    vectors = []
    for line in range(0, TILE, TILE // copies):
        within = {slow: (first >> TILE.bit_length() - 1) + line, fast: first & TILE - 1}
        inner = scope
        for axis, width in ((slow, 1), (fast, lanes)):
            element = "i32" if get_upper_bound(axis.extent) < 2**30 else "i64"
            position = as_integer(tile[axis], element) * TILE + as_integer(within[axis], element)
            if not isinstance(axis.extent, int) or axis.extent % TILE:
                inner, position = clamp_index(inner, position, axis.extent - (width - 1))
            inner = inner.enter(axis, position, width)
        cell, step = within[across] * _PITCH + within[along], 1 if fast is along else _PITCH
        vectors.append(_TileVector(inner, [cell + lane * step for lane in range(lanes)]))
    return vectors
