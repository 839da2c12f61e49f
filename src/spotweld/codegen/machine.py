"""Describes a processor, and compiles LLVM IR for it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from spotweld.binaries import get_relocation_options
from spotweld.graph.dtypes import DType, bfloat16, int8

# The AVX-512 features required for dot-product instructions, by operand dtype. SSE4a identifies AMD
# processors, whose bfloat16 dot product has the throughput of a multiply-add. Intel's does not.
DOT_FEATURES = {int8: frozenset({"avx512vnni"}), bfloat16: frozenset({"avx512bf16", "sse4a"})}
# From Linux's headers for 64-bit Arm.
_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14


class Caches(NamedTuple):
    """The data cache sizes of one core, in bytes. The last level is shared with other cores.

    The defaults, used when detection fails, are at the low end of current processors.
    """

    l1: int = 32 << 10
    l2: int = 256 << 10
    last: int = 8 << 20


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: frozenset[str]
    caches: Caches = field(default_factory=Caches)

    @property
    def vector_bits(self) -> int:
        if {"avx512f", "avx512bw", "avx512vl", "avx512dq"} <= self.features:
            return 512
        return 256 if "avx2" in self.features else 128

    @property
    def vector_registers(self) -> int:
        return 16 if self.triple.startswith("x86") and self.vector_bits < 512 else 32

    @property
    def dot_dtypes(self) -> frozenset[DType]:
        """The dtypes with a dot-product instruction that consumes a 32-bit word per lane."""
        supported = {dtype for dtype, required in DOT_FEATURES.items() if required <= self.features}
        if self.vector_bits == 512:
            return frozenset(supported)
        return frozenset([int8] if "avxvnni" in self.features else [])

    def compile_to_object(self, source: str, is_scheduled: bool = False) -> bytes:
        """Compiles the IR in `source`. If `is_scheduled`, the instruction order is preserved."""
        with self._configure_passes(is_scheduled):
            return bytes(_get_target_machine(self).emit_object(self._parse(source)))

    def compile_to_assembly(self, source: str, is_scheduled: bool = False) -> str:
        with self._configure_passes(is_scheduled):
            return str(_get_target_machine(self).emit_assembly(self._parse(source)))

    @contextmanager
    def _configure_passes(self, is_scheduled: bool) -> Iterator[None]:
        """Sets LLVM's scheduling options, and restores them on exit because they are global."""
        # Under register pressure the scheduler serializes the parts of an unrolled vector, which
        # exposes their latencies. In a register tile it hoists loads until they spill.
        reorders = self.vector_registers > 16 and not is_scheduled
        llvm.set_option("", f"-enable-misched={int(reorders)}")
        # Loop strength reduction takes a third of LLVM's time, and saves nothing where an address
        # can hold a scaled index and a displacement.
        llvm.set_option("", f"-disable-lsr={int(self.triple.startswith('x86'))}")
        try:
            yield
        finally:
            llvm.set_option("", "-enable-misched=1")
            llvm.set_option("", "-disable-lsr=0")

    def _parse(self, source: str) -> llvm.ModuleRef:
        # The IR is already vectorised, unrolled and hoisted, so LLVM's middle end is left out.
        # A separate context lets the module's constants and types be freed with it.
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple = self.triple
        module.data_layout = str(_get_target_machine(self).target_data)
        module.verify()
        return module


@cache
def get_host_machine() -> Machine:
    features = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        features |= _detect_arm_features()
    return Machine(triple, llvm.get_host_cpu_name(), features, _detect_host_caches())


def _detect_arm_features() -> set[str]:
    """Returns the host features that LLVM omits: NEON on some systems, and BF16 on Linux."""
    has_bf16 = sys.platform == "linux" and ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_BF16
    return {"neon", "bf16"} if has_bf16 else {"neon"}


def get_portable_machines() -> dict[str, Machine]:
    """Returns the targets of a saved program, fastest first, for the host's operating system.

    Every 64-bit Arm processor has NEON, and the others have the features of their x86-64 level.
    """
    system = get_host_machine().triple.partition("-")[2]
    avx2 = frozenset(
        ["sse2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe", "popcnt"]
    )
    avx512 = avx2 | {f"avx512{suffix}" for suffix in ("f", "bw", "cd", "dq", "vl")}
    small, large = Caches(l2=512 << 10), Caches(l2=1 << 20)
    return {
        "avx512": Machine(f"x86_64-{system}", "x86-64-v4", avx512, large),
        "avx2": Machine(f"x86_64-{system}", "x86-64-v3", avx2, small),
        "neon": Machine(f"aarch64-{system}", "generic", frozenset({"neon"}), small),
    }


def _detect_host_caches() -> Caches:
    try:
        sizes = _read_macos_cache_sizes() if sys.platform == "darwin" else _read_linux_cache_sizes()
    except (OSError, ValueError):
        sizes = {}
    if not (sizes.get(1) and sizes.get(2)):
        return Caches()
    return Caches(sizes[1], sizes[2], max(sizes.values()))


def _read_linux_cache_sizes() -> dict[int, int]:
    """Returns the cache bytes by level, or nothing on a system without sysfs, such as Windows."""
    return {
        int((directory / "level").read_text()): int((directory / "size").read_text().rstrip("K\n"))
        << 10
        for directory in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")
        if (directory / "type").read_text().strip() != "Instruction"
    }


def _read_macos_cache_sizes() -> dict[int, int]:
    """Returns the cache bytes by level, with 0 for a level that the processor lacks."""
    sizes = {}
    for level, name in enumerate((b"hw.l1dcachesize", b"hw.l2cachesize", b"hw.l3cachesize"), 1):
        size, length = ctypes.c_int64(), ctypes.c_size_t(8)
        arguments = ctypes.byref(size), ctypes.byref(length), None, ctypes.c_size_t(0)
        ctypes.CDLL(None).sysctlbyname(name, *arguments)
        sizes[level] = size.value
    return sizes


@cache
def _get_target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = format_features(machine, llvm.get_host_cpu_features())
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=features, opt=2, **get_relocation_options(machine.triple)
    )


def format_features(machine: Machine, host_features: Mapping[str, bool]) -> str:
    """Returns LLVM's feature string for `machine`. `host_features` is LLVM's report on the host.

    LLVM applies the entries in order. `+a` also enables all that `a` implies, and `-a` also
    disables all that implies `a`. What the host lacks comes last, so that nothing enables it again.
    """
    enabled = [f"+{name}" for name in sorted(machine.features)]
    if machine.cpu != get_host_machine().cpu:
        return ",".join(enabled)
    # A processor's name implies features that a virtual machine may have turned off.
    omitted = sorted(host_features.keys() - machine.features)
    unused = [f"-{name}" for name in omitted if host_features[name]]
    absent = [f"-{name}" for name in omitted if not host_features[name]]
    return ",".join(unused + enabled + absent)
