"""Records the ATen ops that a function runs on fake tensors.

For an inference graph this gives what AOTAutograd gives, in one light pass instead of two.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend.capture.decompositions import get_decomposition_table
from spotweld.frontend.capture.sizes import SizeNodes
from spotweld.frontend.importer import library
from spotweld.torch_internals.ahead_of_time import may_end_in_break
from spotweld.torch_internals.dispatch import (
    DispatchMode,
    disable_autocast,
    disable_torch_function,
    find_composite_kernel,
    get_mode_state,
    use_python_dispatcher,
)
from spotweld.torch_internals.dynamo import create_lazy_module
from spotweld.torch_internals.tensors import (
    detect_fake_mode,
    get_storage_id,
    get_symbolic_examples,
    has_only_size_symbols,
    has_symbols,
    is_fake,
    is_known,
    is_plain,
    use_real_tensors,
)

aten = torch.ops.aten
# Ops of any other origin may have effects or layout rules that only AOTAutograd knows.
_KNOWN_NAMESPACES = ("aten", "prims", "spotweld")


class Recorder(DispatchMode):
    """Records dispatched ops in an FX graph. `locate` returns the stack trace of the current op."""

    supports_higher_order_operators = True

    def __init__(self, locate: Callable[[], str | None]):
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.inputs = fx.Graph(), list[Any]()
        self.mutates = False
        self.is_ordinary = True  # Whether the importer accepts every op unchanged.
        self.borrowed: list[Tensor] = []  # Literals that share memory with a NumPy array.
        self.locate = locate
        self.constants: dict[str, Any] = {}
        # By id. Each node's example keeps its tensor, and so the id, alive.
        self._nodes: dict[int, fx.Node] = {}
        self._sizes = SizeNodes(self.graph)
        self._last_input: fx.Node | None = None

    def add_input(self, fake: Tensor | torch.SymInt) -> None:
        last = self._last_input
        with self.graph.inserting_after(last) if last else self.graph.inserting_before():
            node = self._last_input = self.graph.placeholder(f"input_{len(self.inputs)}")
        self.inputs.append(fake)
        self._define(node, fake)
        if isinstance(fake, torch.SymInt):
            self._sizes.add_input(fake, node)

    def finish(self, results: Sequence[Any]) -> fx.GraphModule:
        self.graph.output(tuple(map(self._refer, results)))
        return create_lazy_module(self.constants, self.graph)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with disable_torch_function():
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if expand := get_decomposition_table().get(op) or find_composite_kernel(op):
            with self:
                if (result := expand(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        # Anything else, such as a device or a size, is a constant.
        if result is None or isinstance(result, Tensor | list | tuple):
            self._record(op, args, kwargs, result)
        return result

    def _record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        self.mutates |= library.is_mutating(op)
        self.is_ordinary &= op.namespace in _KNOWN_NAMESPACES
        # From torch 2.14, this is an assignment to `data`, which functionalising makes a copy of.
        self.is_ordinary &= not library.get_target_name(op).startswith("aten.shallow_copy_data_")
        if op is aten.lift_fresh.default:
            # The literal may share memory with a NumPy array, and each call needs its own.
            self.borrowed += [] if args[0].untyped_storage().resizable() else [result]
            with use_real_tensors():
                op, args = aten.lift_fresh_copy.default, [args[0].clone()]
        elif id(result) in self._nodes and not library.is_mutating(op):
            self.is_ordinary = False  # Only the fake kernel returns its operand.
        node = self.graph.call_function(
            op, *fx.node.map_aggregate((tuple(args), kwargs), self._refer)
        )
        self._define(node, result)

    def _define(self, node: fx.Node, example: Any) -> None:
        node.meta.update(val=example, stack_trace=self.locate())
        if isinstance(example, Tensor):
            self._nodes.setdefault(id(example), node)
        elif isinstance(example, list | tuple):
            for index, element in enumerate(example):
                self._define(self.graph.call_function(operator.getitem, (node, index)), element)

    def _refer(self, value: Any) -> Any:
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if isinstance(value, torch.SymInt):
            with contextlib.suppress(KeyError):
                return self._sizes.emit_size(value)
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            self.is_ordinary = False
        if not isinstance(value, Tensor | torch.Generator):
            return value
        self.is_ordinary &= not is_fake(value)
        name = f"constant_{len(self.constants)}"
        self.constants[name] = value
        return self.graph.create_node("get_attr", name)


def is_ordinary(value: Any) -> bool:
    """Return whether `create_fake_like` reproduces all the metadata of `value`."""
    is_tensor = type(value) in (Tensor, torch.nn.Parameter) or is_fake(value)
    return is_tensor and is_plain(value) and not (value.is_conj() or value.is_quantized)


def create_fake_like(tensor: Tensor) -> Tensor:
    """Return a tensor with the layout of `tensor` and a new storage. Requires a fake mode."""
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    if is_known(offset == 0) and is_known(length == tensor.numel()):
        fake = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    else:
        memory = torch.empty(length, dtype=tensor.dtype, device=tensor.device)
        fake = memory.as_strided(shape, strides, offset).detach()
    return fake.requires_grad_(tensor.requires_grad)


def record_functional_graph(
    module: fx.GraphModule, examples: Sequence[Any]
) -> fx.GraphModule | None:
    """Return `module` as functional ATen ops followed by copies into its inputs.

    Return None if it needs AOTAutograd.
    """
    fake_mode = detect_fake_mode(examples)
    tensors = [example for example in examples if not isinstance(example, torch.SymInt)]
    if not (has_only_size_symbols(fake_mode) and _is_inference(module, tensors)):
        return None
    # AOTAutograd marks results as dynamic, which saves the graph after a break a compile.
    if has_symbols(fake_mode) and may_end_in_break(module):
        return None
    state, forms = get_mode_state(), get_symbolic_examples(examples, fake_mode)
    if forms is None:
        return None
    with fake_mode, use_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
        inputs = [
            form if isinstance(form, torch.SymInt) else create_fake_like(form) for form in forms
        ]
        fakes = [value for value in inputs if isinstance(value, Tensor)]
        originals = [fake.detach() for fake in fakes]
        recorder, results = _record(module, inputs, lambda run: run)
        if get_mode_state() != state:
            return None
        if not (_has_unchanged_metadata(fakes, originals) and _can_return_directly(results, fakes)):
            return None
        recorded = recorder.finish(results)
        if not recorder.is_ordinary:
            return None
        if not recorder.mutates:
            return _eliminate_dead_nodes(recorded)
        # AOTAutograd merges inputs that share memory, which the program would reject.
        is_shared = len(set(map(get_storage_id, tensors))) < len(tensors)
        return None if is_shared else _record_functionalized(recorded, inputs, results)


def _has_unchanged_metadata(inputs: list[Tensor], originals: list[Tensor]) -> bool:
    """Return whether `inputs` differ from `originals` at most in their elements.

    Assigning to `data` changes the storage.
    """
    is_same_memory = [*map(get_storage_id, inputs)] == [*map(get_storage_id, originals)]
    is_same_layout = describe_layouts(inputs) == describe_layouts(originals)
    return is_same_memory and is_same_layout and all(tensor.is_leaf for tensor in inputs)


def _can_return_directly(results: Sequence[Any], inputs: list[Tensor]) -> bool:
    """Return whether no tensor in `results` needs to be rebuilt after the program returns it.

    A program's views would inherit `requires_grad` from `inputs`, even through a detach.
    """
    tracked = {get_storage_id(tensor) for tensor in inputs if tensor.requires_grad}
    return all(
        is_ordinary(result) and not result.requires_grad and get_storage_id(result) not in tracked
        for result in results
        if isinstance(result, Tensor)
    )


def _is_inference(module: fx.GraphModule, examples: Sequence[Any]) -> bool:
    if not all(map(is_ordinary, examples)):
        return False
    if torch.is_grad_enabled() and any(example.requires_grad for example in examples):
        return False
    return not any(
        node.op == "call_module"
        or node.target == "item"  # Dynamo gives an input's value a symbol, which a new fake lacks.
        or (node.op == "get_attr" and not (library.is_literal(node) or _is_generator(module, node)))
        or getattr(node.target, "namespace", "aten") not in _KNOWN_NAMESPACES
        for node in module.graph.nodes
    )


def _is_generator(module: fx.GraphModule, node: fx.Node) -> bool:
    return isinstance(getattr(module, str(node.target), None), torch.Generator)


def _record_functionalized(
    module: fx.GraphModule, inputs: list[Any], expected: Sequence[Any]
) -> fx.GraphModule | None:
    """Functionalize `module`. Return None if strides or aliasing differ from `expected`."""
    try:
        # `module` already has its casts, and autocast would narrow values that it keeps wide.
        with torch.no_grad(), disable_autocast():
            recorder, results = _record(module, inputs, torch.func.functionalize)
    except (RuntimeError, ValueError):
        return None
    input_ids = set(map(id, inputs))
    results = [
        old if id(old) in input_ids else new for old, new in zip(expected, results, strict=True)
    ]
    functional = recorder.finish(results)
    has_same_layouts = describe_layouts(inputs + results) == describe_layouts([*inputs, *expected])
    return _eliminate_dead_nodes(functional) if recorder.is_ordinary and has_same_layouts else None


def describe_layouts(values: Sequence[Any]) -> list[Any]:
    """Return each tensor's dtype and layout, and the index of its first alias in `values`."""
    owners: dict[int, int] = {}
    return [
        (
            (value.dtype, value.shape, value.stride(), value.storage_offset()),
            owners.setdefault(get_storage_id(value), index),
        )
        for index, value in enumerate(values)
        if isinstance(value, Tensor)
    ]


def _eliminate_dead_nodes(module: fx.GraphModule) -> fx.GraphModule:
    for node in reversed(module.graph.nodes):
        if node.op == "call_function" and not node.users and not has_effect(node):
            module.graph.erase_node(node)
    return module


def has_effect(node: fx.Node) -> bool:
    is_check = node.meta.get("val") is None and node.target is not operator.getitem
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_check or is_random or library.is_mutating(node.target)


class _Replay(fx.Interpreter):
    stack_trace: str | None = None

    def run_node(self, node: fx.Node) -> Any:
        self.stack_trace = node.meta.get("stack_trace")
        return super().run_node(node)


def _record(
    module: fx.GraphModule, inputs: list[Any], transform: Callable[[Any], Any]
) -> tuple[Recorder, list[Any]]:
    replay = _Replay(module)
    recorder = Recorder(lambda: replay.stack_trace)
    for value in inputs:
        recorder.add_input(value)
    with recorder:
        return recorder, list(transform(replay.run)(*inputs))
