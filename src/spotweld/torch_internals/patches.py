"""Every change that Spotweld makes to PyTorch itself, but for the lasting one in `rewrites`.

Each lasts for one `with` block, under Dynamo's compile lock, and other threads see it meanwhile.
If PyTorch has moved what one changes, entering it raises, and the graph falls back with a warning.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from spotweld.errors import CompilerError
from spotweld.torch_internals.autograd import SavedValues, is_subclass_in_eager
from spotweld.torch_internals.dispatch import Kernel, OpOverload
from spotweld.torch_internals.tensors import is_fake, is_plain

Patch = contextlib.AbstractContextManager[Any]

_ATEN = torch.ops.aten
_AUTOGRAD = "torch._functorch._aot_autograd"
_AUTOGRAD_CONFIG = "torch._functorch.config"
_PARTITIONER = "torch._functorch.partitioners"
_RNG_STATE_SETTERS = {
    "random": "setstate",
    "torch.random": "set_rng_state",
    "torch.cuda": "set_rng_state",
}


@contextlib.contextmanager
def _wrap_attribute(path: str, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces attribute `name` of the module or class at `path` with `wrap(attribute)`."""
    try:
        owner = pkgutil.resolve_name(path)
        attribute = getattr(owner, name)
    except (ImportError, AttributeError):
        raise CompilerError(f"torch {torch.__version__} has no {path}.{name}") from None
    # A class must get its static methods back as such.
    original = vars(owner).get(name, attribute)
    setattr(owner, name, wrap(attribute))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _patch_attributes(path: str, **values: Any) -> Iterator[None]:
    """Sets `values` on the object at `path`. A config's `patch` would leak a context variable."""
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(_wrap_attribute(path, name, lambda _, new=value: new))  # type: ignore[misc]
        yield


def keep_unused_random_ops() -> Patch:
    """Stops tracing from dropping unused random ops, which would change later random numbers."""
    return _patch_attributes("torch._inductor.config", fallback_random=True)


@contextlib.contextmanager
def patch_python_kernels(kernels: Mapping[OpOverload, Kernel | None]) -> Iterator[None]:
    """Tracing expands some ops above autograd, where no decomposition table is consulted.

    With None for its kernel, an op is not expanded.
    """
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    with contextlib.ExitStack() as stack:
        for op, kernel in kernels.items():
            stack.callback(op._dispatch_cache.clear)
            stack.callback(setattr, op, "py_kernels", op.py_kernels)
            retained_kernels = {
                key: registered for key, registered in op.py_kernels.items() if key not in keys
            }
            op.py_kernels = retained_kernels | (dict.fromkeys(keys, kernel) if kernel else {})
            op._dispatch_cache.clear()
        yield


def override_backward_nodes(formulas: Mapping[str, Kernel]) -> Patch:
    """Replace the gradient that each backward node named in `formulas` computes on this thread.

    A formula takes the node's `SavedValues`, its incoming gradients and its own outgoing gradient.
    """
    thread_id = threading.get_ident()

    def apply_formula(formula: Kernel, grad_inputs: Any, grad_outputs: Any) -> Any:
        (traced,) = grad_inputs
        if traced is None or is_subclass_in_eager(traced):
            return None
        return (formula(SavedValues(), *grad_outputs, traced),)

    def wrap(original: Kernel) -> Kernel:
        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for node in (
                    _list_backward_nodes(roots) if threading.get_ident() == thread_id else ()
                ):
                    if formula := formulas.get(node.name()):
                        hook = functools.partial(apply_formula, formula)
                        stack.enter_context(node.register_hook(hook))
                return original(roots, *args, **kwargs)

        return run_backward

    return _wrap_attribute("torch.autograd", "_engine_run_backward", wrap)


def _list_backward_nodes(roots: Sequence[Any]) -> set[Any]:
    pending = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [successor for successor, _ in node.next_functions]
    return nodes


