"""Writes a launch of CPU kernels as one table for the native launcher."""

from __future__ import annotations

from typing import NamedTuple

from spotweld.binaries import HostRun, PhaseWords, Slot
from spotweld.codegen.cpu.runtime.tables import FIRST_ARGUMENT, encode_phase
from spotweld.codegen.target import Argument, CompiledKernel
from spotweld.index.expr import Index, get_constant_part
from spotweld.kernel.terms import Buffer
from spotweld.program.steps import Launch, Location, Tensor


class NativeCall(NamedTuple):
    """A run, and its arguments in order. The launcher reads the tensors' addresses itself."""

    run: HostRun
    tensors: list[Tensor]
    scalars: list[Location | Index]


def write_native_call(launch: Launch) -> NativeCall:
    def is_tensor(value: Location | Index) -> bool:
        return isinstance(value, Location) and value.offset == 0 and value.base is not launch.arena

    def split(argument: Argument) -> tuple[Location | Index, int]:
        """Returns the value to pass for `argument`, and a constant addend for the table."""
        if not isinstance(argument, Buffer):
            return argument, 0
        holder, offset = launch.locations[argument]
        return Location(holder, offset - get_constant_part(offset)), get_constant_part(offset)

    parts = {
        argument: split(argument) for kernel in launch.kernels for argument in kernel.arguments
    }
    values = dict.fromkeys(value for value, _ in parts.values())
    tensors = [value for value in values if isinstance(value, Location) and is_tensor(value)]
    scalars = [value for value in values if not is_tensor(value)]
    words = {value: word for word, value in enumerate([*tensors, *scalars], FIRST_ARGUMENT)}
    slots = {argument: (words[value], addend) for argument, (value, addend) in parts.items()}
    run = HostRun(
        len(tensors), {kernel.kernel_index: _encode(kernel, slots) for kernel in launch.kernels}
    )
    return NativeCall(run, [location.base for location in tensors], scalars)


def _encode(kernel: CompiledKernel, slots: dict[Argument, Slot]) -> list[PhaseWords]:
    """Encodes the phases of `kernel`, replacing its argument indices with the run's `slots`."""
    kernel_slots = [(0, 0), *(slots[argument] for argument in kernel.arguments)]

    def relocate_slot(slot: Slot) -> Slot:
        word, addend = kernel_slots[slot[0]]
        return word, addend + slot[1]

    return [encode_phase(phase, relocate_slot) for phase in kernel.phases]
