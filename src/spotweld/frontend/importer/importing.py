"""Converts a functional ATen graph, whose nodes carry fake values, to a Graph.

Each tensor has two forms: a value with no layout, which fused ops use, and a node in memory with
eager's strides and aliasing, which is created only when a fallback or an output needs it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spotweld.errors import GraphTooLargeError
from spotweld.frontend.diagnostics import get_node_origin, warn_of_fallback
from spotweld.frontend.importer import library
from spotweld.frontend.importer.elementwise import apply_to_elements
from spotweld.frontend.importer.examples import (
    find_unused_results,
    has_complex_values,
    is_full_storage,
    is_lazy,
    is_read_from_data,
    is_token,
    is_unguarded_view,
    iterate_symbolic_sizes,
)
from spotweld.frontend.importer.range_checks import RangeChecks
from spotweld.frontend.importer.sizes import Sizes
from spotweld.frontend.lowerings import find_rule
from spotweld.frontend.lowerings.pairs import Complex
from spotweld.frontend.lowerings.registry import (
    COMPLEX_DTYPES,
    Layout,
    Rule,
    Site,
    from_torch_dtype,
)
from spotweld.frontend.lowerings.values import HostScalar, NotLoweredError, Value
from spotweld.frontend.lowerings.views import get_slice_range
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import DType, bool_, float64, int64, opaque
from spotweld.graph.nodes import (
    Bind,
    Call,
    CallKind,
    Constant,
    Graph,
    Input,
    Materialize,
    Node,
    Operand,
    Origin,
    View,
)
from spotweld.index.expr import Expr, Index, Symbol, get_lower_bound, get_variables
from spotweld.torch_internals.dispatch import OpOverload
from spotweld.torch_internals.tensors import (
    get_expression,
    has_strided_memory,
    is_expanded,
    use_real_tensors,
)

aten = torch.ops.aten
_OPAQUE = Layout((), (), opaque, "cpu")
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


class _UnfusableError(Exception):
    """Only running every op in order as an ATen fallback is certain to give eager's result."""


@dataclass(eq=False)
class Traced:
    """The imported forms of one FX node."""

    example: Any
    layout: Layout = _OPAQUE
    value: Any = None  # For lowerings: a Value, a Complex, a size or a list of Traced.
    node: Node | None = None  # Set once materialized. For a complex tensor, its real view.
    root: Traced | None = None  # The base tensor, if this is a view.
    origin: Origin = Origin()  # noqa: RUF009
    complex_node: Node | None = None  # The complex tensor itself, which only calls can take.


def import_graph(
    module: fx.GraphModule,
    guarded: bool = True,
    library_ops: Collection[str] | None = (),
    unbounded_input_count: int = 0,
) -> Graph:
    """Imports `module`. With `guarded`, the caller ensures that inputs have their traced strides.

    `library_ops` names ops, such as "gelu", that must fall back to ATen. With None there are no
    fallbacks, and every op that has a lowering is lowered. Integers among the first
    `unbounded_input_count` inputs may be outside the ranges that tracing gave them.
    """
    try:
        return _Importer(module, guarded, library_ops).run(unbounded_input_count)
    except _UnfusableError as error:
        return _Importer(module, guarded, library_ops, str(error)).run(unbounded_input_count)


def _is_detached(result: Any) -> bool:
    """Whether `result` is a detach, or a view of one."""
    while isinstance(result, fx.Node) and getattr(result.target, "is_view", False):
        if result.target is aten.detach.default:
            return True
        result = result.args[0]
    return False


def _should_keep_call(rule: Rule, source: Traced | None, examples: Sequence[Any]) -> bool:
    """Whether to call the op too. Only ATen can create or view a conjugate or negative tensor."""
    has_bit = any(map(is_lazy, [*examples, source and source.example]))
    if has_bit and len(examples) > 1:
        raise NotLoweredError("its operand is a conjugate view")
    return rule.keeps_call or has_bit