def patch_fake_strides(strides_for: Callable[[Any, Any, Any, torch.Tensor], Any]) -> Patch:
    """Corrects the strides of fake kernels, which do not always match eager's.

    `strides_for(op, args, kwargs, first_result)` may return other strides for that result.
    """

    def restride(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        first = result[0] if type(result) is tuple and result else result
        if not (is_fake(first) and (strides := strides_for(op, args, kwargs, first))):
            return result
        with first.fake_mode:
            moved = first.as_strided(first.shape, strides, first.storage_offset())
        return moved if first is result else (moved, *result[1:])

    return patch_fake_results(restride)


def patch_fake_results(correct: Callable[[Any, Any, Any, Any], Any]) -> Patch:
    """Replaces each fake kernel's result with `correct(op, args, kwargs, result)`."""
    busy = set()

    def wrap(original: Kernel) -> Kernel:
        def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # The op's inner ops are left alone, since the mode caches results that depend on them.
            if mode in busy:
                return original(mode, op, types, args, kwargs or {})
            busy.add(mode)
            try:
                return correct(
                    op, args, kwargs or {}, original(mode, op, types, args, kwargs or {})
                )
            finally:
                busy.remove(mode)

        return dispatch

    return _wrap_attribute("torch._subclasses:FakeTensorMode", "dispatch", wrap)


def patch_fake_generator_arguments() -> Patch:
    """Passes `generator=None` to fake kernels. Some, such as `exponential_`, reject a generator."""

    def wrap(original: Kernel) -> Kernel:
        def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if kwargs and "generator" in kwargs:
                kwargs = kwargs | {"generator": None}
            return original(mode, op, types, args, kwargs or {})

        return dispatch

    return _wrap_attribute("torch._subclasses:FakeTensorMode", "dispatch", wrap)


@contextlib.contextmanager
def disable_inductor_assumptions() -> Iterator[None]:
    """Disables AOTAutograd's assumptions about its compiler that do not hold for Spotweld."""
    context = torch._guards.TracingContext.try_get()
    with (
        # Programs never overwrite saved tensors, so retain_graph need not be refused.
        _patch_attributes(
            f"{_AUTOGRAD}.graph_compile", collect_bw_donated_buffer_idxs=lambda *_: []
        ),
        # A cache entry needs both graphs, and so does Spotweld's autograd function.
        _patch_attributes(_AUTOGRAD_CONFIG, force_non_lazy_backward_lowering=True),
        # A checkpointed random op then saves the generator's state as a tensor, on every device.
        _patch_attributes(_AUTOGRAD_CONFIG, graphsafe_rng_functionalization=False),
        _patch_scalar_tensorification(),
        _patch_gradient_strides(),
        _patch_view_replay(),
        _keep_results_in_order(),
        contextlib.ExitStack() as stack,
    ):
        if context and context.ddp_optimizer_ctx:
            # DDP makes a first call on fakes, which a graph from the disk cache could not take.
            stack.callback(setattr, context, "fakify_first_call", context.fakify_first_call)
            context.fakify_first_call = False
        yield


def _patch_gradient_strides() -> Patch:
    """Stops AOTAutograd from giving a gradient its result's strides if elements would overlap."""

    def wrap(original: Kernel) -> Any:
        def from_tensor(result: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            is_fixed = is_plain(result) and not result._has_symbolic_sizes_strides
            is_non_overlapping = not is_fixed or torch.ops.aten.is_non_overlapping_and_dense(result)
            settings = {} if is_non_overlapping else {"guess_tangent_strides_as_outputs": False}
            with _patch_attributes(_AUTOGRAD_CONFIG, **settings):
                return original(result, *args, **kwargs)

        return staticmethod(from_tensor)

    return _wrap_attribute(f"{_AUTOGRAD}.schemas:MemoryFormatMeta", "from_tensor", wrap)


@contextlib.contextmanager
def _patch_view_replay() -> Iterator[None]:
    """AOTAutograd regenerates a view by replaying on its base every view op from the storage owner.

    That is wrong if the base has view ops of its own, as after an in-place transpose or a detach
    from a view. If the view's ops do not extend the base's, strides and offset are used instead.
    """
    analysis = f"{_AUTOGRAD}.collect_metadata_analysis"

    def record(original: Kernel, view: torch.Tensor) -> Any:
        steps = original(view)
        taken = original(view if view._base is None else view._base).sequence
        follows = steps.sequence[: len(taken)] == taken
        steps.from_base = steps.sequence[len(taken) :] if follows else None
        return steps

    def describe(original: Kernel, view_meta_sequence: Any, **fields: Any) -> Any:
        steps, kind = view_meta_sequence, fields["output_type"].name
        if steps and kind.startswith("alias_of_intermediate"):
            # The base of one that needs no gradient is a result with the very same elements.
            steps.sequence = steps.from_base if fields["requires_grad"] else []
            steps = None if steps.sequence is None else steps
        return original(view_meta_sequence=steps, **fields)

    with (
        _wrap_attribute(
            analysis, "ViewMetaSequence", lambda original: functools.partial(record, original)
        ),
        _wrap_attribute(
            analysis, "OutputAliasInfo", lambda original: functools.partial(describe, original)
        ),
    ):
        yield


def _keep_results_in_order() -> Patch:
    """AOTAutograd replaces a result that is a modified input by that input, to save a copy.

    It ignores that the new values of other inputs precede the results, and so overwrites another
    result. In such a graph it is shown no results, and the wrappers still return the input.
    """

    class WithoutResults:
        output_info = ()

        def __init__(self, metadata: Any):
            vars(self)["_metadata"] = metadata

        def __getattr__(self, name: str) -> Any:
            return getattr(self._metadata, name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(self._metadata, name, value)

    def wrap(original: Kernel) -> Kernel:
        def create_functionalized(*args: Any, meta: Any, **kwargs: Any) -> Any:
            meta = WithoutResults(meta) if meta.num_mutated_inp_runtime_indices else meta
            return original(*args, meta=meta, **kwargs)

        return create_functionalized

    return _wrap_attribute(f"{_AUTOGRAD}.graph_capture", "create_functionalized_fn", wrap)


def disable_backward_autocast() -> Patch:
    """Traces the backward pass without the forward pass's autocast, which matches eager."""
    return _patch_attributes(_AUTOGRAD_CONFIG, backward_pass_autocast="off")


def disable_unused_checkpoints(module: GraphModule) -> Patch:
    """Ignores checkpoints if `module` has no backward pass. AOTAutograd rejects random ones."""
    from torch._functorch import config

    name = "remat_using_tags_for_fwd_loss_bwd_graph"
    differentiates = any(node.target is torch.autograd.grad for node in module.graph.nodes)
    is_idle = hasattr(config, name) and not differentiates
    return _patch_attributes(_AUTOGRAD_CONFIG, **({name: False} if is_idle else {}))


def patch_scalar_specialization(module: GraphModule) -> Patch:
    """Keeps AOTAutograd from taking a 0-d float64 input for a Python float that it must freeze.

    Dynamo would trace again, and drop every in-place update of that input.
    """
    protected_symbols = set()
    for node in module.graph.find_nodes(op="placeholder"):
        scalar = getattr(node.meta.get("example_value"), "item_memo", None)
        if isinstance(scalar, torch.SymFloat) and all(user.target != "item" for user in node.users):
            protected_symbols.add(str(scalar.node._expr))
    return _wrap_attribute(
        "torch._dynamo.symbolic_convert:TensorifyState",
        "should_specialize",
        lambda is_frozen: lambda name: name in protected_symbols or is_frozen(name),
    )


@contextlib.contextmanager
def _patch_scalar_tensorification() -> Iterator[None]:
    """AOTAutograd turns arithmetic with changing Python floats into ops on 0-d tensors.

    It would drop keywords such as `alpha` from those ops, and hold Python integers in float32.
    """

    def preserve_keywords(original: Kernel) -> Kernel:
        def run_tensorify_pass(module: GraphModule, *args: Any) -> None:
            with contextlib.ExitStack() as stack:
                for node in module.graph.nodes:
                    if node.kwargs and node.target in (_ATEN.add.Tensor, _ATEN.sub.Tensor):
                        stack.callback(setattr, node, "target", node.target)
                        node.target = functools.partial(node.target)  # It knows ops by identity.
                original(module, *args)

        return run_tensorify_pass

    def widen_scalars(original: Any) -> type:
        def call(kind: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            wide = {"dtype": torch.float64} if op is _ATEN.scalar_tensor.default else {}
            return original.__torch_function__(op, types, args, wide | (kwargs or {}))

        return type("Proxy", (original,), {"__torch_function__": classmethod(call)})

    with (
        _wrap_attribute(
            f"{_AUTOGRAD}.graph_compile", "tensorify_python_scalars", preserve_keywords
        ),
        _wrap_attribute("torch.fx.passes._tensorify_python_scalars", "MetaProxy", widen_scalars),
    ):
        yield


@contextlib.contextmanager
def patch_partitioner(always_saved: list[Any], **op_lists: Any) -> Iterator[None]:
    """Replaces Inductor's op lists in the partitioner with `op_lists`.

    It also saves the nodes of `always_saved` that the backward graph reads. Under a memory budget
    it would otherwise recompute anything.
    """

    def wrap_saved_values(original: Kernel) -> Kernel:
        return lambda *args, **kwargs: [*dict.fromkeys(original(*args, **kwargs) + always_saved)]

    def wrap_op_list(original: Kernel) -> Kernel:
        custom_lists = dataclasses.replace(original(), **op_lists)
        return lambda: custom_lists

    with (
        _wrap_attribute(_PARTITIONER, "get_default_op_list", wrap_op_list),
        _wrap_attribute(_PARTITIONER, "choose_saved_values_set", wrap_saved_values),
        # Its search for common subexpressions imports Inductor's lowerings.
        _patch_attributes(_AUTOGRAD_CONFIG, cse=False),
    ):
        yield


def patch_autograd_function(replace: Callable[[Any], Kernel]) -> Patch:
    """AOTAutograd's function feeds zeros through unused results, and has no second derivative.

    Given its class, `replace` returns what the wrappers are to call in place of its `apply`.
    """

    def wrap(original: Kernel) -> Kernel:
        def create(function: Any, *args: Any, trace_joint: bool, **kwargs: Any) -> Any:
            function = replace(function.__self__) if trace_joint else function
            return original(function, *args, trace_joint=trace_joint, **kwargs)

        return create

    return _wrap_attribute(f"{_AUTOGRAD}.runtime_wrappers", "_create_runtime_wrapper", wrap)


@contextlib.contextmanager
def capture_cache_entries(catch: Callable[[Any], None]) -> Iterator[None]:
    """Passes AOTAutograd's cache entries to `catch`. It builds them only with its cache on."""
    cache = f"{_AUTOGRAD}.autograd_cache"
    setting_names = "enable_autograd_cache force_autograd_cache bundled_autograd_cache"
    with (
        _patch_attributes(_AUTOGRAD_CONFIG, **dict.fromkeys(setting_names.split(), True)),
        # Its own key would import Inductor's lowerings.
        _patch_attributes(cache, autograd_cache_key=lambda *_, **__: ("spotweld", [])),
        _patch_attributes(
            f"{cache}:AOTAutogradCache",
            save=lambda key, entry, remote: catch(entry),
            _lookup=lambda *_: None,
        ),
    ):
        yield


def omit_profiler_marks() -> None:
    """The label "Pregraph bytecode" costs every call 2 µs. Lasts until Dynamo ends the frame."""
    from torch._dynamo import symbolic_convert

    if translator := getattr(symbolic_convert.tls, "current_tx", None):
        stack = contextlib.ExitStack()
        translator.output.add_cleanup_hook(stack.close)
        stack.enter_context(
            _patch_attributes("torch._dynamo.config", record_runtime_overhead=False)
        )


def disable_onednn() -> Patch:
    """Disables oneDNN, so that an LSTM is traced as its steps rather than as one oneDNN call."""
    return _patch_attributes("torch._C", _get_mkldnn_enabled=lambda: False)


def disable_recompile_limit() -> Patch:
    """Lifts Dynamo's recompile limits, since a report always recompiles its function."""
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1 << 30)
    return _patch_attributes("torch._dynamo.config", **limits)


@contextlib.contextmanager
def disable_rng_state_restore() -> Iterator[None]:
    """Stops Dynamo and AOTAutograd from restoring generator states after compiling on this thread.

    Fake tensors consume no random numbers, so restoring would only make other threads generate the
    same numbers again.
    """
    threads = {threading.get_ident()}

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def set_state(*args: Any, **kwargs: Any) -> None:
            if threading.get_ident() not in threads:
                original(*args, **kwargs)

        return set_state

    with contextlib.ExitStack() as stack:
        # If two threads' blocks overlap, one may put the other's wrapper back, which must be inert.
        stack.callback(threads.clear)
        for module, name in _RNG_STATE_SETTERS.items():
            stack.enter_context(_wrap_attribute(module, name, wrap))
        yield
