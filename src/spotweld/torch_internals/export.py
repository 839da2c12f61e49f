"""Exported programs: their guards, their trees, and symbolic sizes for tracing them again."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from spotweld.errors import SaveError
from spotweld.torch_internals.patches import Patch, _wrap_attribute, patch_fake_results
from spotweld.torch_internals.tensors import get_expression, is_fake, pytree

# The operation on Python's numbers for each class of sympy's, by its name.
_OPERATIONS = {
    "Add": "add", "Mul": "mul", "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod",
    "PythonMod": "mod", "Max": "sym_max", "Min": "sym_min", "Equality": "eq", "Unequality": "ne",
    "LessThan": "le", "StrictLessThan": "lt", "GreaterThan": "ge", "StrictGreaterThan": "gt",
    "And": "and_", "Or": "or_", "Not": "sym_not", "ToFloat": "sym_float", "TruncToInt": "trunc",
    "FloorToInt": "floor", "CeilToInt": "ceil", "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv",
    "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow", "OpaqueUnaryFn_sqrt": "sym_sqrt",
}  # fmt: skip
_SQUEEZES = torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy


class SymbolicSizes:
    """Makes sizes and fake tensors in a new `ShapeEnv`, so that all guards on them are visible."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._shapes = ShapeEnv()
        self.fake_mode = torch._subclasses.FakeTensorMode(
            shape_env=self._shapes, allow_non_fake_inputs=True
        )
        self.symbols: list[Any] = []

    def add(self, example: int, lower_bound: int, upper_bound: int | None) -> torch.SymInt:
        """Returns a new size. Unless `example` is negative, it is traced as at least 2."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic
        from torch.utils._sympy.numbers import int_oo

        source = ConstantSource(f"size{len(self.symbols)}")
        if example < 0:
            symbol = self._shapes.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
            bounds = lower_bound, -1
        else:
            example = max(example, 2)
            symbol = self._shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
            bounds = max(lower_bound, 2), int_oo if upper_bound is None else upper_bound
        self._shapes.constrain_symbol_range(symbol, *bounds)
        self.symbols.append(symbol)
        return self._shapes.create_symintnode(symbol, hint=example)  # type: ignore[return-value]

    def set_lower_bounds(self, lower_bounds: Mapping[Any, int]) -> None:
        """Widens the ranges of symbols down to `lower_bounds`. Call it after tracing."""
        ranges = self._shapes.var_to_range
        for symbol, bound in lower_bounds.items():
            ranges[symbol] = type(ranges[symbol])(bound, ranges[symbol].upper)

    def build_guard_check(self, sizes: Sequence[torch.SymInt]) -> Callable[[Sequence[int]], bool]:
        """Returns a predicate for whether other values of `sizes` satisfy all guards on them."""
        code = self._shapes.produce_guards_expression(sizes, ignore_static=False) or "True"
        return functools.partial(self._shapes.evaluate_guards_expression, code)

    def get_guards(self) -> list[Any]:
        """Returns what tracing has assumed so far, as sympy expressions."""
        return [guard.expr for guard in self._shapes.guards]


def convert_to_formula(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """Converts a sympy `expression`, given the formula of each of its `symbols`."""
    kind = type(expression).__name__
    if expression.is_Symbol:
        return symbols[expression]
    if expression.is_Number:
        is_int64 = expression.is_Integer and abs(expression) < 2**63
        return int(expression) if is_int64 else float(expression)
    if not expression.args:
        return int(bool(expression))
    if any(operand.is_Integer and abs(operand) >= 2**63 for operand in expression.args):
        # A test for overflow must not overflow itself.
        symbols = {symbol: ("sym_float", formula) for symbol, formula in symbols.items()}
    operands = [convert_to_formula(operand, symbols) for operand in expression.args]
    if kind in ("Pow", "PowByNatural") and type(operands[1]) is int and operands[1] > 0:
        return ("mul", *operands[:1] * operands[1])
    if kind not in _OPERATIONS:
        raise SaveError(f"a saved program cannot evaluate {expression}, which is a {kind}")
    return (_OPERATIONS[kind], *operands)


def get_original_expression(size: torch.SymInt | torch.SymBool) -> Any:
    """Returns the expression of `size` before any guard replaced its symbols."""
    return size.node._expr


def get_trace_guards(size: torch.SymInt) -> list[Any]:
    """Returns the guards of the trace that `size` belongs to, as sympy expressions."""
    return [guard.expr for guard in size.node.shape_env.guards]


def is_symbolic(value: Any) -> bool:
    """Whether `value` is a symbolic size or a part of the trace that made one."""
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return is_fake(value) or isinstance(
        value, sympy.Basic | ShapeEnv | torch.SymInt | torch.SymBool
    )


def get_guard_code(exported: ExportedProgram) -> list[str]:
    """Returns the guards of `exported` as Python expressions in its arguments, `L`."""
    return list(getattr(exported, "_guards_code", ()))


def get_declared_range(
    exported: ExportedProgram, size: torch.SymInt, symbol: Any
) -> tuple[int, int | None]:
    """Returns the bounds of `symbol`, a variable of `size`.

    `Dim.AUTO` and `Dim.DYNAMIC` get the lower bound 2 from tracing, which PyTorch takes to allow 0
    and 1 as well. Only a named `Dim` can have been declared with it.
    """
    shapes = size.node.shape_env
    bounds = exported.range_constraints.get(symbol) or shapes.bound_sympy(symbol)
    lower, upper = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
    sources = (source.name for source in shapes.var_to_sources.get(symbol, ()))
    is_named = any(source in shapes.source_name_to_debug_name for source in sources)
    return (0 if lower is None or (lower == 2 and not is_named) else lower), upper


def map_dynamic_shapes(
    function: Callable[[Any, Any], Any], arguments: dict[str, Any], dynamic_shapes: Any
) -> Any:
    """Calls `function(leaf, specification)` on each leaf of `arguments`, in order.

    Returns the results in the structure that `dynamic_shapes` has.
    """
    from torch.export import dynamic_shapes as module

    wrapped = pytree.tree_map_only(int, module._IntWrapper, arguments)
    module._check_dynamic_shapes(wrapped, dynamic_shapes)
    is_positional = isinstance(dynamic_shapes, list | tuple)
    tree = type(dynamic_shapes)(arguments.values()) if is_positional else arguments
    return module._tree_map_with_path(
        lambda path, *pair: function(*pair), tree, dynamic_shapes, tree_name="inputs"
    )


def use_python_kernels() -> Patch:
    """Some ops take fake tensors with sizes from data only through their kernels in Python."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def allow_aliases_in_control_flow() -> Patch:
    """Functionalising refuses operands of `cond` or `while_loop` that share memory.

    Export has already refused the graphs in which that matters, and our programs count references.
    """
    name = "has_potential_input_alias_or_mutation"
    return _wrap_attribute(
        "torch._higher_order_ops.utils", name, lambda _: lambda *_, **__: (False, False)
    )


