"""Writes a program's steps as the native function that a saved file exports."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from spotweld.codegen.cpu.runtime.launcher import Pool, Run, run_phases
from spotweld.codegen.cpu.runtime.pool import define_pool
from spotweld.codegen.cpu.runtime.tables import (
    FAILURE_WORDS,
    FIRST_ARGUMENT,
    STATUS_WORD,
    get_word_address,
    read_word,
    write_word,
)
from spotweld.codegen.cpu.runtime.workers import define_workers
from spotweld.codegen.cpu.tuning import get_tuning
from spotweld.codegen.indices import IndexEmitter
from spotweld.codegen.llvm import Function, Module, Register
from spotweld.codegen.machine import Machine
from spotweld.graph.analysis import get_strides
from spotweld.graph.dtypes import opaque, uint8
from spotweld.graph.nodes import Bind, Call, Failure, Graph, Node, Operand
from spotweld.index.algebra import maximum
from spotweld.index.expr import Expr, Index, Variable
from spotweld.index.shapes import compute_span
from spotweld.kernel.terms import Buffer
from spotweld.program.native import write_native_call
from spotweld.program.saved.arrays import Array, Heap, Slot, Value, load_host_field
from spotweld.program.saved.calls import find_emitter
from spotweld.program.saved.scalars import Formula, as_register, as_word, make_evaluator
from spotweld.program.steps import (
    Alias,
    Allocate,
    Evaluate,
    Free,
    Launch,
    Location,
    Receive,
    Return,
    Step,
    Tensor,
)
from spotweld.saved_interface import RUN, Host


class Entry(NamedTuple):
    """A `graph` that takes `integers`, then the arrays of each call, and then its weights."""

    graph: Graph
    integers: Sequence[Formula]
    guards: Sequence[Formula]
    weight_offsets: Sequence[int]  # In bytes.


class Convention(NamedTuple):
    """A call runs the first of `entries` whose guards hold. Formulas are in the call's sizes."""

    size_count: int
    preconditions: Sequence[tuple[Formula, Failure]]
    entries: Sequence[Entry]
    # If no entry applies, the first of these that does not hold gives the error.
    diagnostics: Sequence[tuple[Formula, Failure]]


def build_driver_module(
    programs: Mapping[Graph, Sequence[Step]],
    convention: Convention,
    machine: Machine,
    failures: list[Failure],
) -> Module:
    """Builds the driver from `programs`, the steps of each graph and subgraph.

    Appends the failures that the driver can report to `failures`.
    """
    module = Module(machine.features)
    define_workers(module, machine)
    define_pool(module, machine)
    _define_launch(module, machine)
    code = Function(module, RUN, ("ptr",) * 4)
    host, arguments, results, status = code.parameters
    heap, size_count = Heap(host, status, failures), convention.size_count
    evaluate = make_evaluator(code, [read_word(arguments, index) for index in range(size_count)])
    for formula, failure in convention.preconditions:
        heap.require(evaluate(formula).ne(0), failure)
    for graph, integers, guards, offsets in convention.entries:
        values: list[Value] = [*map(evaluate, integers)]
        inputs = programs[graph][0].tensors
        first_weight = len(inputs) - len(offsets)
        with code.emit_if(evaluate(("and_", 1, *guards)).ne(0)):
            for index, node in enumerate(inputs[len(integers) : first_weight], size_count):
                values.append(Array(read_word(arguments, index, "ptr"), heap.null, node.dtype))
            weights = dict(zip(inputs[first_weight:], offsets, strict=True))
            _write_results(results, _StepWriter(heap, programs, weights).run(graph, values))
            code.emit("ret void")
    for formula, failure in convention.diagnostics:
        heap.require(evaluate(formula).ne(0), failure)
    code.finish()
    return module


def _write_results(results: Register, values: Sequence[Value]) -> None:
    words: list[Register] = []
    for value in values:
        assert isinstance(value, Array | Register)
        words += (
            [value.block, value.address, *value.shape] if isinstance(value, Array) else [value] * 2
        )
    for word_index, word in enumerate(words):
        write_word(results, word_index, word)


