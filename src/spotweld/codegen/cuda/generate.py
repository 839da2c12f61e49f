"""Compiles kernels for a GPU. The regions of a phase share a launch, and divide its blocks.

A function has one parameter, an array of 64-bit words: the first block of each region if there
are several, and then each region's addresses and scalars.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from spotweld.binaries import Grid, KernelGrids, Slot, Variant
from spotweld.codegen.cuda.assumptions import MAX_ACCESS_BYTES, MAX_LANES, Assumptions
from spotweld.codegen.cuda.device import Device
from spotweld.codegen.cuda.loops import RegionEmitter
from spotweld.codegen.cuda.memory import GLOBAL, Buffers, DeviceScope, remove_alignment
from spotweld.codegen.cuda.schedule import Schedule, schedule_region
from spotweld.codegen.cuda.threads import Block
from spotweld.codegen.cuda.tiles import emit_tile
from spotweld.codegen.llvm import Function, Module, Register
from spotweld.codegen.target import CompiledKernel, Frame, Generated, Listing
from spotweld.index.algebra import substitute
from spotweld.index.expr import Index, Variable, get_variables, hint, sum_indices
from spotweld.kernel.blocks import Granularity
from spotweld.kernel.regions import Kernel, Region
from spotweld.kernel.sharing import Body, Instance, share_bodies
from spotweld.kernel.terms import Buffer

# Every GPU accepts 4096 bytes of kernel parameters.
MAX_PARAMETER_WORDS = 512


@dataclass
class DeviceCode:
    """The runtime's GpuCode."""

    device: Device
    variants: list[Variant]
    ptx: str  # Of the first variant. Other variants are compiled on demand.
    alignment: int = MAX_ACCESS_BYTES

    def get_ptx(self, variant: int, is_aligned: bool) -> str:
        if is_aligned and variant == 0:
            return self.ptx
        source = self.variants[variant].source
        return self.device.compile_to_ptx(source if is_aligned else remove_alignment(source))


@dataclass(frozen=True)
class CudaTarget:
    device: Device

    @property
    def granularity(self) -> Granularity:
        return self.device.granularity

    def generate(self, kernels: Sequence[Kernel]) -> Generated:
        instances = share_bodies(region for kernel in kernels for region in kernel.regions)
        frames = [Frame() for _ in kernels]
        variants = [_Builder(self.device, instances).build_variant(kernels, frames)]
        if any(kernel.guard_violation != (0, 0) for kernel in variants[0].kernels):
            variants.append(_Builder(self.device, instances, False).build_variant(kernels, frames))
        code = DeviceCode(self.device, variants, self.device.compile_to_ptx(variants[0].source))
        compiled = [
            CompiledKernel(kernel.device, index, list(frames[index].arguments))
            for index, kernel in enumerate(kernels)
        ]
        return Generated(code, compiled)

    def describe_schedules(self, kernel: Kernel) -> list[str]:
        bodies = _Builder(self.device, share_bodies(kernel.regions)).bodies
        return [bodies[region].schedule.describe() for region in kernel.regions]

    def generate_listing(self, kernel: Kernel) -> Listing:
        builder = _Builder(self.device, share_bodies(kernel.regions))
        source = builder.build_variant([kernel], [Frame()]).source
        return Listing(source, self.device.compile_to_ptx(source))


@dataclass(eq=False)
class _ScheduledBody:
    """A body, scheduled for those of its instances that have the same alignments."""

    body: Body
    assumptions: Assumptions
    schedule: Schedule
    aligned: set[Buffer] = field(default_factory=set)

    @property
    def words(self) -> int:
        return len(self.body.buffers) + len(self.body.symbols)


def _bind_symbols(instance: Instance) -> dict[Variable, Index]:
    return dict(zip(instance.body.symbols, instance.scalars, strict=True))