def accept_symbolic_is_causal() -> Patch:
    """Attention refuses a `SymBool`, as `is_causal = length > 1` gives. It becomes a guard."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call_attention(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = pytree.tree_map_only(torch.SymBool, bool, (args, kwargs))
            return original(*args, **kwargs)

        return call_attention

    return _wrap_attribute("torch.nn.functional", "scaled_dot_product_attention", wrap)


def allow_negative_integers() -> Patch:
    """Export fails to record the range of an integer argument that a guard has found negative.

    The program then gets no ranges, which `spotweld.export` does not read.
    """
    from torch.utils._sympy.value_ranges import ValueRangeError

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def make_constraints(*args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(ValueRangeError):
                return original(*args, **kwargs)
            return {}

        return make_constraints

    return _wrap_attribute("torch.export._trace", "make_constraints", wrap)


def _get_unequal_sides(node: Any) -> tuple[Any, ...]:
    """Returns the operands of `node` if it tests for equality and its example's differ."""
    hint_if_unequal = {"Equality": False, "Unequality": True}.get(type(node.expr).__name__, ...)
    return node.expr.args if node.hint is hint_if_unequal else ()


@contextlib.contextmanager
def trace_sizes_from_zero() -> Iterator[None]:
    """Symbols are then not assumed to be at least 2, so a branch on 0 or 1 leaves a guard.

    PyTorch's setting alone keeps them positive for sympy, which folds `size == 0` to False.
    Where an ATen op in C++ looks for a size of 0 or 1 and finds neither, its general path holds for
    both, so that leaves no guard.
    """
    from torch.fx.experimental import _config

    def allow_zero(original: Callable[..., Any]) -> Callable[..., Any]:
        def make_symbol(*args: Any, positive: bool | None = None, **kwargs: Any) -> Any:
            return original(*args, **kwargs, **({"nonnegative": True} if positive else {}))

        return make_symbol

    def specialize_zero(original: Callable[..., Any]) -> Callable[..., Any]:
        """Fake kernels divide by the example's sizes, so a symbol for 0 makes them fail."""

        def create_symbol(shapes: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
            if value == 0 and kwargs.get("positive", True):
                kwargs["do_not_specialize_zero_one"] = False
            return original(shapes, value, *args, **kwargs)

        return create_symbol

    def skip_shortcuts(original: Callable[..., bool]) -> Callable[..., bool]:
        def guard_bool(node: Any, source_file: str, line: int) -> bool:
            if source_file and {0, 1} & set(_get_unequal_sides(node)):
                return bool(node.hint)
            return original(node, source_file, line)

        return guard_bool

    with (
        _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        _wrap_attribute("torch.fx.experimental.symbolic_shapes", "make_symbol", allow_zero),
        _wrap_attribute(
            "torch.fx.experimental.symbolic_shapes:ShapeEnv", "create_symbol", specialize_zero
        ),
        _wrap_attribute("torch.fx.experimental.sym_node:SymNode", "guard_bool", skip_shortcuts),
    ):
        yield


def _guard_squeeze(
    packet: Any, args: Any, result: torch.Tensor, record_condition: Callable[[Any], object]
) -> None:
    """Records whether each symbolic size that `squeeze` saw is 1, and checks its result."""
    shape, is_in_place = args[0].shape, packet is torch.ops.aten.squeeze_
    has_dimensions = args[1:] and shape and not is_in_place
    sizes = [shape[dim] for dim in pytree.tree_leaves(args[1:])] if has_dimensions else shape
    guarded = [size for size in sizes if isinstance(size, int) or size.node.has_hint()]
    for size in guarded:
        if isinstance(size, torch.SymInt):
            record_condition(size == 1)
    # In place, only the sizes that were kept can be seen.
    ones = [size for size in guarded if size == 1 and not (is_in_place and isinstance(size, int))]
    if len(shape) - len(ones) < result.dim():
        raise RuntimeError("squeeze keeps a symbolic size of 1")


@contextlib.contextmanager
def correct_size_guards(record_condition: Callable[[Any], object]) -> Iterator[None]:
    """Makes the guards of fake kernels say when their result's shape holds, and nothing else.

    `record_condition` gets, for each size that `squeeze` sees, whether it is 1. The choice of a
    convolution backend, which decides only strides, leaves no guard. Nor does a shortcut for equal
    sizes or strides that is not taken, since `guard_or_false` promises that its default is right.
    Nor does a view of a contiguous tensor, which exists whether or not its sizes divide each other.
    """

    def skip_shortcuts(original: Callable[..., bool]) -> Callable[..., bool]:
        def guard_or(condition: Any, default: bool) -> bool:
            if isinstance(condition, torch.SymBool) and condition.node.hint is default:
                sides = _get_unequal_sides(condition.node)
                if sides and 0 not in sides:  # An empty operand may have to raise.
                    return bool(default)
            return original(condition, default)

        return guard_or

    def suppress_guards(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(x: Any, *args: Any, **kwargs: Any) -> Any:
            shapes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
            with shapes.suppress_guards() if shapes else contextlib.nullcontext():
                return original(x, *args, **kwargs)

        return call

    def view_directly(original: Callable[..., Any]) -> Callable[..., Any]:
        def view(x: Any, shape: list[Any], allow_copy: bool) -> Any:
            is_symbolic = any(isinstance(size, torch.SymInt) for size in (*x.shape, *shape))
            if is_symbolic and torch._prims_common.is_contiguous_or_false(x):
                return x.as_strided(shape, torch._prims_common.make_contiguous_strides_for(shape))
            return original(x, shape, allow_copy)

        return view

    def correct(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        packet = getattr(op, "overloadpacket", None)
        if (
            packet is torch.ops.aten.slice
            and is_fake(result)
            and (shapes := result.fake_mode.shape_env)
        ):
            # The length of a slice of an empty dimension is a new symbol that turns out to be 0.
            pending = shapes.pending_fresh_unbacked_symbols
            pending[:] = [symbol for symbol in pending if shapes.replacements.get(symbol) != 0]
        if packet is torch.ops.aten.convolution and not args[6]:
            for size in result.shape[2:]:
                torch._check(size > 0, lambda: "a convolution's kernel is larger than its input")
        if packet in _SQUEEZES:
            _guard_squeeze(packet, args, result, record_condition)
        return result

    with (
        _wrap_attribute("torch._C", "_select_conv_backend", suppress_guards),
        _wrap_attribute("torch._C", "_conv_determine_backend_memory_format", suppress_guards),
        _wrap_attribute("torch.fx.experimental.symbolic_shapes", "_guard_or", skip_shortcuts),
        _wrap_attribute("torch._refs", "_reshape_view_helper_core_alg", view_directly),
        patch_fake_results(correct),
    ):
        yield


def evaluate_size(size: int | torch.SymInt, values: Mapping[Any, int]) -> int | None:
    """Returns `size` at `values`, or None if it has other symbols. A `SymBool` gives 0 or 1."""
    if isinstance(size, int):
        return size
    result = get_expression(size).xreplace(values)
    if isinstance(size, torch.SymBool):
        return None if result.free_symbols else int(bool(result))
    return int(result) if isinstance(result, int) or result.is_Integer else None


@contextlib.contextmanager
def suppress_fake_tensor_logs() -> Iterator[None]:
    """Suppresses the logs of fake kernels and export, which log even expected errors."""
    drop = logging.Filter("nothing")
    with contextlib.ExitStack() as stack:
        for name in (
            "torch._subclasses.fake_tensor",
            "torch.export._trace",
            "torch._export.non_strict_utils",
        ):
            logging.getLogger(name).addFilter(drop)
            stack.callback(logging.getLogger(name).removeFilter, drop)
        yield


def has_data_mutation(value: Any) -> bool:
    """Returns whether `value`, an argument of a function being functionalised, was modified."""
    inner = getattr(value, "elem", None)
    return inner is not None and bool(torch._functionalize_has_data_mutation(inner))  # type: ignore[attr-defined]


def get_children(tree: Any) -> list[Any]:
    return list(tree.children() if hasattr(tree, "children") else tree.children_specs)


def get_child_keys(tree: Any) -> list[Any] | None:
    """Returns the child keys of the pytree spec `tree`, or None if its children are positional."""
    context, count = tree.context, tree.num_children
    if hasattr(context, "_fields"):
        return [*context._fields]
    # A dataclass has the names of its fields and then those that are None.
    for keys in (context, *context[:2]) if isinstance(context, list) else ():
        is_named = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
        if is_named and len(keys) == count:
            return keys
    return None
