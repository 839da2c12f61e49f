"""Writes a program's steps as one straight-line Python function."""

from __future__ import annotations

from collections.abc import Sequence
from keyword import iskeyword
from typing import Any

from spotweld.binaries import GpuKernel, HostRun
from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import Bind, Call, Node, Operand
from spotweld.index.expr import (
    Expr,
    Index,
    Monomial,
    Symbol,
    get_lower_bound,
    get_terms,
    get_upper_bound,
)
from spotweld.index.shapes import compute_span
from spotweld.kernel.terms import Buffer
from spotweld.program.native import write_native_call
from spotweld.program.steps import (
    Alias,
    Allocate,
    CheckOverlap,
    Evaluate,
    Free,
    Launch,
    Location,
    Receive,
    Return,
    Step,
    Tensor,
)
from spotweld.python_source import FunctionWriter, Script
from spotweld.runtime.platform import HUGE_BUFFER_BYTES
from spotweld.torch_internals.devices import PROFILER_FLAG


def write_python(steps: Sequence[Step]) -> Script:
    """Returns a script for `steps` that defines `run(arguments)`, using the runtime's prelude."""
    writer = _StepWriter(any(isinstance(step, Launch) and step.is_native for step in steps))
    for step in steps:
        writer.write(step)
    return writer.code.build_script()


