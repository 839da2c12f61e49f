"""How Dynamo's graphs represent modes, function transforms, streams and users' backward code."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.errors import CompilerError
from spotweld.torch_internals.dispatch import use_python_dispatcher
from spotweld.torch_internals.tensors import detect_fake_mode, get_symbolic_examples, is_fake

# Dynamo calls each once to enter a context, and again with the previous value to leave it.
_SETTERS = (
    "_set_grad_enabled",
    "_set_fwd_grad_enabled",
    "_set_deterministic_algorithms",
    "_sdpa_kernel",
)
_ENTER_AUTOCAST, _EXIT_AUTOCAST = "_enter_autocast", "_exit_autocast"
_REGION_STARTS = (
    "_increment_nesting",
    "_enter_dual_level",
    "_enter_inference_mode",
    "hooks_disable",
)
_REGION_ENDS = ("_decrement_nesting", "_exit_dual_level", "_exit_inference_mode", "hooks_enable")


def _get_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def is_mode_switch(node: fx.Node) -> bool:
    return _get_name(node) in (*_SETTERS, _ENTER_AUTOCAST, _EXIT_AUTOCAST)


def is_mode_constant(node: fx.Node) -> bool:
    return _get_name(node) == "_backend_from_string"


def get_nesting_change(node: fx.Node) -> int:
    """Return 1 or -1 if `node` starts or ends a region whose tensors are valid only inside it."""
    name = _get_name(node)
    if name.endswith("hooks_disable"):
        # A nested transform restores the outer one's message, where the outermost enables hooks.
        return -1 if _get_name(node.prev).endswith("_decrement_nesting") else 1
    return name.endswith(_REGION_STARTS) - name.endswith(_REGION_ENDS)


class OpenModes:
    """Tracks the modes that a graph has switched, so that each part of it can be run alone."""

    def __init__(self, graph: fx.Graph):
        self._final_setters = {_get_name(n): n for n in graph.nodes if _get_name(n) in _SETTERS}
        self._setters: dict[str, fx.Node] = {}
        self._autocasts: list[fx.Node] = []

    def wrap_in_modes(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        """Return the graph's next `nodes`, between switches that enter and leave their modes."""
        prologue = [*self._setters.values(), *self._autocasts]
        for node in nodes:
            name = _get_name(node)
            if node is self._final_setters.get(name):
                self._setters.pop(name, None)
            elif name in _SETTERS:
                self._setters[name] = node
            elif name == _ENTER_AUTOCAST:
                self._autocasts.append(node)
            elif name == _EXIT_AUTOCAST:
                self._autocasts.remove(node.all_input_nodes[0])
        exits = [user for node in reversed(self._autocasts) for user in node.users]
        return [*prologue, *nodes, *exits, *map(self._final_setters.__getitem__, self._setters)]


def get_stream_index(node: fx.Node) -> int | None:
    """Return the index of the stream in whose context the function calls `node`."""
    index: int | None = (node.meta.get("custom") or {}).get("stream")
    return index


def get_stream(index: int) -> Any:
    """Dynamo's bytecode fills this table before each call of the graph."""
    from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

    return get_external_object_by_index(index)


def is_stream_op(node: fx.Node) -> bool:
    """Return whether `node` gives, takes or synchronizes a stream or an event."""
    examples = (candidate.meta.get("example_value") for candidate in (node, *node.all_input_nodes))
    if any(isinstance(example, torch.Stream | torch.Event) for example in examples):
        return True
    return (
        str(node.target).startswith("streams.") or _get_name(node) == "get_external_object_by_index"
    )


def is_hook(node: fx.Node) -> bool:
    return node.op == "call_function" and _get_name(node) == "register_hook"


def is_autograd_function(node: fx.Node) -> bool:
    return _get_name(node) == "autograd_function_apply"


def get_unchecked_state(node: fx.Node, forward_graphs: Sequence[fx.Graph]) -> list[Any]:
    """Return what a hook or an autograd function keeps, other than through `save_for_backward`."""
    if is_hook(node):
        return [*node.args[2:]]
    outputs: Any = forward_graphs[0].output_node().args[0]
    checked: Any = node.kwargs.get("saved_for_backward_idx", ())
    return [value for index, value in enumerate(outputs[1]) if index not in checked]


def create_submodule(module: fx.GraphModule, graph: fx.Graph) -> fx.GraphModule:
    submodule = fx.GraphModule(module, graph)
    submodule.compile_subgraph_reason = getattr(module, "compile_subgraph_reason", None)  # type: ignore[assignment]
    return submodule


def convert_to_fakes(examples: Sequence[Any]) -> list[Any]:
    """Return Dynamo's example inputs as fake tensors, with their symbolic sizes."""
    fake_mode = detect_fake_mode(examples)
    values = get_symbolic_examples(examples, fake_mode)
    if values is None:
        raise CompilerError("an example input is not the tensor that Dynamo traced")
    is_real = [isinstance(value, Tensor) and not is_fake(value) for value in values]
    return [
        fake_mode.from_tensor(value, static_shapes=True) if real and value is example else value
        for value, example, real in zip(values, examples, is_real, strict=True)
    ]


def run_on_fakes(module: fx.GraphModule, fakes: Sequence[Any]) -> Any:
    """Return the fake results of `module`. Leave no symbol pending, and call no user's hook."""
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    fake_mode = detect_fake_mode(fakes)
    with contextlib.ExitStack() as stack:
        if fake_mode.shape_env:
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.callback(setattr, fake_mode, "allow_non_fake_inputs", fake_mode.allow_non_fake_inputs)
        fake_mode.allow_non_fake_inputs = True
        stack.enter_context(_disable_saved_tensors_hooks_during_tracing())
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        nodes = module.graph.nodes
        # Synchronization has no result, and its ops would run for real.
        skipped = {node: node.meta.get("example_value") for node in nodes if is_stream_op(node)}
        skipped = {node: value for node, value in skipped.items() if node.op.startswith("call")}
        with fake_mode, use_python_dispatcher():
            return fx.Interpreter(module).run(*fakes, initial_env=skipped)
