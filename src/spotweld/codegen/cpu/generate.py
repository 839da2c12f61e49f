"""Compiles kernels for the host: one function for each body, and how each region calls it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from spotweld.binaries import HostCode
from spotweld.codegen.cpu.loops import LoopEmitter
from spotweld.codegen.cpu.memory import HostScope
from spotweld.codegen.cpu.products.blocking import Blocking, Form
from spotweld.codegen.cpu.products.emission import emit_blocks
from spotweld.codegen.cpu.products.planning import plan_blocks
from spotweld.codegen.cpu.runtime.launcher import compile_launcher
from spotweld.codegen.cpu.runtime.tables import (
    PREPARED_WORD,
    STATUS_WORD,
    get_word_address,
    read_slot,
    reserve_thread_scratch,
)
from spotweld.codegen.cpu.schedule import Schedule, schedule_region
from spotweld.codegen.cpu.tuning import Tuning, get_tuning
from spotweld.codegen.cpu.variants import build_short_variant, build_single_row_variant
from spotweld.codegen.cpu.vectors import LINE_BYTES
from spotweld.codegen.indices import IndexEmitter
from spotweld.codegen.llvm import Function, Module, Register
from spotweld.codegen.machine import Machine
from spotweld.codegen.target import CompiledKernel, Frame, Generated, Listing, RegionCall
from spotweld.graph.nodes import Failure
from spotweld.index.algebra import ceiling_divide
from spotweld.index.expr import Index, Symbol, Variable, get_lower_bound, get_upper_bound, hint
from spotweld.kernel.blocks import Granularity
from spotweld.kernel.regions import Kernel, Region, get_trip_count
from spotweld.kernel.sharing import Body, Instance, share_bodies
from spotweld.kernel.terms import Buffer


@dataclass(frozen=True)
class HostTarget:
    machine: Machine

    @property
    def tuning(self) -> Tuning:
        return get_tuning(self.machine)

    @property
    def granularity(self) -> Granularity:
        return self.tuning.granularity

    def generate(self, kernels: Sequence[Kernel]) -> Generated:
        instances = share_bodies(region for kernel in kernels for region in kernel.regions)
        module, names, failures = self._emit(instances.values())

        def call(region: Region, frame: Frame) -> RegionCall:
            instance = instances[region]
            parameters = frame.get_parameter_slots(instance)
            work = region.estimate_work()
            has_rows = hint(get_trip_count(region.outer)) >= self.tuning.spread_rows
            is_spread = has_rows and hint(work) >= self.tuning.spread_work
            return RegionCall(names[instance.body], is_spread, frame.get_slot(work), parameters)

        compiled = []
        for kernel_index, kernel in enumerate(kernels):
            frame = Frame()
            phases = [[call(region, frame) for region in phase] for phase in kernel.phases]
            compiled.append(
                CompiledKernel(kernel.device, kernel_index, list(frame.arguments), phases)
            )
        object_code, launcher = (
            self.machine.compile_to_object(str(module)),
            compile_launcher(self.machine),
        )
        linked = [_compile_linked_object(self.machine, source) for source in module.linked]
        code = HostCode(object_code, [*names.values()], launcher, failures, linked)
        return Generated(code, compiled)

    def describe_schedules(self, kernel: Kernel) -> list[str]:
        return [self._describe(region) for region in kernel.regions]

    def _describe(self, region: Region) -> str:
        if region.products:
            return plan_blocks(region, self.tuning).description
        short = build_short_variant(region, self.tuning)
        return (short.schedule if short else schedule_region(region, self.tuning)).describe()

    def generate_listing(self, kernel: Kernel) -> Listing:
        module, _, _ = self._emit(share_bodies(kernel.regions).values())
        routines = (
            Listing(source, self.machine.compile_to_assembly(source, is_scheduled=True))
            for source in module.linked
        )
        return Listing(str(module), self.machine.compile_to_assembly(str(module)), tuple(routines))

    def _emit(self, instances: Iterable[Instance]) -> tuple[Module, dict[Body, str], list[Failure]]:
        module, failures = Module(self.machine.features), list[Failure]()
        bodies = dict.fromkeys(instance.body for instance in instances)
        names = {body: f"region{index}" for index, body in enumerate(bodies)}
        for body, name in names.items():
            _BodyEmitter(module, name, body, self.tuning, failures).emit()
        return module, names, failures


class _BodyEmitter:
    """Defines `void name(frame, slots, begin, end)`."""

    def __init__(
        self, module: Module, name: str, body: Body, tuning: Tuning, failures: list[Failure]
    ):
        self._region, self._tuning, self._failures = body.region, tuning, failures
        code = self._code = Function(module, name, ("ptr", "ptr", "i64", "i64"))
        self._frame, self._slots, self._begin, self._end = code.parameters
        self._buffers: dict[Buffer, Register] = {}
        for index, buffer in enumerate(body.buffers):
            word, addend = self._read_parameter(index, "ptr")
            self._buffers[buffer] = code.compute_address(word, "i8", addend)
        self._symbols: dict[Variable, Register] = {}
        for index, symbol in enumerate(body.symbols, len(body.buffers)):
            word, addend = self._read_parameter(index, "i64")
            self._symbols[symbol] = word + addend
        self._status = get_word_address(self._frame, STATUS_WORD)

    def _read_parameter(self, index: int, element: str) -> tuple[Register, Register]:
        return read_slot(self._frame, get_word_address(self._slots, 2 * index), element)

    def emit(self) -> None:
        if self._region.products:
            self._emit_products()
        else:
            self._emit_loops()
        self._code.finish()

    def _emit_products(self) -> None:
        code, region, symbols = self._code, self._region, self._symbols
        blocking, is_general = Blocking(region, self._tuning), code.make_constant(1, "i1")
        if few_rows_form := blocking.choose_few_rows_form():
            rows = IndexEmitter(code, "i64", symbols).emit(blocking.rows)
            is_general = rows > self._tuning.max_dot_rows
            with code.emit_if(~is_general):
                self._run_blocks(region, few_rows_form)
        elif variant := build_single_row_variant(region):
            sizes, single_row = variant
            is_general = functools.reduce(operator.or_, (symbols[size].ne(1) for size in sizes))
            with code.emit_if(~is_general):
                self._run_blocks(single_row)
        with code.emit_if(is_general):
            self._run_blocks(region, blocking.form)

    def _emit_loops(self) -> None:
        code, is_general = self._code, self._code.make_constant(1, "i1")
        if short := build_short_variant(self._region, self._tuning):
            size, narrowed = self._symbols[short.size], short.narrowed
            if isinstance(narrowed, Symbol):
                self._symbols[narrowed] = size
            is_general = (size < max(get_lower_bound(narrowed), 0)) | (
                size > get_upper_bound(narrowed)
            )
            with code.emit_if(~is_general):
                self._run(short.schedule)
        with code.emit_if(is_general):
            self._run(schedule_region(self._region, self._tuning))

    def _run(self, schedule: Schedule) -> None:
        with self._open_scope(schedule.compute_scratch_bytes()) as scope:
            LoopEmitter(schedule).emit(scope, self._begin, self._end)

    def _run_blocks(self, region: Region, form: Form | None = None) -> None:
        blocked = plan_blocks(region, self._tuning, form)
        prepared = get_word_address(self._frame, PREPARED_WORD)
        with self._open_scope(blocked.compute_scratch_bytes(), is_persistent=True) as scope:
            emit_blocks(blocked, prepared, self._begin, self._end, scope)

    @contextmanager
    def _open_scope(
        self, sizes: dict[Buffer, Index], is_persistent: bool = False
    ) -> Iterator[HostScope]:
        """Yields a scope with scratch buffers of `sizes` bytes.

        Code emitted in the scope runs only if the allocation succeeds. If `is_persistent`, the
        scratch may still hold the data of the region's previous call.
        """
        code, tuning = self._code, self._tuning
        starts, size = _compute_scratch_layout(sizes)
        emitter, has_memory = IndexEmitter(code, "i64", self._symbols), None
        if get_upper_bound(size) <= tuning.max_stack_scratch_bytes and not is_persistent:
            base = code.allocate_stack("i8", int(get_upper_bound(size)))
        else:
            base = reserve_thread_scratch(self._frame, emitter.emit(size + LINE_BYTES), self._slots)
            has_memory = base.compare("ne", Register(code, "null", "ptr"))
            base = code.compute_address(
                base, "i8", -base.convert("ptrtoint", "i64") & LINE_BYTES - 1
            )
        scratch = {
            buffer: code.compute_address(base, "i8", emitter.emit(offset))
            for buffer, offset in starts.items()
        }
        buffers = self._buffers | scratch
        scope = HostScope(code, self._symbols, buffers, self._status, self._failures, tuning)
        if has_memory is None:
            yield scope
            return
        with code.emit_if(~has_memory, rare=True):
            scope.fail(Failure(MemoryError, "out of memory for a kernel's scratch space"))
        with code.emit_if(has_memory):
            yield scope


def _compute_scratch_layout(sizes: dict[Buffer, Index]) -> tuple[dict[Buffer, Index], Index]:
    """Returns the cache-line-aligned offset of each buffer in `sizes`, and the total bytes."""
    lines = (LINE_BYTES * ceiling_divide(size, LINE_BYTES) for size in sizes.values())
    *starts, end = itertools.accumulate(lines, initial=0)
    return dict(zip(sizes, starts, strict=True)), end


@functools.cache
def _compile_linked_object(machine: Machine, source: str) -> bytes:
    return machine.compile_to_object(source, is_scheduled=True)
