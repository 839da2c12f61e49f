"""Prefetches the memory that later tiles will read, a fraction during each tile."""

from __future__ import annotations

import abc

from spotweld.codegen.cpu.vectors import hide_address, prefetch
from spotweld.codegen.llvm import Register


class Prefetcher(abc.ABC):
    """A tile holds the prefetch address in a register, and advances it every few steps."""

    @abc.abstractmethod
    def begin_tile(self) -> Register:
        """Returns the prefetch address at which a tile starts."""

    def advance(self, address: Register) -> Register:
        return address

    def end_tile(self, address: Register) -> None:
        """Stores `address` as the prefetch address at which the next tile starts."""
        del address

    def advance_by(self, count: Register) -> None:
        """Advances `count` times at once, for a tile whose step count depends on the data."""
        with count.code.emit_loop(0, count, 1, [self.begin_tile()]) as loop:
            loop.carried = [self.advance(loop.carried[0])]
        self.end_tile(loop.carried[0])


class StridedPrefetcher(Prefetcher):
    """Prefetches `streams` streams that are `spacing` bytes apart, with a constant step."""

    def __init__(self, start: Register, streams: int, spacing: Register, pace: Register):
        self._code, self._streams, self._spacing, self._step_bytes = (
            start.code,
            streams,
            spacing,
            pace,
        )
        self._address_slot = self._code.allocate_stack("ptr", 1)
        self.end_tile(start)

    def begin_tile(self) -> Register:
        return self._code.load(self._address_slot, "ptr")

    def advance(self, address: Register) -> Register:
        for stream in range(self._streams):
            prefetch(self._code.compute_address(address, "i8", self._spacing * stream))
        return hide_address(self._code.compute_address(address, "i8", self._step_bytes))

    def end_tile(self, address: Register) -> None:
        self._code.store(self._address_slot, address)
