"""Assigns memory to the intermediates of one launch, sharing it between disjoint live ranges."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from spotweld.graph.analysis import is_dense
from spotweld.graph.dtypes import uint8
from spotweld.index.algebra import ceiling_divide, is_nonnegative
from spotweld.index.expr import Index, hint
from spotweld.kernel.terms import Buffer
from spotweld.program.liveness import Liveness, get_byte_size
from spotweld.program.steps import Location, Tensor

# Two cache lines, which is also what a GPU moves at once.
_ALIGNMENT = 128
# The number of slots, and of results, tried for each tensor. It keeps planning linear.
_MAX_CANDIDATES = 256


@dataclass(eq=False)
class _ArenaSlot:
    """Memory that holds one tensor at a time."""

    size: Index
    live_mask: int  # Bit n is set if it is in use n steps after the launch starts.
    location: Location | None = None  # Assigned last for slots in the arena.


@dataclass
class _DonorBuffer:
    """A result, which is allocated before the launch, so its memory is free until it is written."""

    result: Tensor
    live_mask: int
    size: Index
    used_bytes: Index = 0


def plan_arena(
    intermediates: Sequence[Tensor], results: Sequence[Tensor], liveness: Liveness, start: int
) -> tuple[Buffer, dict[Tensor, Location]]:
    """Returns the arena and the locations of `intermediates`, for a launch at time `start`."""
    donors = [
        _DonorBuffer(result, -1 << liveness.first[result] - start, get_byte_size(result))
        for result in results
        if isinstance(result, Buffer) or is_dense(result)
    ]
    donors = sorted(donors, key=lambda donor: -hint(donor.size))[:_MAX_CANDIDATES]
    slots: list[_ArenaSlot] = []
    tensor_slots: dict[Tensor, _ArenaSlot] = {}
    sizes = {tensor: get_byte_size(tensor) for tensor in intermediates}
    for tensor, size in sorted(sizes.items(), key=lambda pair: -hint(pair[1])):
        live_mask = (2 << liveness.last[tensor] - start) - (1 << liveness.first[tensor] - start)
        # The latest slots are the smallest. A slot must be large enough for all symbol values.
        free_slots = (
            slot for slot in reversed(slots[-_MAX_CANDIDATES:]) if not slot.live_mask & live_mask
        )
        slot = next((slot for slot in free_slots if is_nonnegative(slot.size - size)), None)
        if slot is None:
            slots.append(slot := _allocate_slot(donors, size, live_mask))
        slot.live_mask |= live_mask
        tensor_slots[tensor] = slot
    arena = Buffer(uint8)
    # Slots of static size come first, so that their offsets are constants.
    for slot in sorted(slots, key=lambda slot: not isinstance(slot.size, int)):
        if slot.location is None:
            slot.location = Location(arena, arena.count)
            arena.count += _align_size(slot.size)
    return arena, {tensor: slot.location for tensor, slot in tensor_slots.items() if slot.location}


def _allocate_slot(donors: Sequence[_DonorBuffer], size: Index, live_mask: int) -> _ArenaSlot:
    """Returns a slot of `size` in a donor that is free during `live_mask`, or else in the arena."""
    for donor in donors:
        if not donor.live_mask & live_mask and is_nonnegative(donor.size - donor.used_bytes - size):
            location = Location(donor.result, donor.used_bytes)
            donor.used_bytes += _align_size(size)
            return _ArenaSlot(size, donor.live_mask, location)
    return _ArenaSlot(size, 0)


def _align_size(size: Index) -> Index:
    return _ALIGNMENT * ceiling_divide(size, _ALIGNMENT)