def _define_launch(module: Module, machine: Machine) -> None:
    code = Function(module, "launch", ("ptr", "ptr", "i64", "ptr", "i64"), "internal")
    host, *run = code.parameters

    load_field = functools.partial(load_host_field, host)
    pool = Pool(
        lambda: load_field("threads", "i64"),
        lambda *arguments: code.call(load_field("parallel_for"), [load_field("pool"), *arguments]),
        get_word_address(host, Host._fields.index("yield_thread")),
    )
    run_phases(Run(*run), pool, get_tuning(machine), contextlib.nullcontext)
    code.finish()


class _StepWriter:
    """Emits one invocation of a graph. Subgraphs are emitted inline, each by its own writer."""

    def __init__(
        self, heap: Heap, programs: Mapping[Graph, Sequence[Step]], weights: Mapping[Tensor, int]
    ):
        self._heap, self._code, self._programs = heap, heap.code, programs
        self._symbols: dict[Variable, Register] = {}
        self._values: dict[Tensor, Any] = {}
        # Kernels reach all weights from one address, which keeps their frames small.
        self._weights, self._all_weights = weights, Buffer(uint8)
        if weights:
            self._values[self._all_weights] = Array(heap.load_field("weights"), heap.null, uint8)

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Emits `graph`, which borrows `arguments`. The caller owns the results."""
        first, *steps, last = self._programs[graph]
        assert isinstance(first, Receive) and isinstance(last, Return)
        self._values |= dict(zip(first.tensors, map(self._heap.retain, arguments), strict=False))
        for step in steps:
            self._write(step)
        results = [self._heap.retain(self._emit_argument(result, ())) for result in last.results]
        self._heap.release(list(self._values.values()))
        return results

    def _write(self, step: Step) -> None:
        """Emits `step`. A CheckOverlap needs no code, since the loader performs it."""
        match step:
            case Allocate(tensor, shape, strides):
                size = self._emit_size(
                    maximum(compute_span(shape, strides), 0) * tensor.dtype.bytes
                )
                self._values[tensor] = self._heap.allocate(size, tensor.dtype)
            case Alias(tensor, base, _, offset):
                array = self._get_array(base)
                address = self._code.compute_address(
                    array.address, "i8", self._emit_size(offset * base.dtype.bytes)
                )
                self._values[tensor] = self._heap.retain(Array(address, array.block, tensor.dtype))
            case Evaluate(Node(op=Bind() as op), [operand]):
                self._bind(op, self._get_value_with_layout(operand))
            case Evaluate(Node(op=Call() as op)):
                self._call(step, op)
            case Launch():
                self._launch(step)
            case Free(tensors):
                self._heap.release([self._values.pop(tensor, None) for tensor in tensors])

    def _emit_size(self, size: Index) -> Register:
        return IndexEmitter(self._code, "i64", self._symbols).emit(size)

    def _get_array(self, tensor: Tensor) -> Any:
        if tensor in self._weights:
            address = self._code.compute_address(
                self._heap.load_field("weights"), "i8", self._weights[tensor]
            )
            return Array(address, self._heap.null, tensor.dtype)
        return self._values[tensor]

    def _get_value_with_layout(self, node: Tensor) -> Value:
        """Returns the value of `node`, with its sizes and strides if it is a tensor."""
        value = self._get_array(node)
        if isinstance(node, Buffer) or node.dtype is opaque:
            return value  # type: ignore[no-any-return]
        shape, strides = (
            [*map(self._emit_size, sizes)] for sizes in (node.shape, get_strides(node))
        )
        return Array(value.address, value.block, node.dtype, shape, strides)

    def _bind(self, op: Bind, value: Any) -> None:
        if op.attribute:
            value = (value.shape if op.attribute == "size" else value.strides)[op.dimension]
        self._symbols[op.symbol] = (
            value.emit_binary("sdiv", op.divisor) if op.divisor > 1 else value
        )

    def _emit_argument(self, value: Any, operands: Sequence[Tensor]) -> Any:
        if isinstance(value, Operand | Node):
            return self._get_value_with_layout(
                operands[value.number] if isinstance(value, Operand) else value
            )
        if isinstance(value, list | tuple):
            return [self._emit_argument(item, operands) for item in value]
        if isinstance(value, Graph):
            return lambda arguments: _StepWriter(self._heap, self._programs, {}).run(
                value, arguments
            )
        if isinstance(value, Expr):
            return self._emit_size(value)
        return as_register(self._code, value) if isinstance(value, int | float) else value

    def _call(self, step: Evaluate, op: Call) -> None:
        emit = find_emitter(op)
        assert emit is not None
        result = emit(self._heap, *self._emit_argument(op.args, step.operands))
        # A complex argument or weight has no sizes here, and is known to be laid out as traced.
        is_traced = isinstance(result, Array) and len(result.shape) == len(step.node.shape)
        is_traced = is_traced and step.node.dtype is not opaque
        self._values[step.node] = self._conform_layout(result, step.node) if is_traced else result

    def _conform_layout(self, array: Any, node: Node) -> Value:
        """Returns `array`, a result of control flow, in the traced layout of `node`."""
        strides, slot = [*map(self._emit_size, get_strides(node))], Slot(self._code)
        slot.assign(array)
        layout = zip(array.shape, array.strides, strides, strict=True)
        differences = [(size > 1) & actual.ne(expected) for size, actual, expected in layout]
        differs = functools.reduce(operator.or_, differences, self._code.make_constant(0, "i1"))
        with self._code.emit_if(differs, rare=True):
            size = maximum(compute_span(node.shape, get_strides(node)), 0) * node.dtype.bytes
            slot.assign(self._heap.copy(array, strides, self._emit_size(size)))
            self._heap.release(array)
        return slot.read()

    def _launch(self, step: Launch) -> None:
        code, heap = self._code, self._heap
        if step.arena:
            self._values[step.arena] = heap.allocate(self._emit_size(step.arena.count), uint8, True)
        locations = {
            buffer: self._rebase_weight(location) for buffer, location in step.locations.items()
        }
        run, tensors, scalars = write_native_call(step._replace(locations=locations))
        words = [*(Location(tensor, 0) for tensor in tensors), *scalars]
        length = FIRST_ARGUMENT + len(words)
        frame = code.allocate_stack("i64", length)
        code.store(frame, code.make_constant(0, "i64", FIRST_ARGUMENT))
        for word_index, word in enumerate(words, FIRST_ARGUMENT):
            write_word(frame, word_index, self._emit_word(word))
        phases = [phase for kernel_phases in run.kernels.values() for phase in kernel_phases]
        table = _define_table(code, [word for phase in phases for word in phase])
        code.call(
            "launch",
            [heap.host, table, code.make_constant(len(phases)), frame, code.make_constant(length)],
        )
        with code.emit_if(read_word(frame, STATUS_WORD).ne(0), rare=True):
            for word_index in range(FAILURE_WORDS):
                write_word(heap.status, word_index, read_word(frame, STATUS_WORD + word_index))
            code.emit("ret void")
        heap.release(self._values.pop(step.arena) if step.arena else None)

    def _rebase_weight(self, location: Location) -> Location:
        if location.base in self._weights:
            return Location(self._all_weights, self._weights[location.base] + location.offset)
        return location

    def _emit_word(self, value: Location | Index) -> Register:
        if isinstance(value, Location):
            return as_word(self._values[value.base].address) + self._emit_size(value.offset)
        return self._emit_size(value)


def _define_table(code: Function, words: Sequence[int | str]) -> Register:
    """Defines a constant table of `words`. A string is the address of the function it names."""
    name, definitions = code.generate_name("table"), code.module.definitions
    for function in (word for word in words if isinstance(word, str)):
        definitions[function] = f"declare void @{function}(ptr, ptr, i64, i64)"
    texts = (f"ptrtoint (ptr @{word} to i64)" if isinstance(word, str) else word for word in words)
    initializer = ", ".join(f"i64 {text}" for text in texts)
    definitions[name] = f"@{name} = internal constant [{len(words)} x i64] [{initializer}]"
    return Register(code, f"@{name}", "ptr")
