"""What the pipeline needs from the code generator for one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

from spotweld.binaries import Code, Slot
from spotweld.index.expr import Index
from spotweld.kernel.blocks import Granularity
from spotweld.kernel.regions import Kernel
from spotweld.kernel.sharing import Instance
from spotweld.kernel.terms import Buffer

# A buffer is passed as its address.
Argument: TypeAlias = "Buffer | Index"


class Frame:
    """Assigns indices, starting at 1, to the distinct arguments of one kernel."""

    def __init__(self) -> None:
        self.arguments: dict[Argument, int] = {}

    def intern_argument(self, argument: Argument) -> int:
        return self.arguments.setdefault(argument, 1 + len(self.arguments))

    def get_slot(self, value: Index) -> Slot:
        return (0, value) if isinstance(value, int) else (self.intern_argument(value), 0)

    def get_parameter_slots(self, instance: Instance) -> list[Slot]:
        """Returns the slots that `instance` passes to its body: addresses, then scalars."""
        addresses = [
            (self.intern_argument(buffer), offset * buffer.dtype.bytes)
            for buffer, offset in instance.buffers
        ]
        return [*addresses, *map(self.get_slot, instance.scalars)]


class RegionCall(NamedTuple):
    """How the CPU's launcher calls the body of one region."""

    function: str
    is_spread: bool  # Whether it is divided among all the threads of its phase.
    work: Slot
    parameters: list[Slot]


class CompiledKernel(NamedTuple):
    """The information needed to launch a kernel."""

    device: str
    kernel_index: int  # The index among the kernels of its device.
    arguments: list[Argument]
    # Only a CPU kernel has these, and so can join others in one native call.
    phases: Sequence[Sequence[RegionCall]] = ()

    @property
    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]


class Generated(NamedTuple):
    code: Code
    kernels: list[CompiledKernel]


class Listing(NamedTuple):
    """One kernel's code as human-readable text."""

    llvm: str
    assembly: str
    routines: tuple[Listing, ...] = ()  # Called routines, shared by all kernels.

    def concatenate_routines(self) -> Listing:
        parts = self, *self.routines
        return Listing(
            "\n".join(part.llvm for part in parts), "\n".join(part.assembly for part in parts)
        )


class Target(Protocol):
    @property
    def granularity(self) -> Granularity: ...

    def generate(self, kernels: Sequence[Kernel]) -> Generated: ...

    def describe_schedules(self, kernel: Kernel) -> list[str]:
        """Returns a short description of the schedule of each region of `kernel`."""

    def generate_listing(self, kernel: Kernel) -> Listing: ...
