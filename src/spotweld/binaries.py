"""Compiled code, as the plain data that the compiler hands to the runtime and the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from spotweld.python_source import Script

# A loaded program. It takes a list of arguments, which it empties, and returns a list of results.
CompiledFunction: TypeAlias = Callable[[list[Any]], list[Any]]
# A value in a launch: the 1-based index of an argument, or 0 for none, and a constant addend.
Slot: TypeAlias = tuple[int, int]
# One phase in a table for the CPU's launcher. A string stands for the address of that function.
PhaseWords: TypeAlias = list[int | str]


class HostCode(NamedTuple):
    """The object code for a program's CPU kernels."""

    object_code: bytes
    functions: list[str]
    launcher: bytes  # The object code that runs tables, which is the same for all programs.
    # A launch returns 0 or, if a check failed, the bytes of three 64-bit words: its 1-based index
    # in this list, and the index and size for its message.
    failures: Sequence[tuple[type[Exception], str]]
    linked: Sequence[bytes] = ()  # Further objects that it calls, such as the register tiles.


class HostRun(NamedTuple):
    """Consecutive CPU kernels, which are one native call. With none, it reads addresses."""

    tensor_count: int  # The number of leading arguments that are tensors. The others are integers.
    kernels: dict[int, list[PhaseWords]]  # By kernel index.


class TableHeader(NamedTuple):
    """The first words of a table. Most are addresses, which the loader takes from its framework."""

    # void (i64 begin, i64 end, i64 grain, void (*)(i64 begin, i64 end, ptr context), ptr context)
    parallel_for: int
    thread_count: int  # void (u32 *count)
    yield_thread: int  # void ()
    sleep: int  # void (u32 time), which is given 1 for the shortest sleep.
    # i32 (ptr handle, ptr *address), which returns 0 if it has found a tensor's address. It is
    # used for objects of two types, whose handle lies at an offset from their start.
    read_address: int = 0
    tensor_type: int = 0
    parameter_type: int = 0
    handle_offset: int = 0
    type_offset: int = 0  # Where any Python object holds its type.
    tensors: int = 0
    phases: int = 0


class Grid(NamedTuple):
    """One CUDA launch."""

    function: str
    blocks: Slot
    threads: int
    shared_bytes: int
    words: list[Slot]


class KernelGrids(NamedTuple):
    """The CUDA launches of one kernel, in order."""

    grids: list[Grid]
    aligned: list[int]  # The arguments that vector accesses assume to be aligned.
    guard_violation: Slot  # Zero if the sizes satisfy the code's assumptions.


class Variant(NamedTuple):
    """The LLVM IR for a program's CUDA kernels, under one set of assumptions about sizes."""

    source: str
    kernels: list[KernelGrids]


class GpuCode(Protocol):
    # The first variant is for sizes like the examples'. If it assumes anything, a second is for any
    # sizes.
    variants: list[Variant]
    alignment: int  # In bytes, of the arguments that are assumed to be aligned.

    def get_ptx(self, variant: int, is_aligned: bool) -> str:
        """Returns the PTX of `variant`. Compiles it unless `variant` is 0 and `is_aligned`."""


class GpuKernel(NamedTuple):
    device: str
    kernel_index: int


Code: TypeAlias = HostCode | GpuCode


@dataclass(eq=False)
class CompiledModule:
    """A compiled graph. Its script defines `run(arguments)`.

    The loader replaces each HostRun, GpuKernel and nested CompiledModule among the script's
    constants with the loaded function.
    """

    script: Script
    code: dict[str, Code]  # By device.
    names: dict[str, list[str]]  # Of each device's kernels.


def get_relocation_options(triple: str) -> dict[str, str]:
    """Returns the options of llvmlite's target machine whose objects the runtime can link."""
    # The only linker for Windows may put constants at any distance from the code.
    return {"reloc": "pic", "codemodel": "large" if "windows" in triple else "small"}