def _get_specialization_key(instance: Instance) -> tuple[Body, tuple[int, ...], tuple[bool, ...]]:
    """Returns a key that is equal for instances of a body that can share a schedule.

    They have the same alignments, so one unaligned size does not disable the others' vector
    accesses.
    """
    sizes = {
        variable for axis in instance.body.region.axes for variable in get_variables(axis.extent)
    }
    size_values = [value for symbol, value in _bind_symbols(instance).items() if symbol in sizes]
    starts = [
        start % (MAX_ACCESS_BYTES // buffer.dtype.bytes) for buffer, start in instance.buffers
    ]
    return (
        instance.body,
        tuple(starts),
        tuple(hint(value) % MAX_LANES == 0 for value in size_values),
    )


class _Builder:
    def __init__(self, device: Device, instances: dict[Region, Instance], may_assume: bool = True):
        self._instances, self._module = instances, Module(device.features)
        self._functions: dict[tuple[tuple[_ScheduledBody, int], ...], tuple[str, int]] = {}
        self.bodies: dict[Region, _ScheduledBody] = {}
        groups: dict[tuple[Body, tuple[int, ...], tuple[bool, ...]], list[Region]] = {}
        for region, instance in instances.items():
            groups.setdefault(_get_specialization_key(instance), []).append(region)
        for (body, starts, _), regions in groups.items():
            examples = (
                [_bind_symbols(instances[region]) for region in regions] if may_assume else []
            )
            assumptions = Assumptions(examples, dict(zip(body.buffers, starts, strict=True)))
            scheduled = _ScheduledBody(
                body, assumptions, schedule_region(body.region, device, assumptions)
            )
            self.bodies |= dict.fromkeys(regions, scheduled)

    def build_variant(self, kernels: Sequence[Kernel], frames: Sequence[Frame]) -> Variant:
        grids = list(map(self._build_kernel_grids, kernels, frames))
        return Variant(str(self._module), grids)

    def _build_kernel_grids(self, kernel: Kernel, frame: Frame) -> KernelGrids:
        grids = [
            self._build_grid(group, frame)
            for phase in kernel.phases
            for group in self._group_by_launch(phase)
        ]
        aligned: set[int] = set()
        guards: dict[Index, None] = {}
        for region in kernel.regions:
            scheduled, instance = self.bodies[region], self._instances[region]
            pairs = zip(scheduled.body.buffers, instance.buffers, strict=True)
            aligned.update(
                frame.intern_argument(argument)
                for parameter, (argument, _) in pairs
                if parameter in scheduled.aligned
            )
            for guard in scheduled.assumptions.guards:
                guards[substitute(guard, _bind_symbols(instance))] = None
        return KernelGrids(grids, sorted(aligned), frame.get_slot(sum_indices(guards)))

    def _group_by_launch(self, phase: list[Region]) -> Iterator[list[Region]]:
        """Yields groups of regions of `phase` that can share a launch, ordered by body."""
        ranks = {
            scheduled: rank for rank, scheduled in enumerate(map(self.bodies.__getitem__, phase))
        }

        def get_thread_count(region: Region) -> int:
            return self.bodies[region].schedule.threads

        ordered = sorted(
            phase, key=lambda region: (get_thread_count(region), ranks[self.bodies[region]])
        )
        for _, regions in itertools.groupby(ordered, get_thread_count):
            group: list[Region] = []
            words = 0
            for region in regions:
                if group and words + 1 + self.bodies[region].words > MAX_PARAMETER_WORDS:
                    yield group
                    group, words = [], 0
                group.append(region)
                words += 1 + self.bodies[region].words
            yield group

    def _build_grid(self, regions: list[Region], frame: Frame) -> Grid:
        members = tuple(Counter(self.bodies[region] for region in regions).items())
        if members not in self._functions:
            name = f"spotweld_{len(self._functions)}"
            self._functions[members] = name, _emit_function(self._module, name, members)
        starts: list[Index] = [0]
        words: list[Slot] = []
        for region in regions:
            instance, blocks = self._instances[region], self.bodies[region].schedule.blocks
            starts.append(starts[-1] + substitute(blocks, _bind_symbols(instance)))
            words += frame.get_parameter_slots(instance)
        table = list(map(frame.get_slot, starts[:-1])) if len(regions) > 1 else []
        name, shared_bytes = self._functions[members]
        threads = members[0][0].schedule.threads
        return Grid(name, frame.get_slot(starts[-1]), threads, shared_bytes, table + words)


def _emit_function(module: Module, name: str, members: Sequence[tuple[_ScheduledBody, int]]) -> int:
    """Defines a launch's function, and returns the bytes of shared memory that it uses.

    `members` has each body with the number of regions that run it.
    """
    regions, threads = sum(count for _, count in members), members[0][0].schedule.threads
    position = regions if regions > 1 else 0
    words = position + sum(scheduled.words * count for scheduled, count in members)
    code = Function(module, name, [f"ptr byval([{words} x i64]) align 8"], "ptx_kernel")
    # Requiring only one resident block lets the assembler use more registers instead of spilling.
    code.attributes += f' "nvvm.maxntid"="{threads}" "nvvm.minctasm"="1"'
    table, block = Register(code, code.parameters[0].text, "ptr"), Block(code, threads)
    region, block_index = _find_region(table, regions)
    for scheduled, count in members:
        with code.emit_if(region.compare("ult", count)):
            word_offset = position + (region * scheduled.words if count > 1 else 0)
            _emit_body(
                scheduled, code.compute_address(table, "i64", word_offset), block, block_index
            )
        region, position = region - count, position + scheduled.words * count
    code.finish()
    return block.shared_bytes


def _find_region(table: Register, count: int) -> tuple[Register, Register]:
    """Finds this block's region by binary search of `table`, and the block's index within it."""
    code = table.code
    block = code.call("llvm.nvvm.read.ptx.sreg.ctaid.x", [], "i32")
    region = start = code.make_constant(0, "i32")
    for bit in reversed(range((count - 1).bit_length())):
        probe = (region + (1 << bit)).call_intrinsic("umin", count - 1)
        first = code.load(code.compute_address(table, "i64", probe), "i64").convert("trunc", "i32")
        is_reached = first <= block
        region, start = is_reached.select(probe, region), is_reached.select(first, start)
    return region, block - start


def _emit_body(
    scheduled: _ScheduledBody, words: Register, block: Block, block_index: Register
) -> None:
    code, body = block.code, scheduled.body
    addresses = {
        buffer: code.load(code.compute_address(words, "i64", index), GLOBAL, alignment=8)
        for index, buffer in enumerate(body.buffers)
    }
    symbols: dict[Variable, Register] = {
        symbol: code.load(code.compute_address(words, "i64", index), "i64")
        for index, symbol in enumerate(body.symbols, len(body.buffers))
    }
    written = {write.target.access.buffer for write in body.region.writes}
    scope = DeviceScope(
        code, symbols, Buffers(addresses, written, scheduled.aligned), scheduled.assumptions
    )
    if scheduled.schedule.transposed:
        emit_tile(scope, scheduled.schedule, block, block_index)
    else:
        RegionEmitter(scheduled.schedule, block).emit(scope, block_index)