class _Importer:
    def __init__(
        self,
        module: fx.GraphModule,
        guarded: bool,
        library_ops: Collection[str] | None,
        unfused_because: str = "",
    ):
        self.module, self.guarded, self.library_ops = module, guarded, library_ops
        self.unfused_reason = unfused_because
        self.builder, self.sizes = Builder(), Sizes(module.graph)
        self.checks = RangeChecks(self.builder, self.sizes)
        self.traced: dict[fx.Node, Traced] = {}
        self.has_as_strided = any("as_strided" in str(node.target) for node in module.graph.nodes)
        self.stores: dict[Traced, tuple[Value, Origin]] = {}

    def run(self, unbounded_input_count: int) -> Graph:
        placeholders = self.module.graph.find_nodes(op="placeholder")
        self.sizes.ignore_ranges(
            node.meta.get("val") for node in placeholders[:unbounded_input_count]
        )
        self._add_inputs(placeholders)
        for node in self.module.graph.nodes:
            if node.op in ("get_attr", "call_function"):
                self.builder.origin = get_node_origin(node)
                add = self._add_attribute if node.op == "get_attr" else self._add_operation
                self.traced[node] = add(node)
        results = self.module.graph.output_node().args[0]
        results = results if isinstance(results, list | tuple) else [results]
        outputs = [
            self._get_runtime_value(self.traced[r]) if isinstance(r, fx.Node) else r
            for r in results
        ]
        if self.library_ops is not None:
            outputs = self._separate_detached_outputs(results, outputs)
        for target, (value, origin) in self.stores.items():
            self.builder.origin = origin
            self.builder.store(self._materialize(target), value.node)
        return self.builder.finish(outputs)

    def _separate_detached_outputs(self, results: Sequence[Any], outputs: list[Any]) -> list[Any]:
        """Gives a detached result a separate tensor if it is also an output that is not detached.

        Equal views are one object, so autograd would otherwise treat both as constant.
        """
        is_detached = list(map(_is_detached, results))
        tracked = {
            id(output)
            for output, detached in zip(outputs, is_detached, strict=True)
            if not detached
        }
        return [
            self._create_view(library.detach_tensor, output, self.traced[result].layout)
            if detached and id(output) in tracked
            else output
            for result, output, detached in zip(results, outputs, is_detached, strict=True)
        ]

    def _get_layout(self, example: Any) -> Layout:
        """Returns the layout of `example`, or `_OPAQUE` if kernels cannot read it in place."""
        return _OPAQUE if is_lazy(example) else self._get_resolved_layout(example)

    def _get_real_layout(self, example: Any) -> Layout:
        layout = self._get_layout(example)
        return _OPAQUE if layout.is_complex else layout

    def _get_resolved_layout(self, example: Any) -> Layout:
        if self.unfused_reason or not isinstance(example, torch.Tensor):
            return _OPAQUE
        is_complex, device = example.dtype in COMPLEX_DTYPES, example.device
        dtype = from_torch_dtype(example.dtype.to_real() if is_complex else example.dtype)
        if dtype is opaque or device.type not in ("cpu", "cuda") or not has_strided_memory(example):
            return _OPAQUE
        shape, strides = (
            tuple(map(self.sizes.convert, sizes)) for sizes in (example.shape, example.stride())
        )
        return Layout(shape, strides, dtype, str(device), is_complex)

    def _define_sizes(self, examples: Sequence[Any]) -> list[tuple[int, Bind]]:
        """Defines symbols for unknown sizes in `examples`. Returns (example index, bind) pairs."""
        dimensions = [
            (index, *dimension_info)
            for index, example in enumerate(examples)
            for dimension_info in iterate_symbolic_sizes(example)
        ]
        # Plain symbols come first, as the other expressions may then be known.
        dimensions.sort(key=lambda entry: not get_expression(entry[1]).is_Symbol)
        binds = []
        for example_index, size, attribute, dimension in dimensions:
            if not self.sizes.can_convert(size):
                binds.append((example_index, self.sizes.define(size, attribute, dimension)))
        return binds

    def _add_inputs(self, placeholders: Sequence[fx.Node]) -> None:
        examples = [
            None if is_token(placeholder) else placeholder.meta.get("val")
            for placeholder in placeholders
        ]
        binds = self._define_sizes(examples)
        layouts = [
            self._get_real_layout(example) if self.guarded else _OPAQUE for example in examples
        ]
        nodes = [
            self.builder.input(*layout[:4], is_finite=placeholder.meta.get("is_finite", False))
            for placeholder, layout in zip(placeholders, layouts, strict=True)
        ]
        for input_index, bind in binds:
            self.checks.bind_symbol(bind, nodes[input_index])
        for placeholder, example, node in zip(placeholders, examples, nodes, strict=True):
            self.traced[placeholder] = self._describe(example, node)

    def _describe(self, example: Any, node: Node) -> Traced:
        """Returns the `Traced` for `node`, a run-time value whose sizes are already bound."""
        layout = self._get_layout(example)
        if layout.dtype is opaque:
            size = self.sizes.convert(example) if isinstance(example, torch.SymInt) else None
            return Traced(example, value=size, node=node)
        if layout.is_complex:
            pairs = self._create_real_view(node, layout.real_layout)
            value = Complex.from_pairs(Value(self.builder, pairs))
            return Traced(example, layout, value, pairs, complex_node=node)
        node = (
            self._create_view(library.ensure_readable, node, layout)
            if node.dtype is opaque
            else node
        )
        return Traced(example, layout, Value(self.builder, node), node)

    def _create_real_view(self, node: Node, layout: Layout) -> Node:
        if self.guarded and isinstance(node.op, Input):
            return self.builder.add(
                View(layout.strides, 0), [node], layout.shape, layout.dtype, layout.device
            )
        return self._create_view(library.as_pairs, node, layout)

    def _create_view(self, function: Callable[[Any], Any], node: Node, layout: Layout) -> Node:
        """Adds a call of `function` that aliases `node`. The runtime enforces `layout.strides`."""
        call = library.create_call(function, Operand(0), strides=layout.strides, aliases=True)
        return self.builder.add(call, (node,), layout.shape, layout.dtype, layout.device)

    def _add_attribute(self, node: fx.Node) -> Traced:
        attribute = operator.attrgetter(str(node.target))(self.module)
        if not isinstance(attribute, torch.Tensor):
            return Traced(attribute)
        call = library.create_call(library.identity, attribute, aliases=True)
        traced = self._add_call(call, [], attribute)
        if library.is_literal(node) and isinstance(traced.value, Value) and attribute.numel() == 1:
            with use_real_tensors():
                traced.value = traced.value.create_like(attribute.item())
        return traced

    def _add_operation(self, node: fx.Node) -> Traced:
        example = node.meta.get("val")
        operands = [self.traced[operand] for operand in node.all_input_nodes]
        if self.stores and any((operand.root or operand) in self.stores for operand in operands):
            raise _UnfusableError("the graph uses an input after it has overwritten it")
        if node.target is operator.getitem and isinstance(operands[0].value, list):
            element: Traced = operands[0].value[node.args[1]]  # type: ignore[index]
            return element
        if isinstance(example, torch.SymInt | int) and (known := self._add_known_integer(node)):
            return known
        if self.unfused_reason:
            return self._add_library_call(
                node, library.get_call_kind(node.target), self.unfused_reason
            )
        if self.builder.origin.op.startswith(("aten.quantize", "aten._make_per_")):
            raise _UnfusableError("the graph has quantised tensors, which tracing takes for floats")
        is_new = not (library.may_alias(node.target) or node.target is operator.getitem)
        if is_new and isinstance(example, torch.Tensor) and is_expanded(example):
            raise _UnfusableError(f"the elements of the result of {self.builder.origin.op} overlap")
        if library.is_mutating(node.target):
            return self._add_store(node)
        try:
            return self._lower(node)
        except NotLoweredError as reason:
            return self._add_library_call(node, library.get_call_kind(node.target), str(reason))
        except GraphTooLargeError:
            raise
        except Exception as error:
            warn_of_fallback("that op", self.builder.origin, self.module, error)
            return self._add_library_call(node, CallKind.FAILED)

    def _add_known_integer(self, node: fx.Node) -> Traced | None:
        """Handles an integer that other sizes determine. A call that may disagree is checked."""
        example, is_read = node.meta["val"], is_read_from_data(node)
        if isinstance(example, bool) or not self.sizes.can_convert(example):
            return None
        if is_read or self._may_divide_by_zero(node) or self._may_wrap(node):
            call = self._add_library_call(node, library.get_call_kind(node.target)).node
            assert call is not None
            self.checks.bind_size(example, self.checks.read_integer(call))
        return Traced(example, value=self.sizes.convert(example))

    def _may_wrap(self, node: fx.Node) -> bool:
        """Whether a saved program, whose integers are int64, returns `node` and it may overflow."""
        is_returned = self.library_ops is None and any(user.op == "output" for user in node.users)
        return is_returned and not self.sizes.is_small(self.sizes.convert(node.meta["val"]))

    def _may_divide_by_zero(self, node: fx.Node) -> bool:
        """Whether the divisor of `node` may be zero. Tracing guards one made of tensor sizes."""
        if node.target not in (operator.floordiv, operator.mod):
            return False
        divisor = self.traced[node.args[1]].value if isinstance(node.args[1], fx.Node) else 1
        symbols = (item for item in get_variables(divisor) if isinstance(item, Symbol))
        return get_lower_bound(divisor) < 1 and any(
            item.is_unguarded or item.low < 0 for item in symbols
        )

    def _add_store(self, node: fx.Node) -> Traced:
        if node.target is aten.copy_.default:
            target, source = (self.traced[argument] for argument in node.args[:2])  # type: ignore[index]
            is_input = target.node is not None and isinstance(target.node.op, Input)
            fusible = isinstance(target.value, Value) and isinstance(source.value, Value)
            if is_input and fusible and source.layout.device == target.layout.device:
                self.stores[target] = target.value.create_like(source.value), self.builder.origin
                return target
        raise _UnfusableError(f"the graph has {self.builder.origin.op}, which mutates")

    def _lower(self, node: fx.Node) -> Traced:
        rule = find_rule(node.target, has_complex_values(node), self.library_ops is not None)
        example = node.meta.get("val")
        is_integer = isinstance(example, torch.SymInt | torch.SymBool | int)
        if rule is None or is_integer:
            return self._add_library_call(node, library.get_call_kind(node.target))
        if rule.name in (self.library_ops or ()):
            return self._add_library_call(node, CallKind.REQUESTED)
        if rule.length:
            self._bind_length(node, rule.length)
        if rule.name in ("select", "slice", "select_copy", "slice_copy"):
            self._bind_view_sizes(node, rule)
        examples = example if isinstance(example, list | tuple) else [example]
        layouts = [self._get_resolved_layout(result) for result in examples]
        for result, layout in zip(examples, layouts, strict=True):
            if isinstance(result, torch.Tensor) and layout.dtype is opaque:
                raise NotLoweredError(f"its result is a {result.layout} {result.dtype} tensor")
        if self.has_as_strided and not rule.is_view and not all(map(is_full_storage, examples)):
            raise NotLoweredError("as_strided may see parts of its storage outside the result")
        source = self.traced.get(node.args[0]) if rule.is_view else None  # type: ignore[arg-type]
        root = source and (source.root or source)
        storage = functools.partial(self._get_storage, source) if source else None
        operands = [self.traced[operand].layout for operand in node.all_input_nodes]
        site = Site(
            self.builder,
            layouts,
            storage,
            self.library_ops is not None,
            operands,
            find_unused_results(node),
            self.checks.check_index,
        )
        arguments, first_node = self._convert_arguments(site, node), len(self.builder.nodes)
        values = rule.apply(site, *arguments)
        if not rule.is_view:
            self.checks.check_extents(first_node)
        if _should_keep_call(rule, source, examples):
            traced = self._add_library_call(node, CallKind.BOOKKEEPING)
            traced.value = values[0]
            return traced
        results = [
            Traced(*fields, root=root, origin=self.builder.origin)
            for fields in zip(examples, layouts, values, strict=True)
        ]
        return Traced(example, value=results) if examples is example else results[0]

    def _bind_length(self, node: fx.Node, length: Callable[..., Value]) -> None:
        example = node.meta["val"]
        args, kwargs = self._convert_arguments(Site(self.builder, [_OPAQUE]), node)
        count = self.builder.materialize(
            length(*args, **kwargs).reshape(()).node, (), str(example.device)
        )
        read = library.create_call(aten._local_scalar_dense.default, Operand(0))
        length_node = self.builder.add(read, [count], (), opaque, "cpu")
        self.checks.bind_size(example.shape[0], self.checks.read_integer(length_node))

    def _bind_view_sizes(self, node: fx.Node, rule: Rule) -> None:
        """Computes the length and offset of a slice or select whose bounds come from data."""
        example, source = node.meta["val"], node.args[0].meta["val"]  # type: ignore[union-attr]
        if not is_unguarded_view(node):
            return
        arguments = self._convert_arguments(Site(self.builder, [_OPAQUE]), node)[0][1:]
        defaults: list[Any] = [0, None, None, 1]
        dim, start, end, step = list(arguments) + defaults[len(arguments) :]
        size = self.sizes.convert(source.shape[dim])
        if rule.name.startswith("slice"):
            first, length = get_slice_range(size, start, end, step)
            self.checks.bind_size(example.shape[dim], length)
        else:
            first = self.checks.check_index(start, size, dim % source.dim())
        if not self.sizes.can_convert(example.storage_offset()):
            offset, stride = map(self.sizes.convert, (source.storage_offset(), source.stride(dim)))
            self.checks.bind_size(example.storage_offset(), offset + first * stride)

    def _convert_arguments(self, site: Site, node: fx.Node) -> Any:
        convert = functools.partial(self._convert_argument, site)
        return fx.node.map_aggregate((node.args, node.kwargs), convert)

    def _convert_argument(self, site: Site, argument: Any) -> Any:
        if not isinstance(argument, fx.Node):
            # Eager takes constants up to 2**64, and wraps them around only for int64 results.
            if isinstance(argument, int) and argument > int64.highest and site.dtype is not int64:
                raise NotLoweredError(f"{argument} does not fit in int64")
            return argument
        traced = self.traced[argument]
        example = traced.example
        if isinstance(example, fx.GraphModule):
            return functools.partial(apply_to_elements, example)
        if isinstance(example, torch.SymInt) and not self.sizes.guard_int64_range(example):
            raise NotLoweredError("an integer argument may not fit in int64")
        if traced.value is None and isinstance(example, torch.SymFloat | torch.SymBool):
            dtype = float64 if isinstance(example, torch.SymFloat) else bool_
            traced.value = self._bind_host_scalar(traced, dtype, is_number=True)
        if traced.value is None:
            raise NotLoweredError(
                f"operand {argument.name} has an unsupported dtype, layout or device"
            )
        if isinstance(traced.value, Complex) and str(example.device) != site.result.device:
            raise NotLoweredError("it involves two devices")
        if not isinstance(traced.value, Value) or site.result.dtype is opaque:
            return traced.value
        value, is_tensor = traced.value, traced.layout.dtype is not opaque
        device = traced.layout.device if is_tensor else value.node.device or site.result.device
        if device == site.result.device:
            return value
        is_host_scalar = is_tensor and device == "cpu" and not value.shape
        if not isinstance(value.node.op, Constant):
            if is_tensor and not is_host_scalar:
                raise NotLoweredError("it involves two devices")
            value = self._bind_host_scalar(traced, value.dtype, value.is_number)
        return HostScalar(self.builder, value.node) if is_host_scalar else value

    def _bind_host_scalar(self, traced: Traced, dtype: DType, is_number: bool) -> Value:
        """Passes the host scalar `traced` to kernels as a size argument that holds its bits."""
        read = library.create_call(library.to_bits, Operand(0))
        source = self.builder.add(read, [self._materialize(traced)], (), opaque, "cpu")
        bits = self.sizes.create_symbol(int64.lowest, int64.highest, 0)
        self.builder.bind(Bind(bits), source)
        node = self.builder.iota(bits)
        node = self.builder.map("bitcast", node, dtype=float64) if dtype.is_float else node
        return Value(self.builder, self.builder.cast(node, dtype), is_number)

    def _get_storage(self, source: Traced, start: Index | None) -> tuple[Value, Layout, Index]:
        root = source.root or source
        if root.layout.is_complex or is_lazy(root.example):
            raise NotLoweredError("it reads the storage of a complex or lazily negated tensor")
        if start is None:
            return root.value, root.layout, self._get_storage_offset(source)
        if root.node is not None and not isinstance(root.node.op, Materialize):
            raise NotLoweredError("it depends on where its operand starts in its storage")
        return root.value, root.layout, start

    def _get_storage_offset(self, traced: Traced) -> Index:
        pair = traced, traced.root or traced
        starts = (
            tensor.example.storage_offset() * (1 + tensor.layout.is_complex) for tensor in pair
        )
        return self.sizes.subtract(*starts)

    def _materialize(self, traced: Traced) -> Node:
        if traced.node is not None:
            return traced.node
        layout, root = traced.layout.real_layout, traced.root
        current, self.builder.origin = self.builder.origin, traced.origin
        if root is None:
            value = traced.value.pairs if traced.layout.is_complex else traced.value
            traced.node = self.builder.materialize(value.node, layout.strides, layout.device)
        else:
            view, memory = (
                View(layout.strides, self._get_storage_offset(traced)),
                self._materialize(root),
            )
            traced.node = self.builder.add(view, [memory], layout.shape, layout.dtype)
        self.builder.origin = current
        return traced.node

    def _get_runtime_value(self, traced: Traced) -> Any:
        """Returns the run-time form of `traced`: a node in memory, a size or a Python constant."""
        if isinstance(traced.value, int | Expr):
            return traced.value
        if isinstance(traced.value, list):
            return [self._get_runtime_value(element) for element in traced.value]
        if traced.layout.is_complex:
            pairs = self._materialize(traced)
            traced.complex_node = traced.complex_node or self._create_view(
                library.as_complex, pairs, _OPAQUE
            )
            return traced.complex_node
        is_constant = traced.node is None and traced.value is None
        return traced.example if is_constant else self._materialize(traced)

    def _add_library_call(self, node: fx.Node, kind: CallKind, reason: str = "") -> Traced:
        operands: dict[Node, Operand] = {}

        def convert_operand(runtime_value: Any) -> Any:
            if isinstance(runtime_value, fx.GraphModule) and library.has_driver(node.target):
                # A loop's condition shares its symbols with the body, which narrows their ranges.
                is_loop = node.target is torch.ops.higher_order.while_loop
                is_condition = (
                    is_loop and runtime_value is self.traced[node.all_input_nodes[0]].example
                )
                carried_count = len(node.args[2]) if is_condition else 0  # type: ignore[arg-type]
                return import_graph(runtime_value, False, self.library_ops, carried_count)
            if isinstance(runtime_value, Node):
                return operands.setdefault(runtime_value, Operand(len(operands)))
            return runtime_value

        def convert(argument: Any) -> Any:
            is_node = isinstance(argument, fx.Node)
            return (
                _map_leaves(self._get_runtime_value(self.traced[argument]), convert_operand)
                if is_node
                else argument
            )

        args, kwargs = _map_leaves(node.args, convert), _map_leaves(node.kwargs, convert)
        example = node.meta.get("val")
        aliases = library.may_alias(node.target)
        if node.target is operator.getitem:
            (container,) = operands
            kind, aliases = (
                CallKind.BOOKKEEPING,
                not isinstance(container.op, Call) or container.op.aliases,
            )
        elif isinstance(example, _NUMBERS) and not isinstance(node.target, OpOverload):
            kind = CallKind.BOOKKEEPING
        target = library.get_entry_point(node.target)
        call = library.create_call(target, *args, kwargs=kwargs, kind=kind, aliases=aliases)
        if call.is_library_call:
            is_routine = library.get_call_kind(node.target) in (
                CallKind.PRODUCT,
                CallKind.CONVOLUTION,
            )
            is_new = is_routine and not self.unfused_reason
            call = call._replace(is_new=is_new, has_effects=True, refusal=reason)
        return self._add_call(call, list(operands), example)

    def _add_call(self, call: Call, operands: Sequence[Node], example: Any) -> Traced:
        binds = self._define_sizes([example])
        layout = _OPAQUE if binds else self._get_real_layout(example)
        call = call._replace(strides=layout.strides)
        node = self.builder.add(call, operands, layout.shape, layout.dtype, layout.device)
        for _, bind in binds:
            self.checks.bind_symbol(bind, node)
        return self._describe(example, node)


def _map_leaves(argument: Any, convert: Callable[[Any], Any]) -> Any:
    """Applies `convert` to the leaves of `argument`, and replaces FX's immutable containers."""
    if isinstance(argument, dict):
        return {key: _map_leaves(value, convert) for key, value in argument.items()}
    if isinstance(argument, list | tuple):
        converted = [_map_leaves(element, convert) for element in argument]
        return converted if isinstance(argument, list) else tuple(converted)
    return convert(argument)