class _StepWriter:
    def __init__(self, has_launcher: bool):
        self._has_launcher = has_launcher
        self.code = FunctionWriter("run", "arguments")
        self._names: dict[Tensor, str] = {}
        self._addresses: dict[Tensor, str] = {}
        self._products: dict[Monomial, str] = {}

    def write(self, step: Step) -> None:
        match step:
            case Receive(tensors):
                self.code.add(f"if profiler.{PROFILER_FLAG}: return profiled()(arguments)")
                self.code.add(f"[{self._format_names(tensors)}] = arguments", "arguments.clear()")
            case Allocate():
                self._allocate(step)
            case Alias():
                self.code.add(f"{self._get_name(step.tensor)} = {self._format_alias(step)}")
            case Evaluate(Node(op=Bind() as op), [operand]):
                self._bind(op, self._get_name(operand))
            case Evaluate(Node(op=Call() as op)):
                self._call(step, op)
            case CheckOverlap():
                self._check_overlap(step)
            case Launch(is_native=True):
                self._launch_run(step)
            case Launch():
                self._launch_on_gpu(step)
            case Free(tensors):
                self.code.add(f"del {self._format_names(tensors)}")
            case Return(results):
                self.code.add(f"return {self._format_value(results)}")

    def _get_name(self, tensor: Tensor) -> str:
        return self._names.setdefault(tensor, f"t{len(self._names)}")

    def _format_names(self, tensors: Sequence[Tensor]) -> str:
        return ", ".join(map(self._get_name, tensors))

    def _emit_address(self, tensor: Tensor) -> str:
        if tensor not in self._addresses:
            self._addresses[tensor] = f"p{self._get_name(tensor)[1:]}"
            self.code.add(f"{self._addresses[tensor]} = {self._get_name(tensor)}.data_ptr()")
        return self._addresses[tensor]

    def _format_scalar(self, value: Location | Index) -> str:
        if not isinstance(value, Location):
            return self._format_size(value)
        return self._emit_address(value.base) + f" + {self._format_size(value.offset)}" * (
            value.offset != 0
        )

    def _format_size(self, size: Index) -> str:
        """Returns source for `size`. Each monomial gets a variable, since sizes share many."""
        summands = (
            f"{factor}*" * (factor != 1) + self._emit_product(monomial) if monomial else str(factor)
            for monomial, factor in get_terms(size).items()
        )
        return " + ".join(summands)

    def _emit_product(self, factors: Monomial) -> str:
        if len(factors) == 1 and isinstance(factors[0], Symbol):
            return repr(factors[0])
        if factors not in self._products:
            parts = (self._emit_product((atom,)) if factors[1:] else repr(atom) for atom in factors)
            value = "*".join(parts)
            self._products[factors] = f"n{len(self._products)}"
            self.code.add(f"{self._products[factors]} = {value}")
        return self._products[factors]

    def _format_value(self, value: Any, operands: Sequence[Tensor] = ()) -> str:
        def format_leaf(leaf: Any) -> str:
            if isinstance(leaf, Operand | Node):
                return self._get_name(operands[leaf.number] if isinstance(leaf, Operand) else leaf)
            if isinstance(leaf, Expr) or leaf is None or type(leaf) in (int, bool):
                return repr(leaf)
            # FX has its own subclasses of list and dict.
            if isinstance(leaf, list | dict):
                return self._format_value([*leaf] if isinstance(leaf, list) else {**leaf}, operands)
            return self.code.add_constant(leaf)

        return self.code.format_expression(value, format_leaf)

    def _allocate(self, step: Allocate) -> None:
        tensor, shape, strides, device = step
        name, form = self._get_name(tensor), f"{shape}, {strides}, {tensor.dtype}"
        if device != "cpu":
            index = int(device.partition(":")[2] or 0)
            return self.code.add(f"{name} = empty_cuda({form}, {index})")
        self.code.add(f"{name} = empty_cpu({form})")
        size = compute_span(shape, strides) * tensor.dtype.bytes
        if get_upper_bound(size) >= HUGE_BUFFER_BYTES:
            advice = f"request_huge_pages({name}.data_ptr(), {size})"
            is_certain = get_lower_bound(size) >= HUGE_BUFFER_BYTES
            self.code.add(advice if is_certain else f"if {size} >= {HUGE_BUFFER_BYTES}: {advice}")

    def _format_alias(self, step: Alias) -> str:
        base = self._get_name(step.base)
        if step.layout is None:
            return base
        if step.base.dtype is opaque:
            return f"pairs_of({base})"
        shape, strides = step.layout
        if step.is_tracked:
            return f"{base}.as_strided({shape}, {strides}, {base}.storage_offset() + {step.offset})"
        return f"reinterpret({base}, {shape}, {strides}, {step.offset})"

    def _bind(self, op: Bind, name: str) -> None:
        value = f"{name}.{op.attribute}({op.dimension})" if op.attribute else f"int({name})"
        self.code.add(f"{op.symbol} = {value}" + f" // {op.divisor}" * (op.divisor > 1))

    def _call(self, step: Evaluate, op: Call) -> None:
        code, node, name = self.code, step.node, self._get_name(step.node)
        arguments = [self._format_value(argument, step.operands) for argument in op.args]
        for keyword, value in op.kwargs.items():
            if keyword.isidentifier() and not iskeyword(keyword):
                arguments.append(f"{keyword}={self._format_value(value, step.operands)}")
            else:
                arguments.append(f"**{self._format_value({keyword: value}, step.operands)}")
        code.add(f"{name} = {code.add_constant(op.target)}({', '.join(arguments)})")
        if step.conforms:
            shape, strides, dtype = node.shape, op.strides, node.dtype
            tests = f"stride() != {strides}", f"shape != {shape}", f"dtype is not {dtype}"
            differs = " or ".join(f"{name}.{test}" for test in tests)
            expected = f"{shape}, {strides}, {dtype}, {code.add_constant(node.origin.op)}"
            code.add(f"if {differs}: {name} = conform({name}, {expected})")

    def _check_overlap(self, step: CheckOverlap) -> None:
        """Emits an overlap check that runs only if an address or size has changed."""
        varying = [repr(size) for size in dict.fromkeys(step.sizes) if not isinstance(size, int)]
        if self._has_launcher:
            read = self.code.add_constant(HostRun(len(step.tensors), {}))
            self.code.add(
                f"layout = {read}({', '.join([self._format_names(step.tensors), *varying])})"
            )
        else:
            self.code.add(
                f"layout = ({', '.join([*map(self._emit_address, step.tensors), *varying])})"
            )
        addresses = "memoryview(layout).cast('q')" if self._has_launcher else "layout"
        check = f"check_overlap({addresses}, {step.sizes}, {step.written_count})"
        self.code.add(f"if layout != checked[0]: {check}; checked[0] = layout")

    def _launch_run(self, step: Launch) -> None:
        if step.arena:
            self.code.add(f"arena, base = borrow_arena({self._format_size(step.arena.count)})")
            self._addresses[step.arena] = "base"
        run, tensors, scalars = write_native_call(step)
        arguments = ", ".join([*map(self._get_name, tensors), *map(self._format_scalar, scalars)])
        call = f"{self.code.add_constant(run)}({arguments})"
        self.code.add(f"if status := {call}: fail(failures, status)")
        if step.arena:
            self.code.add("return_arena(arena, base)", "del arena")

    def _launch_on_gpu(self, step: Launch) -> None:
        """Emits the GPU launches of `step`. Checks fail on the device, so they return no status."""
        for device, kernel_index, arguments, _ in step.kernels:
            values = (
                step.locations[argument] if isinstance(argument, Buffer) else argument
                for argument in arguments
            )
            argument_list = ", ".join(map(self._format_scalar, values))
            self.code.add(
                f"{self.code.add_constant(GpuKernel(device, kernel_index))}({argument_list})"
            )
