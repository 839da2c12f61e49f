"""Describes a GPU, and compiles LLVM IR for it."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from spotweld.codegen.machine import Machine
from spotweld.errors import CompilerError
from spotweld.kernel.blocks import Granularity

WARP = 32
# The architectures that PTX is written for. The driver compiles it for any later GPU too, and later
# ones add nothing that is used here.
_ARCHITECTURES = (90, 80, 75)


@dataclass(frozen=True)
class Device:
    capability: int  # 90 for compute capability 9.0.
    multiprocessors: int
    threads_per_multiprocessor: int

    def __post_init__(self) -> None:
        if self.capability < _ARCHITECTURES[-1]:
            raise CompilerError(f"the GPU is sm_{self.capability}, and kernels need sm_75 or later")

    @property
    def threads(self) -> int:
        """The maximum number of resident threads on the GPU."""
        return self.multiprocessors * self.threads_per_multiprocessor

    @property
    def features(self) -> frozenset[str]:
        return frozenset(["max.NaN"] if self.capability >= 80 else [])

    @property
    def granularity(self) -> Granularity:
        return Granularity(
            tasks=4 * self.multiprocessors,
            block=8192,
            streaming_width=sys.maxsize,
            column=1024,
            keeps_rows=False,
            strips=False,
            min_block_rows=4,
        )

    def compile_to_ptx(self, source: str) -> str:
        architecture = next(
            candidate for candidate in _ARCHITECTURES if candidate <= self.capability
        )
        machine = Machine("nvptx64-nvidia-cuda", f"sm_{architecture}", frozenset(["ptx78"]))
        return machine.compile_to_assembly(source)
